//! The coordinator enrols nodes, runs the gate, and serves the API.

mod apply;
mod approvals;
mod authority;
mod backend;
pub mod backup;
mod changes;
mod clusters;
mod config;
mod contact;
mod contexts;
mod controllers;
mod dashboard;
mod engine;
mod enrolment;
mod exporter;
mod heap;
mod http;
mod hub;
mod login;
mod long_poll;
mod metrics;
mod nodes;
mod owners;
mod pki;
mod pools;
mod principal;
mod rotation;
mod scoped;
mod secrets;
mod server;
mod state;
mod store;
mod sync;
mod tls;
mod tokens;
mod webhooks;

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use sluice_client::Endpoint;
use sluice_os::{file, signal};
use tokio::runtime::Runtime;

use self::backend::Backend;
use self::config::Config;
use self::contact::{advertised, endpoint, server_names};
use self::dashboard::SharedDashboard;
use self::engine::Engine;
use self::exporter::Exporter;
use self::http::extract::Api;
use self::login::Logins;
use self::pki::{Pki, Site};
use self::secrets::{Encrypted, Secrets};
use self::state::clusters::Channels;
use self::store::sqlite::Sqlite;
use self::store::{LeadershipLost, Store};
use self::webhooks::Webhook;

pub use self::dashboard::DashboardOptions;
pub use self::hub::Hub;
#[cfg(feature = "rig")]
pub use self::store::conformance::check_store;

pub struct Options {
    pub state_dir: PathBuf,
    pub listen: SocketAddr,
    pub advertise: Vec<String>,
    pub metrics_listen: Option<SocketAddr>,
    pub dashboard: Option<DashboardOptions>,
    pub config: Option<PathBuf>,
    pub hub: Option<Hub>,
}

pub fn run(options: Options) -> Result<()> {
    heap::share_between_threads();
    let (dir, mut config) = (&options.state_dir, Config::load(options.config.as_deref())?);
    let backend = Backend::new(dir, &config)?;
    let control = &backend.runtime;
    let mut stop = Box::pin(control.block_on(async { signal::stop_requested() })?);
    if let Some(hub) = &options.hub {
        control.block_on(hub.connect())?;
    }
    anyhow::ensure!(
        options.hub.is_some() || config.login.groups.is_empty(),
        "logins need a hub cluster to check their tokens\n  Give --hub-kubeconfig or --hub-in-cluster."
    );
    let webhooks = config.webhooks.iter().map(Webhook::open).collect::<Result<_>>()?;
    let files = server::FileLimits::claim(options.dashboard.is_some())?;
    config.max_connections = config.max_connections.min(files.for_agents);
    let listener = server::listen(options.listen)?;
    let address = listener.local_addr()?;
    let advertised = advertised(&options.advertise, address.ip());
    let mut endpoints: Vec<Endpoint> =
        advertised.iter().map(|host| endpoint(host, address.port())).collect::<Result<_>>()?;
    let name = endpoints.first().cloned().map(String::from).unwrap_or_default();
    endpoints
        .extend(config.peers.iter().filter(|peer| !endpoints.contains(peer)).cloned().collect::<Vec<_>>());

    let dashboard = options.dashboard.map(|DashboardOptions { listen, url }| {
        // Listening now shows at once that the address is taken, even on a standby.
        let listen = server::listen(listen)?.local_addr()?;
        anyhow::Ok((listen, url.map_or_else(|| endpoint(&advertised[0], listen.port()), Ok)?))
    });
    let dashboard = dashboard.transpose()?;

    let _lock = file::lock_dir(dir)?;
    // A standby does not listen, so that agents, the CLI and load balancers all pass it by.
    let alone =
        backend.etcd.is_none().then(|| Sqlite::open(dir).map(|store| (store, listener))).transpose()?;
    let ca = backend.open_ca()?;
    let site = Site {
        dir: dir.clone(),
        holds_key: backend.etcd.is_none(),
        names: server_names(advertised, address.ip())?,
        endpoints,
        organisation: config.tls.clone(),
    };
    let service = Service {
        secrets: backend.secrets()?,
        pki: Pki::open(site, ca.clone(), backend.rotation()?)?.into(),
        logins: Logins::new(options.hub.clone(), config.login.groups.clone()).into(),
        webhooks,
        exporter: Arc::default(),
        connections: files.for_connections,
        config,
        hub: options.hub,
        dashboard,
    };
    if let Some(address) = options.metrics_listen {
        control.spawn(server::serve_plain(
            server::listen(address)?,
            http::metrics_router(service.exporter.clone()),
        ));
    }
    tracing::info!("the admin context is {}", dir.join("admin.toml").display());

    if let Some((store, listener)) = alone {
        return service.serve(Box::new(store), listener, stop, std::future::pending());
    }
    while let Some(etcd) = &backend.etcd {
        let elected = control.block_on(async {
            tokio::select! {
                () = &mut stop => Ok(None),
                term = backend::stand_by(etcd, &name, &ca) => term.map(Some),
            }
        });
        let Some(term) = elected? else { break };
        let mut renewal = control.spawn(term.clone().keep_alive());
        let lost = async { (&mut renewal).await.unwrap_or_else(|error| LeadershipLost(error.to_string())) };
        let ended =
            server::listen(address).and_then(|it| service.serve(Box::new(term.clone()), it, &mut stop, lost));
        renewal.abort();
        control.block_on(term.resign());
        match ended {
            Err(error) if error.is::<LeadershipLost>() => tracing::warn!("stepping down: {error:#}"),
            ended => return ended,
        }
    }
    Ok(())
}

