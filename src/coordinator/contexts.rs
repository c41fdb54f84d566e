//! Issues and revokes contexts, which are people's keys, and checks their roles.

use std::time::Duration;

use sluice_api::admin::{ContextRequest, ContextView, RevokedContext};
use sluice_api::name::ContextName;
use sluice_api::refusal::{Refusal, RefusalKind};
use sluice_api::rollout::CATCH_UP;
use sluice_api::trust::{Approval, Fingerprint, KnownKey, Role, Token};
use sluice_gate::after;

use crate::authority::BOOTSTRAP_ADMIN;
use crate::state::State;
use crate::state::trust::Caller;
use crate::store::Write;

const LONGEST_LIFE: Duration = Duration::from_hours(3653 * 24);

fn view(known: &KnownKey) -> ContextView {
    let KnownKey { key, name, role, issued_by, expires_at } = known.clone();
    ContextView { name, role, fingerprint: key, issued_by, expires_at }
}

impl State {
    /// Takes in the key of a coordinator's admin.toml, unless `admin` has been revoked since that was made.
    pub fn add_bootstrap_admin(&mut self, caller: Caller) {
        let Some(made_at) = caller.bootstrapped_at.filter(|_| !self.trust.keys.contains_key(&caller.key))
        else {
            return;
        };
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

    /// Checks the caller's role, and gives the name under which to record what the caller does.
    pub fn require(&mut self, caller: Caller, role: Role) -> Result<String, Refusal> {
        // A standby coordinator cannot store the key of its own admin.toml, so that key is taken in on first use.
        self.add_bootstrap_admin(caller);
        self.check_caller(caller)?;
        let (error, hint) = match self.trust.keys.get(&caller.key) {
            Some(known) if known.role == Role::Admin || known.role == role => return Ok(known.name.clone()),
            Some(known) => (
                format!("only an admin may do this, and the context \"{}\" is read-only", known.name),
                "Use an admin context. A read-only one can still ask for a --dry-run.",
            ),
            None => ("only an admin may do this".into(), "Use the coordinator's admin.toml."),
        };
        Err(Refusal::new(RefusalKind::Forbidden, error, hint))
    }

    fn live_contexts(&self) -> impl Iterator<Item = &KnownKey> {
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
        let ContextRequest { name, role, ttl, .. } = request;
        if *role == Role::Revoked || ttl.is_zero() || *ttl > LONGEST_LIFE {
            let hint = "Give a role of admin or read_only, and a --ttl above zero and up to 10 years.";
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
        let known = KnownKey {
            issued_by: Some(by.into()),
            expires_at: Some(after(self.now, *ttl)),
            ..KnownKey::new(key, name, *role)
        };
        self.put_key(known.clone());
        Ok(view(&known))
    }

    /// Whoever held the context may have issued others, so those go too, with their tokens and approvals. Each coordinator has
    /// an admin.toml of its own, and they go together.
    pub fn revoke_context(&mut self, name: &ContextName) -> Result<RevokedContext, Refusal> {
        let named = self.live_contexts().find(|known| known.name == name.to_string());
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
