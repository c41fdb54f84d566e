//! With `--keep`, a demo stays up. A proxy lets the user's own shell reach a coordinator that lives in a namespace.

use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;

use anyhow::{Context as _, Result, anyhow};
use sluice_client::Endpoint;
use sluice_client::context::Context;
use sluice_host::netns;
use tokio::net::{TcpSocket, TcpStream};

use crate::lab::{self, Lab};
use crate::sites;

const SITES: usize = 6;
const SITES_POOL: &str = "sites";

pub fn invitation(context: &Path, commands: impl Iterator<Item = String>) -> String {
    format!(
        "\nAll of it stays up until Ctrl-C. In another terminal:\n\n  \
         export SLUICE_CONTEXT={}\n  \
         sluice dashboard    # prints a link for your browser, and keeps running\n  \
         sluice pool list\n  {}",
        context.display(),
        Vec::from_iter(commands).join("\n  "),
    )
}

/// A socket stays in the namespace that it was made in, so this must be called before the sandbox is entered.
pub fn listen() -> Result<TcpListener> {
    TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen on loopback")
}

/// Passes connections on to the coordinator, for ever. TLS runs end to end through it.
pub fn serve(lab: &Lab, listener: TcpListener, dir: &Path, note: fn(&str)) -> Result<()> {
    let endpoint =
        Endpoint::try_from(format!("https://{}", listener.local_addr()?)).map_err(|error| anyhow!(error))?;
    let path = dir.join("admin.toml");
    let context = Context::load(&lab.context())?;
    let _sites = sites::start(SITES, &[SITES_POOL.into()], &context, Some(&lab.hub), |it| lab.run(it))?;
    Context { coordinators: vec![endpoint], ..context }.save(&path)?;
    note(&format!(
        "\nThe pool \"{SITES_POOL}\" has {SITES} SIMULATED single-node clusters, for PID limits and upgrades."
    ));
    let of_lab = [
        format!(
            "sluice mtu set --cluster {} --machine 9000 --overlay 8950 --pause-before c --wait",
            lab::CLUSTER
        ),
        format!(
            "sluice status --socket /proc/{}/root{}",
            std::process::id(),
            lab.socket(&lab.nodes[0]).display()
        ),
    ];
    note(&invitation(&path, of_lab.into_iter().chain(sites::suggestions(SITES_POOL))));

    listener.set_nonblocking(true)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let listener = tokio::net::TcpListener::from_std(listener)?;
        loop {
            let (outside, _) = listener.accept().await?;
            tokio::spawn(relay(outside, netns::within(&lab.hub, || Ok(TcpSocket::new_v4()?))?));
        }
    })
}

/// An error ends the connection, which is how the client learns of it.
async fn relay(mut outside: TcpStream, socket: TcpSocket) -> Result<()> {
    let mut inside = socket.connect(lab::COORDINATOR).await?;
    outside.set_nodelay(true)?;
    inside.set_nodelay(true)?;
    tokio::io::copy_bidirectional(&mut outside, &mut inside).await?;
    Ok(())
}