/// A service holds what outlasts one term as the active coordinator.
struct Service {
    config: Config,
    hub: Option<Hub>,
    dashboard: Option<(SocketAddr, Endpoint)>,
    secrets: Secrets,
    pki: Arc<Pki>,
    logins: Arc<Logins>,
    webhooks: Vec<Webhook>,
    exporter: Arc<Exporter>,
    connections: usize,
}

impl Service {
    /// Serves for one term. Every connection and every task that it starts ends when it returns.
    fn serve(
        &self,
        store: Box<dyn Store>,
        listener: TcpListener,
        stop: impl Future<Output = ()>,
        lost: impl Future<Output = LeadershipLost>,
    ) -> Result<()> {
        let channels = Channels::default();
        let store = Box::new(Encrypted { store, secrets: self.secrets.clone() });
        let (engine, crashed) =
            Engine::start(store, self.config.clone(), channels.clone(), self.exporter.metrics.clone())?;
        let runtime = Runtime::new()?;
        // Another coordinator may have rotated the CA while this one stood by.
        runtime.block_on(self.pki.refresh(&engine)).unwrap_or_else(|error| tracing::error!("{error:#}"));
        self.exporter.set_engine(Some(engine.clone()));
        let browsers = self.dashboard.as_ref().map(|(address, _)| server::listen(*address)).transpose()?;
        let dashboard = self.dashboard.as_ref().map(|(_, url)| SharedDashboard::new(url.clone()));
        tracing::info!("listening on {}", listener.local_addr()?);
        let router = http::router(Api {
            engine: engine.clone(),
            pki: self.pki.clone(),
            exporter: self.exporter.clone(),
            logins: self.logins.clone(),
            dashboard: dashboard.clone(),
        });
        let pages = dashboard.map(|it| it.router(router.clone()));
        let serve_dashboard = async {
            let Some((listener, pages)) = browsers.zip(pages) else { return std::future::pending().await };
            server::serve_browsers(listener, self.pki.clone(), pages).await
        };
        let ended = runtime.block_on(async {
            tokio::select! {
                () = stop => Ok(()),
                lost = lost => Err(lost.into()),
                error = crashed => Err(error),
                result = hub::run(self.hub.clone(), engine.clone()) => result,
                result = controllers::run(engine.clone(), channels) => result,
                result = self.pki.keep_fresh(&engine) => result,
                result = webhooks::run(&self.webhooks, &engine) => result,
                result = serve_dashboard => result,
                result = server::serve(listener, self.pki.clone(), router, self.connections) => result,
            }
        });
        self.exporter.set_engine(None);
        runtime.shutdown_background();
        ended
    }
}
