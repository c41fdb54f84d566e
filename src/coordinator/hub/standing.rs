//! Carries out in the engine what needs no plan: an object's pause, and finding out how it stands.

use sluice_api::admin::RolloutView;
use sluice_api::apply::{Applied, PoolSpec};
use sluice_api::kinds::{Change, RolloutSpec};
use sluice_api::name::RolloutName;
use sluice_api::owner::{Item, Owner};
use sluice_api::pool::Pool;
use sluice_api::record::Write;
use sluice_api::refusal::Refusal;
use sluice_api::rollout::Rollout;
use sluice_gate::Event;

use super::resources::Spec;
use super::status::{ObjectState, Standing};
use crate::state::State;
use crate::state::audit::AuditEvent;

impl State {
    pub(super) fn item_of(&self, object: &str) -> Option<Item> {
        self.items_of(&Owner::Object(object.into())).next().cloned()
    }

    /// Finds the latest rollout of the object's item, or else the last that the object started.
    pub fn rollout_of(&self, object: &str) -> Option<&Rollout> {
        let mut all = self.gate.rollouts().rev();
        match self.item_of(object) {
            Some(Item::Rollout(name)) => self.last_applied(&name)?.1,
            Some(Item::Kubeletconfig(cluster, name)) => {
                all.find(|it| matches!(&it.change, Change::Pids(it) if it.cluster == cluster && it.config.as_ref() == Some(&name)))
            }
            _ => all.find(|it| it.started_by == object && it.name.is_none()),
        }
    }

    pub(super) fn open_rollout_of(&self, object: &str) -> Option<RolloutView> {
        self.rollout_of(object).filter(|it| it.end.is_none()).map(|it| self.gate.rollout_view(it))
    }

    /// Takes over what is already as the spec says, so that the object's pause and status cover its rollout.
    pub(super) fn adopt(&mut self, object: &str, spec: &Spec) {
        let item = match spec {
            Spec::Rollout(spec) if self.has_run(spec) => Item::Rollout(spec.name.clone()),
            Spec::Config(spec) if self.old_and_new_config(spec).is_ok_and(|(old, new)| old == Some(&new)) => {
                spec.item()
            }
            _ => return,
        };
        if self.owning_object(&item).is_none() {
            self.set_owner(item, Some(&Owner::Object(object.into())));
        }
    }

    /// Says whether the store has no rollout to show for a spec whose status says that it has ended. After a restore
    /// it has forgotten the run, and must not repeat it. A run that `came_to_its_end` is noted for those after it.
    pub(super) fn recall(&mut self, object: &str, spec: &Spec, came_to_its_end: bool) -> bool {
        let spec = match spec {
            Spec::Rollout(spec) => spec,
            Spec::Config(_) => return !came_to_its_end && self.standing_of(object, spec).is_none(),
            Spec::Pool(_) => return false,
        };
        if self.has_run(spec) {
            return self.rollout_of(object).is_none() && !self.is_overtaken(&spec.name);
        }
        let item = Item::Rollout(spec.name.clone());
        if came_to_its_end && self.owning_object(&item).is_none_or(|owner| owner == object) {
            // Each record keeps the time that it had, so none counts as a new run to those that come after it.
            let time_of = |name| self.applied.get(name).map(|it| it.at).unwrap_or_default();
            let applied = Applied {
                spec: *spec.clone(),
                at: time_of(&spec.name),
                follows: spec.after.as_ref().map(time_of),
                rollout: None,
            };
            self.writes.push(Write::put(&applied));
            self.applied.insert(spec.name.clone(), applied);
            self.set_owner(item, Some(&Owner::Object(object.into())));
        }
        true
    }

