//! This module decides whether it is the new system's fault that its agent has no coordinator. The supervisor looks
//! for one by itself, at the addresses, through the proxy and with the CAs that worked in the old system.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use sluice_os::document;
use sluice_os::proxy::ProxySettings;
use url::Url;

use super::session::UpgradeSession;
use crate::journal::upgrade::UpgradeJournal;

/// This file is kept beside the journal.
const FILE: &str = "coordinators.json";
const TIMEOUT: Duration = Duration::from_secs(8);

#[derive(Serialize, Deserialize)]
pub struct Coordinators {
    ca: String,
    #[serde(default)]
    proxy: ProxySettings,
    /// Each URL comes with those of its addresses that the old system had a route to.
    known: Vec<(String, Vec<SocketAddr>)>,
}

/// Connecting a UDP socket only asks the kernel, and sends nothing.
fn has_route(to: &SocketAddr) -> bool {
    let any: IpAddr = if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    UdpSocket::bind((any, 0)).and_then(|socket| socket.connect(to)).is_ok()
}

impl Coordinators {
    /// This runs in the old stateroot, before the switch.
    pub fn record(session: &UpgradeSession) -> Result<()> {
        let Some(agent) = &session.machine.agent else { return Ok(()) };
        let mut known = Vec::new();
        for url in agent.coordinators.iter().cloned().map(String::from) {
            // A name that has no address now is looked up again when it is needed.
            let mut addresses = Url::parse(&url)?.socket_addrs(|| None).unwrap_or_default();
            addresses.retain(has_route);
            known.push((url, addresses));
        }
        let ca = agent.trusted.clone().map_or_else(|| document::read_text(&agent.ca_file), Ok)?;
        let this = Self { ca, proxy: ProxySettings::of_node(session.root)?, known };
        session.journal.put(FILE, &serde_json::to_vec(&this)?)
    }

    pub fn read(root: &Path) -> Result<Self> {
        document::read_json(&UpgradeJournal(root).dir().join(FILE))
    }

    /// Returns evidence that the fault lies on this node. An outage, or a path that is cut further away, gives none.
    pub async fn local_fault(&self) -> Result<Option<&'static str>> {
        let addresses: Vec<&SocketAddr> = self.known.iter().flat_map(|(_, addresses)| addresses).collect();
        if !addresses.is_empty() && !addresses.into_iter().any(has_route) {
            return Ok(Some("the new system has no route to the coordinator, and the old one had"));
        }
        let answers = join_all(self.known.iter().map(|(url, addresses)| self.answers(url, addresses))).await;
        let is_up = answers.into_iter().collect::<Result<Vec<_>>>()?.contains(&true);
        Ok(is_up.then_some("the agent has not reached the coordinator, which answers"))
    }

    /// Any HTTP answer proves that a coordinator is up, since a standby does not listen and a load balancer has no
    /// certificate from this CA.
    async fn answers(&self, url: &str, addresses: &[SocketAddr]) -> Result<bool> {
        let url = Url::parse(url)?;
        let builder = || sluice_client::http(sluice_client::roots(&self.ca)?, None, sluice_client::TLS_13);
        let mut direct = builder()?;
        if let Some(name) = url.domain().filter(|_| !addresses.is_empty()) {
            direct = direct.resolve_to_addrs(name, addresses);
        }
        let mut requests = vec![direct.build()?.get(url.clone())];
        // The agent does without a proxy that is mistyped, too.
        if let Ok(Some(proxy)) = sluice_client::proxy::for_url(&self.proxy, &url) {
            requests.push(builder()?.proxy(proxy).build()?.get(url));
        }
        Ok(join_all(requests.into_iter().map(|it| it.timeout(TIMEOUT).send()))
            .await
            .iter()
            .any(Result::is_ok))
    }
}

#[cfg(test)]
#[tokio::test]
async fn a_coordinator_is_sought_through_the_old_systems_proxy() {
    use tokio::io::AsyncReadExt;
    let proxy = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let ca = rcgen::generate_simple_self_signed(["ca".into()]).unwrap().cert.pem();
    let coordinators = Coordinators {
        ca,
        proxy: ProxySettings {
            https: format!("http://{}", proxy.local_addr().unwrap()),
            ..Default::default()
        },
        known: Vec::new(),
    };
    let (mut request, own) = ([0; 24], [proxy.local_addr().unwrap()]);
    let listen = async {
        // The direct try comes here too, so that nothing leaves the machine.
        while !request.starts_with(b"CONNECT") {
            proxy.accept().await.unwrap().0.read_exact(&mut request).await.unwrap();
        }
        drop(proxy);
    };
    let (answers, ()) = tokio::join!(coordinators.answers("https://coordinator.test", &own), listen);
    assert_eq!((answers.unwrap(), &request), (false, b"CONNECT coordinator.test"));
}
