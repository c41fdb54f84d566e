//! JSON Schemas for the types that are not sent as what they are made of.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

use crate::limit::Limit;
use crate::name::{
    ClusterName, ClusterPattern, ConfigName, ContextName, Labels, NodeId, NodeName, NodeRef, PoolName,
    RolloutName,
};
use crate::pids::Cap;
use crate::trust::Fingerprint;
use crate::upgrade::{ImageRef, ObjectRef};
use crate::window::Window;

/// Stands for a `Timestamp`.
pub enum Moment {}
/// Stands for a `Duration`.
pub enum Span {}

macro_rules! schemas {
    ($($type:ident: $schema:tt,)*) => {$(
        impl JsonSchema for $type {
            fn schema_name() -> Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    )*};
}

schemas! {
    Moment: {"type": "string", "format": "date-time"},
    Span: {"type": "string", "examples": ["1h 30m"]},
    ClusterName: {"type": "string"},
    ClusterPattern: {"type": "string", "description": "A cluster's name, in which * stands for any run of characters"},
    NodeName: {"type": "string"},
    PoolName: {"type": "string"},
    ConfigName: {"type": "string"},
    RolloutName: {"type": "string"},
    ContextName: {"type": "string"},
    NodeId: {"type": "string", "description": "CLUSTER/NAME"},
    NodeRef: {"type": "string", "description": "CLUSTER/NAME, or NAME alone if no other cluster has one"},
    Labels: {"type": "object", "additionalProperties": {"type": "string"}},
    Limit: {"type": ["string", "integer"], "examples": ["3", "25%"]},
    Window: {"type": "string", "examples": ["Mon-Fri 22:00-04:00 Europe/Paris"]},
    Cap: {"type": "integer", "description": "-1 is unlimited"},
    Fingerprint: {"type": "string", "description": "sha256: and 64 hex digits"},
    ImageRef: {"type": "string", "description": "REGISTRY/REPOSITORY, with :TAG or @sha256:DIGEST"},
    ObjectRef: {"type": "string", "description": "NAMESPACE/NAME"},
}
