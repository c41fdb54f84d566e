//! Makes the calls that need a context.

use anyhow::Result;
use reqwest::{Method, RequestBuilder};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sluice_api::admin::{
    AbortOptions, ApproveRequest, ChangeReply, ClusterRequest, ClusterView, ConfirmRequest, ContextRequest,
    ContextView, DashboardLink, InventoryReply, LabelRequest, LoginRequest, NEXT_PAGE, NewContext, NewToken,
    NodeFilter, NodeView, PauseRequest, PoolApproval, PoolRequest, PoolView, RevokedContext, RolloutFilter,
    RolloutReport, RolloutView, SkipRequest, TokenRequest,
};
use sluice_api::apply::{ApplyRequest, ItemOutcome};
use sluice_api::audit::AuditEntry;
use sluice_api::ca::{CaStatus, Renewal, RenewalRequest, RotationOptions};
use sluice_api::diagnosis::Diagnosis;
use sluice_api::kinds::mtu::MtuSetting;
use sluice_api::kinds::pids::KubeletConfig;
use sluice_api::kinds::pids::request::KubeletConfigView;
use sluice_api::name::{ClusterName, ConfigName, NodeId, NodeRef, PoolName, RolloutId};
use sluice_api::owner::Owned;
use sluice_api::request::ChangeRequest;
use sluice_api::trust::Approval;

use crate::{Client, read};

/// A page is small enough that making one does not hold up the nodes' orders.
const PAGE: usize = 500;

impl Client {
    async fn call<T: DeserializeOwned>(&self, method: Method, path: &[&str]) -> Result<T> {
        read(self.send(method, path, |request| request).await?).await
    }

    async fn list<T: DeserializeOwned>(&self, noun: &str, filter: &impl Serialize) -> Result<Vec<T>> {
        let (mut all, mut after) = (Vec::new(), None::<String>);
        loop {
            let page =
                |it: RequestBuilder| it.query(filter).query(&[("limit", PAGE)]).query(&[("after", &after)]);
            let response = self.send(Method::GET, &[noun], page).await?;
            after =
                response.headers().get(NEXT_PAGE).map(|next| next.to_str().map(String::from)).transpose()?;
            all.extend(read::<Vec<T>>(response).await?);
            if after.is_none() {
                return Ok(all);
            }
        }
    }

    pub async fn apply(&self, request: &ApplyRequest) -> Result<Vec<ItemOutcome>> {
        self.post(&["apply"], request).await
    }

    /// Plans a change of any kind, and starts it unless it is a dry run.
    pub async fn change<R: ChangeRequest>(&self, request: &R) -> Result<ChangeReply<R>> {
        self.post(&[R::ROUTE], request).await
    }

    pub async fn audit(&self) -> Result<Vec<AuditEntry>> {
        self.list("audit", &()).await
    }

    pub async fn contexts(&self) -> Result<Vec<ContextView>> {
        self.list("contexts", &()).await
    }

    pub async fn own_context(&self) -> Result<ContextView> {
        self.call(Method::GET, &["context"]).await
    }

    pub async fn create_context(&self, request: &ContextRequest) -> Result<NewContext> {
        self.post(&["contexts"], request).await
    }

    pub async fn revoke_context(&self, name: &str) -> Result<RevokedContext> {
        self.call(Method::DELETE, &["contexts", name]).await
    }

    pub async fn log_in(&self, request: &LoginRequest) -> Result<NewContext> {
        self.post(&["login"], request).await
    }

    pub async fn dashboard_link(&self) -> Result<DashboardLink> {
        self.call(Method::POST, &["dashboard", "links"]).await
    }

    pub async fn renew_context(&self, request: &RenewalRequest) -> Result<Renewal> {
        self.post(&["context", "renew"], request).await
    }

    pub async fn ca_status(&self) -> Result<CaStatus> {
        self.call(Method::GET, &["ca"]).await
    }

    pub async fn rotate_ca(&self, force: bool) -> Result<CaStatus> {
        self.post(&["ca", "rotate"], &RotationOptions { force }).await
    }

    pub async fn finish_rotation(&self, force: bool) -> Result<CaStatus> {
        self.post(&["ca", "finish"], &RotationOptions { force }).await
    }

    pub async fn confirm_nodes(&self, nodes: Vec<NodeRef>) -> Result<Vec<NodeId>> {
        self.post(&["confirmations"], &ConfirmRequest { nodes }).await
    }

    pub async fn create_token(&self, request: &TokenRequest) -> Result<NewToken> {
        self.post(&["tokens"], request).await
    }

    pub async fn nodes(&self, filter: &NodeFilter) -> Result<Vec<NodeView>> {
        self.list("nodes", filter).await
    }

    pub async fn node(&self, node: &NodeRef) -> Result<NodeView> {
        self.call(Method::GET, &["nodes", &node.to_string()]).await
    }

