//! `sluice coordinator` runs the coordinator.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use sluice_coordinator::Hub;
use sluice_node::{Exit, Logging};

#[derive(Args)]
pub struct Coordinator {
    /// Where the CA, the store and admin.toml are kept
    #[arg(long, value_name = "DIR")]
    state_dir: PathBuf,
    /// The address to serve on
    #[arg(long, default_value = "0.0.0.0:7443", value_name = "ADDR:PORT")]
    listen: SocketAddr,
    /// A name or address by which agents and the CLI reach it; may be repeated
    #[arg(long, value_name = "HOST")]
    advertise: Vec<String>,
    /// Also serve /metrics here, over plain HTTP and to anyone
    #[arg(long, value_name = "ADDR:PORT")]
    metrics_listen: Option<SocketAddr>,
    /// A TOML file of timeouts and limits, and of where etcd is
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Reconcile Sluice's custom resources on the cluster of this kubeconfig
    #[arg(long, value_name = "FILE")]
    hub_kubeconfig: Option<PathBuf>,
    /// Reconcile them on the cluster that the coordinator's own pod runs in
    #[arg(long, conflicts_with = "hub_kubeconfig")]
    hub_in_cluster: bool,
    #[command(flatten)]
    logging: Logging,
}

impl Coordinator {
    pub fn run(self) -> Result<Exit> {
        let Self {
            state_dir,
            listen,
            advertise,
            metrics_listen,
            config,
            hub_kubeconfig,
            hub_in_cluster,
            logging,
        } = self;
        let hub = hub_kubeconfig.map(Hub::Kubeconfig).or(hub_in_cluster.then_some(Hub::InCluster));
        logging.start();
        let options =
            sluice_coordinator::Options { state_dir, listen, advertise, metrics_listen, config, hub };
        sluice_coordinator::run(options).map(|()| Exit::Done)
    }
}
