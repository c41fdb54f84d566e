//! Converts between Terraform's values and JSON. Terraform sends MessagePack, in which an extension stands for a value
//! that is not known until apply.

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use sluice_api::fields::{self, FieldError};

use crate::protocol::DynamicValue;

/// These are the attributes of a resource or a data source.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Attributes {
    /// An attribute that is null is left out.
    pub known: Map<String, Value>,
    /// These are unknown in whole or in part, and go back to Terraform as they came.
    unknown: Vec<(String, rmpv::Value)>,
}

fn is_known(value: &rmpv::Value) -> bool {
    match value {
        rmpv::Value::Ext(..) => false,
        rmpv::Value::Array(items) => items.iter().all(is_known),
        rmpv::Value::Map(entries) => entries.iter().all(|(_, it)| is_known(it)),
        _ => true,
    }
}

impl Attributes {
    /// A resource that does not exist has no attributes.
    pub fn decode(value: Option<DynamicValue>) -> Result<Option<Self>> {
        let bytes = value.context("Terraform sent no value")?.msgpack;
        let rmpv::Value::Map(entries) = rmpv::decode::read_value(&mut &bytes[..])? else { return Ok(None) };
        let mut attributes = Self::default();
        for (name, value) in entries {
            let name = name.as_str().context("Terraform sent an attribute with no name")?;
            match is_known(&value) {
                true => attributes.set(name, rmpv::ext::from_value::<Value>(value)?),
                false => attributes.unknown.push((name.into(), value)),
            }
        }
        Ok(Some(attributes))
    }

    /// Terraform wants exactly the attributes of the schema, which has these `names`.
    pub fn encode<'a>(this: Option<&Self>, names: impl Iterator<Item = &'a str>) -> Result<DynamicValue> {
        let entry = |this: &Self, name: &str| {
            let unknown = this.unknown.iter().find(|(it, _)| it == name).map(|(_, value)| Ok(value.clone()));
            anyhow::Ok((name.into(), unknown.unwrap_or_else(|| rmpv::ext::to_value(this.get(name)))?))
        };
        let value = match this {
            Some(this) => rmpv::Value::Map(names.map(|name| entry(this, name)).collect::<Result<_>>()?),
            None => rmpv::Value::Nil,
        };
        let mut encoded = DynamicValue::default();
        rmpv::encode::write_value(&mut encoded.msgpack, &value)?;
        Ok(encoded)
    }

    pub fn of(fields: Value) -> Self {
        let mut attributes = Self::default();
        fields
            .as_object()
            .into_iter()
            .flatten()
            .for_each(|(name, value)| attributes.set(name, value.clone()));
        attributes
    }

    pub fn get(&self, name: &str) -> &Value {
        self.known.get(name).unwrap_or(&Value::Null)
    }

    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.unknown.retain(|(it, _)| it != name);
        match value.into() {
            Value::Null => self.known.remove(name),
            value => self.known.insert(name.into(), value),
        };
    }

    pub fn set_unknown(&mut self, name: &str) {
        self.set(name, Value::Null);
        self.unknown.push((name.into(), rmpv::Value::Ext(0, vec![0])));
    }

    pub fn is_unknown(&self, name: &str) -> bool {
        self.unknown.iter().any(|(it, _)| it == name)
    }

    pub fn are_known(&self) -> bool {
        self.unknown.is_empty()
    }

    /// Reads the attributes as one of the API's types, less those that are Terraform's own.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        let mut keys = self.known.clone();
        keys.retain(|name, _| !["id", "timeout"].contains(&name.as_str()));
        fields::parse(keys).map_err(|FieldError { key, message }| {
            anyhow!("{}{message}", key.map_or(String::new(), |it| it + ": "))
        })
    }
}
