//! Applications' backup before the switch and their restore after it, through OADP, wave by wave.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use sluice_api::kinds::upgrade::ObjectRef;
use sluice_openshift::objects::{Objects, has_condition, items, name, text};

use super::manifests::{self, Waves};
use super::session::Session;
use super::volumes::VOLUMES;

pub const NAMESPACE: &str = "openshift-adp";
pub const APPLICATIONS: &str =
    "/apis/oadp.openshift.io/v1alpha1/namespaces/openshift-adp/dataprotectionapplications";
/// Beside the journal.
pub const RESTORES: &str = "restores.json";
const VELERO: &str = "/apis/velero.io/v1/namespaces/openshift-adp";
const APPLY_LABEL: &str = "lca.openshift.io/apply-label";
const BACKUP_LABEL: &str = "lca.openshift.io/backup";
const RETAINED: &str = "lca.openshift.io/updated-reclaim-policy";

pub struct Backups {
    backups: Waves,
    restores: Waves,
}

pub enum Standing {
    Done,
    Waiting(String),
    Failed(String),
}

impl Backups {
    pub async fn read(api: &Objects, maps: &[ObjectRef]) -> Result<Self> {
        let objects = manifests::read(api, maps).await?;
        let (backups, restores): (Vec<Value>, Vec<Value>) =
            objects.into_iter().partition(|it| it["kind"] == "Backup");
        for object in backups.iter().chain(&restores) {
            let (kind, namespace) = (text(&object["kind"]), text(&object["metadata"]["namespace"]));
            let what = format!("the {kind} {:?} in the OADP content", name(object));
            ensure!(matches!(kind, "Backup" | "Restore"), "{what} is neither a Backup nor a Restore");
            ensure!(["", NAMESPACE].contains(&namespace), "{what} is not in the namespace {NAMESPACE}");
            ensure!(
                format!("{NAMESPACE}/{}", name(object)).parse::<ObjectRef>().is_ok(),
                "{what} has no valid name"
            );
            ensure!(object["spec"].is_object(), "{what} has no spec");
            let is_backed =
                kind == "Backup" || backups.iter().any(|it| object["spec"]["backupName"] == name(it));
            ensure!(is_backed, "{what} names no Backup that is there too");
            labelled_objects(object).with_context(|| format!("cannot use {what}"))?;
        }
        if !backups.is_empty() {
            check_ready(api).await?;
        }
        Ok(Self { backups: manifests::in_waves(backups)?, restores: manifests::in_waves(restores)? })
    }

    pub fn is_empty(&self) -> bool {
        self.backups.is_empty()
    }

