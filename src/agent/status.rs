//! Serves the read-only status socket: `GET /v1/status`, `GET /v1/reconciled` and `GET /metrics`.

use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hyper::body::Incoming;
use hyper::header::{ALLOW, CONTENT_LENGTH, CONTENT_TYPE};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus_client::registry::Registry;
use sluice_api::kinds::Facts;
use sluice_api::status::{AgentStatus, RECONCILED, StepView};
use sluice_executors::{Executors, Freshness, register_gauge};
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::net::UnixListener;

use crate::state::Agent;

const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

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
        // The socket listens only after its mode is set, so nobody can connect before then.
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
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // The agent may have run out of file descriptors, and must go on with its work.
            tokio::time::sleep(Duration::from_secs(1)).await;
            continue;
        };
        let agent = agent.clone();
        let service = service_fn(move |request| respond(agent.clone(), request));
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

/// hyper leaves out the body in its answer to HEAD.
async fn respond(agent: Arc<Agent>, request: Request<Incoming>) -> hyper::http::Result<Response<String>> {
    let empty = |status| Response::builder().status(status).header(CONTENT_LENGTH, 0);
    let (content_type, body) = match (request.uri().path(), request.method()) {
        ("/v1/status", &Method::GET | &Method::HEAD) => {
            ("application/json", serde_json::to_string(&status(&agent).await).ok())
        }
        ("/metrics", &Method::GET | &Method::HEAD) => (OPENMETRICS, metrics(&agent).await.ok()),
        (RECONCILED, &Method::GET | &Method::HEAD) => {
            agent.executors.until_pods_are_reconciled().await;
            return Response::builder().status(StatusCode::NO_CONTENT).body(String::new());
        }
        ("/v1/status" | "/metrics" | RECONCILED, _) => {
            return empty(StatusCode::METHOD_NOT_ALLOWED).header(ALLOW, "GET,HEAD").body(String::new());
        }
        _ => return empty(StatusCode::NOT_FOUND).body(String::new()),
    };
    match body {
        Some(body) => Response::builder().header(CONTENT_TYPE, content_type).body(body),
        None => empty(StatusCode::INTERNAL_SERVER_ERROR).body(String::new()),
    }
}

async fn status(agent: &Agent) -> AgentStatus {
    let facts = agent.facts(Freshness::Fresh).await;
    let (entry, connection) = (agent.journal.read(), agent.connection.borrow().clone());
    AgentStatus {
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
    }
}

async fn metrics(agent: &Agent) -> Result<String, std::fmt::Error> {
    let status = status(agent).await;
    encode(&agent.executors, &status.facts, status.enrolled, status.connected)
}

fn encode(
    executors: &Executors,
    facts: &Facts,
    enrolled: bool,
    connected: bool,
) -> Result<String, std::fmt::Error> {
    let mut registry = Registry::with_prefix("sluice");
    for (name, help, is_on) in [
        ("agent_enrolled", "Whether the coordinator has enrolled this node", enrolled),
        ("agent_connected", "Whether the last exchange with the coordinator worked", connected),
    ] {
        register_gauge(&mut registry, name, help, is_on);
    }
    executors.metrics(facts, &mut registry);
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).map(|()| text)
}

#[test]
fn the_committed_reference_is_current() {
    use sluice_formats::manual;
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("agent.toml");
    fs::write(
        &path,
        format!("coordinators = ['https://192.0.2.1']\nroot = {0:?}\nstate_dir = {0:?}", dir.path()),
    )
    .unwrap();
    let config = crate::config::Config::load(&path).unwrap();
    let executors =
        config.executors(sluice_executors::journal::Journal::open(&config.state_dir).unwrap().into());
    // These facts have everything that a metric is left out without.
    let facts = serde_json::json!({
        "network": {"interfaces": [{"name": "eth0", "layer": "nic", "mtu": 1500}], "pods": [{"mtu": 1400, "count": 1}]},
        "pids": {"platform": 4096, "loaded": 4096, "crio_ceiling": 1024},
        "upgrade": {"rollback_expires_at": "2030-01-01T00:00:00Z"},
    });
    let scrape = encode(&executors, &serde_json::from_value(facts).unwrap(), true, true).unwrap();
    manual::assert_section_is_committed("docs/reference/metrics.md", "agent", &manual::metrics(&scrape));
}