    pub async fn approve_node(&self, node: &NodeRef, request: &ApproveRequest) -> Result<NodeView> {
        self.post(&["nodes", &node.to_string(), "approve"], request).await
    }

    pub async fn label_node(&self, node: &NodeRef, request: &LabelRequest) -> Result<NodeView> {
        self.post(&["nodes", &node.to_string(), "labels"], request).await
    }

    pub async fn remove_node(&self, node: &NodeRef) -> Result<NodeView> {
        self.call(Method::DELETE, &["nodes", &node.to_string()]).await
    }

    pub async fn approve_all(&self, approvals: &[Approval]) -> Result<InventoryReply> {
        self.post(&["approvals"], &approvals).await
    }

    pub async fn clusters(&self) -> Result<Vec<ClusterView>> {
        self.list("clusters", &()).await
    }

    pub async fn add_cluster(&self, name: &ClusterName, request: &ClusterRequest) -> Result<ClusterView> {
        self.post(&["clusters", &name.to_string()], request).await
    }

    pub async fn remove_cluster(&self, name: &ClusterName) -> Result<ClusterView> {
        self.call(Method::DELETE, &["clusters", &name.to_string()]).await
    }

    pub async fn pools(&self) -> Result<Vec<PoolView>> {
        self.list("pools", &()).await
    }

    pub async fn set_pool(&self, pool: &PoolName, request: &PoolRequest) -> Result<PoolView> {
        self.post(&["pools", &pool.to_string()], request).await
    }

    pub async fn delete_pool(&self, pool: &PoolName) -> Result<PoolView> {
        self.call(Method::DELETE, &["pools", &pool.to_string()]).await
    }

    pub async fn pause_pool(&self, pool: &PoolName, reason: Option<String>) -> Result<PoolView> {
        self.post(&["pools", &pool.to_string(), "pause"], &PauseRequest { reason }).await
    }

    pub async fn resume_pool(&self, pool: &PoolName) -> Result<PoolView> {
        self.call(Method::POST, &["pools", &pool.to_string(), "resume"]).await
    }

    pub async fn diagnose(&self, cluster: &ClusterName) -> Result<Diagnosis> {
        self.call(Method::GET, &["clusters", &cluster.to_string(), "diagnosis"]).await
    }

    pub async fn mtu_settings(&self) -> Result<Vec<Owned<MtuSetting>>> {
        self.list("mtu", &()).await
    }

    pub async fn unset_mtu(&self, cluster: &ClusterName) -> Result<MtuSetting> {
        self.call(Method::DELETE, &["mtu", &cluster.to_string()]).await
    }

    pub async fn kubelet_configs(&self) -> Result<Vec<Owned<KubeletConfig>>> {
        self.list("kubeletconfigs", &()).await
    }

    pub async fn kubelet_config(
        &self,
        cluster: Option<&ClusterName>,
        name: Option<&ConfigName>,
    ) -> Result<KubeletConfigView> {
        let cluster = cluster.map_or(KubeletConfig::EVERY_CLUSTER.into(), ToString::to_string);
        let name = name.map(ToString::to_string);
        let path: Vec<&str> = ["kubeletconfigs", &cluster].into_iter().chain(name.as_deref()).collect();
        self.call(Method::GET, &path).await
    }

    pub async fn rollouts(&self, filter: &RolloutFilter) -> Result<Vec<RolloutView>> {
        self.list("rollouts", filter).await
    }

    pub async fn recent_rollouts(&self) -> Result<Vec<RolloutView>> {
        self.rollouts(&RolloutFilter { recent: true }).await
    }

    pub async fn rollout(&self, id: RolloutId) -> Result<RolloutView> {
        self.call(Method::GET, &["rollouts", &id.to_string()]).await
    }

    pub async fn rollout_report(&self, id: RolloutId) -> Result<RolloutReport> {
        self.call(Method::GET, &["rollouts", &id.to_string(), "report"]).await
    }

    pub async fn approve_pools(&self, id: RolloutId, pools: Vec<PoolName>) -> Result<RolloutView> {
        self.post(&["rollouts", &id.to_string(), "approve"], &PoolApproval { pools }).await
    }

    pub async fn abort_rollout(&self, id: RolloutId, now: bool) -> Result<RolloutView> {
        let path = ["rollouts", &id.to_string(), "abort"];
        read(self.send(Method::POST, &path, |request| request.query(&AbortOptions { now })).await?).await
    }

    pub async fn retry_rollout(&self, id: RolloutId) -> Result<RolloutView> {
        self.call(Method::POST, &["rollouts", &id.to_string(), "retry"]).await
    }

    pub async fn skip_node(&self, id: RolloutId, node: NodeRef) -> Result<RolloutView> {
        self.post(&["rollouts", &id.to_string(), "skip"], &SkipRequest { node }).await
    }
}
