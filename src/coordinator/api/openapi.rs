//! Makes `docs/openapi.json` from the routes' own types, and checks that it is current.

use axum::Extension;
use axum::extract::State;
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Value, json};
use sluice_api::protocol::SyncReply;

use super::agents::Synced;
use super::paging::Page;
use super::{Api, Body, Json, Path, Query, Refusal, Text, User};
use crate::enrolment::Caller;

pub struct Document {
    paths: Value,
    schemas: SchemaGenerator,
}

/// Something that a handler takes or gives.
pub trait Part {
    fn describe(_operation: &mut Value, _schemas: &mut SchemaGenerator) {}
}

fn json_of<T: JsonSchema>(schemas: &mut SchemaGenerator) -> Value {
    json!({"application/json": {"schema": schemas.subschema_for::<T>()}})
}

impl Part for State<Api> {}
impl<T> Part for Path<T> {}
impl<T> Part for Extension<T> {}

impl Part for Caller {
    fn describe(operation: &mut Value, _: &mut SchemaGenerator) {
        operation["security"] = json!([{"node": []}]);
    }
}

impl Part for User {
    fn describe(operation: &mut Value, _: &mut SchemaGenerator) {
        operation["security"] = json!([{"context": []}]);
    }
}

impl<T: JsonSchema> Part for Query<T> {
    fn describe(operation: &mut Value, schemas: &mut SchemaGenerator) {
        for (name, schema) in T::json_schema(schemas).get("properties").unwrap().as_object().unwrap() {
            operation["parameters"]
                .as_array_mut()
                .unwrap()
                .push(json!({"name": name, "in": "query", "schema": schema}));
        }
    }
}

impl<T: JsonSchema, const KIB: usize> Part for Body<T, KIB> {
    fn describe(operation: &mut Value, schemas: &mut SchemaGenerator) {
        operation["requestBody"] = json!({"description": format!("At most {KIB} KiB"), "required": true, "content": json_of::<T>(schemas)});
    }
}

impl<T: JsonSchema> Part for Json<T> {
    fn describe(operation: &mut Value, schemas: &mut SchemaGenerator) {
        operation["responses"]["200"]["content"] = json_of::<T>(schemas);
    }
}

impl Part for Synced {
    fn describe(operation: &mut Value, schemas: &mut SchemaGenerator) {
        Json::<SyncReply>::describe(operation, schemas);
    }
}

impl<T: JsonSchema> Part for Page<T> {
    fn describe(operation: &mut Value, schemas: &mut SchemaGenerator) {
        Json::<Vec<T>>::describe(operation, schemas);
        operation["responses"]["200"]["headers"]["Sluice-Next"] = json!({"description": "Give it as `after` for the next page. The last has none.", "schema": {"type": "string"}});
    }
}

impl<T> Part for Text<T> {}

pub trait Handler<Arguments> {
    fn describe(operation: &mut Value, schemas: &mut SchemaGenerator);
}

macro_rules! handler {
    ($($argument:ident),*) => {
        impl<F, Work, Answer: Part, $($argument: Part),*> Handler<($($argument,)*)> for F
        where
            F: Fn($($argument),*) -> Work,
            Work: Future<Output = Result<Answer, Refusal>>,
        {
            fn describe(operation: &mut Value, schemas: &mut SchemaGenerator) {
                $($argument::describe(operation, schemas);)*
                Answer::describe(operation, schemas);
            }
        }
    };
}

handler!(A);
handler!(A, B);
handler!(A, B, C);
handler!(A, B, C, D);

impl Document {
    pub fn add<A, H: Handler<A>>(&mut self, method: &str, path: &str, name: &str, summary: &str, _: H) {
        let names = path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
        let parameters = names
            .map(|name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}}));
        let mut operation = json!({
            "operationId": name.replace("::", "_"),
            "summary": summary,
            "parameters": parameters.collect::<Vec<_>>(),
            "responses": {"200": {"description": "Done"}, "default": {"$ref": "#/components/responses/Refusal"}},
        });
        H::describe(&mut operation, &mut self.schemas);
        self.paths[path][method] = operation;
    }
}

#[test]
fn the_committed_document_is_current() {
    let settings =
        SchemaSettings::draft2020_12().with(|it| it.definitions_path = "/components/schemas".into());
    let mut document = Document { paths: json!({}), schemas: settings.into_generator() };
    super::describe(&mut document);
    let refusal = json!({"description": "Refused", "content": json_of::<Refusal>(&mut document.schemas)});
    let text = serde_json::to_string_pretty(&json!({
        "openapi": "3.1.0",
        "info": {"title": "Sluice coordinator", "version": "v1", "description": "A / in a name is written %2F."},
        "paths": document.paths,
        "components": {
            "schemas": document.schemas.take_definitions(true),
            "responses": {"Refusal": refusal},
            "securitySchemes": {
                "context": {"type": "mutualTLS", "description": "A context's key. A read-only one may GET, and ask for dry runs."},
                "node": {"type": "mutualTLS", "description": "An enrolled node's key"},
            },
        },
    }))
    .unwrap()
        + "\n";
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/openapi.json");
    if std::env::var_os("SLUICE_REGENERATE").is_some() {
        std::fs::write(path, &text).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == text,
        "run `SLUICE_REGENERATE=1 cargo test --lib openapi`"
    );
}
