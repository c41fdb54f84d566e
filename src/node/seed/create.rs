//! `sluice seed create` makes a seed from the cluster that this node runs.

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use serde_json::json;
use sluice_api::kinds::upgrade::ImageRef;
use sluice_executors::upgrade::seed::create::{self, SeedMaker, SeedRequest};
use sluice_os::signal;

use crate::exit::Exit;
use crate::flags::Global;
use crate::logging::Logging;
use crate::output::{fields, note};

#[derive(Args)]
pub struct Create {
    /// Where to push the seed, as REGISTRY/REPOSITORY:TAG
    image: ImageRef,
    /// The lifecycle agent's image for this release, whose lca-cli runs a seed's first boot. It need not be installed
    #[arg(long, value_name = "IMAGE")]
    lca_image: ImageRef,
    /// The image of recert that goes with it
    #[arg(long, value_name = "IMAGE")]
    recert_image: ImageRef,
    /// Credentials to push with, as `podman login` saves them [default: the node's pull secret]
    #[arg(long, value_name = "FILE")]
    authfile: Option<PathBuf>,
    /// Check the prerequisites, and make nothing
    #[arg(long)]
    dry_run: bool,
    /// The agent's configuration, if the node has an agent
    #[arg(long, default_value = sluice_agent::DEFAULT_CONFIG, value_name = "FILE")]
    config: PathBuf,
}

impl Create {
    pub async fn run(self, global: &Global) -> Result<Exit> {
        ensure!(
            nix::unistd::geteuid().is_root(),
            "only root can make a seed\n  Run it with sudo, on the seed's node."
        );
        let Self { image, lca_image, recert_image, authfile, dry_run, config } = self;
        let machine = sluice_agent::upgrades::machine(&config)?;
        let (root, request) =
            (machine.root.clone(), SeedRequest { image, lca_image, recert_image, auth_file: authfile });
        let maker = SeedMaker::new(machine, request).await?;
        let version = maker.info.version.clone();
        if dry_run {
            note(format_args!("This cluster can be made into a seed of {version}. Nothing was changed."));
            return Ok(Exit::Done);
        }
        let _lock = maker.lock()?;
        Logging::INFO.start();
        let stop = signal::stop_requested()?;
        let made = tokio::select! {
            made = tokio::task::spawn_blocking(move || maker.run()) => made?,
            () = stop => create::clean_up(&root).and(Err(anyhow!("it was interrupted"))),
        };
        match made {
            Ok(image) => {
                let for_people = fields([("Image", image.to_string()), ("Version", version.clone())]);
                global.output.print(&json!({"image": image, "version": version}), |_| for_people)?;
                Ok(Exit::Done)
            }
            Err(error) => {
                note(format_args!("error: no seed was made, and the cluster is as it was: {error:#}"));
                Ok(Exit::Failed)
            }
        }
    }
}
