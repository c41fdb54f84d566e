//! Winds up what a deleted object owned. Nothing here reverts a node or starts a disruptive step.

use anyhow::Result;
use kube::api::DynamicObject;
use sluice_api::apply::Applied;
use sluice_api::kinds::Change;
use sluice_api::kinds::pids::request::{KubeletConfigRequest, RolloutOptions};
use sluice_api::name::{PoolName, RolloutName};
use sluice_api::owner::{Item, Owner};
use sluice_api::pool::{Pause, Pool};
use sluice_api::record::Write;
use sluice_api::refusal::Refusal;
use sluice_api::rollout::Rollout;
use sluice_gate::Event;
use sluice_planners::PidsPlanner;

use super::Reconciler;
use super::resources::is_set;
use super::status::{ObjectState, Standing};
use crate::http::extract::Body;
use crate::http::starts;
use crate::state::State;
use crate::state::audit::AuditEvent;

impl Reconciler {
    /// Returns `None` once the object may go. An error that holds a refusal says what it waits for.
    pub(super) async fn delete(&self, object: &DynamicObject) -> Result<Option<Standing>> {
        let is_paused = is_set(object, "paused");
        let wind_up = self.call(object, move |state, name| {
            // Only the active coordinator may let the object go.
            state.must_fence = true;
            state.audited(name, AuditEvent::new("delete", name), |state| state.wind_up(name, is_paused))
        });
        if let Some(Item::Kubeletconfig(cluster, name)) = wind_up.await? {
            let options = RolloutOptions { force: is_set(object, "force"), ..RolloutOptions::default() };
            let request = KubeletConfigRequest::deletion(cluster, name, options);
            drop(
                starts::change::<PidsPlanner>(self.user(object), Body(request))
                    .await
                    .map_err(|error| error.0)?,
            );
            // If someone aborts the deletion, the config comes back with no owner, and is not deleted again.
            self.call(object, |state, name| state.release(name)).await?;
        }
        let open = self.call(object, |state, name| Ok(state.open_rollout_of(name))).await?;
        Ok(open
            .map(|view| Standing { state: ObjectState::Deleting, ..Standing::accepted(Some(view), false) }))
    }
}

impl State {
    /// Does what can be done now. It returns a kubelet config that is ready to be deleted, which takes a plan.
    fn wind_up(&mut self, object: &str, is_paused: bool) -> Result<Option<Item>, Refusal> {
        if let Some(rollout) = self.rollout_of(object).filter(|it| it.end.is_none()).cloned() {
            self.end_rollout(object, &rollout, is_paused)?;
            if self.rollout_of(object).is_some_and(|it| it.end.is_none()) {
                return Ok(None);
            }
        }
        if let Some(Item::Kubeletconfig(cluster, name)) = self.item_of(object) {
            self.writes.extend(self.planners.pids.forget_undone(cluster.as_ref(), &name));
        }
        match self.item_of(object).filter(|item| self.exists(item)) {
            Some(Item::Kubeletconfig(..)) if is_paused => return Err(held_by_pause()),
            Some(config @ Item::Kubeletconfig(..)) => return Ok(Some(config)),
            Some(Item::Pool(name)) => self.delete_pool_of(object, &name, is_paused)?,
            Some(Item::Rollout(name)) => self.forget_applied(&name),
            Some(Item::Mtu(_)) | None => (),
        }
        self.release(object).map(|()| None)
    }

    fn end_rollout(&mut self, object: &str, rollout: &Rollout, is_paused: bool) -> Result<(), Refusal> {
        let id = rollout.id;
        let abort = Event::Abort { rollout: id, by: format!("the deletion of {object}"), now: false };
        match &rollout.change {
            _ if rollout.undo.is_some() => Ok(()),
            // Stopping would leave the config in force, and catch-ups would spread it with no pacing.
            Change::Pids(change) if change.limit.is_some() && !is_paused => self.decide(abort),
            Change::Pids(_) => self.decide(Event::PauseRollout(id, is_paused.then(|| object.into()))),
            Change::Mtu(_) if self.gate.is_abort_harmless(rollout) => self.decide(abort),
            // The gate stops only what is safe to leave half way. Anything else runs on to its end.
            Change::Mtu(_) | Change::AgentUpdate(_) | Change::Unknown(_) | Change::Upgrade(_) => {
                let can_stop = matches!(rollout.change, Change::Upgrade(_));
                self.decide(Event::PauseRollout(id, (can_stop || is_paused).then(|| object.into())))?;
                self.decide(Event::Stop(id, format!("{object} was deleted")))
            }
        }
    }

    /// A pool that the object did not make with its selector stays, with its last settings.
    fn delete_pool_of(&mut self, object: &str, name: &PoolName, is_paused: bool) -> Result<(), Refusal> {
        if self.gate.pool(name)?.selector.is_empty() {
            return Ok(());
        }
        self.pause_for_object(object, is_paused)?;
        if self.gate.pool(name)?.is_paused() {
            return Err(Refusal::conflict(
                "the pool is paused, and its nodes would no longer be",
                "Lift the pause.",
            ));
        }
        self.delete_pool(name, Some(&Owner::Object(object.into()))).map(drop)
    }

    /// An object of the same name then runs afresh.
    fn forget_applied(&mut self, name: &RolloutName) {
        self.applied.remove(name);
        self.writes.push(Write::delete::<Applied>(name));
    }

    /// Gives the object's item back to the CLI. Its pause lives on as a pause of pools, which `pool resume` lifts.
    pub(super) fn release(&mut self, object: &str) -> Result<(), Refusal> {
        let Some(item) = self.item_of(object) else { return Ok(()) };
        let paused = self.rollout_of(object).filter(|it| it.end.is_none() && it.is_paused()).cloned();
        let is_held = |pool: &&Pool| {
            pool.paused_by_object.as_deref() == Some(object)
                || paused.iter().any(|it| it.pools.contains(&pool.name))
        };
        let pause = Pause { by: object.into(), reason: Some("it had spec.paused set".into()), at: self.now };
        for mut pool in Vec::from_iter(self.gate.pools().filter(is_held).cloned()) {
            pool.paused_by_object.take_if(|by| by == object);
            pool.pause.get_or_insert(pause.clone());
            self.put_pool(pool)?;
        }
        paused.iter().try_for_each(|it| self.decide(Event::PauseRollout(it.id, None)))?;
        self.set_owner(item, None);
        Ok(())
    }
}

fn held_by_pause() -> Refusal {
    Refusal::conflict("spec.paused keeps the limit from being taken off", "Set it to false.")
}
