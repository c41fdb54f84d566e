//! Answers Terraform's calls, in the same way for every resource.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use serde_json::json;
use sluice_api::apply::{Effect, PoolSpec};
use sluice_api::kinds::pids::KubeletConfig;
use sluice_client::Client;
use sluice_client::context::Context;
use tokio::sync::{Mutex, watch};

use crate::protocol::*;
use crate::resources::{self, Resource, Started, with_resource};
use crate::schema::STATE_VERSION;
use crate::value::Attributes;
use crate::{data_sources, rollout};

const USUAL_TIMEOUT: Duration = Duration::from_mins(30);

#[derive(Default)]
pub struct Provider {
    client: OnceLock<Client>,
    /// These pools have been planned in this run. What depends on them is checked as if they were applied.
    planned_pools: Mutex<Vec<PoolSpec>>,
    /// These resources replace others, which are still there to clash with them until the apply.
    replacements: Mutex<BTreeSet<String>>,
    /// Terraform applies side by side, and a cluster takes one rollout of a kind at a time.
    turns: Mutex<BTreeMap<String, Arc<Mutex<()>>>>,
    stop: watch::Sender<bool>,
}

fn encode<R: Resource>(state: Option<&Attributes>) -> Result<DynamicValue> {
    Attributes::encode(state, R::schema().names())
}

/// Fills in what the user leaves to the provider.
fn complete<R: Resource>(wanted: &mut Attributes) -> Result<()> {
    R::complete(wanted)?;
    let keys = R::KEYS.iter().map(|key| wanted.get(key).as_str().unwrap_or(KubeletConfig::EVERY_CLUSTER));
    match R::KEYS.iter().any(|key| wanted.is_unknown(key)) {
        true => wanted.set_unknown("id"),
        false => wanted.set("id", Vec::from_iter(keys).join("/")),
    }
    Ok(())
}

fn timeout(attributes: &Attributes) -> Result<Duration> {
    attributes.get("timeout").as_str().map_or(Ok(USUAL_TIMEOUT), humantime::parse_duration).context("timeout")
}

fn warnings(texts: Vec<String>) -> Vec<Diagnostic> {
    texts.into_iter().map(Diagnostic::warning).collect()
}

impl From<Result<DynamicValue>> for ValueResponse {
    fn from(result: Result<DynamicValue>) -> Self {
        match result {
            Ok(value) => Self { value: Some(value), diagnostics: Vec::new() },
            Err(error) => Self { value: None, diagnostics: vec![Diagnostic::error(error)] },
        }
    }
}

impl From<Result<()>> for DiagnosticsResponse {
    fn from(result: Result<()>) -> Self {
        Self { diagnostics: result.err().map(Diagnostic::error).into_iter().collect() }
    }
}

impl Provider {
    pub fn schemas() -> SchemaResponse {
        let about = "The path of a context [default: SLUICE_CONTEXT, else ~/.config/sluice/context.toml]";
        let schema = |name: &str| with_resource!(name, R => Ok((name.to_owned(), R::schema()))).ok();
        SchemaResponse {
            provider: Some(Schema::new(
                "Drives a Sluice coordinator",
                vec![Attribute::optional("context", json!("string"), about)],
            )),
            resources: resources::NAMES.into_iter().filter_map(schema).collect(),
            data_sources: data_sources::schemas().into(),
            capabilities: Some(Capabilities { plan_destroy: true }),
        }
    }

    pub fn configure(&self, request: ValueRequest) -> DiagnosticsResponse {
        let configure = || {
            let config = Attributes::decode(request.value)?.unwrap_or_default();
            ensure!(
                config.are_known(),
                "the provider's `context` is not known until apply\n  Give a path that is known now."
            );
            let given = config.get("context").as_str().map(PathBuf::from);
            let client =
                Context::find(given.or(std::env::var_os("SLUICE_CONTEXT").map(Into::into)))?.client()?;
            self.client.get_or_init(|| client);
            Ok(())
        };
        configure().into()
    }

    fn client(&self) -> Result<&Client> {
        self.client.get().context("the provider has not been configured")
    }

    pub fn stop(&self) -> Empty {
        self.stop.send_replace(true);
        Empty {}
    }

    pub fn validate(request: ValueRequest) -> DiagnosticsResponse {
        let validate = || {
            let Some(mut config) = Attributes::decode(request.value)?.filter(Attributes::are_known) else {
                return Ok(());
            };
            timeout(&config)?;
            with_resource!(request.name.as_str(), R => complete::<R>(&mut config).and_then(|()| R::manifest(&config)).map(drop))
        };
        validate().into()
    }

    pub fn upgrade(request: UpgradeRequest) -> ValueResponse {
        let upgrade = || {
            ensure!(
                request.version <= STATE_VERSION,
                "a newer provider has written this state\n  Upgrade the provider."
            );
            let state = Attributes::of(serde_json::from_slice(&request.raw_state.unwrap_or_default().json)?);
            with_resource!(request.type_name.as_str(), R => encode::<R>(Some(&state)))
        };
        upgrade().into()
    }

    pub async fn read(&self, request: ValueRequest) -> ValueResponse {
        let read = async {
            let state = Attributes::decode(request.value)?.context("there is no state to read")?;
            with_resource!(request.name.as_str(), R => encode::<R>(R::read(self.client()?, state).await?.as_ref()))
        };
        read.await.into()
    }

