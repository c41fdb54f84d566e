//! Talks to systemd and logind over the system bus.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;
use zbus::zvariant::DynamicType;
use zbus::{Connection, Message, OwnedObjectPath, OwnedVariant, Variant};

use crate::bus;

const SYSTEMD: &str = "org.freedesktop.systemd1";
const MANAGER_PATH: &str = "/org/freedesktop/systemd1";
/// A reload on a busy node takes many seconds.
const TIMEOUT: Duration = Duration::from_secs(60);

const IN_PROGRESS: &str = "org.freedesktop.login1.OperationInProgress";
/// This flag is logind's `SD_LOGIND_REBOOT_VIA_KEXEC`.
const VIA_KEXEC: u64 = 1 << 1;

pub struct Systemd(Connection);

/// A request to reboot that is not refused has one of these outcomes.
#[derive(Debug, PartialEq)]
pub enum Reboot {
    Accepted,
    /// A shutdown can end logind or the bus before the reply is out, so only waiting will tell.
    InDoubt,
}

/// Variables in the arguments are as the unit file has them, not yet expanded.
#[derive(Debug, Clone)]
pub struct ExecStart {
    pub program: String,
    pub arguments: Vec<String>,
    pub ignores_failure: bool,
}

#[derive(Debug)]
pub struct Service {
    pub command: ExecStart,
    /// systemd read this file and these drop-ins when it last loaded the unit.
    pub unit_file: String,
    pub drop_ins: Vec<String>,
    pub state: String,
    pub main_pid: u32,
    /// The times are those of the latest main process, in microseconds since boot.
    pub started_at: u64,
    pub exited_at: u64,
}

impl Systemd {
    pub async fn connect(root: &Path) -> Result<Self> {
        bus::connect(root, "systemd", TIMEOUT).await.map(Self)
    }

    async fn call(&self, method: &str, arguments: &(impl Serialize + DynamicType)) -> Result<Message> {
        let manager = Some("org.freedesktop.systemd1.Manager");
        self.0
            .call_method(Some(SYSTEMD), MANAGER_PATH, manager, method, arguments)
            .await
            .with_context(|| format!("systemd refused {method}"))
    }

    async fn get<T: TryFrom<OwnedVariant>>(
        &self,
        unit: &OwnedObjectPath,
        interface: &str,
        name: &str,
    ) -> Result<T> {
        bus::property(&self.0, SYSTEMD, unit.as_str(), interface, name).await
    }

    /// `state` is systemd's SubState, such as "running" or "auto-restart".
    pub async fn service(&self, name: &str) -> Result<Service> {
        type Command = (String, Vec<String>, bool, u64, u64, u64, u64, u32, i32, i32);
        let unit: OwnedObjectPath = self.call("LoadUnit", &name).await?.body().deserialize()?;
        // The drop-ins are read first, so that a reload in between cannot hide one that the command came from.
        let drop_ins = self.get(&unit, "Unit", "DropInPaths").await?;
        let commands: Vec<Command> = self.get(&unit, "Service", "ExecStart").await?;
        let (program, arguments, ignores_failure, ..) =
            commands.into_iter().next().with_context(|| format!("there is no {name}"))?;
        Ok(Service {
            command: ExecStart { program, arguments, ignores_failure },
            unit_file: self.get(&unit, "Unit", "FragmentPath").await?,
            drop_ins,
            state: self.get(&unit, "Unit", "SubState").await?,
            main_pid: self.get(&unit, "Service", "MainPID").await?,
            started_at: self.get(&unit, "Service", "ExecMainStartTimestampMonotonic").await?,
            exited_at: self.get(&unit, "Service", "ExecMainExitTimestampMonotonic").await?,
        })
    }

    /// Returns a service's SubState, and how often systemd has restarted it. A service that does not exist is "dead".
    pub async fn state_and_restarts(&self, name: &str) -> Result<(String, u32)> {
        let unit: OwnedObjectPath = self.call("LoadUnit", &name).await?.body().deserialize()?;
        Ok((self.get(&unit, "Unit", "SubState").await?, self.get(&unit, "Service", "NRestarts").await?))
    }

    /// The limit lasts until the unit goes away or the node reboots. `u64::MAX` is no limit.
    pub async fn set_tasks_max(&self, unit: &str, limit: u64) -> Result<()> {
        self.call("SetUnitProperties", &(unit, true, vec![("TasksMax", Variant::from(limit))]))
            .await
            .map(drop)
    }

    pub async fn reload(&self) -> Result<()> {
        self.call("Reload", &()).await.map(drop)
    }

    /// Starts a unit that systemd has given up restarting.
    pub async fn reset_and_start(&self, unit: &str) -> Result<()> {
        self.call("ResetFailedUnit", &unit).await?;
        self.call("StartUnit", &(unit, "replace")).await.map(drop)
    }

    /// The reboot goes through logind, so that the kubelet gets its time to stop pods.
    pub async fn reboot(&self) -> Result<Reboot> {
        self.ask_logind("Reboot", &false).await
    }

    /// Shuts down as for a reboot, and then starts the kernel that kexec has loaded.
    pub async fn kexec(&self) -> Result<Reboot> {
        self.ask_logind("RebootWithFlags", &VIA_KEXEC).await
    }

    async fn ask_logind(&self, method: &str, argument: &(impl Serialize + DynamicType)) -> Result<Reboot> {
        let (logind, manager) = (Some("org.freedesktop.login1"), Some("org.freedesktop.login1.Manager"));
        let Err(error) =
            self.0.call_method(logind, "/org/freedesktop/login1", manager, method, argument).await
        else {
            return Ok(Reboot::Accepted);
        };
        match &error {
            zbus::Error::InputOutput(_) => (),
            zbus::Error::FDO(error) if matches!(**error, zbus::fdo::Error::NoReply(_)) => (),
            // An earlier request to reboot is still waiting for the kubelet.
            zbus::Error::MethodError(name, ..) if name.as_str() == IN_PROGRESS => (),
            _ => return Err(error).context("logind refused to reboot"),
        }
        tracing::warn!("logind did not confirm the reboot, which may have begun all the same: {error}");
        Ok(Reboot::InDoubt)
    }
}

impl ExecStart {
    /// Formats the command as the value of an `ExecStart=` line.
    pub fn to_line(&self) -> String {
        let quote = |word: &str| {
            format!(
                "\"{}\"",
                word.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n").replace('%', "%%")
            )
        };
        // With "@", the first argument is given apart from the program, whether or not they differ.
        let program = format!("{}@{}", if self.ignores_failure { "-" } else { "" }, self.program);
        [&program].into_iter().chain(&self.arguments).map(|word| quote(word)).collect::<Vec<_>>().join(" ")
    }
}
