//! `sluice coordinator` runs the coordinator.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use sluice_client::Endpoint;
use sluice_coordinator::{DashboardOptions, Hub};
use sluice_node::{Exit, Logging};

use crate::install::input;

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
    /// Also serve the dashboard here, over TLS, to those who have logged in
    #[arg(long, value_name = "ADDR:PORT")]
    dashboard_listen: Option<SocketAddr>,
    /// The address by which browsers reach it [default: the first --advertise host, with that port]
    #[arg(long, value_name = "URL", value_parser = input::coordinator, requires = "dashboard_listen")]
    dashboard_url: Option<Endpoint>,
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
            dashboard_listen,
            dashboard_url,
            config,
            hub_kubeconfig,
            hub_in_cluster,
            logging,
        } = self;
        let hub = hub_kubeconfig.map(Hub::Kubeconfig).or(hub_in_cluster.then_some(Hub::InCluster));
        let dashboard = dashboard_listen.map(|listen| DashboardOptions { listen, url: dashboard_url });
        logging.start();
        let options = sluice_coordinator::Options {
            state_dir,
            listen,
            advertise,
            metrics_listen,
            dashboard,
            config,
            hub,
        };
        sluice_coordinator::run(options).map(|()| Exit::Done)
    }
}
