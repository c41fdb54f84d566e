//! This module has OADP back up applications before the switch and restore them after it, wave by wave.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use semver::Version;
use serde_json::{Value, json};
use sluice_api::kinds::upgrade::ObjectRef;
use sluice_openshift::objects::Objects;
use sluice_openshift::resources::addons::{
    Backup, BackupStorageLocation, ClusterServiceVersion, DataProtectionApplication, DeleteBackupRequest,
    Restore,
};
use sluice_openshift::resources::kubernetes::PersistentVolume;
use sluice_openshift::resources::{Manifest, parse};

use super::manifests::{self, Waves};
use super::report::masked;
use super::session::UpgradeSession;

pub const NAMESPACE: &str = "openshift-adp";
/// This file is kept beside the journal.
pub const RESTORES: &str = "restores.json";
const MIN_VERSION: Version = Version::new(1, 3, 1);
const APPLY_LABEL: &str = "lca.openshift.io/apply-label";
const BACKUP_LABEL: &str = "lca.openshift.io/backup";
const RETAINED: &str = "lca.openshift.io/updated-reclaim-policy";

pub struct Backups {
    backups: Waves,
    restores: Waves,
}

pub enum PollOutcome {
    Done,
    Waiting(String),
    Failed(String),
}

impl Backups {
    pub async fn read(api: &Objects, maps: &[ObjectRef]) -> Result<Self> {
        let objects = manifests::read(api, maps).await?;
        let (backups, restores): (Vec<Value>, Vec<Value>) =
            objects.into_iter().partition(|it| parse::<Manifest>(it).kind == "Backup");
        for object in backups.iter().chain(&restores) {
            let Manifest { kind, metadata, spec, .. } = parse(object);
            let what = format!("the {kind} {:?} in the OADP content", metadata.name);
            ensure!(kind == "Backup" || kind == "Restore", "{what} is neither a Backup nor a Restore");
            ensure!(
                ["", NAMESPACE].contains(&&*metadata.namespace),
                "{what} is not in the namespace {NAMESPACE}"
            );
            ensure!(
                format!("{NAMESPACE}/{}", metadata.name).parse::<ObjectRef>().is_ok(),
                "{what} has no valid name"
            );
            ensure!(object["spec"].is_object(), "{what} has no spec");
            let selector = &object["spec"]["labelSelector"];
            let are_maps =
                [selector, &selector["matchLabels"]].iter().all(|it| it.is_null() || it.is_object());
            ensure!(are_maps, "the label selector of {what} is not a map");
            let is_backed = kind == "Backup" || backups.iter().any(|it| spec.backup_name == name_of(it));
            ensure!(is_backed, "{what} names no Backup that is there too");
            labelled_objects(object).with_context(|| format!("cannot use {what}"))?;
        }
        if !backups.is_empty() {
            ensure!(check_version(api).await?, "the OADP operator is not installed in {NAMESPACE}");
            check_ready(api).await?;
        }
        Ok(Self { backups: manifests::in_waves(backups)?, restores: manifests::in_waves(restores)? })
    }

    pub fn is_empty(&self) -> bool {
        self.backups.is_empty()
    }

