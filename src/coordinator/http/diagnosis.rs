//! These routes serve `sluice doctor`. They gather the checks of a cluster and its nodes, and change nothing.

use std::time::Duration;

use anyhow::anyhow;
use axum::Json;
use axum::extract::State as Shared;
use futures_util::future::join_all;
use sluice_api::cluster::Access;
use sluice_api::diagnosis::{Check, DiagnosedNode, Diagnosis};
use sluice_api::name::{ClusterName, NodeName};
use sluice_api::node::Presence;
use sluice_api::refusal::{Refusal, RefusalKind, some_of};
use sluice_openshift::access;
use sluice_openshift::objects::Objects;
use sluice_planners::Planners;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::error::Reply;
use super::extract::{Api, Body, Path};
use super::user::User;
use crate::principal::Principal;
use crate::state::State;
use crate::state::trust::Caller;

/// This is well within the time that the CLI waits for an answer.
const LONGEST_WAIT: Duration = Duration::from_secs(22);

/// This is what the coordinator knows without asking anyone, and whom it has asked.
struct Begun {
    diagnosis: Diagnosis,
    access: Option<Access>,
    asked: Vec<(NodeName, oneshot::Receiver<Vec<Check>>)>,
}

pub async fn of_cluster(user: User, Path(cluster): Path<ClusterName>) -> Reply<Diagnosis> {
    let Json(Begun { mut diagnosis, access, asked }) =
        user.run(true, move |state, by| begin(state, by, cluster)).await?;
    let of_api = async {
        let Some(access) = &access else { return Vec::new() };
        let read = async {
            anyhow::Ok(Planners::diagnose(&Objects(access::connect(access).await?.0), &diagnosis.nodes).await)
        };
        let read = timeout(LONGEST_WAIT, read)
            .await
            .unwrap_or_else(|_| Err(anyhow!("its API did not answer in time")));
        read.unwrap_or_else(|error| {
            vec![Check::fail("agent.checks", &format!("{error:#}"), "Try again when the API answers.")]
        })
    };
    let of_nodes = join_all(asked.into_iter().map(|(node, checks)| async move {
        let checks = timeout(LONGEST_WAIT, checks).await.ok().and_then(Result::ok).unwrap_or_else(|| {
            let way_out = "Try again, or run `sluice doctor` on the node. An agent that has no such command needs an update.";
            vec![Check::fail("agent.checks", "the node did not send its checks in time", way_out)]
        });
        Vec::from_iter(checks.into_iter().map(|check| check.on(&node)))
    }));
    let (of_api, of_nodes) = tokio::join!(of_api, of_nodes);
    diagnosis.checks.extend(of_api.into_iter().chain(of_nodes.into_iter().flatten()));
    Ok(Json(diagnosis))
}

fn begin(state: &mut State, by: &Principal, cluster: ClusterName) -> Result<Begun, Refusal> {
    by.check(
        by.covers_cluster(&state.gate, &cluster),
        format_args!("cluster \"{cluster}\", or a node of it,"),
    )?;
    let (gate, access) = (&state.gate, state.clusters.records.get(&cluster).map(|it| it.access.clone()));
    if access.is_none() && gate.cluster(&cluster).next().is_none() {
        let hint = "`sluice node list` and `sluice cluster list` show those that exist.";
        return Err(Refusal::new(RefusalKind::NotFound, format!("there is no cluster \"{cluster}\""), hint));
    }
    let mut checks = api_checks(state, &cluster);
    let (mut nodes, mut asked) = (Vec::new(), Vec::new());
    for node in gate.cluster(&cluster) {
        let (id, name) = (&node.record.id, &node.record.id.name);
        let problems = Some(state.node_view(id)?.problems.join("; ")).filter(|it| !it.is_empty());
        let way_out = format!("`sluice node show {id}` has the details.");
        checks.push(
            Check::unless("agent.state", problems, "the coordinator sees no problem", &way_out).on(name),
        );
        nodes.extend(node.record.facts.clone().map(|facts| DiagnosedNode { name: name.clone(), facts }));
        let unreachable = match node.presence {
            Presence::Offline => Some("the node is offline"),
            _ => node
                .is_resting
                .then_some("the node is resting, since the coordinator is short of connections"),
        };
        match unreachable {
            Some(why) => {
                checks.push(Check::fail("agent.checks", why, "Run `sluice doctor` on the node.").on(name))
            }
            None => asked.push((name.clone(), state.sessions.request_checks(id))),
        }
    }
    let sluice_version = env!("CARGO_PKG_VERSION").into();
    Ok(Begun {
        diagnosis: Diagnosis { sluice_version, cluster: Some(cluster), checks, nodes },
        access,
        asked,
    })
}

fn api_checks(state: &State, cluster: &ClusterName) -> Vec<Check> {
    let add = format!("Run `sluice cluster add {cluster} --kubeconfig FILE`.");
    let Ok(view) = state.cluster_view(cluster) else {
        let why = "the cluster has not been added, so its Nodes and operators are not known, and no node can be drained";
        return vec![Check::fail("agent.api", why, &add)];
    };
    let agentless =
        (!view.without_agent.is_empty()).then(|| format!("no agent on {}", some_of(&view.without_agent)));
    let way_out = "Install it with `sluice machineconfig`. Only `--strategy mco` works without.";
    let coverage = match view.problem {
        Some(_) => Check::skip("agent.coverage", "the cluster's Nodes are not known"),
        None => Check::unless("agent.coverage", agentless, "every Node has an agent", way_out),
    };
    let found = format!("{} Nodes and {} pools are seen", view.nodes, view.pools.len());
    vec![Check::unless("agent.api", view.problem, &found, &add), coverage]
}

pub async fn of_node(Shared(api): Shared<Api>, caller: Caller, Body(checks): Body<Vec<Check>>) -> Reply<()> {
    let take = api.engine.call(move |state| {
        let node = state.require_node(caller)?;
        state.sessions.take_checks(&node, &checks);
        Ok(())
    });
    Ok(Json(take.await?))
}
