//! Declares the custom resources. A spec has the keys of an apply file's item, in camel case, and `paused`.

use std::borrow::Cow;

use heck::{ToLowerCamelCase, ToSnakeCase};
use kube::CustomResource;
use kube::api::{ApiResource, DynamicObject};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use sluice_api::apply::{self, ConfigSpec};
use sluice_api::fields::{self, Field, FieldError, fields_of};
use sluice_api::kinds::RolloutSpec;
use sluice_api::kinds::mtu::request::MtuSpec;
use sluice_api::kinds::upgrade::request::UpgradeSpec;
use sluice_api::refusal::Refusal;
use sluice_api::trust::Fingerprint;

use super::status::ObjectStatus;

/// A spec is kept as JSON until it is reconciled, so that one bad object cannot fail the watch of all.
macro_rules! custom_resources {
    ($($Kind:ident, $kind:literal, $Spec:ident, $doc:literal, $fields:expr, $fixed:expr, [$($column:literal),*];)*) => {
        $(
            #[derive(Debug, Clone, Serialize, Deserialize, CustomResource)]
            #[kube(
                group = "sluice.io", version = "v1", kind = $kind, doc = $doc, status = "ObjectStatus", category = "sluice",
                $(printcolumn = $column,)*
                printcolumn = r#"{"name": "State", "type": "string", "jsonPath": ".status.state"}"#,
                printcolumn = r#"{"name": "Nodes", "type": "string", "jsonPath": ".status.nodes"}"#,
                printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#,
                printcolumn = r#"{"name": "Message", "type": "string", "jsonPath": ".status.message"}"#,
            )]
            pub struct $Spec {
                #[serde(flatten)]
                fields: Map<String, Value>,
            }

            impl JsonSchema for $Spec {
                fn schema_name() -> Cow<'static, str> {
                    stringify!($Spec).into()
                }

                fn json_schema(_: &mut SchemaGenerator) -> Schema {
                    spec_schema($fields, &$fixed)
                }
            }
        )*

        #[derive(Debug, Clone, Copy, PartialEq)]
        pub enum Kind {
            $($Kind,)*
        }

        impl Kind {
            pub const ALL: &[Self] = &[$(Self::$Kind,)*];

            pub fn resource(self) -> ApiResource {
                match self {
                    $(Self::$Kind => ApiResource::erase::<$Kind>(&()),)*
                }
            }
        }

        #[test]
        fn the_committed_definitions_are_current() {
            use kube::CustomResourceExt;
            let documents = [$(serde_saphyr::to_string(&json!($Kind::crd())).unwrap()),*].join("---\n");
            let text = format!("# This file is generated from the Rust types.\n{documents}");
            sluice_formats::assert_is_committed("packaging/kubernetes/crds.yaml", &text);
        }
    };
}

