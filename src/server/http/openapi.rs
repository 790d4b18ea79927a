//! `GET /openapi.json`, made from the request and reply types.

use std::sync::LazyLock;

use actix_web::http::header::ContentType;
use actix_web::{HttpResponse, web};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Map, Value, json};

use super::runtime::Runtime;
use super::status::{Health, ModelEntry, ModelList};
use super::stored_responses;
use super::training::{self, TrainingRoute};
use crate::api::judging::decisions::openai::{self, DecisionsReply, DecisionsRequest};
use crate::api::judging::decisions::systemone::{self, SystemOneReply, SystemOneRequest};
use crate::api::judging::decisions::systemone_error::SystemOneError;
use crate::api::judging::likelihoods::{self, Likelihoods, LikelihoodsRequest};
use crate::api::judging::pooling::DataList;
use crate::api::judging::pooling::classify::{self, Classification, ClassifyRequest};
use crate::api::judging::pooling::embeddings::{self, EmbeddingEntry, EmbeddingRequest};
use crate::api::judging::pooling::pool::{self, PoolingEntry, PoolingRequest};
use crate::api::judging::pooling::rerank::{self, RerankRequest, Reranking};
use crate::api::judging::pooling::score::{self, PairScore, ScoreRequest};
use crate::api::messages::{AnthropicError, CountRequest, MessageReply, MessagesRequest};
use crate::api::responses::{Response, ResponsesRequest};
use crate::api::tokenize::{DetokenizeRequest, Detokenized, TokenizeRequest, Tokenized};
use crate::api::{
    ChatBatchFormat, ChatFormat, ChoiceFormat, CompletionFormat, Envelope, ErrorBody, GenerateFormat, INVOCATIONS,
    TokenCount,
};

/// Requests and replies have separate schema generators, because a field that is always present in a reply may be
/// optional in a request.
struct Schemas {
    requests: SchemaGenerator,
    replies: SchemaGenerator,
}

fn json_content(schema: impl Into<Value>) -> Value {
    json!({"application/json": {"schema": schema.into()}})
}

impl Schemas {
    fn operation<Reply: JsonSchema>(&mut self, id: &str, summary: &str) -> Value {
        let reply = self.replies.subschema_for::<Reply>();
        let error = self.replies.subschema_for::<ErrorBody>();
        let failure = |description| json!({"description": description, "content": json_content(error.clone())});
        json!({"operationId": id, "summary": summary, "responses": {
            "200": {"description": "Success", "content": json_content(reply)},
            "4XX": failure("A bad request, key or model name, or a tenant's limit"),
            "5XX": failure("The server failed, or is shutting down"),
        }})
    }

    fn post<Request: JsonSchema, Reply: JsonSchema>(&mut self, id: &str, summary: &str) -> Value {
        let mut operation = self.operation::<Reply>(id, summary);
        operation["requestBody"] =
            json!({"required": true, "content": json_content(self.requests.subschema_for::<Request>())});
        json!({"post": operation})
    }

    fn generating<F: ChoiceFormat>(&mut self, id: &str, summary: &str) -> Value {
        self.streaming::<F::Request<'static>, Envelope<F::Header, F::Choice>>(id, summary)
    }

    fn streaming<Request: JsonSchema, Reply: JsonSchema>(&mut self, id: &str, summary: &str) -> Value {
        let mut path = self.post::<Request, Reply>(id, summary);
        path["post"]["responses"]["200"]["content"]["text/event-stream"] = json!({});
        path
    }

    fn add_candidate_routes(&mut self, paths: &mut Value) {
        paths[likelihoods::PATH] =
            self.post::<LikelihoodsRequest, Likelihoods>("likelihoods", "Score candidates after a prompt");
        paths[openai::PATH] = self.post::<DecisionsRequest, DecisionsReply>("decide", "Answer typed questions");
        paths[systemone::PATH] =
            self.post::<SystemOneRequest, SystemOneReply>("systemOne", "Answer typed questions, in TypeSafe's format");
        self.set_error_body::<SystemOneError>(&mut paths[systemone::PATH]);
    }

    fn set_error_body<Body: JsonSchema>(&mut self, route: &mut Value) {
        for status in ["4XX", "5XX"] {
            route["post"]["responses"][status]["content"] = json_content(self.replies.subschema_for::<Body>());
        }
    }

    fn add_pooling_routes(&mut self, paths: &mut Value) {
        paths[classify::PATH] = self.post::<ClassifyRequest, DataList<Classification>>("classify", "Classify texts");
        paths[pool::PATH] =
            self.post::<PoolingRequest, DataList<PoolingEntry>>("pool", "Hidden states, or a head's values");
        paths[embeddings::PATH] = self.post::<EmbeddingRequest, DataList<EmbeddingEntry>>("embed", "Embed texts");
        for (path, id) in [(score::PATH, "score"), (score::V1_PATH, "scoreV1")] {
            paths[path] = self.post::<ScoreRequest, DataList<PairScore>>(id, "Score pairs of a query and a document");
        }
        for (path, id) in [(rerank::PATH, "rerank"), (rerank::V1_PATH, "rerankV1"), (rerank::V2_PATH, "rerankV2")] {
            paths[path] = self.post::<RerankRequest, Reranking>(id, "Order documents by their scores for a query");
        }
    }
}

