//! Brings pools, kubelet configs and rollouts to what a file says.

mod prune;
mod reports;

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::{Value, json};
use sluice_api::admin::PoolRequest;
use sluice_api::apply::{
    Applied, ApplyRequest, ConfigSpec, Effect, ItemOutcome, Kind, Manifest, PoolSpec, RolloutBrief, VERSION,
};
use sluice_api::kinds::RolloutSpec;
use sluice_api::kinds::pids::KubeletConfig;
use sluice_api::kinds::pids::request::ConfigVerb;
use sluice_api::name::{ClusterName, ConfigName, RolloutId, RolloutName};
use sluice_api::owner::{Item, Owner};
use sluice_api::pool::Pool;
use sluice_api::record::Write;
use sluice_api::refusal::Refusal;
use sluice_api::rollout::Rollout;
use sluice_planners::{FileReadings, PidsPlanner, Registered, RequestVisitor};

use crate::changes::Origin;
use crate::state::State;

fn outcome<T: Serialize>(kind: Kind, name: String, before: Option<&T>, after: &T) -> ItemOutcome {
    let (before, after) = (before.map(|it| json!(it)), json!(after));
    let effect = match &before {
        None => Effect::Created,
        Some(before) if *before == after => Effect::Unchanged,
        Some(_) => Effect::Changed,
    };
    ItemOutcome { kind, name, effect, before, after, rollout: None, warnings: Vec::new() }
}

/// Gives the fields of a pool that a file can set.
fn as_declared(pool: &Pool) -> Value {
    let mut fields = json!(pool);
    if let Some(fields) = fields.as_object_mut() {
        fields.retain(|key, _| {
            !["pause", "cluster", "paused_in_cluster", "paused_by_object"].contains(&key.as_str())
        });
    }
    fields
}

fn qualified(cluster: Option<&ClusterName>, name: &ConfigName) -> String {
    cluster.map_or(name.to_string(), |cluster| format!("{cluster}/{name}"))
}

fn config_name(spec: &ConfigSpec) -> String {
    qualified(spec.cluster.as_ref(), &spec.name)
}

fn within(kind: Kind, name: String) -> impl Fn(Refusal) -> Refusal {
    move |it| Refusal { error: format!("{kind} \"{name}\": {}", it.error), ..it }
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

struct StartFromFile<'a> {
    state: &'a mut State,
    origin: Origin<'a>,
}

impl RequestVisitor for StartFromFile<'_> {
    /// The output is the rollout, if one was needed, and the warnings. A request that matches no node has neither.
    type Output = Result<Option<(Option<RolloutId>, Vec<String>)>, Refusal>;

    fn visit<P: Registered>(self, request: &P::Request, readings: &P::Readings) -> Self::Output {
        let planned = self.state.plan::<P>(request, readings, self.origin)?;
        if planned.lacks_nodes {
            return Ok(None);
        }
        let mut reply = self.state.start(planned)?;
        Ok(Some((reply.rollout.map(|it| it.id), std::mem::take(P::warnings(&mut reply.plan)))))
    }
}

impl State {
    /// A refusal may come after some items have been applied, so this is tried on a copy of the state first.
    pub fn apply(
        &mut self,
        request: &ApplyRequest,
        owner: &Owner,
        readings: &FileReadings,
        by: &str,
    ) -> Result<Vec<ItemOutcome>, Refusal> {
        let (manifest, origin) = (&request.manifest, Origin { by, name: None, owner: Some(owner) });
        check(manifest)?;
        let mut outcomes = Vec::new();
        for spec in &manifest.pools {
            outcomes.push(self.apply_pool(spec, owner).map_err(within(Kind::Pool, spec.name.to_string()))?);
        }
        // What is pruned goes as early as it can, since what takes its place may cover the same nodes.
        let mut pruned = self.prune_configs(request, origin)?;
        pruned.extend(self.prune_free_pools(request, owner));
        for spec in &manifest.kubeletconfigs {
            outcomes.push(
                self.apply_config(spec, origin).map_err(within(Kind::Kubeletconfig, config_name(spec)))?,
            );
        }
        pruned.extend(self.prune_pools(request, owner, outcomes.iter().chain(&pruned))?);
        let mut to_come: BTreeSet<&RolloutName> = manifest.rollouts.iter().map(|spec| &spec.name).collect();
        for spec in &manifest.rollouts {
            let outcome = self.apply_rollout(spec, &to_come, &outcomes, readings, origin);
            outcomes.push(outcome.map_err(within(Kind::Rollout, spec.name.to_string()))?);
            to_come.remove(&spec.name);
        }
        outcomes.extend(pruned);
        Ok(outcomes)
    }

