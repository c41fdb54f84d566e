//! Objects of any kind, as JSON, by their path in the API.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use kube::Client;
use kube::core::Request;
use kube::core::params::{DeleteParams, GetParams, ListParams, Patch, PatchParams, PostParams};
use serde_json::Value;

use super::access;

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

pub fn has_condition(object: &Value, kind: &str) -> bool {
    items(&object["status"]["conditions"]).any(|it| it["type"] == kind && it["status"] == "True")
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

    /// What `pick` makes of each object, a page at a time. A kind that is not installed has none.
    pub async fn scan<T>(
        &self,
        collection: &str,
        labels: &str,
        pick: impl Fn(Value) -> Option<T>,
    ) -> Result<Vec<T>> {
        let (mut picked, mut params) = (Vec::new(), ListParams::default().limit(PAGE).labels(labels));
        loop {
            let request = Request::new(collection).list(&params)?;
            let Some(mut page) = ask(self.0.request(request), collection).await? else { return Ok(picked) };
            if let Value::Array(objects) = page["items"].take() {
                picked.extend(objects.into_iter().filter_map(&pick));
            }
            match text(&page["metadata"]["continue"]) {
                "" => return Ok(picked),
                token => params = params.continue_token(token),
            }
        }
    }

    pub async fn list(&self, collection: &str) -> Result<Vec<Value>> {
        self.scan(collection, "", Some).await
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
