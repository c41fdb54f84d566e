//! Runs one controller for each added cluster. It tells the engine what the API shows, drains nodes, runs rollouts'
//! tasks, and records Events.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::future::join_all;
use kube::Client;
use sluice_api::cluster::{ClusterRecord, Observation};
use sluice_api::name::{ClusterName, NodeId, NodeName};
use sluice_api::node::DrainStage;
use sluice_gate::Event;
use sluice_openshift::objects::Objects;
use sluice_openshift::watch::Watch;
use sluice_openshift::{drain, node};
use sluice_planners::Planners;
use tokio::sync::{mpsc, watch};
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout};

use crate::engine::Engine;
use crate::state::clusters::Channels;

const RECONNECT: Duration = Duration::from_secs(2);
const NOTICES: usize = 1024;
const DRAIN_ROUND: Duration = Duration::from_secs(1);

pub async fn run(engine: Engine, channels: Channels) -> Result<()> {
    let mut wanted = channels.clusters.subscribe();
    let mut running: BTreeMap<ClusterName, (ClusterRecord, AbortHandle)> = BTreeMap::new();
    loop {
        let records = wanted.borrow_and_update().clone();
        running
            .extract_if(.., |name, (record, _)| records.get(name) != Some(record))
            .for_each(|(_, (_, task))| task.abort());
        for (name, record) in records {
            running.entry(name).or_insert_with(|| {
                let controller =
                    Controller { record: record.clone(), engine: engine.clone(), channels: channels.clone() };
                (record, tokio::spawn(controller.run()).abort_handle())
            });
        }
        wanted.changed().await?;
    }
}

struct Controller {
    record: ClusterRecord,
    engine: Engine,
    channels: Channels,
}

impl Controller {
    async fn run(self) {
        loop {
            if let Err(error) = self.follow().await {
                self.report(Err(format!("{error:#}"))).await;
            }
            sleep(RECONNECT.mul_f32(0.5 + fastrand::f32())).await;
        }
    }

    /// An error can only be the store's, which the engine has logged. The next heartbeat brings the same news again.
    async fn report(&self, seen: Result<Observation, String>) {
        let record = self.record.clone();
        drop(self.engine.call(move |state| state.observe_cluster(&record, seen)).await);
    }

    async fn follow(&self) -> Result<()> {
        let (mut watch, mut seen) = Watch::open(&self.record).await?;
        let (client, cordoned) = (watch.client.clone(), watch::Sender::default());
        let observe = async {
            loop {
                let own = seen.nodes.iter().filter(|(_, node)| node.cordoned_by_sluice);
                cordoned.send_replace(own.map(|(name, _)| name.clone()).collect());
                self.report(Ok(seen)).await;
                seen = watch.next().await?;
            }
        };
        tokio::select! {
            result = observe => result,
            result = self.drain(&client, &cordoned) => result,
            result = self.run_tasks(&client) => result,
            result = self.record_events(&client) => result,
        }
    }

    /// Rounds follow one another, so a cordon can never land after the uncordon that was meant to lift it.
    async fn drain(&self, client: &Client, cordoned: &watch::Sender<Vec<NodeName>>) -> Result<()> {
        // The engine publishes its drains in its first turn. Before that, every cordon would look left over.
        self.engine.call(|_| Ok(())).await?;
        let (cluster, mut wanted) = (&self.record.name, self.channels.drains.subscribe());
        loop {
            // A cordon with no drain behind it, such as that of a removed node, is lifted too.
            let mut stages: BTreeMap<NodeName, DrainStage> =
                cordoned.borrow().iter().map(|name| (name.clone(), DrainStage::Uncordoning)).collect();
            stages.extend(
                wanted
                    .borrow_and_update()
                    .range(NodeId::all_in(cluster))
                    .map(|(id, stage)| (id.name.clone(), *stage)),
            );
            stages.retain(|_, stage| *stage != DrainStage::Drained);
            if !stages.is_empty() && self.may_act().await {
                join_all(stages.into_iter().map(|(name, stage)| self.drain_round(client, name, stage))).await;
            }
            if let Ok(changed) = timeout(DRAIN_ROUND, wanted.changed()).await {
                changed?;
            }
        }
    }

    /// Rounds follow one another here too, so a write for one task never lands after one for the next.
    async fn run_tasks(&self, client: &Client) -> Result<()> {
        let (api, mut task_orders) = (Objects(client.clone()), self.channels.task_orders.subscribe());
        let (mut last, mut since) = (None, Instant::now());
        loop {
            let task_order = task_orders.borrow_and_update().get(&self.record.name).cloned();
            if task_order != last {
                (last, since) = (task_order.clone(), Instant::now());
            }
            let Some(task_order) = task_order else {
                task_orders.changed().await?;
                continue;
            };
            if self.may_act().await {
                let news = Planners::run_task(&api, &task_order).await;
                // If the result cannot be stored, the next round finds the same.
                drop(self.engine.call(|state| state.decide(Event::Task(task_order.into(), news))).await);
            }
            // The rounds slow down over time, since a pool may take hours to update.
            let pause = (since.elapsed() / 10).clamp(Duration::from_millis(200), Duration::from_secs(5));
            let has_moved = task_orders.wait_for(|all| all.get(&self.record.name) != last.as_ref());
            if let Ok(moved) = timeout(pause, has_moved).await {
                moved?;
            }
        }
    }

    /// A controller may not act if another coordinator has taken over, nor while a restore leaves in doubt which cordons are needed.
    async fn may_act(&self) -> bool {
        let ask = self.engine.call(|state| {
            state.must_fence = true;
            Ok(state.gate.unconfirmed().len() == 0)
        });
        ask.await.unwrap_or(false)
    }

    async fn drain_round(&self, client: &Client, name: NodeName, stage: DrainStage) {
        let id = NodeId { cluster: self.record.name.clone(), name };
        let result = if stage == DrainStage::Evicting {
            let asked = id.clone();
            // The drain has been overtaken, or the store has failed. The next round finds out which.
            let Ok(Some(pool)) = self.engine.call(move |state| Ok(state.gate.drain_pool(&asked))).await
            else {
                return;
            };
            drain::drain(client, &id.name, &pool).await
        } else {
            node::set_cordon(client, &id.name, false).await
        };
        let news = Event::Drain(id, stage, result.err().map(|error| format!("{error:#}")));
        // If the result cannot be stored, the next round finds the same.
        drop(self.engine.call(|state| state.decide(news)).await);
    }

    async fn record_events(&self, client: &Client) -> Result<()> {
        let (cluster, (sender, mut notices)) = (&self.record.name, mpsc::channel(NOTICES));
        self.channels.notices.send_modify(|tasks| drop(tasks.insert(cluster.clone(), sender)));
        while let Some(notice) = notices.recv().await {
            if let Err(error) = node::record_event(client, &notice).await {
                tracing::warn!("cannot record an Event on {cluster}/{}: {error:#}", notice.node);
            }
        }
        bail!("another task now follows it")
    }
}