    fn rollout_brief(&self, id: RolloutId) -> Option<RolloutBrief> {
        let view = self.gate.rollout_view(self.gate.rollout(id).ok()?);
        let nodes = view.progress.pools.iter().map(|pool| pool.nodes).sum();
        Some(RolloutBrief { id, change: view.change.to_string(), state: view.state, nodes })
    }

    pub fn apply_pool(&mut self, spec: &PoolSpec, owner: &Owner) -> Result<ItemOutcome, Refusal> {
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
        let pool = self.set_pool(&spec.name, request, Some(owner))?.pool;
        Ok(outcome(
            Kind::Pool,
            spec.name.to_string(),
            old.as_ref().map(as_declared).as_ref(),
            &as_declared(&pool),
        ))
    }

    /// Gives the config of the spec's name, and what the spec would make it.
    pub fn old_and_new_config(
        &self,
        spec: &ConfigSpec,
    ) -> Result<(Option<&KubeletConfig>, KubeletConfig), Refusal> {
        let ConfigSpec { name, cluster, pod_pids_limit, .. } = spec.clone();
        let pools = self.gate.resolve_pools(cluster.as_ref(), &spec.pools)?;
        let old = self.planners.pids.configs().of(cluster.as_ref()).get(&name);
        Ok((old, KubeletConfig { cluster, name, pod_pids_limit, pools }))
    }

    fn apply_config(&mut self, spec: &ConfigSpec, origin: Origin) -> Result<ItemOutcome, Refusal> {
        self.check_owner(&spec.item(), origin.owner)?;
        let (old, new) = self.old_and_new_config(spec)?;
        let request = spec.request(if old.is_some() { ConfigVerb::Edit } else { ConfigVerb::Create });
        let mut outcome = outcome(Kind::Kubeletconfig, config_name(spec), old, &new);
        let blocking = self.planners.pids.blocking_rollout(&self.gate, &request)?;
        outcome.rollout = blocking.and_then(|id| self.rollout_brief(id));
        match (outcome.effect, blocking) {
            (Effect::Unchanged, _) => (),
            _ if self.planners.pids.was_undone(&new) => {
                outcome.effect = Effect::Undone;
                outcome
                    .warnings
                    .push("its rollout was undone; edit it, or try again with `sluice kubeletconfig`".into());
            }
            (_, Some(_)) => outcome.effect = Effect::Waiting,
            (_, None) => {
                let reply = self.change::<PidsPlanner>(&request, &(), origin)?;
                outcome.rollout = reply.rollout.and_then(|started| self.rollout_brief(started.id));
                outcome.warnings = reply.plan.warnings;
            }
        }
        if outcome.effect != Effect::Waiting {
            self.note_editor(spec.item(), origin.owner, false);
        }
        Ok(outcome)
    }

    /// An `Applied` record is written before its rollout, so one whose rollout was lost in a crash does not count.
    pub fn last_applied(&self, name: &RolloutName) -> Option<(&Applied, Option<&Rollout>)> {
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
        readings: &FileReadings,
        origin: Origin,
    ) -> Result<ItemOutcome, Refusal> {
        let (name, request, item) = (&spec.name, spec.request()?, Item::Rollout(spec.name.clone()));
        self.check_owner(&item, origin.owner)?;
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
                let rollout = rollout.and_then(|it| self.rollout_brief(it.id));
                return Ok(ItemOutcome { effect: Effect::Waiting, rollout, ..outcome });
            }
            follows = before.map(|(applied, _)| applied.at);
        }
        if let Some((applied, rollout)) = last {
            if outcome.effect == Effect::Unchanged && applied.follows == follows {
                let rollout = rollout.and_then(|it| self.rollout_brief(it.id));
                self.note_editor(item, origin.owner, false);
                return Ok(ItemOutcome { rollout, ..outcome });
            }
            if let Some(Rollout { id, end: None, .. }) = rollout {
                return Err(Refusal::conflict(
                    format!("it has been edited while it is still running as rollout {id}"),
                    format!("Let that end, or run `sluice rollout abort {id}`."),
                ));
            }
            outcome.effect = Effect::Changed;
        }

        let (first_write, origin) = (self.writes.len(), Origin { name: Some(name), ..origin });
        let Some((started, warnings)) = readings.visit(&request, StartFromFile { state: self, origin })?
        else {
            let warnings = vec!["its pools have no nodes".into()];
            return Ok(ItemOutcome { effect: Effect::Waiting, warnings, ..outcome });
        };
        let applied = Applied { spec: spec.clone(), at: self.now, follows, rollout: started };
        self.writes.insert(first_write, Write::put(&applied));
        let rollout = applied.rollout.and_then(|id| self.rollout_brief(id));
        self.applied.insert(name.clone(), applied);
        self.note_editor(item, origin.owner, false);
        Ok(ItemOutcome { rollout, warnings, ..outcome })
    }
}
