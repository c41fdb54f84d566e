//! Deletes the pools and kubelet configs that an applyset made and no longer lists.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use sluice_api::apply::{ApplyRequest, ConfigSpec, Effect, ItemOutcome, Kind};
use sluice_api::kinds::pids::request::{KubeletConfigRequest, RolloutOptions};
use sluice_api::name::PoolName;
use sluice_api::owner::{Item, Owner};
use sluice_api::refusal::Refusal;
use sluice_planners::PidsPlanner;

use super::{as_declared, qualified, within};
use crate::changes::Origin;
use crate::state::State;

fn deleted(kind: Kind, name: String, before: Value) -> ItemOutcome {
    let (effect, before) = (Effect::Deleted, Some(before));
    ItemOutcome { kind, name, effect, before, after: Value::Null, rollout: None, warnings: Vec::new() }
}

impl State {
    fn unlisted(&self, request: &ApplyRequest) -> Vec<Item> {
        if !request.prune {
            return Vec::new();
        }
        let pools = request.manifest.pools.iter().map(|it| Item::Pool(it.name.clone()));
        let listed: BTreeSet<Item> =
            pools.chain(request.manifest.kubeletconfigs.iter().map(ConfigSpec::item)).collect();
        let is_allowed =
            |item: &Item| request.prune_only.as_ref().is_none_or(|only| only.contains(&item.key()));
        let owner = Owner::Applyset(request.applyset.clone());
        self.items_of(&owner).filter(|it| !listed.contains(it) && is_allowed(it)).cloned().collect()
    }

    fn unlisted_pools(&self, request: &ApplyRequest) -> Vec<(PoolName, ItemOutcome)> {
        let pool = |item| {
            let Item::Pool(name) = item else { return None };
            let outcome = deleted(Kind::Pool, name.to_string(), as_declared(self.gate.pool(&name).ok()?));
            Some((name, outcome))
        };
        self.unlisted(request).into_iter().filter_map(pool).collect()
    }

    /// A config that an abort brings back has no owner, so the next apply does not override the abort.
    pub(super) fn prune_configs(
        &mut self,
        request: &ApplyRequest,
        origin: Origin,
    ) -> Result<Vec<ItemOutcome>, Refusal> {
        let mut outcomes = Vec::new();
        for item in self.unlisted(request) {
            let Item::Kubeletconfig(cluster, name) = item.clone() else { continue };
            let Some(old) = self.planners.pids.configs().of(cluster.as_ref()).get(&name) else { continue };
            let mut outcome = deleted(Kind::Kubeletconfig, qualified(cluster.as_ref(), &name), json!(old));
            let deletion = KubeletConfigRequest::deletion(cluster, name, RolloutOptions::default());
            if let Some(id) = self.planners.pids.blocking_rollout(&self.gate, &deletion)? {
                (outcome.effect, outcome.rollout) = (Effect::Waiting, self.rollout_brief(id));
            } else {
                let reply = self.change::<PidsPlanner>(&deletion, &(), origin);
                let reply = reply.map_err(within(outcome.kind, outcome.name.clone()))?;
                outcome.rollout = reply.rollout.and_then(|started| self.rollout_brief(started.id));
                outcome.warnings = reply.plan.warnings;
                self.set_owner(item, None);
            }
            outcomes.push(outcome);
        }
        Ok(outcomes)
    }

    /// Deletes the pools that nothing stands in the way of. `prune_pools` deals with the others.
    pub(super) fn prune_free_pools(&mut self, request: &ApplyRequest, owner: &Owner) -> Vec<ItemOutcome> {
        let mut pools = self.unlisted_pools(request);
        pools.retain(|(name, _)| self.gate.pool(name).is_ok_and(|it| !it.is_paused()));
        pools
            .into_iter()
            .filter_map(|(name, outcome)| self.delete_pool(&name, Some(owner)).ok().map(|_| outcome))
            .collect()
    }

    /// A pool waits for the end of its pause, for the rollouts that it is part of, and for the configs that have yet to let go of it.
    pub(super) fn prune_pools<'a>(
        &mut self,
        request: &ApplyRequest,
        owner: &Owner,
        earlier: impl Iterator<Item = &'a ItemOutcome> + Clone,
    ) -> Result<Vec<ItemOutcome>, Refusal> {
        let mut outcomes = Vec::new();
        for (name, mut outcome) in self.unlisted_pools(request) {
            let has_pool =
                |config: &Value| config["pools"].as_array().is_some_and(|all| all.contains(&json!(name)));
            let config = earlier.clone().find(|it| {
                it.effect == Effect::Waiting
                    && it.before.as_ref().is_some_and(has_pool)
                    && !has_pool(&it.after)
            });
            let own =
                self.gate.rollouts().find(|it| it.end.is_none() && it.pools.contains(&name)).map(|it| it.id);
            let is_paused = self.gate.pool(&name)?.is_paused();
            let has_new_limit = earlier.clone().any(|it| {
                it.before
                    .as_ref()
                    .is_some_and(|old| has_pool(old) && old["pod_pids_limit"] != it.after["pod_pids_limit"])
            });
            // A node in two pools takes no order, and would get a new limit from a catch-up, with no pacing.
            let shared = self.gate.nodes().find(|node| node.pools.len() > 1 && node.pools.contains(&name));
            if let Some(node) =
                shared.filter(|_| is_paused || has_new_limit || own.is_some() || config.is_some())
            {
                return Err(Refusal::conflict(
                    format!(
                        "pool \"{name}\" cannot be pruned yet, and another pool would select node {} too",
                        node.record.id
                    ),
                    "Rename a pool in an apply of its own, while it is neither paused nor in a rollout.",
                ));
            }
            match own.or(config.and_then(|it| Some(it.rollout.as_ref()?.id))) {
                Some(id) => (outcome.effect, outcome.rollout) = (Effect::Waiting, self.rollout_brief(id)),
                None if is_paused => {
                    outcome.effect = Effect::Waiting;
                    outcome.warnings.push("it is paused, and is pruned once it has been resumed".into());
                }
                None => {
                    drop(self.delete_pool(&name, Some(owner)).map_err(within(Kind::Pool, name.to_string()))?)
                }
            }
            outcomes.push(outcome);
        }
        Ok(outcomes)
    }
}
