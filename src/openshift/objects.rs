//! Objects of any kind, as JSON, by their path in the API.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kube::Client;
use kube::core::Request;
use kube::core::params::{DeleteParams, GetParams, ListParams, Patch, PatchParams, PostParams};
use serde_json::Value;

use crate::access;

/// A single-node cluster that has just booted is slow.
const TIMEOUT: Duration = Duration::from_secs(30);
const PAGE: u32 = 100;

pub struct Objects(pub Client);

/// The items of a JSON array. Anything else has none.
pub fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// Anything but a string is empty.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

/// `None` where the object does not say, or says Unknown.
pub fn condition(object: &Value, kind: &str) -> Option<bool> {
    match text(&items(&object["status"]["conditions"]).find(|it| it["type"] == kind)?["status"]) {
        "True" => Some(true),
        "False" => Some(false),
        _ => None,
    }
}

pub fn has_condition(object: &Value, kind: &str) -> bool {
    condition(object, kind) == Some(true)
}

/// One key of a Secret. A missing one is empty.
pub fn secret_text(secret: &Value, key: &str) -> Result<String> {
    let bytes = BASE64_STANDARD.decode(text(&secret["data"][key])).ok();
    bytes
        .and_then(|it| String::from_utf8(it).ok())
        .with_context(|| format!("{key} of {} is not text", name(secret)))
}

/// `None` when the object or its whole kind does not exist.
async fn ask(request: impl Future<Output = kube::Result<Value>>, path: &str) -> Result<Option<Value>> {
    match tokio::time::timeout(TIMEOUT, request).await {
        Ok(Ok(object)) => Ok(Some(object)),
        Ok(Err(kube::Error::Api(status))) if status.code == 404 => Ok(None),
        Ok(Err(error)) => Err(access::explain(error)),
        Err(_) => Err(anyhow!("no answer in {} s", TIMEOUT.as_secs())),
    }
    .with_context(|| format!("the cluster's API failed at {path}"))
}

impl Objects {
    /// With the kubeconfig that a control-plane node keeps for its administrator.
    pub async fn connect(root: &Path) -> Result<Self> {
        let client = access::connect_from_node(root, access::NODE_ADMIN).await?;
        client
            .map(Self)
            .with_context(|| format!("there is no /{}, so this is no control-plane node", access::NODE_ADMIN))
    }

    pub async fn find(&self, collection: &str, name: &str) -> Result<Option<Value>> {
        let request = Request::new(collection).get(name, &GetParams::default())?;
        ask(self.0.request(request), &format!("{collection}/{name}")).await
    }

    pub async fn get(&self, collection: &str, name: &str) -> Result<Value> {
        self.find(collection, name).await?.with_context(|| format!("the cluster has no {collection}/{name}"))
    }

    /// What `pick` makes of each object, a page at a time. `None` if the kind is not installed.
    pub async fn scan_if_served<T>(
        &self,
        collection: &str,
        labels: &str,
        pick: impl Fn(Value) -> Option<T>,
    ) -> Result<Option<Vec<T>>> {
        let (mut picked, mut params) = (Vec::new(), ListParams::default().limit(PAGE).labels(labels));
        loop {
            let request = Request::new(collection).list(&params)?;
            let Some(mut page) = ask(self.0.request(request), collection).await? else { return Ok(None) };
            let Some(Value::Array(objects)) = page.get_mut("items").map(Value::take) else {
                bail!("the cluster's API gave no list at {collection}");
            };
            picked.extend(objects.into_iter().filter_map(&pick));
            match text(&page["metadata"]["continue"]) {
                "" => return Ok(Some(picked)),
                token => params = params.continue_token(token),
            }
        }
    }

    /// The same, where a kind that is not installed has no objects.
    pub async fn scan<T>(
        &self,
        collection: &str,
        labels: &str,
        pick: impl Fn(Value) -> Option<T>,
    ) -> Result<Vec<T>> {
        self.scan_if_served(collection, labels, pick).await.map(Option::unwrap_or_default)
    }

    pub async fn list(&self, collection: &str) -> Result<Vec<Value>> {
        self.scan(collection, "", Some).await
    }

    /// For a kind that the cluster must have. Any check would hold for all of an empty list.
    pub async fn list_required(&self, collection: &str) -> Result<Vec<Value>> {
        let objects = self.list(collection).await?;
        ensure!(!objects.is_empty(), "the cluster has no {collection}");
        Ok(objects)
    }

    pub async fn create(&self, collection: &str, object: &Value) -> Result<()> {
        self.post(collection, object).await.map(drop)
    }

    pub async fn post(&self, collection: &str, object: &Value) -> Result<Value> {
        let request = Request::new(collection).create(&PostParams::default(), serde_json::to_vec(object)?)?;
        let made = ask(self.0.request(request), collection).await?;
        made.with_context(|| format!("the cluster has no {collection}"))
    }

    /// On the server's side, so that fields which `manager` gave before and now leaves out go away.
    pub async fn apply(&self, collection: &str, manager: &str, object: &Value) -> Result<()> {
        let request = Request::new(collection).patch(
            name(object),
            &PatchParams::apply(manager),
            &Patch::Apply(object),
        )?;
        let made = ask(self.0.request(request), &format!("{collection}/{}", name(object))).await?;
        made.map(drop).with_context(|| format!("the cluster has no {collection}"))
    }

    pub async fn delete(&self, collection: &str, name: &str) -> Result<()> {
        let request = Request::new(collection).delete(name, &DeleteParams::default())?;
        ask(self.0.request(request), &format!("{collection}/{name}")).await.map(drop)
    }

    /// Says whether the object exists.
    pub async fn merge(&self, collection: &str, name: &str, patch: Value) -> Result<bool> {
        let request = Request::new(collection).patch(name, &PatchParams::default(), &Patch::Merge(patch))?;
        Ok(ask(self.0.request(request), &format!("{collection}/{name}")).await?.is_some())
    }
}
