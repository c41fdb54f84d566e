//! Reconciles Sluice's custom resources on the hub cluster. Only the active coordinator does so.

mod apply;
mod deletion;
mod resources;
mod standing;
mod status;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::StreamExt;
use futures_util::future::join_all;
use jiff::Timestamp;
use kube::api::{DynamicObject, ListParams, Patch, PatchParams};
use kube::runtime::controller::{self, Action, Controller};
use kube::runtime::watcher;
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use sluice_api::cluster::Access;
use sluice_api::owner::Owner;
use sluice_api::refusal::{Refusal, RefusalKind};
use sluice_openshift::access;
use tokio::time::{sleep, timeout};

use self::resources::Kind;
use self::status::{ObjectState, ObjectStatus, Standing};
use crate::engine::Engine;
use crate::http::user::User;
use crate::state::State;
use crate::state::audit::AuditEvent;

const FINALIZER: &str = "sluice.io/wind-up";
/// The server ends each watch after this long, so one that has been cut off is soon replaced.
const WATCH_SECONDS: u32 = 10;
/// The objects of one `oc apply` have this long to arrive before the first of them is acted on.
const SETTLE: Duration = Duration::from_millis(500);
/// Each reconciliation may copy the coordinator's state, and thousands at once would keep agents waiting.
const AT_ONCE: u16 = 16;
const RETRY: Duration = Duration::from_secs(5);
/// This is longer than any plan waits for reports and readings.
const LONGEST_RECONCILIATION: Duration = Duration::from_mins(2);
const CHECK_EVERY: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub enum Hub {
    Kubeconfig(PathBuf),
    /// The hub is the cluster that the coordinator's own pod runs in.
    InCluster,
}

impl Hub {
    /// The kubeconfig is read each time, so that its credentials can be replaced with no restart.
    pub async fn connect(&self) -> Result<Client> {
        let access = match self {
            Self::Kubeconfig(path) => access::from_file(path)?,
            Self::InCluster => Access::InCluster,
        };
        Ok(access::connect(&access).await.context("cannot use the hub cluster")?.0)
    }
}

/// Runs for as long as the coordinator is active. A coordinator that has no hub gives all items back to the CLI.
pub async fn run(hub: Option<Hub>, engine: Engine) -> Result<()> {
    let Some(hub) = hub else {
        release(&engine, owning_objects(&engine).await?).await?;
        return std::future::pending().await;
    };
    let mut last_problem = String::new();
    loop {
        let Err(error) = follow(&hub, &engine, &mut last_problem).await;
        let problem = format!("{error:#}");
        if problem != last_problem {
            tracing::warn!("cannot follow the hub cluster: {problem}");
        }
        last_problem = problem;
        sleep(RETRY).await;
    }
}

/// The controllers retry by themselves. The check beside them notices what only a new connection can mend.
async fn follow(hub: &Hub, engine: &Engine, last_problem: &mut String) -> Result<std::convert::Infallible> {
    let client = hub.connect().await?;
    let reconciler =
        |kind: &Kind| Arc::new(Reconciler { kind: *kind, client: client.clone(), engine: engine.clone() });
    let reconcilers: Vec<Arc<Reconciler>> = Kind::ALL.iter().map(reconciler).collect();
    release_orphans(&reconcilers, engine).await?;
    tracing::info!("following the hub cluster");
    last_problem.clear();
    let check = async {
        loop {
            sleep(CHECK_EVERY).await;
            release_orphans(&reconcilers, engine).await?;
        }
    };
    tokio::select! {
        failed = check => failed,
        _ = join_all(reconcilers.iter().cloned().map(Reconciler::control)) => anyhow::bail!("its watches ended"),
    }
}

async fn owning_objects(engine: &Engine) -> Result<BTreeSet<String>, Refusal> {
    engine.call(|state| Ok(state.owners.values().filter_map(Owner::object).map(Into::into).collect())).await
}

async fn release(engine: &Engine, objects: BTreeSet<String>) -> Result<(), Refusal> {
    let release = |state: &mut State, object: &String| {
        state.audited(object, AuditEvent::new("release", object), |state| state.release(object))
    };
    engine.call(move |state| objects.iter().try_for_each(|object| release(state, object))).await
}

