//! A `User` is a person's only way to the state. The role is checked in the same turn as the work.

use axum::Json;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use sluice_api::grant::Role;
use sluice_api::owner::Owner;
use sluice_api::refusal::{Refusal, RefusalKind};
use sluice_api::trust::Fingerprint;

use super::error::{HttpError, Reply};
use super::extract::{Api, Intent};
use crate::engine::Engine;
use crate::principal::Principal;
use crate::state::State;
use crate::state::audit::AuditEvent;
use crate::state::trust::Caller;
use crate::store::Store;

/// Each route declares whom it is granted to.
#[derive(Clone, Copy)]
pub enum Audience {
    /// No context is granted the route. Its handler has its own proof of who is asking.
    NoContext,
    /// The handler keeps the caller within the role's scope.
    Scoped(Role),
    /// The role must cover the whole fleet.
    Fleet(Role),
}

pub struct User {
    engine: Engine,
    identity: Identity,
    role: Role,
    needs_fleet: bool,
    intent: Intent,
}

#[derive(Clone)]
enum Identity {
    Context(Caller),
    /// An object of the hub cluster acts as an admin. The hub's own RBAC has decided who may write it.
    Object(String),
}

impl FromRequestParts<Api> for User {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self, HttpError> {
        let (role, needs_fleet) = match parts.extensions.get() {
            Some(Audience::Scoped(role)) => (*role, false),
            Some(Audience::Fleet(role)) => (*role, true),
            Some(Audience::NoContext) | None => {
                return Err(Refusal::new(
                    RefusalKind::Forbidden,
                    "no role is granted this route",
                    "See docs/how-to/access.md.",
                )
                .into());
            }
        };
        let intent = parts.extensions.get().cloned().unwrap_or_default();
        let identity = Identity::Context(Caller::from_request_parts(parts, api).await?);
        let user = Self { engine: api.engine.clone(), identity, role, needs_fleet, intent };
        // The caller is checked here too, so that no body is ever read from one who has no role.
        user.read(|_, _| Ok(())).await.map(|_| user)
    }
}

impl User {
    pub fn for_object(engine: Engine, object: String) -> Self {
        let identity = Identity::Object(object);
        Self { engine, identity, role: Role::Admin, needs_fleet: true, intent: Intent::default() }
    }

    pub fn key(&self) -> Option<Fingerprint> {
        self.caller().map(|caller| caller.key)
    }

    pub fn caller(&self) -> Option<Caller> {
        match &self.identity {
            Identity::Context(caller) => Some(*caller),
            Identity::Object(_) => None,
        }
    }

    pub fn as_owner(&self) -> Option<Owner> {
        match &self.identity {
            Identity::Context(_) => None,
            Identity::Object(object) => Some(Owner::Object(object.clone())),
        }
    }

    /// Runs `work` if the caller has the route's role. For work that changes nothing, a viewer will do.
    pub async fn run<T: Send + 'static>(
        &self,
        dry_run: bool,
        work: impl FnOnce(&mut State, &Principal) -> Result<T, Refusal> + Send + 'static,
    ) -> Reply<T> {
        self.run_with_store(dry_run, |state, by, _| work(state, by)).await
    }

    pub async fn run_with_store<T: Send + 'static>(
        &self,
        dry_run: bool,
        work: impl FnOnce(&mut State, &Principal, &mut dyn Store) -> Result<T, Refusal> + Send + 'static,
    ) -> Reply<T> {
        let (identity, needs_fleet) = (self.identity.clone(), self.needs_fleet);
        let role = if dry_run { Role::Viewer } else { self.role };
        let call = self.engine.call_with_store(move |state, store| {
            let by = match identity {
                Identity::Context(caller) => state.require(caller, role)?,
                Identity::Object(object) => Principal::over_fleet(object),
            };
            by.check(!(needs_fleet && by.is_scoped()), "this concerns the whole fleet, which")?;
            work(state, &by, store)
        });
        call.await.map(Json).map_err(HttpError)
    }

    pub async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&State, &Principal) -> Result<T, Refusal> + Send + 'static,
    ) -> Reply<T> {
        self.run(true, |state, by| work(state, by)).await
    }

    /// A change goes into the audit trail.
    pub async fn change<T: Send + 'static>(
        &self,
        audit_event: AuditEvent,
        work: impl FnOnce(&mut State, &Principal) -> Result<T, Refusal> + Send + 'static,
    ) -> Reply<T> {
        self.plan_or_change(false, audit_event, work).await
    }

    /// Checks the role early, for a handler whose preparations a refused caller must not set off.
    pub async fn authorise(&self, dry_run: bool, audit_event: &AuditEvent) -> Result<(), HttpError> {
        self.plan_or_change(dry_run, audit_event.clone(), |_, _| Ok(())).await.map(drop)
    }

    pub async fn plan_or_change<T: Send + 'static>(
        &self,
        dry_run: bool,
        audit_event: AuditEvent,
        work: impl FnOnce(&mut State, &Principal) -> Result<T, Refusal> + Send + 'static,
    ) -> Reply<T> {
        self.intent.set(&audit_event, dry_run);
        self.run(dry_run, |state, by| state.audited(&by.name, audit_event, |state| work(state, by))).await
    }
}