    /// Makes the backups, and leaves the restores for the new stateroot.
    pub async fn take(mut self, session: &mut UpgradeSession<'_>, api: &Objects) -> Result<()> {
        // Each attempt has names of its own, so that it can never restore another's or another cluster's data.
        let trial = session.trial()?;
        let (suffix, timeout) =
            (format!("{:.8}-{}", trial.cluster_id, trial.begun_at.as_second()), trial.terms.timeout);
        let rename =
            |name: &mut Value| *name = format!("{}-{suffix}", name.as_str().unwrap_or_default()).into();
        let mut labels = Vec::new();
        for backup in self.backups.iter_mut().flatten() {
            let (objects, label) = (labelled_objects(backup)?, json!({BACKUP_LABEL: name_of(backup)}));
            if !objects.is_empty() {
                backup["spec"]["labelSelector"]["matchLabels"][BACKUP_LABEL] = label[BACKUP_LABEL].clone();
            }
            labels.extend(objects.into_iter().map(|object| (object, label.clone())));
            rename(&mut backup["metadata"]["name"]);
        }
        for restore in self.restores.iter_mut().flatten() {
            rename(&mut restore["metadata"]["name"]);
            rename(&mut restore["spec"]["backupName"]);
        }
        session.journal.put(RESTORES, &serde_json::to_vec(&self.restores)?)?;
        if self.is_empty() {
            return Ok(());
        }

        let made = &mut session.record.made;
        add_new(&mut made.backups, self.backups.iter().flatten().map(name_of));
        add_new(&mut made.labelled, labels.iter().map(|(object, _)| object.clone()));
        session.begin("backing up")?;
        for ((collection, name), label) in labels {
            let exists =
                api.untyped(&collection).merge(&name, &json!({"metadata": {"labels": label}})).await?;
            ensure!(exists, "a Backup lists {collection}/{name}, which does not exist");
        }
        retain_volumes(api, true).await?;
        let started = Instant::now();
        loop {
            match advance(api, &self.backups)
                .await
                .unwrap_or_else(|error| PollOutcome::Waiting(format!("{error:#}")))
            {
                PollOutcome::Done => return Ok(()),
                PollOutcome::Failed(reason) => bail!(reason),
                PollOutcome::Waiting(what) if started.elapsed() > timeout => {
                    bail!("the backups took too long: {what}")
                }
                PollOutcome::Waiting(what) => session.show(what),
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}

fn name_of(manifest: &Value) -> String {
    parse::<Manifest>(manifest).metadata.name
}

fn add_new<T: Ord>(list: &mut Vec<T>, more: impl Iterator<Item = T>) {
    list.extend(more);
    list.sort();
    list.dedup();
}

/// Returns the collection and name of each `[GROUP/]VERSION/RESOURCE/[NAMESPACE/]NAME` that a Backup lists.
fn labelled_objects(backup: &Value) -> Result<Vec<(String, String)>> {
    let Manifest { metadata, .. } = parse(backup);
    let listed = metadata.annotations[APPLY_LABEL].as_str().unwrap_or_default().split(',').map(str::trim);
    let locate = |item: &str| {
        let parts: Vec<&str> = item.split('/').collect();
        let is_plain = |part: &&str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-.:_".contains(c))
        };
        let (collection, name) = match parts[..] {
            _ if !parts.iter().all(is_plain) => None,
            ["v1", kind, name] => Some((format!("/api/v1/{kind}"), name)),
            ["v1", kind, namespace, name] => Some((format!("/api/v1/namespaces/{namespace}/{kind}"), name)),
            [group, version, kind, name] => Some((format!("/apis/{group}/{version}/{kind}"), name)),
            [group, version, kind, namespace, name] => {
                Some((format!("/apis/{group}/{version}/namespaces/{namespace}/{kind}"), name))
            }
            _ => None,
        }
        .with_context(|| {
            format!("{item:?} in {APPLY_LABEL} is not [GROUP/]VERSION/RESOURCE/[NAMESPACE/]NAME")
        })?;
        Ok((collection, name.to_owned()))
    };
    listed.filter(|item| !item.is_empty()).map(locate).collect()
}

/// Says whether OADP is installed, and fails if it is older than the lifecycle agent's procedure allows.
pub async fn check_version(api: &Objects) -> Result<bool> {
    let operators = api.namespaced::<ClusterServiceVersion>(NAMESPACE).list().await?;
    let operators = Vec::from_iter(operators.iter().filter(|it| it.metadata.name.contains("oadp-operator")));
    for found in operators.iter().map(|it| &it.spec.version) {
        ensure!(
            found.parse().is_ok_and(|found: Version| found >= MIN_VERSION),
            "OADP has version {found:?}, and an image-based upgrade needs {MIN_VERSION} or later\n  Update the operator."
        );
    }
    Ok(!operators.is_empty())
}

pub async fn check_ready(api: &Objects) -> Result<()> {
    let applications = api.namespaced::<DataProtectionApplication>(NAMESPACE).list().await?;
    let is_reconciled = matches!(&applications[..], [only] if only.status.conditions.is_true("Reconciled"));
    ensure!(is_reconciled, "OADP does not have one reconciled DataProtectionApplication in {NAMESPACE}");
    let locations = api.namespaced::<BackupStorageLocation>(NAMESPACE).list().await?;
    let is_available = !locations.is_empty() && locations.iter().all(|it| it.status.phase == "Available");
    ensure!(is_available, "OADP's backup storage is not available");
    Ok(())
}

/// Creates what is missing of the first wave that is not complete.
pub async fn advance(api: &Objects, waves: &Waves) -> Result<PollOutcome> {
    let (backups, restores) = (api.namespaced::<Backup>(NAMESPACE), api.namespaced::<Restore>(NAMESPACE));
    for wave in waves {
        let mut waiting = None;
        for object in wave {
            let Manifest { kind, metadata, spec, .. } = parse(object);
            let (name, is_backup) = (&metadata.name, kind == "Backup");
            let status = match is_backup {
                true => backups.find(name).await?.map(|it| it.status),
                false => restores.find(name).await?.map(|it| it.status),
            };
            if status.is_none() {
                if is_backup {
                    backups.create(object).await?;
                } else if backups.find(&spec.backup_name).await?.is_some() {
                    // Velero has to find a backup in its storage before it can restore from it.
                    restores.create(object).await?;
                }
            }
            let status = status.unwrap_or_default();
            match status.phase.as_str() {
                "Completed" => (),
                phase @ ("Failed" | "PartiallyFailed" | "FailedValidation") => {
                    let causes = status.validation_errors.iter().chain(&status.failure_reason);
                    let causes: String = causes.map(|cause| format!(": {cause}")).collect();
                    return Ok(PollOutcome::Failed(format!(
                        "the {kind} {name} ended as {phase}{}",
                        masked(&causes)?
                    )));
                }
                _ => waiting = Some(format!("the {kind} {name} is not complete")),
            }
        }
        if let Some(what) = waiting {
            return Ok(PollOutcome::Waiting(what));
        }
    }
    Ok(PollOutcome::Done)
}

/// LVM Storage would delete a restored volume in the moment before its claim is restored too.
pub async fn retain_volumes(api: &Objects, retain: bool) -> Result<()> {
    let is_due = |PersistentVolume { metadata, spec }: &PersistentVolume| {
        let is_lvm = metadata.annotation("pv.kubernetes.io/provisioned-by") == Some("topolvm.io");
        match retain {
            true => is_lvm && spec.persistent_volume_reclaim_policy == "Delete",
            false => metadata.annotation(RETAINED) == Some("true"),
        }
    };
    let patch = json!({
        "metadata": {"annotations": {RETAINED: retain.then_some("true")}},
        "spec": {"persistentVolumeReclaimPolicy": if retain { "Retain" } else { "Delete" }},
    });
    let volumes = api.all::<PersistentVolume>();
    for volume in volumes.list().await? {
        if is_due(&volume) {
            volumes.merge(&volume.metadata.name, &patch).await?;
        }
    }
    Ok(())
}

/// Has Velero delete the recorded backups, and removes the labels and reclaim policies that they needed.
pub async fn discard(session: &UpgradeSession<'_>) -> Result<()> {
    let api = Objects::connect(session.root).await?;
    retain_volumes(&api, false).await?;
    for (collection, name) in &session.record.made.labelled {
        api.untyped(collection).merge(name, &json!({"metadata": {"labels": {BACKUP_LABEL: null}}})).await?;
    }
    let (backups, requests) =
        (api.namespaced::<Backup>(NAMESPACE), api.namespaced::<DeleteBackupRequest>(NAMESPACE));
    for name in &session.record.made.backups {
        if backups.find(name).await?.is_some() && requests.find(name).await?.is_none() {
            let request = json!({
                "apiVersion": "velero.io/v1", "kind": "DeleteBackupRequest",
                "metadata": {"name": name}, "spec": {"backupName": name},
            });
            requests.create(&request).await?;
        }
    }
    Ok(())
}
