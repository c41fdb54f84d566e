//! This module turns an object's JSON into a struct, and never fails.
//!
//! A field that is absent, `null` or of another type takes its default. One odd object therefore cannot fail a
//! list, and no error can quote a Secret. A field is an `Option` wherever its default could pass for good news.

use kube::api::DynamicObject;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// Declares public structs whose fields are read in that way. They must be filled through [`parse`], because a
/// streaming parser cannot go on after a field of the wrong type.
macro_rules! fields {
    ($($(#[$outer:meta])* struct $name:ident { $($(#[$inner:meta])* $field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$outer])*
        #[derive(Default, serde::Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $name {$(
            $(#[$inner])*
            #[serde(deserialize_with = "crate::resources::fields::or_default")]
            pub $field: $type,
        )*}
    )*};
}
pub(super) use fields;

pub(super) fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    field: D,
) -> Result<T, D::Error> {
    Ok(T::deserialize(field).unwrap_or_default())
}

pub fn parse<T: DeserializeOwned + Default>(json: &Value) -> T {
    T::deserialize(json).unwrap_or_default()
}

pub(crate) fn parse_dynamic<T: DeserializeOwned + Default>(object: &DynamicObject) -> T {
    parse(&serde_json::to_value(object).unwrap_or_default())
}

/// An object that has to be passed on whole keeps its JSON beside the fields that are read.
#[derive(Default)]
pub struct WithJson<T> {
    pub fields: T,
    pub json: Value,
}

impl<'de, T: DeserializeOwned + Default> Deserialize<'de> for WithJson<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Value::deserialize(deserializer).map(|json| Self { fields: parse(&json), json })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fields! {
        struct Outer { name: String, items: Vec<Inner>, part: Option<Inner> }
        struct Inner { item_count: Option<u32>, is_set: bool }
    }

    #[test]
    fn an_odd_field_takes_its_default_and_spoils_no_other() {
        for odd in [Value::Null, json!("3"), json!(-1)] {
            let items = json!([{"itemCount": odd, "isSet": true}, {"itemCount": 2, "isSet": odd}]);
            let outer: Outer = parse(&json!({"items": items, "name": "a", "part": odd, "unknown": 1}));
            let items: Vec<_> = outer.items.iter().map(|it| (it.item_count, it.is_set)).collect();
            assert_eq!(items, [(None, true), (Some(2), false)], "{odd}");
            assert!(outer.name == "a" && outer.part.is_none(), "{odd}");
        }
    }
}
