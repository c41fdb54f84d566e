//! `sluice_pool` is a pool's selector and rules. It neither pauses nor resumes the pool.

use anyhow::Result;
use serde_json::{Value, json};
use sluice_api::admin::RolloutView;
use sluice_api::apply::{Effect, Manifest, PoolSpec};
use sluice_api::name::PoolName;
use sluice_api::pool;
use sluice_client::Client;

use super::{Resource, Started};
use crate::protocol::Schema;
use crate::schema::attributes_of;
use crate::value::Attributes;

pub struct Pool;

async fn find(client: &Client, name: &PoolName) -> Result<Option<pool::Pool>> {
    Ok(client.pools().await?.into_iter().map(|view| view.pool).find(|pool| pool.name == *name))
}

/// The pool `default` and a cluster's own pools exist without Terraform, which only sets their rules.
fn is_made_by_hand(pool: &pool::Pool) -> bool {
    !pool.selector.is_empty()
}

impl Resource for Pool {
    const KEYS: &[&str] = &["name"];

    fn schema() -> Schema {
        let attributes = attributes_of::<PoolSpec>().into_iter().chain([super::id()]);
        Schema::new("A set of nodes that take each change together", attributes.collect())
    }

    fn manifest(wanted: &Attributes) -> Result<Manifest> {
        Ok(Manifest { pools: vec![wanted.parse()?], ..Manifest::default() })
    }

    async fn read(client: &Client, mut state: Attributes) -> Result<Option<Attributes>> {
        let spec: PoolSpec = state.parse()?;
        let Some(pool) = find(client, &spec.name).await? else { return Ok(None) };
        let (real, usual, declared) = (json!(pool), json!(pool::Pool::new(spec.name.clone())), json!(spec));
        for key in attributes_of::<PoolSpec>().into_iter().map(|it| it.name) {
            let is_left_to_cluster = pool.cluster.is_some() && key == "max_unavailable";
            let meant = match &declared[&key] {
                Value::Null if is_left_to_cluster => &real[&key],
                Value::Null => &usual[&key],
                given => given,
            };
            if *meant != real[&key] {
                state.set(&key, real[&key].clone());
            }
        }
        Ok(Some(state))
    }

    async fn keys_of(_: &Client, id: &str) -> Result<Attributes> {
        Ok(Attributes::of(json!({"name": id})))
    }

    async fn rollout_under_way(_: &Client, _: &Attributes) -> Result<Option<RolloutView>> {
        Ok(None)
    }

    async fn start(client: &Client, wanted: &Attributes, is_new: bool) -> Result<Started> {
        let PoolSpec { name, .. } = wanted.parse()?;
        if is_new && find(client, &name).await?.as_ref().is_some_and(is_made_by_hand) {
            let tried = super::apply(client, Self::manifest(wanted)?, true).await?;
            if tried.iter().any(|it| it.effect != Effect::Unchanged) {
                return Err(super::exists_already(&format!("pool \"{name}\""), &name.to_string()));
            }
        }
        super::apply(client, Self::manifest(wanted)?, false).await.map(|_| Started::default())
    }

    async fn destroy(client: &Client, state: &Attributes, dry_run: bool) -> Result<Started> {
        let PoolSpec { name, .. } = state.parse()?;
        if !dry_run && find(client, &name).await?.as_ref().is_some_and(is_made_by_hand) {
            client.delete_pool(&name).await?;
        }
        Ok(Started::default())
    }
}
