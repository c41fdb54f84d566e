//! Turns how an object stands in the coordinator into its status and conditions.

use std::time::Duration;

use jiff::Timestamp;
use kube::api::DynamicObject;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sluice_api::admin::{RolloutState, RolloutView, Wait};
use sluice_api::refusal::{Refusal, SHOWN};

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum ObjectState {
    #[default]
    Waiting,
    Refused,
    Paused,
    Running,
    Halted,
    Undoing,
    Complete,
    Failed,
    RolledBack,
    Aborted,
    Deleting,
}

impl ObjectState {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Complete | Self::Failed | Self::RolledBack | Self::Aborted)
    }
}

/// A standing is what one reconciliation has found.
#[derive(Default)]
pub struct Standing {
    pub state: ObjectState,
    /// The coordinator holds the object's present spec.
    pub is_accepted: bool,
    pub message: String,
    pub rollout: Option<RolloutView>,
    /// Only a pool has a size.
    pub size: Option<usize>,
    /// Only a reconciliation that applies the spec has warnings. Later ones keep them.
    pub warnings: Option<Vec<String>>,
}

impl Standing {
    pub fn new(state: ObjectState, message: impl Into<String>) -> Self {
        Self { state, message: message.into(), ..Self::default() }
    }

    pub fn refused(state: ObjectState, refusal: &Refusal) -> Self {
        Self::new(state, format!("{}. {}", refusal.error, refusal.hint))
    }

    pub fn accepted(rollout: Option<RolloutView>, is_paused: bool) -> Self {
        let Some(view) = &rollout else {
            return Self { is_accepted: true, ..Self::new(ObjectState::Complete, "no node had to change") };
        };
        let state = match view.state {
            RolloutState::Running if is_paused => ObjectState::Paused,
            RolloutState::Running => ObjectState::Running,
            RolloutState::Halted => ObjectState::Halted,
            RolloutState::Undoing => ObjectState::Undoing,
            RolloutState::Succeeded => ObjectState::Complete,
            RolloutState::Failed => ObjectState::Failed,
            RolloutState::RolledBack => ObjectState::RolledBack,
            RolloutState::Aborted => ObjectState::Aborted,
        };
        let failure = view.progress.failures.first().filter(|_| state != ObjectState::Running);
        let message = (failure.map(|it| format!("{}: {}", it.node, it.reason)))
            .or(view.waiting_for.first().map(|wait| wait.reason.clone()))
            .or(view.undo.as_ref().map(|undo| undo.reason.clone()));
        Self { is_accepted: true, rollout, ..Self::new(state, message.unwrap_or_default()) }
    }
}

/// What the coordinator has made of the spec
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ObjectStatus {
    /// The generation of the spec that this status describes
    pub observed_generation: Option<i64>,
    /// A hash of that spec less `paused`, by which a restored coordinator knows what has run
    pub spec_hash: Option<String>,
    /// How the object stands, in one word
    pub state: ObjectState,
    /// What it waits for, or why it has stopped
    pub message: String,
    /// How many of the rollout's nodes have finished, or how many nodes the pool has
    pub nodes: Option<String>,
    /// The rollout's id, for `sluice rollout show`
    pub rollout: Option<i64>,
    /// The earliest phase that a node has yet to finish
    pub phase: Option<String>,
    /// What the rollout waits for, each with the command that would move it on
    pub waiting_for: Vec<Wait>,
    /// What the plan warned of
    pub warnings: Vec<String>,
    /// Accepted, Progressing, Complete and Degraded
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    r#type: String,
    status: String,
    reason: String,
    message: String,
    observed_generation: Option<i64>,
    #[schemars(with = "String", extend("format" = "date-time"))]
    last_transition_time: Timestamp,
}

const ACCEPTED: &str = "Accepted";

impl ObjectStatus {
    pub fn of(object: &DynamicObject) -> Self {
        Self::deserialize(&object.data["status"]).unwrap_or_default()
    }

    pub fn describes(&self, object: &DynamicObject) -> bool {
        self.observed_generation == object.metadata.generation
    }

    fn condition(&self, name: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.r#type == name)
    }

    pub fn is_accepted(&self) -> bool {
        self.condition(ACCEPTED).is_some_and(|condition| condition.status == "True")
    }

    pub fn after(
        &self,
        standing: Standing,
        object: &DynamicObject,
        spec_hash: Option<String>,
        now: Timestamp,
    ) -> Self {
        use ObjectState::*;
        let Standing { state, is_accepted, message, rollout, size, warnings } = standing;
        let observed_generation = object.metadata.generation;
        let condition = |(name, holds): (&str, bool)| {
            let status = if holds { "True" } else { "False" };
            let unchanged = self.condition(name).filter(|old| old.status == status);
            let now = Timestamp::from_second(now.as_second()).unwrap_or(now);
            Condition {
                r#type: name.into(),
                status: status.into(),
                reason: format!("{state:?}"),
                message: message.clone(),
                observed_generation,
                last_transition_time: unchanged.map_or(now, |old| old.last_transition_time),
            }
        };
        let conditions = [
            (ACCEPTED, is_accepted),
            ("Progressing", matches!(state, Waiting | Running | Undoing | Deleting)),
            ("Complete", state == Complete || (state == Paused && size.is_some())),
            ("Degraded", matches!(state, Refused | Halted | Undoing | Failed | RolledBack | Aborted)),
        ];
        let finished = |RolloutView { progress, .. }: &RolloutView| {
            let finished: usize = progress.pools.iter().filter_map(|pool| pool.finished.last()).sum();
            format!("{finished}/{}", progress.pools.iter().map(|pool| pool.nodes).sum::<usize>())
        };
        Self {
            observed_generation,
            spec_hash,
            state,
            conditions: conditions.map(condition).into(),
            message,
            nodes: rollout.as_ref().map(finished).or(size.map(|size| size.to_string())),
            rollout: rollout.as_ref().map(|it| it.id.cast_signed()),
            phase: rollout.as_ref().and_then(|it| it.phase.clone()),
            waiting_for: rollout.into_iter().flat_map(|it| it.waiting_for).take(4 * SHOWN).collect(),
            warnings: warnings
                .unwrap_or_else(|| if is_accepted { self.warnings.clone() } else { Vec::new() }),
        }
    }

    /// A spec that is not accepted is tried less and less often, since each try asks its nodes for a report.
    pub fn next_look(&self, now: Timestamp) -> Duration {
        let since = self.condition(ACCEPTED).map(|it| now.duration_since(it.last_transition_time));
        let pause = since.and_then(|it| Duration::try_from(it / 4).ok()).unwrap_or_default();
        match self.state {
            ObjectState::Refused => pause.clamp(Duration::from_secs(1), Duration::from_mins(5)),
            ObjectState::Waiting => pause.clamp(Duration::from_secs(1), Duration::from_secs(30)),
            state if state.has_ended() || state == ObjectState::Paused && self.rollout.is_none() => {
                Duration::from_secs(30)
            }
            _ => Duration::from_secs(1),
        }
    }
}
