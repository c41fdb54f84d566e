//! Derives Terraform's schemas from the API's types.

use schemars::JsonSchema;
use serde_json::{Value, json};
use sluice_api::fields::{Field, fields_of};

use crate::protocol::{Attribute, Block, Schema};

/// This is the version of every resource's state.
pub const STATE_VERSION: i64 = 1;

impl Attribute {
    pub fn optional(name: &str, r#type: Value, description: &str) -> Self {
        let (name, description) = (name.into(), description.into());
        Self { name, description, type_json: r#type.to_string().into(), optional: true, ..Self::default() }
    }

    pub fn computed(name: &str, r#type: Value, description: &str) -> Self {
        Self { optional: false, computed: true, ..Self::optional(name, r#type, description) }
    }
}

/// A key that takes a count or a percentage is a string, to which Terraform converts a number.
fn type_of(schema: &Value) -> Value {
    match schema["type"].as_str() {
        Some("boolean") => json!("bool"),
        Some("integer") => json!("number"),
        Some("array") => json!(["list", type_of(&schema["items"])]),
        Some("object") => json!(["map", type_of(&schema["additionalProperties"])]),
        _ => json!("string"),
    }
}

pub fn attributes_of<T: JsonSchema>() -> Vec<Attribute> {
    let attribute = |Field { name, is_required, description, schema }| Attribute {
        required: is_required,
        optional: !is_required,
        ..Attribute::optional(&name, type_of(&schema), &description)
    };
    fields_of::<T>().into_iter().map(attribute).collect()
}

impl Schema {
    pub fn new(description: &str, attributes: Vec<Attribute>) -> Self {
        Self { version: STATE_VERSION, block: Some(Block { attributes, description: description.into() }) }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.block.iter().flat_map(|block| &block.attributes).map(|it| it.name.as_str())
    }
}
