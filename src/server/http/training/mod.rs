//! The routes with which RL trainers pause the engine, update its weights and load adapters. prime-rl, vLLM and SGLang
//! each have their own routes for the same few operations.

mod adapters;
mod pausing;
mod trainer;
mod weights;

use actix_web::http::Method;
use actix_web::{Route, web};
use schemars::{JsonSchema, Schema, SchemaGenerator};

use crate::api::training::*;

pub struct TrainingRoute {
    pub method: Method,
    pub path: &'static str,
    /// The OpenAPI summary. It is empty for a route that exists only to return an error, which leaves that route out of
    /// the OpenAPI document.
    pub summary: &'static str,
    pub body: Option<fn(&mut SchemaGenerator) -> Schema>,
    pub handler: Route,
}

fn post(path: &'static str, summary: &'static str, handler: Route) -> TrainingRoute {
    TrainingRoute { method: Method::POST, path, summary, body: None, handler }
}

fn get(path: &'static str, summary: &'static str, handler: Route) -> TrainingRoute {
    TrainingRoute { method: Method::GET, ..post(path, summary, handler) }
}

impl TrainingRoute {
    fn taking<Body: JsonSchema>(self) -> Self {
        Self { body: Some(SchemaGenerator::subschema_for::<Body>), ..self }
    }
}

pub fn routes() -> Vec<TrainingRoute> {
    let mut routes = vec![
        post("/pause", "Pause, by the query's `mode` and `clear_cache`", web::to(pausing::pause)),
        post("/resume", "End a pause", web::to(pausing::resume)),
        get("/is_paused", "Whether the server is paused", web::to(pausing::is_paused)),
        post("/pause_generation", "Pause, as SGLang does", web::to(pausing::pause_generation))
            .taking::<PauseGeneration>(),
        post("/continue_generation", "End a pause", web::to(pausing::resume)),
        post("/abort_requests", "End requests where they are", web::to(pausing::abort)).taking::<AbortRequests>(),
        post("/reset_prefix_cache", "Empty the prefix cache", web::to(pausing::reset_cache)),
        post("/flush_cache", "Empty the prefix cache", web::to(pausing::reset_cache)),
        get("/flush_cache", "Empty the prefix cache", web::to(pausing::reset_cache)),
        post("/update_weights", "Load weights, as prime-rl does", web::to(weights::update)).taking::<UpdateWeights>(),
        post("/collective_rpc", "Load weights, as vLLM does", web::to(weights::reload)).taking::<CollectiveRpc>(),
        post("/update_weights_from_disk", "Load weights, as SGLang does", web::to(weights::from_disk))
            .taking::<UpdateFromDisk>(),
        post("/update_weight_version", "Label the served weights", web::to(weights::relabel)).taking::<NewVersion>(),
        get("/weight_info", "The served weights' label and fingerprint", web::to(weights::info)),
        get("/get_world_size", "The number of workers, which is 1", web::to(weights::world_size)),
        post("/load_lora_adapter", "Load or replace an adapter", web::to(adapters::load)).taking::<LoadAdapter>(),
        post("/v1/load_lora_adapter", "Load an adapter", web::to(adapters::load_as_vllm)).taking::<LoadAdapter>(),
        post("/unload_lora_adapter", "Unload an adapter", web::to(adapters::unload)).taking::<UnloadAdapter>(),
        post("/v1/unload_lora_adapter", "Unload an adapter", web::to(adapters::unload_as_vllm))
            .taking::<UnloadAdapter>(),
    ];
    let transfers = [
        "/init_weight_transfer_engine",
        "/start_weight_update",
        "/finish_weight_update",
        "/init_broadcaster",
        "/init_weights_update_group",
        "/update_weights_from_distributed",
        "/update_weights_from_tensor",
    ];
    routes.extend(transfers.map(|path| post(path, "", web::to(weights::refuse_transfer))));
    routes.extend(["/sleep", "/wake_up"].map(|path| post(path, "", web::to(pausing::refuse_sleep))));
    routes
}
