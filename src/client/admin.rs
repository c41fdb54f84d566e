//! The calls that need an admin context.

use anyhow::Result;
use reqwest::Method;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Client, REQUEST_TIMEOUT};
use crate::model::api::{
    ApproveRequest, ClusterRequest, ClusterView, InventoryReply, KubeletConfigReply, KubeletConfigRequest,
    KubeletConfigView, LabelRequest, MtuReply, MtuRequest, NewToken, NodeView, PauseRequest, PoolRequest,
    PoolView, RolloutView, SkipRequest, TokenRequest, UpgradeReply,
};
use crate::model::mtu::MtuSetting;
use crate::model::name::{ClusterName, ConfigName, NodeRef, PoolName};
use crate::model::pids::KubeletConfig;
use crate::model::rollout::RolloutId;
use crate::model::trust::Approval;
use crate::model::upgrade::UpgradeRequest;

impl Client {
    async fn call<T: DeserializeOwned>(&self, method: Method, path: &[&str]) -> Result<T> {
        self.send(method, path, None::<&()>, REQUEST_TIMEOUT).await
    }

    async fn post<T: DeserializeOwned>(&self, path: &[&str], body: &impl Serialize) -> Result<T> {
        self.send(Method::POST, path, Some(body), REQUEST_TIMEOUT).await
    }

    pub async fn create_token(&self, request: &TokenRequest) -> Result<NewToken> {
        self.post(&["tokens"], request).await
    }

    pub async fn upgrade(&self, request: &UpgradeRequest) -> Result<UpgradeReply> {
        self.post(&["upgrades"], request).await
    }

    pub async fn nodes(&self) -> Result<Vec<NodeView>> {
        self.call(Method::GET, &["nodes"]).await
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
        self.call(Method::GET, &["clusters"]).await
    }

    pub async fn add_cluster(&self, name: &ClusterName, request: &ClusterRequest) -> Result<ClusterView> {
        self.post(&["clusters", &name.to_string()], request).await
    }

    pub async fn remove_cluster(&self, name: &ClusterName) -> Result<ClusterView> {
        self.call(Method::DELETE, &["clusters", &name.to_string()]).await
    }

    pub async fn pools(&self) -> Result<Vec<PoolView>> {
        self.call(Method::GET, &["pools"]).await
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

    pub async fn set_mtu(&self, request: &MtuRequest) -> Result<MtuReply> {
        self.post(&["mtu"], request).await
    }

    pub async fn mtu_settings(&self) -> Result<Vec<MtuSetting>> {
        self.call(Method::GET, &["mtu"]).await
    }

    pub async fn unset_mtu(&self, cluster: &ClusterName) -> Result<MtuSetting> {
        self.call(Method::DELETE, &["mtu", &cluster.to_string()]).await
    }

    pub async fn kubelet_configs(&self) -> Result<Vec<KubeletConfig>> {
        self.call(Method::GET, &["kubeletconfigs"]).await
    }

    pub async fn kubelet_config(
        &self,
        cluster: &ClusterName,
        name: Option<&ConfigName>,
    ) -> Result<KubeletConfigView> {
        let (cluster, name) = (cluster.to_string(), name.map(ToString::to_string));
        let path: Vec<&str> = ["kubeletconfigs", &cluster].into_iter().chain(name.as_deref()).collect();
        self.call(Method::GET, &path).await
    }

    pub async fn change_kubelet_config(&self, request: &KubeletConfigRequest) -> Result<KubeletConfigReply> {
        self.post(&["kubeletconfigs"], request).await
    }

    pub async fn rollouts(&self) -> Result<Vec<RolloutView>> {
        self.call(Method::GET, &["rollouts"]).await
    }

    pub async fn rollout(&self, id: RolloutId) -> Result<RolloutView> {
        self.call(Method::GET, &["rollouts", &id.to_string()]).await
    }

    pub async fn abort_rollout(&self, id: RolloutId) -> Result<RolloutView> {
        self.call(Method::POST, &["rollouts", &id.to_string(), "abort"]).await
    }

    pub async fn retry_rollout(&self, id: RolloutId) -> Result<RolloutView> {
        self.call(Method::POST, &["rollouts", &id.to_string(), "retry"]).await
    }

    pub async fn skip_node(&self, id: RolloutId, node: NodeRef) -> Result<RolloutView> {
        self.post(&["rollouts", &id.to_string(), "skip"], &SkipRequest { node }).await
    }
}
