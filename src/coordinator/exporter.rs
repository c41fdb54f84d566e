//! Answers Prometheus scrapes. No label names a node, a cluster or a rollout, so the number of series does not grow
//! with the fleet.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use sluice_api::admin::{PoolView, RolloutState};
use sluice_api::node::{NodeRecord, Presence, RunState};
use sluice_api::refusal::Refusal;
use tokio::sync::watch;

use crate::engine::{Engine, unavailable};
use crate::metrics::{Labelled, Metrics};
use crate::state::State;

/// An engine that is waiting for its store must not keep a scrape from saying so.
const ENGINE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Exporter {
    pub metrics: Arc<Metrics>,
    /// A standby has no engine.
    engine: watch::Sender<Option<Engine>>,
}

impl Exporter {
    pub fn set_engine(&self, engine: Option<Engine>) {
        self.engine.send_replace(engine);
    }

    pub async fn encode(&self) -> Result<String, Refusal> {
        let engine = self.engine.borrow().clone();
        let ask = async { engine?.call(|state| Ok(gauges(state))).await.ok() };
        let fleet = tokio::time::timeout(ENGINE_TIMEOUT, ask).await.ok().flatten();
        self.encode_with(fleet)
    }

    fn encode_with(&self, fleet: Option<Registry>) -> Result<String, Refusal> {
        let active = ConstGauge::new(i64::from(fleet.is_some()));
        let mut registry = fleet.unwrap_or_else(|| Registry::with_prefix("sluice"));
        registry.register(
            "coordinator_active",
            "Whether this coordinator is the active one, and answers",
            active,
        );
        self.metrics.register(&mut registry);
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).map_err(unavailable)?;
        Ok(text)
    }
}

fn gauges(state: &State) -> Registry {
    let (gate, mut registry) = (&state.gate, Registry::with_prefix("sluice"));
    let mut count = |name, help, value: usize| registry.register(name, help, ConstGauge::new(value as f64));
    let has_failed =
        |record: &NodeRecord| record.runs.values().any(|it| matches!(it.state, RunState::Failed(_)));
    count(
        "nodes_failed",
        "Nodes that have failed in an open rollout",
        gate.nodes().filter(|it| has_failed(&it.record)).count(),
    );
    state.planners.gauges(gate).for_each(|gauge| count(gauge.name, gauge.help, gauge.value));
    count("nodes_unconfirmed", "Nodes not heard from since a restore", gate.unconfirmed().len());
    count(
        "nodes_pending",
        "Requests to enrol that wait for approval",
        state.trust.pending(state.now).count(),
    );
    count(
        "steps_in_flight",
        "Nodes that have an order",
        gate.nodes().filter(|it| it.record.order.is_some()).count(),
    );
    count("agent_connections", "Agents that keep a connection", state.sessions.connected.len());
    count("agent_connections_limit", "Agents that may keep a connection", state.config.max_connections);
    let is_unreadable = |name: &&_| gate.cluster_status(name).is_some_and(|status| status.problem.is_some());
    count(
        "clusters_unreadable",
        "Added clusters whose API cannot be read",
        state.clusters.records.keys().filter(is_unreadable).count(),
    );

    let mut family = |name, help, label, values: Vec<(String, usize)>| {
        let family = Labelled::<Gauge<f64, AtomicU64>, 1>::default();
        for (key, value) in values {
            family.get_or_create(&[(label, key)]).set(value as f64);
        }
        registry.register(name, help, family);
    };
    let presences =
        [("online", Presence::Online), ("offline", Presence::Offline), ("unknown", Presence::Unknown)];
    let nodes =
        presences.map(|(name, it)| (name.into(), gate.nodes().filter(|node| node.presence == it).count()));
    family("nodes", "Enrolled nodes that are online, offline or unknown", "state", nodes.into());
    let open: Vec<RolloutState> =
        gate.rollouts().filter(|it| it.end.is_none()).map(|it| gate.state_of(it)).collect();
    let states = [RolloutState::Running, RolloutState::Halted, RolloutState::Undoing];
    let rollouts = states.map(|state| (state.to_string(), open.iter().filter(|it| **it == state).count()));
    family("rollouts", "Rollouts that have not ended", "state", rollouts.into());

    // A pool that is taken from a single-node cluster would be a node's label by another name.
    let pools: Vec<_> =
        gate.pools().filter(|pool| pool.cluster.is_none()).map(|it| gate.pool_view(it)).collect();
    let by_pool = |value: &dyn Fn(&PoolView) -> usize| {
        pools.iter().map(|view| (view.pool.name.to_string(), value(view))).collect()
    };
    family("pool_nodes", "Nodes in each pool that was set by hand", "pool", by_pool(&|it| it.nodes));
    family(
        "pool_unavailable",
        "Nodes of such a pool that are busy or unavailable",
        "pool",
        by_pool(&|it| it.unavailable),
    );
    family(
        "pool_max_unavailable",
        "Nodes of such a pool that may be unavailable at once",
        "pool",
        by_pool(&|it| gate.slots(&it.pool.name)),
    );
    family("pool_paused", "Whether the pool is paused", "pool", by_pool(&|it| it.paused.into()));
    registry
}

#[test]
fn the_committed_reference_is_current() {
    use sluice_formats::manual;
    let (exporter, state) =
        (Exporter::default(), State::load(Default::default(), Default::default(), Default::default()));
    exporter.metrics.note_step(&Default::default());
    let scrape = exporter.encode_with(Some(gauges(&state.unwrap()))).unwrap();
    manual::assert_section_is_committed(
        "docs/reference/metrics.md",
        "coordinator",
        &manual::metrics(&scrape),
    );
}
