//! The read-only status socket: `GET /v1/status` and `GET /metrics`.

use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use sluice_api::status::{AgentStatus, StepView};
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::net::UnixListener;

use crate::Agent;

pub fn bind(path: &Path) -> Result<UnixListener> {
    let bind = || -> Result<UnixListener> {
        match fs::symlink_metadata(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                fs::create_dir_all(path.parent().unwrap_or(path))?
            }
            found => {
                ensure!(found?.file_type().is_socket(), "it exists, and is not a socket");
                ensure!(UnixStream::connect(path).is_err(), "another agent is serving it");
                fs::remove_file(path)?;
            }
        }
        // Nobody can connect until the mode is right.
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        socket.bind(&SockAddr::unix(path)?)?;
        fs::set_permissions(path, Permissions::from_mode(0o660))?;
        socket.set_nonblocking(true)?;
        socket.listen(16)?;
        Ok(UnixListener::from_std(socket.into())?)
    };
    bind().with_context(|| format!("cannot make the status socket {}", path.display()))
}

pub async fn serve(listener: UnixListener, agent: Arc<Agent>) -> Result<()> {
    let router =
        Router::new().route("/v1/status", get(status)).route("/metrics", get(metrics)).with_state(agent);
    axum::serve(listener, router).await.context("the status socket failed")
}

async fn status(State(agent): State<Arc<Agent>>) -> Json<AgentStatus> {
    agent.pids.forget_usage().await;
    let facts = agent.facts(agent.network.facts().await).await;
    let (entry, connection) = (agent.journal.read(), agent.connection.borrow().clone());
    Json(AgentStatus {
        cluster: agent.node.cluster.clone(),
        node: agent.node.name.clone(),
        fingerprint: agent.fingerprint,
        enrolled: connection.enrolled,
        connected: connection.connected,
        connection_problem: connection.problem,
        generation: entry.generation(),
        last_step: entry.step.map(|step| StepView {
            rollout: step.order.rollout,
            name: step.order.step,
            state: step.state,
        }),
        facts,
    })
}

async fn metrics(agent: State<Arc<Agent>>) -> Result<impl IntoResponse, StatusCode> {
    let Json(status) = status(agent).await;
    let network = &status.facts.network;
    let mut registry = Registry::with_prefix("sluice");
    let mut flag = |name, help, on: bool| registry.register(name, help, ConstGauge::new(i64::from(on)));
    flag("agent_enrolled", "Whether the coordinator has enrolled this node", status.enrolled);
    flag("agent_connected", "Whether the last exchange with the coordinator worked", status.connected);
    flag("mtu_clamped", "Whether senders are clamped for an MTU change", !network.clamp.is_empty());
    flag(
        "mtu_drifted",
        "Whether a link or a pod has left the MTU of the last change",
        !network.drift().is_empty(),
    );

    let upgrade = &status.facts.upgrade;
    flag(
        "upgrade_failed",
        "Whether the last stage of an upgrade failed or fell back",
        upgrade.state.is_failed(),
    );
    if let Some(at) = upgrade.rollback_expires_at {
        let help = "When the old stateroot's certificates make a rollback expire";
        registry.register("upgrade_rollback_expiry_timestamp_seconds", help, ConstGauge::new(at.as_second()));
    }
    let state = Family::<[(&str, String); 1], Gauge>::default();
    state.get_or_create(&[("state", upgrade.state.to_string())]).set(1);
    registry.register("upgrade_state", "How far an upgrade has got", state);

    let (links, pods) = <(Family<[(&str, String); 1], Gauge>, Family<[(&str, u32); 1], Gauge>)>::default();
    for link in &network.interfaces {
        links.get_or_create(&[("interface", link.name.escape_default().to_string())]).set(link.mtu.into());
    }
    for group in &network.pods {
        pods.get_or_create(&[("mtu", group.mtu)]).set(group.count.try_into().unwrap_or(i64::MAX));
    }
    registry.register("interface_mtu_bytes", "The MTU of each link that a change would move", links);
    registry.register("pods", "Pods on this node's overlay, by MTU", pods);

    crate::pids_metrics::register(&mut registry, &status.facts.pids);

    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry)
        .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
}
