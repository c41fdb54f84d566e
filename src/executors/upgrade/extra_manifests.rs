//! This module tries a user's extra manifests on the old cluster, and applies them to the new one.

use std::collections::VecDeque;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use sluice_api::kinds::upgrade::ObjectRef;
use sluice_openshift::access::ApiError;
use sluice_openshift::objects::{Collection, Objects};
use sluice_openshift::resources::{Manifest, parse};
use sluice_os::{document, file};

use super::backups::PollOutcome;
use super::manifests;
use super::report::masked;
use super::session::UpgradeSession;

/// The objects may be Secrets, so this file is in the new stateroot alone, and only until they have been applied.
pub const PENDING: &str = "var/opt/sluice-extra-manifests.json";
const APPLY_TYPE: &str = "lca.openshift.io/apply-type";
/// The seed decides these kinds. A further object of one would start a second update in the middle of the trial.
const REFUSED: [&str; 4] = ["MachineConfig", "Subscription", "InstallPlan", "ClusterServiceVersion"];
const BAD_REQUEST: u16 = 400;
const CONFLICT: u16 = 409;
const INVALID: u16 = 422;

/// Returns the objects in the order in which they are to be applied.
pub async fn read(api: &Objects, maps: &[ObjectRef]) -> Result<Vec<Value>> {
    let objects = manifests::read(api, maps).await?;
    for object in &objects {
        let Manifest { api_version, kind, metadata, .. } = parse(object);
        let name = &metadata.name;
        ensure!(
            !REFUSED.contains(&kind.as_str()),
            "the extra manifest {name} is a {kind}, which has to come with the seed"
        );
        // These become parts of a URL.
        let is_plain = |part: &str| {
            !part.starts_with('.') && part.chars().all(|c| c.is_ascii_alphanumeric() || "-._:@".contains(c))
        };
        ensure!(
            api_version.splitn(2, '/').chain([name.as_str(), &metadata.namespace]).all(is_plain),
            "the extra manifest {name:?} has a name, namespace or apiVersion that is not valid"
        );
        ensure!(
            matches!(metadata.annotations[APPLY_TYPE].as_str(), None | Some("replace" | "merge")),
            "the {APPLY_TYPE} of the extra manifest {name} is neither replace nor merge"
        );
    }
    Ok(manifests::in_waves(objects)?.concat())
}

fn code(error: &anyhow::Error) -> Option<u16> {
    error.downcast_ref::<ApiError>().map(|it| it.code)
}

fn describe(object: &Value, error: &anyhow::Error) -> Result<String> {
    let Manifest { kind, metadata, .. } = parse(object);
    let cause = match error.downcast_ref::<ApiError>() {
        // The server's message may quote the data.
        Some(error) if kind == "Secret" => format!("the API answered with status {}", error.code),
        Some(error) => masked(&error.message)?,
        None => format!("{error:#}"),
    };
    Ok(format!("the extra manifest {kind} {}: {cause}", metadata.name))
}

fn is_merged(manifest: &Manifest) -> bool {
    manifest.metadata.annotations[APPLY_TYPE] == "merge"
}

/// An object that was exported from a cluster names that cluster's copy.
fn as_new(object: &Value) -> Value {
    let mut object = object.clone();
    if let Some(metadata) = object["metadata"].as_object_mut() {
        metadata.retain(|key, _| key != "resourceVersion" && key != "uid");
    }
    object
}

async fn put(collection: &Collection<'_, Value>, object: &Value) -> Result<()> {
    let (manifest, mut object): (Manifest, _) = (parse(object), as_new(object));
    let name = &manifest.metadata.name;
    match collection.find(name).await? {
        None => collection.create(&object).await.map(drop),
        Some(_) if is_merged(&manifest) => collection.merge(name, &object).await.map(drop),
        Some(present) => {
            object["metadata"]["resourceVersion"] = present["metadata"]["resourceVersion"].clone();
            collection.replace(name, &object).await
        }
    }
}

async fn collection<'a>(api: &'a Objects, object: &Value) -> Result<Collection<'a, Value>> {
    api.collection_of(&parse(object)).await?.context("the cluster does not have its kind")
}

/// Fails for an object that the cluster rejects. One that it cannot judge, as when the kind or the namespace comes
/// with the seed, gets a warning.
pub async fn dry_run(
    session: &mut UpgradeSession<'_>,
    api: &Objects,
    maps: &[ObjectRef],
    force: bool,
) -> Result<()> {
    let mut doubts = Vec::new();
    for object in read(api, maps).await? {
        let tried = async {
            let collection = collection(api, &object).await?.dry_run();
            let Err(error) = put(&collection, &object).await else { return Ok(()) };
            // The new cluster may not have the object, and then no field of it is immutable.
            match collection.create(&as_new(&object)).await {
                Err(again) if code(&again) == Some(CONFLICT) => Ok(()),
                _ => Err(error),
            }
        };
        let Err(error) = tried.await else { continue };
        let problem = describe(&object, &error)?;
        // A merge may hold only part of an object that the seed has.
        if matches!(code(&error), Some(BAD_REQUEST | INVALID)) && !force && !is_merged(&parse(&object)) {
            bail!(
                "the cluster rejects {problem}\n  Correct it, or use `prep --force` if only the new release takes it."
            );
        }
        doubts.push(problem);
    }
    if let Some(first) = doubts.first() {
        session
            .warn(format!("{} of the extra manifests did not pass a dry run, such as {first}", doubts.len()));
    }
    Ok(())
}

/// These objects have yet to be applied in this boot.
pub struct Pending(VecDeque<Value>);

impl Pending {
    pub fn read(root: &Path) -> Result<Self> {
        let path = root.join(PENDING);
        Ok(Self(if path.exists() { document::read_json(&path)? } else { VecDeque::new() }))
    }

    /// Applies objects in order, up to the first that the cluster does not take. Its webhook may only be starting.
    pub async fn advance(&mut self, root: &Path, api: &Objects) -> Result<PollOutcome> {
        while let Some(object) = self.0.front() {
            if let Err(error) = async { put(&collection(api, object).await?, object).await }.await {
                let problem = format!("cannot apply {}", describe(object, &error)?);
                let is_final = code(&error) == Some(INVALID);
                return Ok(if is_final {
                    PollOutcome::Failed(problem)
                } else {
                    PollOutcome::Waiting(problem)
                });
            }
            self.0.pop_front();
        }
        file::remove(&root.join(PENDING)).map(|()| PollOutcome::Done)
    }
}
