//! Brings pools, kubelet configs and rollouts to what a file says.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::{Value, json};
use sluice_api::admin::{ChangeReply, PoolRequest};
use sluice_api::apply::{
    Applied, ConfigSpec, Effect, ItemOutcome, Kind, Manifest, PoolSpec, RolloutBrief, VERSION,
};
use sluice_api::kinds::pids::KubeletConfig;
use sluice_api::kinds::pids::request::{ConfigVerb, KubeletConfigRequest, RolloutOptions};
use sluice_api::kinds::{RolloutRequest, RolloutSpec};
use sluice_api::name::{RolloutId, RolloutName};
use sluice_api::pool::Pool;
use sluice_api::refusal::Refusal;
use sluice_api::rollout::Rollout;
use sluice_planners::mtu::plan::Readings;

use crate::changes::Origin;
use crate::state::State;
use crate::store::{Record, Write};

fn outcome<T: Serialize>(kind: Kind, name: String, before: Option<&T>, after: &T) -> ItemOutcome {
    let (before, after) = (before.map(|it| json!(it)), json!(after));
    let effect = match &before {
        None => Effect::Created,
        Some(before) if *before == after => Effect::Unchanged,
        Some(_) => Effect::Changed,
    };
    ItemOutcome { kind, name, effect, before, after, rollout: None, warnings: Vec::new() }
}

/// Without what a file does not say.
fn as_declared(pool: &Pool) -> Value {
    let mut fields = json!(pool);
    if let Some(fields) = fields.as_object_mut() {
        fields.retain(|key, _| !["pause", "cluster", "paused_in_cluster"].contains(&key.as_str()));
    }
    fields
}

fn config_name(spec: &ConfigSpec) -> String {
    spec.cluster.as_ref().map_or(spec.name.to_string(), |cluster| format!("{cluster}/{}", spec.name))
}

fn check(manifest: &Manifest) -> Result<(), Refusal> {
    if let Some(version) = manifest.version.filter(|version| *version > VERSION) {
        let error =
            format!("the file has format {version}, and this coordinator reads formats up to {VERSION}");
        return Err(Refusal::invalid(error, "Upgrade the coordinator."));
    }
    let pools = manifest.pools.iter().map(|it| (Kind::Pool, it.name.to_string()));
    let configs = manifest.kubeletconfigs.iter().map(|it| (Kind::Kubeletconfig, config_name(it)));
    let rollouts = manifest.rollouts.iter().map(|it| (Kind::Rollout, it.name.to_string()));
    let mut seen = BTreeSet::new();
    match pools.chain(configs).chain(rollouts).find(|item| !seen.insert(item.clone())) {
        Some((kind, name)) => {
            Err(Refusal::invalid(format!("{kind} \"{name}\" is given twice"), "Keep one of them."))
        }
        None => Ok(()),
    }
}

impl State {
    /// A refusal may come after some items have been applied, so this is tried on a rehearsal first.
    pub fn apply(
        &mut self,
        manifest: &Manifest,
        readings: &Readings,
        by: &str,
    ) -> Result<Vec<ItemOutcome>, Refusal> {
        check(manifest)?;
        let within = |kind: Kind, name: String| {
            move |it: Refusal| Refusal { error: format!("{kind} \"{name}\": {}", it.error), ..it }
        };
        let mut outcomes = Vec::new();
        for spec in &manifest.pools {
            outcomes.push(self.apply_pool(spec).map_err(within(Kind::Pool, spec.name.to_string()))?);
        }
        for spec in &manifest.kubeletconfigs {
            outcomes
                .push(self.apply_config(spec, by).map_err(within(Kind::Kubeletconfig, config_name(spec)))?);
        }
        let mut to_come: BTreeSet<&RolloutName> = manifest.rollouts.iter().map(|spec| &spec.name).collect();
        for spec in &manifest.rollouts {
            let outcome = self.apply_rollout(spec, &to_come, &outcomes, readings, by);
            outcomes.push(outcome.map_err(within(Kind::Rollout, spec.name.to_string()))?);
            to_come.remove(&spec.name);
        }
        Ok(outcomes)
    }

    fn brief_of(&self, id: RolloutId) -> Option<RolloutBrief> {
        let view = self.gate.rollout_view(self.gate.rollout(id).ok()?);
        let nodes = view.progress.pools.iter().map(|pool| pool.nodes).sum();
        Some(RolloutBrief { id, change: view.change.to_string(), state: view.state, nodes })
    }

    fn apply_pool(&mut self, spec: &PoolSpec) -> Result<ItemOutcome, Refusal> {
        let (old, usual) = (self.gate.pool(&spec.name).ok().cloned(), Pool::new(spec.name.clone()));
        let is_by_hand = old.as_ref().is_none_or(|old| old.cluster.is_none());
        let request = PoolRequest {
            selector: spec.selector.clone().or(is_by_hand.then_some(usual.selector)),
            max_unavailable: spec.max_unavailable.or(is_by_hand.then_some(usual.max_unavailable)),
            max_failures: spec.max_failures.or(Some(usual.max_failures)),
            drain: Some(spec.drain),
            force: Some(spec.force),
            delete_emptydir_data: Some(spec.delete_emptydir_data),
            canaries: Some(spec.canaries),
            windows: Some(spec.windows.clone()),
            soak: Some(spec.soak),
            require_approval: Some(spec.require_approval),
        };
        let pool = self.put_pool(self.edited_pool(&spec.name, request)?)?.pool;
        Ok(outcome(
            Kind::Pool,
            spec.name.to_string(),
            old.as_ref().map(as_declared).as_ref(),
            &as_declared(&pool),
        ))
    }

