//! Issues and revokes contexts, which are people's keys, and checks their roles.

use std::collections::BTreeSet;
use std::time::Duration;

use sluice_api::admin::{ContextRequest, ContextView, RevokedContext};
use sluice_api::grant::{Grant, Role};
use sluice_api::refusal::{Refusal, RefusalKind};
use sluice_api::rollout::CATCH_UP;
use sluice_api::trust::{Approval, Fingerprint, KnownKey, Token};
use sluice_gate::after;

use crate::authority::BOOTSTRAP_ADMIN;
use crate::principal::Principal;
use crate::state::State;
use crate::state::trust::{Caller, Trust};
use crate::store::Write;

const LONGEST_LIFE: Duration = Duration::from_hours(3653 * 24);
const MAX_LOGINS: usize = 20;

fn view(known: &KnownKey) -> ContextView {
    let KnownKey { key, name, role, issued_by, expires_at, .. } = known.clone();
    ContextView { name, role, grants: known.grants(), fingerprint: key, issued_by, expires_at }
}

impl State {
    /// Takes in the key of a coordinator's admin.toml, unless `admin` has been revoked since that was made.
    pub fn add_bootstrap_admin(&mut self, caller: Caller) {
        // Whoever has the key of a retired CA can make such a certificate.
        let Some(made_at) = caller.bootstrapped_at.filter(|_| self.accepts_ca(caller.ca)) else { return };
        if self.trust.keys.contains_key(&caller.key) {
            return;
        }
        let mut revocations = self
            .trust
            .keys
            .values()
            .filter(|known| known.name == BOOTSTRAP_ADMIN)
            .filter_map(|it| it.expires_at);
        let role = if revocations.any(|at| at.as_second() > made_at.as_second()) {
            Role::Revoked
        } else {
            Role::Admin
        };
        self.put_key(KnownKey::new(caller.key, BOOTSTRAP_ADMIN, role));
    }

    /// Checks that the caller has the role, over the whole fleet or some part of it.
    pub fn require(&mut self, caller: Caller, role: Role) -> Result<Principal, Refusal> {
        // A standby coordinator cannot store the key of its own admin.toml, so that key is taken in on first use.
        self.add_bootstrap_admin(caller);
        self.check_caller(caller)?;
        let refusal = |error, hint| Refusal::new(RefusalKind::Forbidden, error, hint);
        let known = self.trust.keys.get(&caller.key);
        let known = known.ok_or_else(|| {
            refusal("only an admin may do this".into(), "Use the coordinator's admin.toml.")
        })?;
        Principal::with_role(known.name.clone(), &known.grants(), role).ok_or_else(|| {
            let has =
                if known.role == Role::Viewer { "read-only".into() } else { format!("an {}", known.role) };
            refusal(
                format!("only an {role} may do this, and the context \"{}\" is {has}", known.name),
                "Use a context with that role. Any can ask for a --dry-run.",
            )
        })
    }

    pub fn live_contexts(&self) -> impl Iterator<Item = &KnownKey> {
        self.trust.keys.values().filter(|known| known.role != Role::Revoked)
    }

    pub fn context_views(&self) -> Vec<ContextView> {
        let mut views: Vec<ContextView> = self.live_contexts().map(view).collect();
        views.sort_by(|a, b| a.name.cmp(&b.name));
        views
    }

    pub fn create_context(
        &mut self,
        request: &ContextRequest,
        key: Fingerprint,
        by: &str,
    ) -> Result<ContextView, Refusal> {
        let ContextRequest { name, role, clusters, pools, ttl, .. } = request;
        if *role == Role::Revoked || ttl.is_zero() || *ttl > LONGEST_LIFE {
            let hint = "Give a role of viewer, operator, approver or admin, and a --ttl above zero and up to 10 years.";
            return Err(Refusal::invalid("no such context can be issued", hint));
        }
        let name = name.to_string();
        if [BOOTSTRAP_ADMIN, CATCH_UP].contains(&name.as_str()) {
            return Err(Refusal::invalid(format!("the name \"{name}\" is Sluice's own"), "Choose another."));
        }
        if self.live_contexts().any(|known| known.name == name) {
            let hint = format!("Choose another name, or run `sluice context revoke {name}` first.");
            return Err(Refusal::conflict(format!("there is already a context \"{name}\""), hint));
        }
        self.trust.check_unused(&key)?;
        let grant = Grant { role: *role, clusters: clusters.clone(), pools: pools.clone() };
        let known = KnownKey {
            grants: vec![grant],
            ca: self.rotated_ca(),
            issued_by: Some(by.into()),
            expires_at: Some(after(self.now, *ttl)),
            ..KnownKey::new(key, name, *role)
        };
        self.put_key(known.clone());
        Ok(view(&known))
    }