    pub async fn read_data_source(&self, request: ValueRequest) -> ValueResponse {
        let read = async {
            let given = Attributes::decode(request.value)?.unwrap_or_default();
            let found = data_sources::read(self.client()?, &request.name, given).await?;
            let schemas = data_sources::schemas();
            Attributes::encode(
                Some(&found),
                schemas.iter().filter(|(name, _)| *name == request.name).flat_map(|(_, it)| it.names()),
            )
        };
        read.await.into()
    }

    /// Terraform reads the resource next, which fills in the rest.
    pub async fn import(&self, ImportRequest { type_name, id }: ImportRequest) -> ImportResponse {
        let import = async {
            with_resource!(type_name.as_str(), R => {
                let mut state = R::keys_of(self.client()?, &id).await?;
                complete::<R>(&mut state).and_then(|()| encode::<R>(Some(&state)))
            })
        };
        let ValueResponse { value, diagnostics } = import.await.into();
        let resources = value.map(|value| ValueRequest { name: type_name, value: Some(value) });
        ImportResponse { resources: resources.into_iter().collect(), diagnostics }
    }

    pub async fn plan(&self, request: ChangeRequest) -> PlanResponse {
        let planned =
            with_resource!(request.type_name.clone().as_str(), R => self.plan_change::<R>(request).await);
        planned.unwrap_or_else(|error| PlanResponse {
            diagnostics: vec![Diagnostic::error(error)],
            ..PlanResponse::default()
        })
    }

    async fn plan_change<R: Resource>(&self, request: ChangeRequest) -> Result<PlanResponse> {
        let (client, prior) = (self.client()?, Attributes::decode(request.prior)?);
        let Some(mut wanted) = Attributes::decode(request.wanted)? else {
            let Started { warnings: said, .. } = R::destroy(client, &prior.unwrap_or_default(), true).await?;
            return Ok(PlanResponse {
                planned: Some(encode::<R>(None)?),
                diagnostics: warnings(said),
                ..PlanResponse::default()
            });
        };
        complete::<R>(&mut wanted)?;
        let differs = |key: &&&str| {
            prior.as_ref().is_some_and(|it| wanted.is_unknown(key) || it.get(key) != wanted.get(key))
        };
        let path = |key: &&str| AttributePath { steps: vec![Step { attribute_name: (*key).into() }] };
        let mut response = PlanResponse {
            planned: Some(encode::<R>(Some(&wanted))?),
            requires_replace: R::KEYS.iter().filter(differs).map(path).collect(),
            diagnostics: Vec::new(),
        };
        if !wanted.are_known() || prior.as_ref() == Some(&wanted) {
            return Ok(response);
        }
        let (mut manifest, id) =
            (R::manifest(&wanted)?, format!("{} {}", request.type_name, wanted.get("id")));
        let own_pools = manifest.pools.clone();
        if !response.requires_replace.is_empty() {
            self.replacements.lock().await.insert(id.clone());
        }
        if own_pools.is_empty() {
            if self.replacements.lock().await.contains(&id)
                || R::rollout_under_way(client, &wanted).await?.is_some()
            {
                return Ok(response);
            }
            manifest.pools = self.planned_pools.lock().await.clone();
        }
        let outcome =
            resources::apply(client, manifest, true).await?.pop().context("the dry run has no outcome")?;
        let mut planned_pools = self.planned_pools.lock().await;
        planned_pools.retain(|it| own_pools.iter().all(|own| own.name != it.name));
        planned_pools.extend(own_pools);
        let other = outcome.rollout.filter(|_| outcome.effect == Effect::Waiting);
        let other = other.map(|it| {
            format!("the apply will be refused unless rollout {} ({}) has ended by then", it.id, it.change)
        });
        response.diagnostics = warnings(outcome.warnings.into_iter().chain(other).collect());
        Ok(response)
    }

    /// A change that fails leaves the state as it was. A new resource would otherwise be tainted, and the next apply
    /// would take the change off the nodes only to make it again.
    pub async fn apply(&self, request: ChangeRequest) -> ApplyResponse {
        let prior = request.prior.clone();
        let applied =
            with_resource!(request.type_name.clone().as_str(), R => self.apply_change::<R>(request).await);
        applied.unwrap_or_else(|error| ApplyResponse {
            state: prior,
            diagnostics: vec![Diagnostic::error(error)],
        })
    }

    async fn apply_change<R: Resource>(&self, request: ChangeRequest) -> Result<ApplyResponse> {
        let (client, prior, wanted) =
            (self.client()?, Attributes::decode(request.prior)?, Attributes::decode(request.wanted)?);
        let subject = wanted.as_ref().or(prior.as_ref()).context("there is nothing to apply")?;
        let queue = format!("{} {}", request.type_name, subject.get("cluster"));
        let queue = self.turns.lock().await.entry(queue).or_default().clone();
        let _turn = queue.lock().await;
        ensure!(!*self.stop.borrow(), "the apply was interrupted");
        let started = match &wanted {
            None => R::destroy(client, subject, false).await?,
            Some(wanted) => match R::rollout_under_way(client, wanted).await? {
                None => R::start(client, wanted, prior.is_none()).await?,
                rollout => Started { rollout, ..Started::default() },
            },
        };
        if let Some(view) = started.rollout {
            rollout::wait(client, view, timeout(subject)?, &self.stop).await?;
        }
        Ok(ApplyResponse {
            state: Some(encode::<R>(wanted.as_ref())?),
            diagnostics: warnings(started.warnings),
        })
    }
}