/// An object goes unseen if its finalizer is taken off by hand, or if the hub is rebuilt. What it owned stays as it is.
async fn release_orphans(reconcilers: &[Arc<Reconciler>], engine: &Engine) -> Result<()> {
    // The owners are read first, so that an object that is made meanwhile is not taken for one that has gone.
    let mut orphans = owning_objects(engine).await?;
    for reconciler in reconcilers {
        let (kind, api) = (reconciler.kind, reconciler.api(reconciler.kind));
        let listed = access::ask(api.list_metadata(&ListParams::default())).await;
        let hint = || {
            format!("cannot list {}; are crds.yaml and rbac-hub.yaml applied there?", kind.resource().plural)
        };
        for object in listed.with_context(hint)? {
            orphans.remove(&kind.qualify(&object.name_any()));
        }
    }
    Ok(release(engine, orphans).await?)
}

struct Reconciler {
    kind: Kind,
    client: Client,
    engine: Engine,
}

impl Reconciler {
    async fn control(self: Arc<Self>) {
        let watch = watcher::Config::default().timeout(WATCH_SECONDS);
        let reconcile = async |object: Arc<DynamicObject>, this: Arc<Self>| {
            let done = timeout(LONGEST_RECONCILIATION, this.reconcile(&object)).await;
            Ok::<_, std::convert::Infallible>(done.map_err(Into::into).flatten().unwrap_or_else(|error| {
                tracing::warn!("cannot reconcile {}: {error:#}", this.kind.qualify(&object.name_any()));
                Action::requeue(RETRY)
            }))
        };
        Controller::new_with(self.api(self.kind), watch, self.kind.resource())
            .with_config(controller::Config::default().debounce(SETTLE).concurrency(AT_ONCE))
            .run(reconcile, |_, never, _| match *never {}, self)
            .for_each(async |_| ())
            .await;
    }

    fn api(&self, kind: Kind) -> Api<DynamicObject> {
        Api::all_with(self.client.clone(), &kind.resource())
    }

    fn user(&self, object: &DynamicObject) -> User {
        User::for_object(self.engine.clone(), self.kind.qualify(&object.name_any()))
    }

    /// Runs `work` in the engine, and passes it the object's `KIND/NAME`.
    async fn call<T: Send + 'static>(
        &self,
        object: &DynamicObject,
        work: impl FnOnce(&mut State, &str) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T> {
        let name = self.kind.qualify(&object.name_any());
        Ok(self.engine.call(move |state| work(state, &name)).await?)
    }

    async fn reconcile(&self, object: &DynamicObject) -> Result<Action> {
        let is_deleted = object.metadata.deletion_timestamp.is_some();
        let found = match (is_deleted, object.finalizers().iter().any(|it| it == FINALIZER)) {
            (true, false) => return Ok(Action::await_change()),
            (false, false) => return self.set_finalizer(object, true).await,
            (false, true) => self.apply(object).await,
            (true, true) => self.delete(object).await,
        };
        let mut standing = match found.map_err(anyhow::Error::downcast::<Refusal>) {
            Ok(Some(standing)) => standing,
            Ok(None) if is_deleted => return self.set_finalizer(object, false).await,
            Ok(None) => return Ok(Action::requeue(CHECK_EVERY)),
            Err(Ok(refusal)) if refusal.kind != RefusalKind::Unavailable => {
                let state = match refusal.kind {
                    _ if is_deleted => ObjectState::Deleting,
                    // An object may come before the cluster or the pool that it names.
                    RefusalKind::NotFound => ObjectState::Waiting,
                    _ => ObjectState::Refused,
                };
                Standing::refused(state, &refusal)
            }
            Err(Ok(refusal)) => return Err(refusal.into()),
            Err(Err(error)) => return Err(error),
        };
        if !standing.is_accepted {
            standing.rollout = self.call(object, |state, name| Ok(state.open_rollout_of(name))).await?;
        }
        let (old, now) = (ObjectStatus::of(object), Timestamp::now());
        let new = old.after(standing, object, self.kind.spec(object).ok().map(|it| it.hash()), now);
        if new != old {
            let patch = Patch::Merge(json!({"metadata": {"uid": object.uid()}, "status": new}));
            access::ask(self.api(self.kind).patch_status(
                &object.name_any(),
                &PatchParams::default(),
                &patch,
            ))
            .await?;
        }
        Ok(Action::requeue(new.next_look(now)))
    }

    async fn set_finalizer(&self, object: &DynamicObject, is_wanted: bool) -> Result<Action> {
        let others = object.finalizers().iter().map(String::as_str).filter(|it| *it != FINALIZER);
        let finalizers: Vec<&str> = others.chain(is_wanted.then_some(FINALIZER)).collect();
        let patch = Patch::Merge(
            json!({"metadata": {"resourceVersion": object.resource_version(), "finalizers": finalizers}}),
        );
        access::ask(self.api(self.kind).patch(&object.name_any(), &PatchParams::default(), &patch)).await?;
        Ok(Action::await_change())
    }
}