    /// Takes in the key of a user whom the hub cluster has vouched for. A user may be logged in on several machines.
    pub fn log_in(
        &mut self,
        name: &str,
        grants: Vec<Grant>,
        key: Fingerprint,
    ) -> Result<ContextView, Refusal> {
        self.trust.check_unused(&key)?;
        // The oldest of a user's logins make room, so that no loop of logins can fill the store.
        let mut own = Vec::from_iter(
            self.live_contexts().filter(|it| it.name == name).map(|it| (it.expires_at, it.key)),
        );
        own.sort();
        own.truncate((own.len() + 1).saturating_sub(MAX_LOGINS));
        // A user's logins stay on record while anything that they issued does, so that revoking them still reaches it.
        let Trust { tokens, approvals, .. } = &self.trust;
        let issuers =
            self.live_contexts().map(|it| &it.issued_by).chain(tokens.values().map(|it| &it.issued_by));
        let issuers =
            BTreeSet::from_iter(issuers.chain(approvals.values().map(|it| &it.issued_by)).flatten().cloned());
        let is_over = |it: &KnownKey| {
            (it.expires_at < Some(self.now) && !issuers.contains(&it.name))
                || own.iter().any(|(_, old)| *old == it.key)
        };
        let gone = self.trust.keys.extract_if(.., |_, known| known.is_login() && is_over(known));
        self.writes.extend(gone.map(|(key, _)| Write::delete::<KnownKey>(&key)));
        let role = grants.iter().map(|grant| grant.role).min().unwrap_or(Role::Revoked);
        let known = KnownKey {
            grants,
            ca: self.rotated_ca(),
            expires_at: Some(after(self.now, self.config.login.ttl)),
            ..KnownKey::new(key, name, role)
        };
        self.put_key(known.clone());
        Ok(view(&known))
    }

    /// Whoever held the context may have issued others, so those go too, with their tokens and approvals. Each coordinator has
    /// an admin.toml of its own, and they go together.
    pub fn revoke_context(&mut self, name: &str) -> Result<RevokedContext, Refusal> {
        let named = self.live_contexts().find(|known| known.name == name);
        let context = view(&named.ok_or_else(|| Refusal::unknown("context", name))?.revoked(self.now));
        let mut names = vec![name.to_string()];
        let is_among =
            |names: &[String], by: &Option<String>| by.as_ref().is_some_and(|by| names.contains(by));
        while let Some(issued) =
            self.live_contexts().find(|it| is_among(&names, &it.issued_by) && !names.contains(&it.name))
        {
            names.push(issued.name.clone());
        }

        // The named context goes last, so that a request cut short by a crash can be made again.
        let tokens = self.trust.tokens.extract_if(.., |_, token| is_among(&names, &token.issued_by));
        self.writes.extend(tokens.map(|(hash, _)| Write::delete::<Token>(&hash)));
        let approvals =
            self.trust.approvals.extract_if(.., |_, approval| is_among(&names, &approval.issued_by));
        self.writes.extend(approvals.map(|(node, _)| Write::delete::<Approval>(&node)));
        for name in names.iter().rev() {
            let keys =
                self.live_contexts().filter(|known| known.name == *name).map(|it| it.revoked(self.now));
            keys.collect::<Vec<_>>().into_iter().for_each(|known| self.put_key(known));
        }
        Ok(RevokedContext { context, also_revoked: names.split_off(1) })
    }
}
