//! The route that starts a stage of an upgrade.

use axum::Json;

use super::rollouts::roll_call_of;
use super::{Admin, Body, Reply};
use crate::coordinator::state::State;
use crate::model::api::UpgradeReply;
use crate::model::name::NodeId;
use crate::model::refusal::Refusal;
use crate::model::upgrade::UpgradeRequest;
use crate::upgrade::plan;

pub async fn start(admin: Admin, Body(request): Body<UpgradeRequest>) -> Reply<UpgradeReply> {
    let choose = move |state: &mut State, _| {
        let named =
            request.nodes.iter().map(|node| state.resolve(node)).collect::<Result<Vec<NodeId>, Refusal>>()?;
        let chosen =
            plan::select(&state.gate, &request, &named)?.iter().map(|node| node.record.id.clone()).collect();
        Ok((request, named, chosen))
    };
    let Json((request, named, chosen)) = admin.run(choose).await?;
    roll_call_of(&admin, move |_| chosen, &[]).await?;
    let start = move |state: &mut State, by: String| {
        state.find_host()?;
        let (proposal, plan) = plan::plan(&state.gate, &request, &named, &by)?;
        let rollout = proposal.filter(|_| !request.dry_run).map(|it| state.start(it)).transpose()?;
        Ok(UpgradeReply { plan, rollout })
    };
    admin.run(start).await
}
