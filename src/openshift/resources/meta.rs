//! This module holds what objects of every kind share: a path in the API, metadata and conditions.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::fields::{WithJson, fields};

/// A resource is a kind of object that the API serves under a fixed path.
pub trait Resource: DeserializeOwned + Default {
    /// The path starts with the API group and version, as in `/apis/apps/v1`.
    const API: &str;
    const PLURAL: &str;

    fn name(&self) -> &str;
}

/// Makes resources of the structs of one API group and version.
macro_rules! resources {
    ($api:literal: $($name:ident = $plural:literal),* $(,)?) => {$(
        impl crate::resources::meta::Resource for $name {
            const API: &str = $api;
            const PLURAL: &str = $plural;

            fn name(&self) -> &str {
                &self.metadata.name
            }
        }
    )*};
}
pub(super) use resources;

impl<T: Resource> Resource for WithJson<T> {
    const API: &str = T::API;
    const PLURAL: &str = T::PLURAL;

    fn name(&self) -> &str {
        self.fields.name()
    }
}

fields! {
    struct Metadata {
        name: String,
        namespace: String,
        labels: BTreeMap<String, String>,
        annotations: BTreeMap<String, String>,
        generation: Option<i64>,
        resource_version: Option<String>,
        deletion_timestamp: Option<String>,
        owner_references: Vec<OwnerReference>,
    }
    struct OwnerReference { kind: String }
    struct Reference { name: Option<String> }

    struct Condition { r#type: String, status: String, message: String, observed_generation: Option<i64> }
    struct ConditionsStatus { conditions: Conditions }
    struct PhaseStatus { phase: String }

    /// A manifest is an object of any kind, which no API server need have checked.
    struct Manifest { api_version: String, kind: String, metadata: ManifestMetadata, spec: ManifestSpec }
    /// People write numbers and other mistakes in labels and annotations, so both stay JSON.
    struct ManifestMetadata { name: String, namespace: String, labels: Value, annotations: Value }
    /// Only a Velero Restore has a `backupName`.
    struct ManifestSpec { backup_name: String }
}

impl Metadata {
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(String::as_str)
    }
}

#[derive(Default, Deserialize)]
#[serde(transparent)]
pub struct Conditions(pub Vec<Condition>);

impl Conditions {
    pub fn find(&self, kind: &str) -> Option<&Condition> {
        self.0.iter().find(|condition| condition.r#type == kind)
    }

    /// Returns `None` if the condition is absent or Unknown.
    pub fn status(&self, kind: &str) -> Option<bool> {
        match self.find(kind)?.status.as_str() {
            "True" => Some(true),
            "False" => Some(false),
            _ => None,
        }
    }

    pub fn is_true(&self, kind: &str) -> bool {
        self.status(kind) == Some(true)
    }
}
