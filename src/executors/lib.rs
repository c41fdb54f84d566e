//! Carries out each kind of change on a host, as root, and records it in the journal.
//!
//! This is the only file on a node that lists the kinds. Each method names every field of [`Executors`], so a kind
//! that is left out of one does not compile.

mod agent_update;
mod environment;
mod executor;
pub mod journal;
mod mtu;
mod pids;
pub mod upgrade;

use anyhow::{Error, Result, bail};
use prometheus_client::registry::Registry;
use sluice_api::diagnosis::Check;
use sluice_api::host::HostFacts;
use sluice_api::kinds::{Action, Facts};
use sluice_api::name::NodeId;
use sluice_api::protocol::{Order, StepState, SyncReply};

use self::agent_update::AgentUpdateExecutor;
pub use self::environment::{Environment, NetworkConfig};
use self::executor::{Executor, NO_REVERT};
pub use self::executor::{Freshness, MID_ROLLOUT, UninstallPlan, register_gauge};
use self::mtu::executor::MtuExecutor;
use self::pids::executor::PidsExecutor;
use self::upgrade::executor::UpgradeExecutor;

const AGENT_VERSION: &str = env!("CARGO_PKG_VERSION");

/// Calls the [`Executor`] of every kind, or of the kind that an order names.
pub struct Executors {
    mtu: MtuExecutor,
    upgrade: UpgradeExecutor,
    pids: PidsExecutor,
    agent_update: AgentUpdateExecutor,
}

#[deny(unused_variables)]
impl Executors {
    pub fn new(environment: &Environment) -> Self {
        Self {
            mtu: Executor::new(environment),
            upgrade: Executor::new(environment),
            pids: Executor::new(environment),
            agent_update: Executor::new(environment),
        }
    }

    pub async fn survey(&self, boot_id: String, host: HostFacts, freshness: Freshness) -> Facts {
        let Self { mtu, upgrade, pids, agent_update } = self;
        Facts {
            agent_version: AGENT_VERSION.into(),
            boot_id,
            host,
            tls: Some(sluice_client::TLS_LIBRARY.into()),
            trusted_cas: Vec::new(),
            network: mtu.survey(freshness).await,
            pids: pids.survey(freshness).await,
            upgrade: upgrade.survey(freshness).await,
            agent_update: agent_update.survey(freshness).await,
        }
    }

    pub async fn diagnose(&self) -> Vec<Check> {
        let Self { mtu, upgrade, pids, agent_update } = self;
        let (mut checks, pids, upgrade) =
            (mtu.diagnose().await, pids.diagnose().await, upgrade.diagnose().await);
        checks.extend(pids.into_iter().chain(upgrade).chain(agent_update.diagnose().await));
        checks
    }

    /// Only an MTU change holds new containers back, through its OCI hook.
    pub async fn until_pods_are_reconciled(&self) {
        self.mtu.until_pods_are_reconciled().await;
    }

    pub async fn recover(&self) {
        let Self { mtu, upgrade, pids, agent_update } = self;
        mtu.recover().await;
        upgrade.recover().await;
        pids.recover().await;
        agent_update.recover().await;
    }

    /// The task ends only if one kind's task fails.
    pub fn keep_in_force(&self) -> Result<impl Future<Output = Result<()>>> {
        let Self { mtu, upgrade, pids, agent_update } = self;
        let (mtu, upgrade, pids) = (mtu.keep_in_force()?, upgrade.keep_in_force()?, pids.keep_in_force()?);
        let agent_update = agent_update.keep_in_force()?;
        Ok(async { tokio::try_join!(biased; mtu, upgrade, pids, agent_update).map(drop) })
    }

    pub async fn run(&self, node: &NodeId, order: &Order) -> StepState {
        match &order.action {
            Action::Mtu(action) => self.mtu.run(node, order, action).await,
            Action::Upgrade(action) => self.upgrade.run(node, order, action).await,
            Action::Pids(action) => self.pids.run(node, order, action).await,
            Action::AgentUpdate(action) => self.agent_update.run(node, order, action).await,
            Action::Unknown(unknown) => StepState::Rejected {
                reason: format!("agent {AGENT_VERSION} cannot read {unknown}; upgrade it"),
            },
        }
    }

    pub async fn revert(&self, order: &Order) -> Result<()> {
        match &order.action {
            Action::Mtu(action) => self.mtu.revert(order, action).await,
            Action::Upgrade(action) => self.upgrade.revert(order, action).await,
            Action::Pids(action) => self.pids.revert(order, action).await,
            Action::AgentUpdate(action) => self.agent_update.revert(order, action).await,
            Action::Unknown(_) => bail!(NO_REVERT),
        }
    }

    /// Every kind sees the reply, and the first error is returned.
    pub async fn on_reply(&self, reply: &SyncReply) -> Result<()> {
        let Self { mtu, upgrade, pids, agent_update } = self;
        Result::from_iter([
            mtu.on_reply(reply).await,
            upgrade.on_reply(reply).await,
            pids.on_reply(reply).await,
            agent_update.on_reply(reply).await,
        ])
    }

    pub fn needs_reconnect(&self) -> bool {
        let Self { mtu, upgrade, pids, agent_update } = self;
        [
            mtu.needs_reconnect(),
            upgrade.needs_reconnect(),
            pids.needs_reconnect(),
            agent_update.needs_reconnect(),
        ]
        .contains(&true)
    }

    /// Returns the failures, since one kind that fails must not stop the next.
    pub async fn restore_at_boot(&self) -> Vec<Error> {
        let Self { mtu, upgrade, pids, agent_update } = self;
        errors([
            mtu.restore_at_boot().await,
            upgrade.restore_at_boot().await,
            pids.restore_at_boot().await,
            agent_update.restore_at_boot().await,
        ])
    }

    pub async fn check_uninstall(&self) -> Result<()> {
        let Self { mtu, upgrade, pids, agent_update } = self;
        mtu.check_uninstall().await?;
        upgrade.check_uninstall().await?;
        pids.check_uninstall().await?;
        agent_update.check_uninstall().await?;
        Ok(())
    }

    pub fn plan_uninstall(&self) -> UninstallPlan {
        let Self { mtu, upgrade, pids, agent_update } = self;
        let mut plan = UninstallPlan::default();
        mtu.plan_uninstall(&mut plan);
        upgrade.plan_uninstall(&mut plan);
        pids.plan_uninstall(&mut plan);
        agent_update.plan_uninstall(&mut plan);
        plan
    }

    /// Returns the failures, since one kind that fails must not stop the next.
    pub async fn uninstall(&self) -> Vec<Error> {
        let Self { mtu, upgrade, pids, agent_update } = self;
        errors([
            mtu.uninstall().await,
            upgrade.uninstall().await,
            pids.uninstall().await,
            agent_update.uninstall().await,
        ])
    }

    pub fn metrics(&self, facts: &Facts, registry: &mut Registry) {
        let Self { mtu, upgrade, pids, agent_update } = self;
        mtu.metrics(&facts.network, registry);
        upgrade.metrics(&facts.upgrade, registry);
        // The output lists the sizes of links and pods after the upgrade's state.
        mtu::executor::size_metrics(&facts.network, registry);
        pids.metrics(&facts.pids, registry);
        agent_update.metrics(&facts.agent_update, registry);
    }
}

fn errors(results: impl IntoIterator<Item = Result<()>>) -> Vec<Error> {
    results.into_iter().filter_map(Result::err).collect()
}
