//! Declares the messages of Terraform's plugin protocol, version 6, with only the fields that this provider uses.

use std::collections::HashMap;

macro_rules! messages {
    ($($(#[$doc:meta])* struct $name:ident { $($tag:literal $field:ident: $type:ty => ($($form:tt)*)),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, PartialEq, prost::Message)]
        pub struct $name {
            $(#[prost($($form)*, tag = $tag)] pub $field: $type,)*
        }
    )*};
}

messages! {
    struct Empty {}
    struct DynamicValue { "1" msgpack: Vec<u8> => (bytes), "2" json: Vec<u8> => (bytes) }
    struct Diagnostic { "1" severity: i32 => (int32), "2" summary: String => (string), "3" detail: String => (string) }
    struct AttributePath { "1" steps: Vec<Step> => (message, repeated) }
    struct Step { "1" attribute_name: String => (string) }

    struct Schema { "1" version: i64 => (int64), "2" block: Option<Block> => (message) }
    struct Block { "2" attributes: Vec<Attribute> => (message, repeated), "4" description: String => (string) }
    struct Attribute {
        "1" name: String => (string),
        "2" type_json: Vec<u8> => (bytes),
        "3" description: String => (string),
        "4" required: bool => (bool),
        "5" optional: bool => (bool),
        "6" computed: bool => (bool),
    }
    struct Capabilities { "1" plan_destroy: bool => (bool) }
    struct SchemaResponse {
        "1" provider: Option<Schema> => (message),
        "2" resources: HashMap<String, Schema> => (map = "string, message"),
        "3" data_sources: HashMap<String, Schema> => (map = "string, message"),
        "6" capabilities: Option<Capabilities> => (message),
    }

    /// Configuring, validating and reading all send this. The name is a type's, or else Terraform's version.
    struct ValueRequest { "1" name: String => (string), "2" value: Option<DynamicValue> => (message) }
    struct DiagnosticsResponse { "1" diagnostics: Vec<Diagnostic> => (message, repeated) }
    struct ValueResponse {
        "1" value: Option<DynamicValue> => (message),
        "2" diagnostics: Vec<Diagnostic> => (message, repeated),
    }

    struct UpgradeRequest { "1" type_name: String => (string), "2" version: i64 => (int64), "3" raw_state: Option<RawState> => (message) }
    struct RawState { "1" json: Vec<u8> => (bytes) }

    /// Planning and applying both send this.
    struct ChangeRequest {
        "1" type_name: String => (string),
        "2" prior: Option<DynamicValue> => (message),
        "3" wanted: Option<DynamicValue> => (message),
    }
    struct PlanResponse {
        "1" planned: Option<DynamicValue> => (message),
        "2" requires_replace: Vec<AttributePath> => (message, repeated),
        "4" diagnostics: Vec<Diagnostic> => (message, repeated),
    }
    struct ApplyResponse {
        "1" state: Option<DynamicValue> => (message),
        "3" diagnostics: Vec<Diagnostic> => (message, repeated),
    }

    struct ImportRequest { "1" type_name: String => (string), "2" id: String => (string) }
    struct ImportResponse {
        "1" resources: Vec<ValueRequest> => (message, repeated),
        "2" diagnostics: Vec<Diagnostic> => (message, repeated),
    }
}

impl Diagnostic {
    /// Sluice's errors have their cause on the first line, and the way out on the next.
    pub fn error(error: anyhow::Error) -> Self {
        let text = format!("{error:#}");
        let (summary, detail) = text.split_once('\n').unwrap_or((&text, ""));
        Self { severity: 1, summary: summary.into(), detail: detail.trim().into() }
    }

    pub fn warning(summary: String) -> Self {
        Self { severity: 2, summary, detail: String::new() }
    }
}
