//! Works out how clients find the coordinator: its names, its addresses, and the admin context that holds them.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use anyhow::{Context as _, Result, anyhow};
use jiff::Timestamp;
use rcgen::KeyPair;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use sluice_client::context::{self, Context};
use sluice_client::{Endpoint, new_key};

use crate::authority::{self, Authority};
use crate::rotation::EarlierCa;
use crate::state::trust::Caller;

/// Returns the hosts by which clients are to reach the coordinator.
pub fn advertised(given: &[String], listen: IpAddr) -> Vec<String> {
    match (given, listen) {
        ([], IpAddr::V4(ip)) if ip.is_unspecified() => vec!["127.0.0.1".into()],
        ([], IpAddr::V6(ip)) if ip.is_unspecified() => vec!["::1".into()],
        ([], ip) => vec![ip.to_string()],
        _ => given.iter().map(|host| host.trim_matches(['[', ']']).to_owned()).collect(),
    }
}

pub fn endpoint(host: &str, port: u16) -> Result<Endpoint> {
    rustls::pki_types::ServerName::try_from(host).map_err(|_| {
        anyhow!("--advertise takes a host name or an address, with no scheme or port, and not {host:?}")
    })?;
    let authority = host.parse().map_or(format!("{host}:{port}"), |ip| SocketAddr::new(ip, port).to_string());
    Endpoint::try_from(format!("https://{authority}")).map_err(|error| anyhow!(error))
}

/// Returns every name that a client may have used to get here.
pub fn server_names(mut names: Vec<String>, listen: IpAddr) -> Result<Vec<String>> {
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

fn holder(context: &Context) -> Result<Caller> {
    let certificate = CertificateDer::from_pem_slice(context.certificate.as_bytes()).ok();
    certificate.and_then(|it| authority::caller(&it)).context("the admin context's certificate is unreadable")
}

/// Makes the context if it is missing, and keeps its addresses and its CA current.
pub fn write_admin_context(
    path: &Path,
    authority: &Authority,
    earlier: &[EarlierCa],
    coordinators: Vec<Endpoint>,
) -> Result<Caller> {
    let ca = authority.certificate().to_owned();
    let context = match path.try_exists()?.then(|| Context::load(path)).transpose()? {
        Some(old) if old.ca == ca => Context { coordinators, ..old },
        old => {
            // The date stays through a rotation, since it says whether a revocation covers the key.
            let of_this_fleet = old.as_ref().filter(|old| earlier.iter().any(|it| it.certificate == old.ca));
            let made_at = of_this_fleet.map(holder).transpose()?.and_then(|it| it.bootstrapped_at);
            let key = old.map_or_else(new_key, |old| KeyPair::from_pem(&old.key));
            let key = key.context("the admin context's key is unreadable")?;
            let certificate = authority.issue_admin(&key, made_at.unwrap_or_else(Timestamp::now))?;
            Context { version: context::VERSION, coordinators, ca, certificate, key: key.serialize_pem() }
        }
    };
    let caller = Caller { ca: Some(authority.fingerprint()), ..holder(&context)? };
    context.save(path).map(|()| caller)
}
