//! The coordinator: it enrols nodes, runs the gate, and serves the API.

mod api;
mod approvals;
mod authority;
mod changes;
mod clusters;
mod config;
mod engine;
mod enrolment;
mod followers;
mod mtu;
mod nodes;
mod pids;
mod server;
mod sessions;
mod state;
mod store;

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, Result, anyhow};

use self::authority::Authority;
use self::config::Config;
use self::engine::Engine;
use self::store::Store;
use crate::client::Endpoint;
use crate::client::context::{self, Context};
use crate::host::{file, signal};

pub struct Options {
    pub state_dir: PathBuf,
    pub listen: SocketAddr,
    pub advertise: Vec<String>,
    pub config: Option<PathBuf>,
}

pub async fn run(options: Options) -> Result<()> {
    let stop = signal::stop_requested()?;
    let config = Config::load(options.config.as_deref())?;
    let listener = server::listen(options.listen)?;
    let address = listener.local_addr()?;
    let advertised = advertised(&options.advertise, address.ip());
    let endpoints = advertised.iter().map(|host| endpoint(host, address.port())).collect::<Result<_>>()?;

    let dir = &options.state_dir;
    let _lock = file::lock_dir(dir)?;
    let store = Store::open(dir)?;
    let authority = Arc::new(Authority::open(dir)?);
    let tls = server::tls(&authority, server_names(advertised, address.ip())?)?;
    let channels = clusters::Channels::new();
    let (engine, crashed) = Engine::start(store, config, channels.clone())?;
    write_admin_context(&dir.join("admin.toml"), &authority, &engine, endpoints).await?;

    tracing::info!("listening on {address}; the admin context is {}", dir.join("admin.toml").display());
    tokio::select! {
        () = stop => Ok(()),
        error = crashed => Err(error),
        result = followers::run(engine.clone(), channels) => result,
        never = server::serve(listener, tls, api::router(engine, authority)) => match never {},
    }
}

/// The hosts by which clients are to reach the coordinator.
fn advertised(given: &[String], listen: IpAddr) -> Vec<String> {
    match (given, listen) {
        ([], IpAddr::V4(ip)) if ip.is_unspecified() => vec!["127.0.0.1".into()],
        ([], IpAddr::V6(ip)) if ip.is_unspecified() => vec!["::1".into()],
        ([], ip) => vec![ip.to_string()],
        _ => given.iter().map(|host| host.trim_matches(['[', ']']).to_owned()).collect(),
    }
}

fn endpoint(host: &str, port: u16) -> Result<Endpoint> {
    rustls::pki_types::ServerName::try_from(host).map_err(|_| {
        anyhow!("--advertise takes a host name or an address, with no scheme or port, and not {host:?}")
    })?;
    let authority = host.parse().map_or(format!("{host}:{port}"), |ip| SocketAddr::new(ip, port).to_string());
    Endpoint::try_from(format!("https://{authority}")).map_err(|error| anyhow!(error))
}

/// Every name that a client may have used to get here.
fn server_names(mut names: Vec<String>, listen: IpAddr) -> Result<Vec<String>> {
    names.extend(["localhost", "127.0.0.1", "::1"].map(String::from));
    if listen.is_unspecified() {
        let interfaces = nix::ifaddrs::getifaddrs().context("cannot list this host's addresses")?;
        for address in interfaces.filter_map(|interface| interface.address) {
            names.extend(address.as_sockaddr_in().map(|it| it.ip().to_string()));
            names.extend(address.as_sockaddr_in6().map(|it| it.ip().to_string()));
        }
    } else {
        names.push(listen.to_string());
    }
    names.sort();
    names.dedup();
    Ok(names)
}

/// Makes the context if it is missing, and keeps its addresses current. Whoever can read the state folder
/// holds the CA's key, so the context found there is always an admin's.
async fn write_admin_context(
    path: &Path,
    authority: &Authority,
    engine: &Engine,
    coordinators: Vec<Endpoint>,
) -> Result<()> {
    let key = match path.try_exists()? {
        true => rcgen::KeyPair::from_pem(&Context::load(path)?.key)
            .context("the admin context's key is unreadable")?,
        false => rcgen::KeyPair::generate()?,
    };
    let fingerprint = authority::fingerprint(&key);
    engine
        .call(move |state| {
            state.add_admin(fingerprint);
            Ok(())
        })
        .await?;
    let context = Context {
        version: context::VERSION,
        coordinators,
        ca: authority.certificate().into(),
        certificate: authority.issue_admin(&key)?,
        key: key.serialize_pem(),
    };
    context.save(path)
}
