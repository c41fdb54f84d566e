//! Tells aide about the coordinator's own extractors and responses, and checks that `docs/openapi.json` is current.

use aide::axum::ApiRouter;
use aide::axum::routing::{ApiMethodRouter, post};
use aide::generate::{self, GenContext};
use aide::openapi::{OpenApi, Operation, ReferenceOr, Response, StatusCode};
use aide::operation::{ParamLocation, add_parameters, parameters_from_schema};
use aide::{OperationInput, OperationOutput};
use axum::Json;
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use sluice_api::refusal::Refusal;
use sluice_api::request::ChangeRequest;
use sluice_planners::{KindVisitor, Registered};

use super::error::HttpError;
use super::extract::{Api, Body, Path, Query};
use super::paging::Page;
use super::starts;
use super::text::Text;
use super::user::User;
use crate::state::trust::Caller;

type Responses = Vec<(Option<StatusCode>, Response)>;

fn parse<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_str(&value.to_string()).unwrap()
}

impl OperationInput for Caller {
    fn operation_input(_: &mut GenContext, operation: &mut Operation) {
        operation.security = parse(json!([{"node": []}]));
    }
}

impl OperationInput for User {
    fn operation_input(_: &mut GenContext, operation: &mut Operation) {
        operation.security = parse(json!([{"context": []}]));
    }
}

/// Only the route knows the names of its path parameters, so `Document::add` lists them.
impl<T> OperationInput for Path<T> {}

impl<T: JsonSchema> OperationInput for Query<T> {
    fn operation_input(context: &mut GenContext, operation: &mut Operation) {
        let schema = T::json_schema(&mut context.schema);
        let parameters = parameters_from_schema(context, schema, ParamLocation::Query);
        add_parameters(context, operation, parameters);
    }
}

impl<T: JsonSchema, const KIB: usize> OperationInput for Body<T, KIB> {
    fn operation_input(context: &mut GenContext, operation: &mut Operation) {
        Json::<T>::operation_input(context, operation);
        let body = operation.request_body.as_mut().and_then(ReferenceOr::as_item_mut).unwrap();
        body.description = Some(format!("At most {KIB} KiB"));
    }
}

impl<T: JsonSchema> OperationOutput for Page<T> {
    type Inner = Vec<T>;

    fn inferred_responses(context: &mut GenContext, operation: &mut Operation) -> Responses {
        let mut responses = Json::<Vec<T>>::inferred_responses(context, operation);
        let description = "Give it as `after` for the next page. The last has none.";
        responses[0].1.headers =
            parse(json!({"Sluice-Next": {"description": description, "schema": {"type": "string"}}}));
        responses
    }
}

impl<T> OperationOutput for Text<T> {
    type Inner = T;

    fn inferred_responses(_: &mut GenContext, _: &mut Operation) -> Responses {
        vec![(Some(StatusCode::Code(200)), Response::default())]
    }
}

/// Every route shares one description of a refusal, to which `Document::add` refers.
impl OperationOutput for HttpError {
    type Inner = Refusal;
}

pub struct Document(ApiRouter<Api>);

impl Document {
    pub fn new() -> Self {
        generate::on_error(|error| panic!("{error}"));
        generate::strip_query_null_types(false);
        let settings =
            SchemaSettings::draft2020_12().with(|it| it.definitions_path = "/components/schemas".into());
        generate::in_context(|context| context.schema = settings.into_generator());
        Self(ApiRouter::new())
    }

    pub fn add(&mut self, path: &str, route: ApiMethodRouter<Api>, id: &str, summary: &str) {
        self.0 = std::mem::replace(&mut self.0, ApiRouter::new()).api_route_with(path, route, |mut item| {
            for (_, operation) in aide::util::iter_operations_mut(item.inner_mut()) {
                (operation.operation_id, operation.summary) = (Some(id.into()), Some(summary.into()));
                let names = path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
                let parameter = |name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}});
                operation.parameters.splice(0..0, names.map(parameter).map(parse));
                let responses = operation.responses.as_mut().unwrap();
                responses.responses[0].as_item_mut().unwrap().description = "Done".into();
                responses.default = Some(ReferenceOr::ref_("#/components/responses/Refusal"));
            }
            item
        });
    }

    pub fn assert_is_committed(self) {
        let refusal = generate::in_context(|context| context.schema.subschema_for::<Refusal>());
        let mut api: OpenApi = parse(json!({
            "openapi": "3.1.0",
            "info": {"title": "Sluice coordinator", "version": "v1", "description": "A / in a name is written %2F."},
            "components": {
                "responses": {"Refusal": {"description": "Refused", "content": {"application/json": {"schema": refusal}}}},
                "securitySchemes": {
                    "context": {"type": "mutualTLS", "description": "A context's key. Its roles decide which routes it may use."},
                    "node": {"type": "mutualTLS", "description": "An enrolled node's key"},
                },
            },
        }));
        drop(self.0.finish_api(&mut api));
        // A `Value` sorts its keys, so the document does not change when the table is reordered.
        sluice_formats::assert_is_committed("docs/openapi.json", &format!("{:#}\n", json!(api)));
    }
}

impl KindVisitor for Document {
    fn visit<P: Registered>(&mut self) {
        let path = format!("/v1/{}", P::Request::ROUTE);
        self.add(&path, post(starts::change::<P>), P::OPERATION_ID, P::OPERATION_SUMMARY);
    }
}