custom_resources! {
    Pool, "Pool", PoolSpec, "A Pool is a set of nodes that take each of Sluice's changes together.",
        fields_of::<apply::PoolSpec>(), ["name"],
        [r#"{"name": "Max Unavailable", "type": "string", "jsonPath": ".spec.maxUnavailable"}"#];
    PodPidsLimit, "PodPidsLimit", PodPidsLimitSpec,
        "A PodPidsLimit sets how many processes each pod may have, on running pods too.",
        fields_of::<ConfigSpec>(), ["name", "cluster"],
        [
            r#"{"name": "Cluster", "type": "string", "jsonPath": ".spec.cluster"}"#,
            r#"{"name": "Limit", "type": "integer", "jsonPath": ".spec.podPidsLimit"}"#
        ];
    MtuChange, "MtuChange", MtuChangeSpec, "An MtuChange changes clusters' MTU. It runs once, and again if it is edited.",
        rollout_fields::<MtuSpec>(), [],
        [
            r#"{"name": "Cluster", "type": "string", "jsonPath": ".spec.cluster"}"#,
            r#"{"name": "Machine", "type": "integer", "jsonPath": ".spec.machine"}"#,
            r#"{"name": "Overlay", "type": "integer", "jsonPath": ".spec.overlay"}"#
        ];
    ImageUpgrade, "ImageUpgrade", ImageUpgradeSpec,
        "An ImageUpgrade takes single-node clusters through one stage of an upgrade. It runs once, and again if it is edited.",
        rollout_fields::<UpgradeSpec>(), [],
        [
            r#"{"name": "Stage", "type": "string", "jsonPath": ".spec.stage"}"#,
            r#"{"name": "Version", "type": "string", "jsonPath": ".spec.version"}"#
        ];
}

/// Gives the keys that rollouts of every kind have. The others are the name, and each kind's section.
fn shared_rollout_fields() -> Vec<Field> {
    let mut fields = fields_of::<RolloutSpec>();
    fields.retain(|field| field.name != "name" && field.schema["type"] != "object");
    fields
}

fn rollout_fields<Section: JsonSchema>() -> Vec<Field> {
    shared_rollout_fields().into_iter().chain(fields_of::<Section>()).collect()
}

/// The `fixed` keys say which item the object stands for, so they cannot be edited.
fn spec_schema(fields: Vec<Field>, fixed: &[&str]) -> Schema {
    let paused = json!({"type": "boolean", "description": "Give the nodes no more orders. Steps that have begun still finish"});
    let (mut properties, mut required) = (Map::from_iter([("paused".into(), paused)]), Vec::new());
    for Field { name, is_required, mut description, mut schema } in fields {
        if schema["type"].is_array() {
            schema = json!({"x-kubernetes-int-or-string": true});
        }
        match name.as_str() {
            "name" => description += " [default: the object's name]",
            _ => required.extend(is_required.then(|| name.to_lower_camel_case())),
        }
        schema["description"] = description.into();
        properties.insert(name.to_lower_camel_case(), schema);
    }
    let rule = |key| {
        let rule = format!(
            "has(self.{key}) ? has(oldSelf.{key}) && self.{key} == oldSelf.{key} : !has(oldSelf.{key})"
        );
        json!({"rule": rule, "message": format!("{key} cannot be changed; make another object")})
    };
    // `oc` does not ask for strict validation, so the server would drop a misspelt key in silence. Kept, it is refused
    // in a condition.
    let mut schema = json_schema!({
        "type": "object",
        "description": "What is wanted",
        "properties": properties,
        "x-kubernetes-preserve-unknown-fields": true,
    });
    for (key, items) in
        [("required", json!(required)), ("x-kubernetes-validations", fixed.iter().map(rule).collect())]
    {
        if items != json!([]) {
            schema.insert(key.into(), items);
        }
    }
    schema
}

#[derive(Clone, Serialize)]
pub enum Spec {
    Pool(apply::PoolSpec),
    Config(ConfigSpec),
    Rollout(Box<RolloutSpec>),
}

impl Spec {
    pub fn hash(&self) -> String {
        Fingerprint::of(json!(self).to_string().as_bytes()).to_string()
    }
}

pub fn is_set(object: &DynamicObject, key: &str) -> bool {
    object.data["spec"][key] == true
}

impl Kind {
    /// Returns the name under which an object of this kind owns things and appears in the audit trail.
    pub fn qualify(self, name: &str) -> String {
        format!("{self:?}/{name}")
    }

    pub fn spec(self, object: &DynamicObject) -> Result<Spec, Refusal> {
        let given = object.data["spec"].as_object().into_iter().flatten().filter(|(key, _)| *key != "paused");
        let mut keys: Map<String, Value> =
            given.map(|(key, value)| (key.to_snake_case(), value.clone())).collect();
        let rollout = |section: &str, mut keys: Map<String, Value>| {
            let shared =
                shared_rollout_fields().into_iter().filter_map(|field| keys.remove_entry(&field.name));
            let mut outer: Map<String, Value> = shared.collect();
            outer.extend([("name".into(), json!(object.metadata.name)), (section.into(), keys.into())]);
            fields::parse(outer).map(Spec::Rollout)
        };
        if matches!(self, Self::Pool | Self::PodPidsLimit) {
            keys.entry("name").or_insert(json!(object.metadata.name));
        }
        let parsed = match self {
            Self::Pool => fields::parse(keys).map(Spec::Pool),
            Self::PodPidsLimit => fields::parse(keys).map(Spec::Config),
            Self::MtuChange => rollout("mtu", keys),
            Self::ImageUpgrade => rollout("upgrade", keys),
        };
        parsed.map_err(|FieldError { key, message }| {
            let key = key.map_or("spec".into(), |key| key.to_lower_camel_case());
            Refusal::invalid(
                format!("{key}: {message}"),
                format!("See `oc explain {}.spec`.", self.resource().plural),
            )
        })
    }
}
