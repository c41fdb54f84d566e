//! Describes a spec's keys one by one, so that custom resources and Terraform's attributes follow from the Rust types.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

pub struct Field {
    pub name: String,
    pub is_required: bool,
    pub description: String,
    /// The schema has no reference, default or `null` in it. Its `type` is one name, or a list of several.
    pub schema: Value,
}

pub fn fields_of<T: JsonSchema>() -> Vec<Field> {
    let settings = SchemaSettings::draft2020_12().with(|it| it.inline_subschemas = true);
    let whole = settings.into_generator().into_root_schema_for::<T>().to_value();
    let field = |(name, schema): (&String, &Value)| Field {
        name: name.clone(),
        is_required: whole["required"].as_array().is_some_and(|all| all.contains(&json!(name))),
        description: schema["description"].as_str().unwrap_or_default().replace('\n', " "),
        schema: plain(schema),
    };
    whole["properties"].as_object().into_iter().flatten().map(field).collect()
}

fn plain(schema: &Value) -> Value {
    if let Some(given) = schema["anyOf"].as_array().and_then(|all| all.iter().find(|it| it["type"] != "null"))
    {
        return plain(given);
    }
    if let Some(choices) = schema["oneOf"].as_array() {
        return json!({"type": "string", "enum": Vec::from_iter(choices.iter().map(|it| &it["const"]))});
    }
    let keep = |(key, value): (&String, &Value)| {
        let value = match (key.as_str(), value) {
            ("type", Value::Array(names)) => {
                match Vec::from_iter(names.iter().filter(|it| *it != "null"))[..] {
                    [only] => only.clone(),
                    ref several => json!(several),
                }
            }
            ("items" | "additionalProperties", Value::Object(_)) => plain(value),
            ("type" | "enum" | "minimum" | "maximum" | "pattern", _) => value.clone(),
            _ => return None,
        };
        Some((key.clone(), value))
    };
    Value::Object(schema.as_object().into_iter().flatten().filter_map(keep).collect())
}

#[derive(Debug)]
pub struct FieldError {
    /// There is no key if the fault lies with the spec as a whole.
    pub key: Option<String>,
    pub message: String,
}

/// Reads a spec. An error names the innermost of its keys.
pub fn parse<T: DeserializeOwned>(fields: Map<String, Value>) -> Result<T, FieldError> {
    serde_path_to_error::deserialize(Value::Object(fields)).map_err(|error| {
        let key = error.path().iter().rev().find_map(|segment| match segment {
            serde_path_to_error::Segment::Map { key } => Some(key.clone()),
            _ => None,
        });
        FieldError { key, message: error.into_inner().to_string() }
    })
}
