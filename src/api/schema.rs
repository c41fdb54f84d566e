//! JSON Schemas for the types that are not sent as what they are made of.

/// Stands for a `Timestamp`.
pub enum Moment {}
/// Stands for a `Duration`.
pub enum Span {}

macro_rules! schemas {
    ($($type:ident: $schema:tt,)*) => {$(
        impl schemars::JsonSchema for $type {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
    )*};
}
pub(crate) use schemas;

schemas! {
    Moment: {"type": "string", "format": "date-time"},
    Span: {"type": "string", "examples": ["1h 30m"]},
}
