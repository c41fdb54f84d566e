//! Updates the agent. The installer does the work in a unit of its own, so it outlives the agent that it replaces, and
//! puts that one back if the new one does not reach the coordinator.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use prometheus_client::registry::Registry;
use serde::{Deserialize, Serialize};
use sluice_api::diagnosis::Check;
use sluice_api::kinds::agent_update::{AgentUpdateAction, AgentUpdateFacts};
use sluice_api::kinds::upgrade::ImageRef;
use sluice_api::name::{NodeId, RolloutId};
use sluice_api::protocol::{Order, StepState, SyncReply};
use sluice_host::install::{INSTALL_UNIT, INSTALLER, SETTINGS, STATE_DIR};
use sluice_host::systemd::Systemd;
use sluice_host::{images, program};
use sluice_os::{document, file};

use crate::environment::Environment;
use crate::executor::{Executor, Freshness, MID_ROLLOUT, NO_REVERT, UninstallPlan};
use crate::journal::RecordFile;

const PIN_TIMEOUT: Duration = Duration::from_secs(30);
const VERSION: u32 = 1;
/// The node's own copy of the installer is its MachineConfig's, which may be too old to update.
const SCRIPT: &str = "run/sluice-install/update";
const FAILURE: &str = "run/sluice-install/failure";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct UpdateRecord {
    /// The installer has been started for this order. It is not started twice, in case it takes the node down.
    generation: u64,
    /// The node had this image when this rollout first came to it.
    before: Option<(RolloutId, ImageRef)>,
}

/// systemd can keep a unit that has failed, and would then refuse another of its name.
fn unit(generation: u64) -> String {
    format!("sluice-update-{generation}.service")
}

pub struct AgentUpdateExecutor {
    root: PathBuf,
    state_dir: PathBuf,
}

impl AgentUpdateExecutor {
    /// Both of the installer's records begin with an image. That of an update counts until something else is installed.
    fn installed(&self) -> Option<ImageRef> {
        let read = |name| document::read_text(&self.root.join(&STATE_DIR[1..]).join(name)).ok();
        let installed = read("installed").filter(|_| self.root.join(&SETTINGS[1..]).exists())?;
        let record = read("updated").filter(|it| it.ends_with(&installed)).unwrap_or(installed);
        record.split(' ').next()?.parse().ok()
    }

    fn record(&self) -> Result<RecordFile<UpdateRecord>> {
        RecordFile::of_kind(&self.state_dir, "agent-update", VERSION)
    }

    fn has(&self, image: &ImageRef) -> bool {
        self.installed().is_some_and(|it| it.digest() == image.digest())
    }

    async fn is_running(&self, unit: &str) -> Result<bool> {
        let (state, _) = Systemd::connect(&self.root).await?.state_and_restarts(unit).await?;
        Ok(!["dead", "exited", "failed"].contains(&state.as_str()))
    }

    async fn until_ended(&self, unit: &str) -> Result<()> {
        while self.is_running(unit).await? {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        Ok(())
    }

    /// The two units conflict, so a change to the MachineConfig ends an update, and takes it back.
    fn start_installer(&self, unit: &str, image: &ImageRef) -> Result<()> {
        std::fs::create_dir_all(self.root.join(SCRIPT).with_file_name(""))?;
        file::replace(&self.root.join(SCRIPT), INSTALLER.as_bytes(), file::SECRET)?;
        file::remove(&self.root.join(FAILURE))?;
        let mut command = Command::new("systemd-run");
        command.args(["--quiet", "--collect", "--unit", unit, "--description", "Update the Sluice agent"]);
        for relation in ["Conflicts", "After", "OnFailure"] {
            command.arg(format!("--property={relation}={INSTALL_UNIT}"));
        }
        for property in
            ["EnvironmentFile=-/etc/mco/proxy.env", &format!("EnvironmentFile={SETTINGS}"), "PrivateTmp=yes"]
        {
            command.args(["--property", property]);
        }
        program::run(command.args(["/bin/bash", &format!("/{SCRIPT}"), &images::reference(image)])).map(drop)
    }

    async fn update(&self, order: &Order, action: &AgentUpdateAction) -> Result<()> {
        let record = self.record()?;
        // A new agent finds this step running, and waits here until its own trial is over.
        self.until_ended(&unit(record.read().generation)).await?;
        let before = record.read().before.filter(|(rollout, _)| *rollout == order.rollout);
        let Some(image) = action.image.clone().or(before.clone().map(|(_, image)| image)) else {
            return Ok(());
        };
        ensure!(image.digest().is_some(), "{image} is not pinned by digest");
        if record.read().generation != order.generation && !self.has(&image) {
            let present = self.installed().context("Sluice's installer did not put this agent here")?;
            let pin = tokio::time::timeout(PIN_TIMEOUT, self.until_ended(INSTALL_UNIT)).await;
            pin.ok()
                .with_context(|| format!("{INSTALL_UNIT} is at work on the image that the node pins"))??;
            let before = before.or(Some((order.rollout, present)));
            record.update(|record| *record = UpdateRecord { generation: order.generation, before })?;
            self.start_installer(&unit(order.generation), &image)?;
            self.until_ended(&unit(order.generation)).await?;
        }
        if self.has(&image) {
            return Ok(());
        }
        let failure = document::read_if_present(&self.root.join(FAILURE))?;
        bail!(
            "{}",
            failure.as_deref().map_or("the update was interrupted, so the previous agent stays", str::trim)
        )
    }
}

impl Executor for AgentUpdateExecutor {
    type Action = AgentUpdateAction;
    type Facts = AgentUpdateFacts;

    fn new(environment: &Environment) -> Self {
        Self { root: environment.root.clone(), state_dir: environment.state_dir.clone() }
    }

    async fn survey(&self, _: Freshness) -> AgentUpdateFacts {
        AgentUpdateFacts { image: self.installed() }
    }

    async fn diagnose(&self) -> Vec<Check> {
        Vec::new()
    }

    /// The installer's own unit takes back an update that a reboot has cut short.
    async fn recover(&self) {}

    fn keep_in_force(&self) -> Result<impl Future<Output = Result<()>>> {
        Ok(std::future::pending())
    }

    async fn run(&self, _: &NodeId, order: &Order, action: &AgentUpdateAction) -> StepState {
        self.update(order, action)
            .await
            .map_or_else(|error| StepState::Failed { reason: format!("{error:#}") }, |()| StepState::Done)
    }

    async fn revert(&self, _: &Order, _: &AgentUpdateAction) -> Result<()> {
        bail!(NO_REVERT)
    }

    async fn on_reply(&self, _: &SyncReply) -> Result<()> {
        Ok(())
    }

    fn needs_reconnect(&self) -> bool {
        false
    }

    async fn restore_at_boot(&self) -> Result<()> {
        Ok(())
    }

    async fn check_uninstall(&self) -> Result<()> {
        if self.root.join(SCRIPT).exists() {
            ensure!(!self.is_running(&unit(self.record()?.read().generation)).await?, MID_ROLLOUT);
        }
        Ok(())
    }

    /// The installer's files go with the agent's own.
    fn plan_uninstall(&self, _: &mut UninstallPlan) {}

    async fn uninstall(&self) -> Result<()> {
        Ok(())
    }

    fn metrics(&self, _: &AgentUpdateFacts, _: &mut Registry) {}
}
