//! This module reads and writes a cluster's objects. Every request is made in JSON by code that is not generic, so
//! each further kind adds little to the node's program.

use std::marker::PhantomData;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use kube::Client;
use kube::core::Request;
use kube::core::params::{DeleteParams, GetParams, ListParams, Patch, PatchParams, PostParams};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::access;
use crate::resources::kubernetes::ApiResourceList;
use crate::resources::{Manifest, Resource, parse};

/// A single-node cluster that has just booted is slow.
const TIMEOUT: Duration = Duration::from_secs(30);
const PAGE: u32 = 100;

pub struct Objects(pub Client);

/// A collection holds the objects of one kind, in one namespace or in the whole cluster.
pub struct Collection<'a, T> {
    client: &'a Client,
    request: Request,
    dry_run: bool,
    kind: PhantomData<fn() -> T>,
}

impl Objects {
    /// Connects with the kubeconfig that a control-plane node keeps for its administrator.
    pub async fn connect(root: &Path) -> Result<Self> {
        let client = access::connect_from_node(root, access::NODE_ADMIN).await?;
        client
            .map(Self)
            .with_context(|| format!("there is no /{}, so this is no control-plane node", access::NODE_ADMIN))
    }

    pub fn all<T: Resource>(&self) -> Collection<'_, T> {
        self.collection(format!("{}/{}", T::API, T::PLURAL))
    }

    pub fn namespaced<T: Resource>(&self, namespace: &str) -> Collection<'_, T> {
        self.collection(format!("{}/namespaces/{namespace}/{}", T::API, T::PLURAL))
    }

    /// Opens the collection at a path that a user gave, whose kind Sluice does not know.
    pub fn untyped(&self, path: &str) -> Collection<'_, Value> {
        self.collection(path.into())
    }

    /// Opens the collection that an object of any kind belongs in. Returns `None` if the kind is not installed.
    pub async fn collection_of(&self, object: &Manifest) -> Result<Option<Collection<'_, Value>>> {
        let Manifest { api_version, kind, metadata, .. } = object;
        let (top, group) = (if api_version.contains('/') { "/apis" } else { "/api" }, api_version);
        let served: ApiResourceList = self.collection(top.into()).find(group).await?.unwrap_or_default();
        let found = served.resources.into_iter().find(|it| it.kind == *kind && !it.name.contains('/'));
        Ok(found.map(|resource| match (resource.namespaced, metadata.namespace.as_str()) {
            (false, _) => self.untyped(&format!("{top}/{group}/{}", resource.name)),
            (true, "") => self.untyped(&format!("{top}/{group}/namespaces/default/{}", resource.name)),
            (true, namespace) => {
                self.untyped(&format!("{top}/{group}/namespaces/{namespace}/{}", resource.name))
            }
        }))
    }

    fn collection<T>(&self, path: String) -> Collection<'_, T> {
        Collection { client: &self.0, request: Request::new(path), dry_run: false, kind: PhantomData }
    }
}

