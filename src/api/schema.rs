//! Gives JSON Schemas to the types that are not sent as what they are made of.

/// This type gives a `Timestamp` field its schema.
pub enum TimestampSchema {}
/// This type gives a `Duration` field its schema.
pub enum DurationSchema {}

/// A schema is named after its type, unless `as` gives the name that the OpenAPI document has for it.
macro_rules! schemas {
    ($($type:ident $(as $name:literal)?: $schema:tt,)*) => {$(
        impl schemars::JsonSchema for $type {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                [$($name,)? stringify!($type)][0].into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
    )*};
}
pub(crate) use schemas;

schemas! {
    TimestampSchema as "Moment": {"type": "string", "format": "date-time"},
    DurationSchema as "Span": {"type": "string", "examples": ["1h 30m"]},
}