    fn apply_config(&mut self, spec: &ConfigSpec, by: &str) -> Result<ItemOutcome, Refusal> {
        let ConfigSpec { name, cluster, pod_pids_limit, allow_high_limit, reboot, force, .. } = spec.clone();
        let pools = self.gate.resolve_pools(cluster.as_ref(), &spec.pools)?;
        let old = self.kubelet_configs.of(cluster.as_ref()).get(&name);
        let request = KubeletConfigRequest {
            verb: if old.is_some() { ConfigVerb::Edit } else { ConfigVerb::Create },
            cluster: cluster.clone(),
            name: Some(name.clone()),
            pod_pids_limit: Some(pod_pids_limit),
            allow_high_limit,
            pools: Some(pools.clone()),
            options: RolloutOptions { reboot, force, ..RolloutOptions::default() },
        };
        let new = KubeletConfig { cluster, name, pod_pids_limit, pools };
        let mut outcome = outcome(Kind::Kubeletconfig, config_name(spec), old, &new);
        let rival = self.pids_rival(&request)?;
        outcome.rollout = rival.and_then(|id| self.brief_of(id));
        match (outcome.effect, rival) {
            (Effect::Unchanged, _) => (),
            _ if self.undone_configs.get(&new.key()).is_some_and(|undone| undone.0 == new) => {
                outcome.effect = Effect::Undone;
                outcome
                    .warnings
                    .push("its rollout was undone; edit it, or try again with `sluice kubeletconfig`".into());
            }
            (_, Some(_)) => outcome.effect = Effect::Waiting,
            (_, None) => {
                let reply = self.change_kubelet_config(&request, by)?;
                outcome.rollout = reply.rollout.and_then(|started| self.brief_of(started.id));
                outcome.warnings = reply.plan.warnings;
            }
        }
        Ok(outcome)
    }

    /// Its record is written before its rollout, so one whose rollout was lost in a crash does not count.
    fn last_applied(&self, name: &RolloutName) -> Option<(&Applied, Option<&Rollout>)> {
        let applied = self.applied.get(name)?;
        let Some(id) = applied.rollout else { return Some((applied, None)) };
        let rollout = self.gate.rollout(id).ok().filter(|rollout| rollout.name.as_ref() == Some(name))?;
        Some((applied, Some(rollout)))
    }

    fn apply_rollout(
        &mut self,
        spec: &RolloutSpec,
        to_come: &BTreeSet<&RolloutName>,
        earlier: &[ItemOutcome],
        readings: &Readings,
        by: &str,
    ) -> Result<ItemOutcome, Refusal> {
        let (name, request) = (&spec.name, spec.request()?);
        let last = self.last_applied(name);
        let mut outcome = outcome(Kind::Rollout, name.to_string(), last.map(|(it, _)| &it.spec), spec);
        let mut follows = None;
        if let Some(after) = &spec.after {
            let is_waiting = earlier.iter().any(|it| {
                it.kind == Kind::Rollout && it.name == after.to_string() && it.effect == Effect::Waiting
            });
            let before = self.last_applied(after).filter(|_| !is_waiting);
            if to_come.contains(after) || (before.is_none() && !is_waiting) {
                let error =
                    format!("it comes after \"{after}\", which is neither listed before it nor applied");
                return Err(Refusal::invalid(error, "List that one first."));
            }
            let rollout = before.and_then(|(_, rollout)| rollout);
            if is_waiting || rollout.is_some_and(|it| it.end.is_none() || it.undo.is_some()) {
                let rollout = rollout.and_then(|it| self.brief_of(it.id));
                return Ok(ItemOutcome { effect: Effect::Waiting, rollout, ..outcome });
            }
            follows = before.map(|(applied, _)| applied.at);
        }
        if let Some((applied, rollout)) = last {
            if outcome.effect == Effect::Unchanged && applied.follows == follows {
                return Ok(ItemOutcome { rollout: rollout.and_then(|it| self.brief_of(it.id)), ..outcome });
            }
            if let Some(Rollout { id, end: None, .. }) = rollout {
                return Err(Refusal::conflict(
                    format!("it has been edited while it is still running as rollout {id}"),
                    format!("Let that end, or run `sluice rollout abort {id}`."),
                ));
            }
            outcome.effect = Effect::Changed;
            rollout.cloned().iter().for_each(|superseded| self.history.note(superseded));
        }

        let (first_write, origin) = (self.writes.len(), Origin { by, name: Some(name) });
        let (started, warnings) = match request {
            RolloutRequest::Mtu(request) => {
                self.set_mtu(&request, readings, origin).map(|it| (it.rollout, it.plan.warnings))?
            }
            RolloutRequest::Upgrade(request) => {
                let ChangeReply { plan, rollout } = self.upgrade(&request, origin)?;
                // A mistyped selector must not pass for a finished upgrade.
                if plan.nodes.is_empty() && !request.failed {
                    return Ok(ItemOutcome {
                        effect: Effect::Waiting,
                        warnings: vec!["its pools have no nodes".into()],
                        ..outcome
                    });
                }
                (rollout, plan.warnings)
            }
        };
        let applied = Applied { spec: spec.clone(), at: self.now, follows, rollout: started.map(|it| it.id) };
        self.writes.insert(first_write, Write::put(&applied));
        let rollout = applied.rollout.and_then(|id| self.brief_of(id));
        self.applied.insert(name.clone(), applied);
        Ok(ItemOutcome { rollout, warnings, ..outcome })
    }
}