impl<T: DeserializeOwned + Default> Collection<'_, T> {
    /// The API server then checks each create, replace and merge, and stores none.
    pub fn dry_run(self) -> Self {
        Self { dry_run: true, ..self }
    }

    pub async fn find(&self, name: &str) -> Result<Option<T>> {
        let request = self.request.get(name, &GetParams::default())?;
        Ok(send(self.client.request_text(request), &self.path_of(name)).await?.as_ref().map(parse))
    }

    pub async fn get(&self, name: &str) -> Result<T> {
        self.find(name).await?.with_context(|| format!("the cluster has no {}", self.path_of(name)))
    }

    /// Lists the objects that match a label selector. Returns `None` if the kind is not installed.
    pub async fn list_if_served(&self, labels: &str) -> Result<Option<Vec<T>>> {
        let (mut objects, mut params) = (Vec::new(), ListParams::default().limit(PAGE).labels(labels));
        loop {
            let Some((page, token)) = list_page(self.client, &self.request, &params).await? else {
                return Ok(None);
            };
            objects.extend(page.iter().map(parse));
            if token.is_empty() {
                return Ok(Some(objects));
            }
            params = params.continue_token(&token);
        }
    }

    /// A kind that is not installed has no objects.
    pub async fn list_labelled(&self, labels: &str) -> Result<Vec<T>> {
        self.list_if_served(labels).await.map(Option::unwrap_or_default)
    }

    pub async fn list(&self) -> Result<Vec<T>> {
        self.list_labelled("").await
    }

    /// Lists a kind that the cluster must have. An empty list is an error, because it would pass any check.
    pub async fn list_required(&self) -> Result<Vec<T>> {
        let objects = self.list().await?;
        ensure!(!objects.is_empty(), "the cluster has no {}", self.request.url_path);
        Ok(objects)
    }

    pub async fn create(&self, object: &Value) -> Result<T> {
        let request = self.request.create(&self.post_params(), serde_json::to_vec(object)?)?;
        let made = send(self.client.request_text(request), &self.request.url_path).await?;
        made.as_ref().map(parse).with_context(|| format!("the cluster has no {}", self.request.url_path))
    }

    /// The object has to state the resource version that it replaces.
    pub async fn replace(&self, name: &str, object: &Value) -> Result<()> {
        let request = self.request.replace(name, &self.post_params(), serde_json::to_vec(object)?)?;
        let made = send(self.client.request_text(request), &self.path_of(name)).await?;
        made.map(drop).with_context(|| format!("the cluster has no {}", self.path_of(name)))
    }

    /// Applies on the server's side, which removes the fields that `manager` gave before and now leaves out.
    pub async fn apply(&self, name: &str, manager: &str, object: &Value) -> Result<()> {
        let request = self.request.patch(name, &PatchParams::apply(manager), &Patch::Apply(object))?;
        let made = send(self.client.request_text(request), &self.path_of(name)).await?;
        made.map(drop).with_context(|| format!("the cluster has no {}", self.request.url_path))
    }

    /// Sends a merge patch, and says whether the object exists.
    pub async fn merge(&self, name: &str, patch: &Value) -> Result<bool> {
        let params = PatchParams { dry_run: self.dry_run, ..PatchParams::default() };
        let request = self.request.patch(name, &params, &Patch::Merge(patch))?;
        Ok(send(self.client.request_text(request), &self.path_of(name)).await?.is_some())
    }

    pub async fn delete(&self, name: &str) -> Result<()> {
        let request = self.request.delete(name, &DeleteParams::default())?;
        send(self.client.request_text(request), &self.path_of(name)).await.map(drop)
    }

    fn post_params(&self) -> PostParams {
        PostParams { dry_run: self.dry_run, ..PostParams::default() }
    }

    fn path_of(&self, name: &str) -> String {
        format!("{}/{name}", self.request.url_path)
    }
}

/// Returns a page's objects, and the token of the next page, which is empty after the last.
async fn list_page(
    client: &Client,
    request: &Request,
    params: &ListParams,
) -> Result<Option<(Vec<Value>, String)>> {
    let path = &request.url_path;
    let Some(mut page) = send(client.request_text(request.list(params)?), path).await? else {
        return Ok(None);
    };
    let Some(Value::Array(objects)) = page.get_mut("items").map(Value::take) else {
        bail!("the cluster's API gave no list at {path}");
    };
    Ok(Some((objects, page["metadata"]["continue"].as_str().unwrap_or_default().into())))
}

/// Returns `None` if the object or its whole kind does not exist. The answer is parsed here, because kube logs one
/// that it cannot parse, and that may be a Secret.
async fn send(request: impl Future<Output = kube::Result<String>>, path: &str) -> Result<Option<Value>> {
    match tokio::time::timeout(TIMEOUT, request).await {
        Ok(Ok(text)) => serde_json::from_str(&text).map(Some).map_err(Into::into),
        Ok(Err(kube::Error::Api(status))) if status.code == 404 => Ok(None),
        Ok(Err(error)) => Err(access::explain(error)),
        Err(_) => Err(anyhow!("no answer in {} s", TIMEOUT.as_secs())),
    }
    .with_context(|| format!("the cluster's API failed at {path}"))
}