    /// Makes the backups, and leaves the restores for the new stateroot.
    pub async fn take(mut self, session: &mut Session<'_>, api: &Objects) -> Result<()> {
        // Each attempt has names of its own, so that it can never restore another's or another cluster's data.
        let trial = session.trial()?;
        let (suffix, patience) =
            (format!("{:.8}-{}", trial.cluster_id, trial.begun_at.as_second()), trial.terms.timeout);
        let rename = |name: &mut Value| *name = format!("{}-{suffix}", text(name)).into();
        let mut labels = Vec::new();
        for backup in self.backups.iter_mut().flatten() {
            let (objects, label) = (labelled_objects(backup)?, json!({BACKUP_LABEL: name(backup)}));
            if !objects.is_empty() {
                backup["spec"]["labelSelector"] = json!({"matchLabels": label});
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
        add_new(&mut made.backups, self.backups.iter().flatten().map(|it| name(it).into()));
        add_new(&mut made.labelled, labels.iter().map(|(object, _)| object.clone()));
        session.begin("backing up")?;
        for ((collection, name), label) in labels {
            let exists = api.merge(&collection, &name, json!({"metadata": {"labels": label}})).await?;
            ensure!(exists, "a Backup lists {collection}/{name}, which does not exist");
        }
        retain_volumes(api, true).await?;
        let started = Instant::now();
        loop {
            match advance(api, &self.backups)
                .await
                .unwrap_or_else(|error| Standing::Waiting(format!("{error:#}")))
            {
                Standing::Done => return Ok(()),
                Standing::Failed(reason) => bail!(reason),
                Standing::Waiting(what) if started.elapsed() > patience => {
                    bail!("the backups took too long: {what}")
                }
                Standing::Waiting(what) => session.show(what),
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}

fn add_new<T: Ord>(list: &mut Vec<T>, more: impl Iterator<Item = T>) {
    list.extend(more);
    list.sort();
    list.dedup();
}

/// The collection and name of each `[GROUP/]VERSION/RESOURCE/[NAMESPACE/]NAME` that a Backup lists.
fn labelled_objects(backup: &Value) -> Result<Vec<(String, String)>> {
    let listed = text(&backup["metadata"]["annotations"][APPLY_LABEL]).split(',').map(str::trim);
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

pub async fn check_ready(api: &Objects) -> Result<()> {
    let applications = api.list(APPLICATIONS).await?;
    let is_reconciled = matches!(&applications[..], [only] if has_condition(only, "Reconciled"));
    ensure!(is_reconciled, "OADP does not have one reconciled DataProtectionApplication in {NAMESPACE}");
    let locations = api.list(&format!("{VELERO}/backupstoragelocations")).await?;
    let is_available =
        !locations.is_empty() && locations.iter().all(|it| it["status"]["phase"] == "Available");
    ensure!(is_available, "OADP's backup storage is not available");
    Ok(())
}

/// Creates what is missing of the first wave that is not complete.
pub async fn advance(api: &Objects, waves: &Waves) -> Result<Standing> {
    let backups = format!("{VELERO}/backups");
    for wave in waves {
        let mut waiting = None;
        for object in wave {
            let (kind, name) = (text(&object["kind"]), name(object));
            let collection = format!("{VELERO}/{}s", kind.to_lowercase());
            let found = api.find(&collection, name).await?;
            // Velero has to find a backup in its storage before it can restore from it.
            if found.is_none()
                && (kind == "Backup"
                    || api.find(&backups, text(&object["spec"]["backupName"])).await?.is_some())
            {
                api.create(&collection, object).await?;
            }
            let status = &found.unwrap_or_default()["status"];
            match text(&status["phase"]) {
                "Completed" => (),
                phase @ ("Failed" | "PartiallyFailed" | "FailedValidation") => {
                    let causes = items(&status["validationErrors"]).chain(status.get("failureReason"));
                    let causes: String = causes.map(|cause| format!(": {}", text(cause))).collect();
                    return Ok(Standing::Failed(format!(
                        "the {kind} {name} ended as {phase}{}",
                        super::masked(&causes)?
                    )));
                }
                _ => waiting = Some(format!("the {kind} {name} is not complete")),
            }
        }
        if let Some(what) = waiting {
            return Ok(Standing::Waiting(what));
        }
    }
    Ok(Standing::Done)
}

/// LVM Storage would delete a restored volume in the moment before its claim is restored too.
pub async fn retain_volumes(api: &Objects, retain: bool) -> Result<()> {
    let is_due = |volume: Value| {
        let annotations = &volume["metadata"]["annotations"];
        let is_lvm = annotations["pv.kubernetes.io/provisioned-by"] == "topolvm.io";
        let is_due = match retain {
            true => is_lvm && volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete",
            false => annotations[RETAINED] == "true",
        };
        is_due.then(|| name(&volume).to_owned())
    };
    let patch = json!({
        "metadata": {"annotations": {RETAINED: retain.then_some("true")}},
        "spec": {"persistentVolumeReclaimPolicy": if retain { "Retain" } else { "Delete" }},
    });
    for volume in api.scan(VOLUMES, "", is_due).await? {
        api.merge(VOLUMES, &volume, patch.clone()).await?;
    }
    Ok(())
}

/// Has Velero delete the recorded backups, and takes back the marks that they needed.
pub async fn discard(session: &Session<'_>) -> Result<()> {
    let api = Objects::connect(session.root).await?;
    retain_volumes(&api, false).await?;
    for (collection, name) in &session.record.made.labelled {
        api.merge(collection, name, json!({"metadata": {"labels": {BACKUP_LABEL: null}}})).await?;
    }
    let requests = format!("{VELERO}/deletebackuprequests");
    for name in &session.record.made.backups {
        if api.find(&format!("{VELERO}/backups"), name).await?.is_some()
            && api.find(&requests, name).await?.is_none()
        {
            let request = json!({
                "apiVersion": "velero.io/v1", "kind": "DeleteBackupRequest",
                "metadata": {"name": name}, "spec": {"backupName": name},
            });
            api.create(&requests, &request).await?;
        }
    }
    Ok(())
}
