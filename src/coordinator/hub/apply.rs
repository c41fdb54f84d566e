//! Brings the coordinator to an object's spec, through the same apply that files take.

use std::collections::BTreeMap;

use anyhow::Result;
use axum::Json;
use kube::ResourceExt;
use kube::api::{DynamicObject, ListParams};
use sluice_api::apply::{ApplyRequest, Effect, ItemOutcome, Manifest};
use sluice_api::name::PoolName;

use super::Reconciler;
use super::resources::{Kind, Spec, is_set};
use super::status::{ObjectState, ObjectStatus, Standing};
use crate::http::extract::Body;
use crate::http::starts;

fn is_accepted(object: &DynamicObject) -> bool {
    let status = ObjectStatus::of(object);
    status.describes(object) && status.is_accepted()
}

impl Reconciler {
    /// Returns `None` if the status is to stay as it is. An error that holds a refusal belongs in the status.
    pub(super) async fn apply(&self, object: &DynamicObject) -> Result<Option<Standing>> {
        let (spec, is_paused) = (self.kind.spec(object), is_set(object, "paused"));
        let (old, is_pool, asked) = (ObjectStatus::of(object), self.kind == Kind::Pool, spec.clone());
        let look = self.call(object, move |state, name| match &asked {
            Ok(Spec::Pool(pool)) => state.reconcile_pool(name, pool, is_paused).map(Some),
            Err(_) if is_pool && !is_paused => Ok(None),
            Err(_) => state.pause_for_object(name, is_paused).map(|()| None),
            Ok(spec) => {
                state.adopt(name, spec);
                state.pause_for_object(name, is_paused)?;
                let has_ended = old.state.has_ended() && old.spec_hash == Some(spec.hash());
                let came_to_its_end = matches!(old.state, ObjectState::Complete | ObjectState::Failed);
                Ok(match has_ended && state.recall(name, spec, came_to_its_end) {
                    true => Some(Standing {
                        is_accepted: came_to_its_end,
                        ..Standing::new(old.state, old.message)
                    }),
                    false => state.standing_of(name, spec),
                })
            }
        });
        if let Some(standing) = look.await? {
            return Ok(Some(standing));
        }
        let spec = spec?;
        let mut manifest = Manifest::default();
        match spec.clone() {
            Spec::Pool(pool) => manifest.pools.push(pool),
            Spec::Config(config) => manifest.kubeletconfigs.push(config),
            Spec::Rollout(rollout) => {
                rollout.request()?;
                manifest.rollouts.push(*rollout.clone());
                let look = self.call(object, move |state, _| Ok(state.unstarted_predecessor(&rollout)));
                if let Some(name) = look.await?.filter(|_| !is_paused) {
                    return Ok(Some(Standing::new(
                        ObjectState::Waiting,
                        format!("\"{name}\" has yet to start"),
                    )));
                }
            }
        }
        if is_paused {
            return Ok(Some(Standing::new(ObjectState::Paused, "spec.paused keeps this spec from starting")));
        }
        if let Some(other) = self.unaccepted_prerequisite(object, &spec).await? {
            return Ok(Some(Standing::new(ObjectState::Waiting, format!("{other} has yet to be accepted"))));
        }
        let live = self.api(self.kind).get(&object.name_any()).await?;
        // A watch that has been cut off must not start what has since been paused, edited or deleted.
        if (&live.metadata.uid, live.metadata.generation)
            != (&object.metadata.uid, object.metadata.generation)
        {
            return Ok(None);
        }

        let request = ApplyRequest { manifest, ..ApplyRequest::default() };
        let Json(outcomes) =
            starts::apply(self.user(object), Body(request)).await.map_err(|error| error.0)?;
        let Some(ItemOutcome { effect, rollout, warnings, .. }) = outcomes.into_iter().next() else {
            return Ok(None);
        };
        Ok(match (effect, rollout) {
            (Effect::Waiting, Some(other)) => {
                let (id, state) = (other.id, other.state.in_words());
                Some(Standing::new(
                    ObjectState::Waiting,
                    format!("rollout {id} ({}) comes first, and is {state}", other.change),
                ))
            }
            (Effect::Waiting, None) => Some(Standing::new(ObjectState::Waiting, warnings.join("; "))),
            (Effect::Undone, _) => {
                Some(Standing::new(ObjectState::Aborted, "its rollout was undone; edit it to try again"))
            }
            _ => {
                let standing =
                    self.call(object, move |state, name| Ok(state.standing_of(name, &spec))).await?;
                standing.map(|it| Standing { warnings: Some(warnings), ..it })
            }
        })
    }

    /// One commit edits many objects, which are reconciled side by side. As in a file, a change must not start under
    /// its pools' old rules, nor after the old run of a rollout that has been edited too.
    async fn unaccepted_prerequisite(&self, object: &DynamicObject, spec: &Spec) -> Result<Option<String>> {
        let (pools, cluster, mut after) = match spec {
            Spec::Pool(_) => return Ok(None),
            Spec::Config(config) => (&config.pools, config.cluster.as_ref(), None),
            Spec::Rollout(it) => (
                &it.pools,
                it.mtu.as_ref().and_then(|mtu| mtu.cluster.as_ref()),
                it.after.as_ref().map(ToString::to_string),
            ),
        };
        let may_take_part = |pool: &DynamicObject| {
            let name = pool.data["spec"]["name"].as_str().map_or(pool.name_any(), Into::into);
            let is_elsewhere =
                name.split_once('/').zip(cluster).is_some_and(|((own, _), it)| own != it.to_string());
            let is_named = |name: PoolName| pools.iter().any(|given| name.answers_to(given));
            !is_elsewhere && (pools.is_empty() || name.parse().is_ok_and(is_named))
        };
        for pool in self.api(Kind::Pool).list(&ListParams::default()).await? {
            if pool.metadata.deletion_timestamp.is_none() && !is_accepted(&pool) && may_take_part(&pool) {
                return Ok(Some(Kind::Pool.qualify(&pool.name_any())));
            }
        }
        let mut rollouts = BTreeMap::new();
        for kind in [Kind::MtuChange, Kind::ImageUpgrade].into_iter().filter(|_| after.is_some()) {
            let all = self.api(kind).list(&ListParams::default()).await?;
            rollouts.extend(
                all.into_iter().filter(|it| it.uid() != object.uid()).map(|it| (it.name_any(), (kind, it))),
            );
        }
        while let Some((name, (kind, earlier))) = after.and_then(|name| rollouts.remove_entry(&name)) {
            if !is_accepted(&earlier) {
                return Ok(Some(kind.qualify(&name)));
            }
            after = earlier.data["spec"]["after"].as_str().map(Into::into);
        }
        Ok(None)
    }
}