    /// This needs no valid spec, so that a mistake in the same edit cannot keep a pause from working.
    pub(super) fn pause_for_object(&mut self, object: &str, is_paused: bool) -> Result<(), Refusal> {
        let wanted = is_paused.then(|| object.to_owned());
        self.audited(object, AuditEvent::new(if is_paused { "pause" } else { "resume" }, object), |state| {
            if let Some(Item::Pool(name)) = state.item_of(object)
                && let Ok(old) = state.gate.pool(&name)
            {
                // An object that lost the pool left its pause behind as an ordinary one.
                let pause = old.pause.clone().filter(|pause| pause.by != object);
                return state.put_pool(Pool { paused_by_object: wanted, pause, ..old.clone() }).map(drop);
            }
            match state.rollout_of(object).filter(|it| it.end.is_none()) {
                Some(rollout) => state.decide(Event::PauseRollout(rollout.id, wanted)),
                None => Ok(()),
            }
        })
    }

    /// The spec and the pause change in one turn, so no order goes out between them.
    pub(super) fn reconcile_pool(
        &mut self,
        object: &str,
        spec: &PoolSpec,
        is_paused: bool,
    ) -> Result<Standing, Refusal> {
        let audit_event = AuditEvent::new("pool set", &spec.name).with(spec);
        let applied =
            self.audited(object, audit_event, |state| state.apply_pool(spec, &Owner::Object(object.into())));
        // A pause stays until the spec that lifts it is accepted.
        if is_paused || applied.is_ok() {
            self.pause_for_object(object, is_paused)?;
        }
        applied?;
        let view = self.pool_view(self.gate.pool(&spec.name)?);
        let message = match &view.pool.pause {
            Some(pause) => format!("it is paused by {}, until `sluice pool resume {}`", pause.by, spec.name),
            None if view.pool.paused_in_cluster => "its MachineConfigPool is paused".into(),
            None => String::new(),
        };
        let state = if view.paused { ObjectState::Paused } else { ObjectState::Complete };
        Ok(Standing { is_accepted: true, size: Some(view.nodes), ..Standing::new(state, message) })
    }

    /// Says whether the rollout of this name has yet to run again, after a new run of the one that it comes after.
    fn is_overtaken(&self, name: &RolloutName) -> bool {
        let Some((applied, _)) = self.last_applied(name) else { return false };
        let before = applied.spec.after.as_ref().and_then(|after| self.last_applied(after));
        before.is_some_and(|(before, _)| applied.follows != Some(before.at))
    }

    /// Finds a rollout that this one comes after, directly or not, and that has yet to start.
    pub(super) fn unstarted_predecessor(&self, spec: &RolloutSpec) -> Option<RolloutName> {
        let first = spec.after.as_ref()?;
        let chain = std::iter::successors(Some(first), |name| self.applied.get(*name)?.spec.after.as_ref());
        let overtaken = || chain.take(self.applied.len()).find(|name| self.is_overtaken(name));
        self.last_applied(first).is_none().then_some(first).or_else(overtaken).cloned()
    }

    fn has_run(&self, spec: &RolloutSpec) -> bool {
        self.last_applied(&spec.name).is_some_and(|(applied, _)| applied.spec == *spec)
    }

    /// Returns `None` if the spec has yet to be applied.
    pub(super) fn standing_of(&self, object: &str, spec: &Spec) -> Option<Standing> {
        self.item_of(object)?;
        let rollout = self.rollout_of(object);
        let rollout = match spec {
            Spec::Rollout(spec) if self.has_run(spec) && !self.is_overtaken(&spec.name) => rollout,
            Spec::Config(spec) => {
                let (old, new) = self.old_and_new_config(spec).ok()?;
                let is_for_it = |it: &&Rollout| matches!(&it.change, Change::Pids(it) if it.limit == Some(new.pod_pids_limit));
                match old == Some(&new) {
                    true => rollout.filter(|it| it.end.is_none() || (it.undo.is_none() && is_for_it(it))),
                    false if self.planners.pids.was_undone(&new) && rollout.is_some() => rollout,
                    false => return None,
                }
            }
            Spec::Pool(_) | Spec::Rollout(_) => return None,
        };
        Some(Standing::accepted(
            rollout.map(|it| self.gate.rollout_view(it)),
            rollout.is_some_and(Rollout::is_paused),
        ))
    }
}
