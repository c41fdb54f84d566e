//! Serves the dashboard to one user, on loopback.

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use axum::Router;
use sluice_client::Client;
use tokio::net::TcpListener;

use crate::{Guard, Reach, Session};

pub struct Dashboard {
    listener: TcpListener,
    router: Router,
    pub url: String,
}

impl Dashboard {
    pub async fn open(client: Client, port: u16) -> Result<Self> {
        let session = Arc::new(Session { context: client.own_context().await?, client });
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.map_err(|error| {
            anyhow!("cannot listen on port {port}: {error}\n  Choose another --port, or leave it out.")
        })?;
        let guard = Guard::new(Reach::Loopback);
        let url = guard.link(
            &format!("http://{}", listener.local_addr()?),
            session.context.name.clone(),
            session,
        )?;
        Ok(Self { listener, router: crate::router(guard.into(), Ok), url })
    }

    pub async fn serve(self) -> Result<()> {
        axum::serve(self.listener, self.router).await.context("cannot serve the dashboard")
    }
}
