//! `sluice upgrade ... --local` runs a stage on this node, with no coordinator.

use std::path::Path;

use anyhow::{Result, ensure};
use sluice_api::kinds::upgrade::{UpgradeAction, UpgradeFacts, Verb};
use sluice_api::refusal::Refusal;
use sluice_executors::upgrade::{self, Machine};
use sluice_host::host_facts;

use crate::exit::Exit;
use crate::facts::describe_upgrade;
use crate::flags::{Global, StartFlags};
use crate::logging::Logging;
use crate::output::{confirm, note, warn_of};

pub async fn status(global: &Global, config: &Path) -> Result<Exit> {
    global.output.print(&this_node(config).await?.1, describe_upgrade).map(|()| Exit::Done)
}

pub async fn run(global: &Global, config: &Path, action: &UpgradeAction, flags: &StartFlags) -> Result<Exit> {
    let (machine, facts) = this_node(config).await?;
    ensure!(
        facts.booted.is_some(),
        "this node is not running an ostree deployment\n  Image-based upgrades need RHCOS."
    );
    let is_needed = upgrade::admit(&facts, action)?;
    if is_needed && matches!(action.verb, Verb::Prep | Verb::Run) {
        let risks = sluice_rules::fleet::born_in_risks(
            [("this node".into(), &host_facts::read(&machine.root))].into_iter(),
        );
        warn_of(&risks);
    }
    let mut exit = Exit::Done;
    if !is_needed {
        note("This node is there already.");
    } else if flags.dry_run {
        note(format_args!("This node can take `{action}`. Nothing was changed."));
    } else {
        if !flags.yes {
            confirm(&question(action.verb).replace("Each", "This"))?;
        }
        Logging::INFO.start();
        match machine.perform(action, None).await {
            Err(error) if error.is::<Refusal>() => return Err(error),
            Err(error) => {
                note(format_args!("error: {error:#}"));
                exit = Exit::Failed;
            }
            Ok(()) => (),
        }
    }
    global.output.print(&upgrade::facts(&machine.root), describe_upgrade).map(|()| exit)
}

/// A fallback that no agent has noted yet is journalled first, so that the facts include it.
async fn this_node(config: &Path) -> Result<(Machine, UpgradeFacts)> {
    ensure!(nix::unistd::geteuid().is_root(), "only root can use --local\n  Run it with sudo.");
    let machine = sluice_agent::upgrades::machine(config)?;
    if upgrade::is_unsettled(&upgrade::facts(&machine.root)) {
        machine.perform(&UpgradeAction::new(Verb::Settle), None).await?;
    }
    let facts = upgrade::facts(&machine.root);
    Ok((machine, facts))
}

/// A person is asked this before a stage begins.
pub fn question(verb: Verb) -> &'static str {
    match verb {
        Verb::Start | Verb::Rollback => "Each node will reboot. Go on?",
        Verb::Run => "Each node will reboot, and after the soak its old stateroot will be deleted. Go on?",
        Verb::Finalize | Verb::Abort => {
            "The stateroot that is not running will be deleted, with all of its /var but the home folders. Go on?"
        }
        _ => "Go on?",
    }
}