fn document(with_training: bool) -> Value {
    let settings =
        SchemaSettings::draft2020_12().with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut schemas =
        Schemas { requests: settings.clone().into_generator(), replies: settings.for_serialize().into_generator() };
    let mut model = schemas.operation::<ModelEntry>("getModel", "The served model, or an adapter");
    model["parameters"] = json!([{"name": "name", "in": "path", "required": true, "schema": {"type": "string"}}]);
    let mut health = schemas.operation::<Health>("health", "200 while the server takes requests");
    let mut metrics = schemas.operation::<String>("metrics", "Prometheus metrics, unless they have their own port");
    metrics["responses"]["200"]["content"] = json!({"text/plain": {"schema": {"type": "string"}}});
    health["security"] = json!([]);
    metrics["security"] = json!([]);
    let mut stored = json!({
        "get": schemas.operation::<Response>("getResponse", "A stored response, without its logprobs"),
        "delete": schemas.operation::<Map<String, Value>>("deleteResponse", "Forget a stored response"),
    });
    for method in ["get", "delete"] {
        stored[method]["parameters"] =
            json!([{"name": "id", "in": "path", "required": true, "schema": {"type": "string"}}]);
    }
    let mut paths = json!({
        "/v1/responses": schemas.streaming::<ResponsesRequest, Response>("respond", "Answer a list of items"),
        "/v1/responses/input_tokens": schemas.post::<ResponsesRequest, TokenCount>("countInput", "The tokens of a response's prompt"),
        stored_responses::PATH: stored,
        "/v1/messages": schemas.streaming::<MessagesRequest, MessageReply>("message", "Answer a conversation, in Anthropic's format"),
        "/v1/messages/count_tokens": schemas.post::<CountRequest, TokenCount>("countMessages", "The tokens of a message's prompt"),
        INVOCATIONS: schemas.streaming::<Map<String, Value>, Map<String, Value>>("invoke", "A chat if it has `messages`, else a completion"),
        "/v1/chat/completions": schemas.generating::<ChatFormat>("chat", "Answer a conversation"),
        "/v1/chat/completions/batch": schemas.generating::<ChatBatchFormat>("chatBatch", "Answer several conversations"),
        "/v1/completions": schemas.generating::<CompletionFormat>("complete", "Continue or score texts"),
        "/inference/v1/generate": schemas.generating::<GenerateFormat>("generate", "Token ids in and out"),
        "/tokenize": schemas.post::<TokenizeRequest, Tokenized>("tokenize", "From a text or a conversation to token ids"),
        "/detokenize": schemas.post::<DetokenizeRequest, Detokenized>("detokenize", "From token ids to text"),
        "/tokenizer_info": {"get": schemas.operation::<Map<String, Value>>("tokenizerInfo", "The tokenizer's settings")},
        "/v1/models": {"get": schemas.operation::<ModelList>("listModels", "The served model and its adapters")},
        "/v1/models/{name}": {"get": model},
        "/server_info": {"get": schemas.operation::<Map<String, Value>>("serverInfo", "The settings that trainers check")},
        "/get_server_info": {"get": schemas.operation::<Map<String, Value>>("cacheInfo", "The model's name and page size")},
        "/kv_event_sources": {"get": schemas.operation::<Map<String, Value>>("kvEventSources", "Where KV cache events are")},
        "/version": {"get": schemas.operation::<Map<String, Value>>("version", "Our version, and that of vLLM's API")},
        "/health": {"get": health},
        "/metrics": {"get": metrics},
    });
    schemas.add_candidate_routes(&mut paths);
    schemas.add_pooling_routes(&mut paths);
    for path in ["/v1/messages", "/v1/messages/count_tokens"] {
        schemas.set_error_body::<AnthropicError>(&mut paths[path]);
    }
    let documented = training::routes().into_iter().filter(|route| with_training && !route.summary.is_empty());
    for TrainingRoute { method, path, summary, body, .. } in documented {
        let method = method.as_str().to_lowercase();
        let mut operation = schemas.operation::<Value>(&(method.clone() + &path.replace('/', "_")), summary);
        if let Some(body) = body {
            operation["requestBody"] = json!({"content": json_content(body(&mut schemas.requests))});
        }
        paths[path][method] = operation;
    }
    let mut components = schemas.requests.take_definitions(true);
    for (name, schema) in schemas.replies.take_definitions(true) {
        assert!(components.insert(name, schema).is_none(), "a request type and a reply type share a name");
    }
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "verirow",
            "version": env!("CARGO_PKG_VERSION"),
            "description": "A null field counts as left out, and unknown fields are ignored.",
        },
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        // A server without keys needs none.
        "security": [{"key": []}, {}],
    })
}

pub async fn serve(runtime: web::Data<Runtime>) -> HttpResponse {
    static TEXTS: [LazyLock<String>; 2] =
        [LazyLock::new(|| document(false).to_string()), LazyLock::new(|| document(true).to_string())];
    HttpResponse::Ok().content_type(ContentType::json()).body(TEXTS[usize::from(runtime.updates.is_some())].as_str())
}
