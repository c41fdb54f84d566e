//! JSON Schemas for the types that are not sent as what they are made of.

/// Stands for a `Timestamp`.
pub enum TimestampSchema {}
/// Stands for a `Duration`.
pub enum DurationSchema {}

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
