//! Refuses known fields that a route would ignore, if ignoring them would change the result. Fields that this API
//! doesn't know at all are ignored.

use serde_json::json;

use super::chat::ChatRequest;
use super::completions::CompletionRequest;
use super::error::ApiError;
use super::generate::{ExtraArgs, GenerateParams, GenerateRequest};
use super::judging::likelihoods::LikelihoodsRequest;
use super::messages::MessagesRequest;
use super::reading::{Declared, Field, Result};
use super::responses::ResponsesRequest;

/// One route reads each of these fields. The other routes may ignore them, since they change no token, text or logprob.
const HARMLESS: [&str; 5] = ["store", "parallel_tool_calls", "output_mode", "kv_transfer_params", "ec_transfer_params"];

/// vLLM, SGLang or OpenAI read these fields on routes that we share with them, but none of our routes reads them.
const OF_OTHER_SERVERS: [&str; 28] = [
    "beam_width",
    "custom_logit_processor",
    "extra_body",
    "extra_key",
    "function_call",
    "include_reasoning",
    "image_data",
    "input_ids",
    "max_new_tokens",
    "min_new_tokens",
    "modalities",
    "multi_modal_data",
    "no_stop_trim",
    "previous_input_messages",
    "reasoning_ended",
    "return_hidden_states",
    "return_routed_experts",
    "return_sampling_mask",
    "routed_experts_start_len",
    "sampling_logprobs_mode",
    "sampling_seed",
    "separate_reasoning",
    "session_params",
    "stop_regex",
    "structural_tag",
    "verbosity",
    "vllm_xargs",
    "web_search_options",
];

/// vLLM lets a request change how its images are processed. That means nothing to a model that takes none.
pub const IMAGE_SETTINGS: [&str; 2] = ["media_io_kwargs", "mm_processor_kwargs"];

fn changes_a_result(name: &str) -> bool {
    let declarations = [
        ChatRequest::declares,
        CompletionRequest::declares,
        GenerateRequest::declares,
        GenerateParams::declares,
        ExtraArgs::declares,
        ResponsesRequest::declares,
        MessagesRequest::declares,
        LikelihoodsRequest::declares,
    ];
    let is_ours = declarations.iter().any(|declares| declares(name));
    OF_OTHER_SERVERS.contains(&name) || IMAGE_SETTINGS.contains(&name) || (is_ours && !HARMLESS.contains(&name))
}

/// Returns whether the value asks for what the server would do anyway. Clients often send default values explicitly.
fn is_neutral(name: &str, member: &Field) -> bool {
    let value = member.value;
    match name {
        "include_reasoning" | "separate_reasoning" | "add_generation_prompt" => *value == true,
        "top_logprobs" | "routed_experts_start_len" | "priority" => *value == 0 || member.is_off(),
        "beam_width" | "n" => *value == 1,
        "function_call" | "tool_choice" => *value == "none" || *value == "auto",
        _ if IMAGE_SETTINGS.contains(&name) => member.is_off() || member.service.info.images.is_err(),
        "modalities" => *value == json!(["text"]),
        "truncation" => *value == "disabled",
        "verbosity" => *value == "medium",
        // Anthropic's own agents ask that all earlier thinking be kept.
        "context_management" => {
            let edits = value["edits"].as_array();
            member.is_off() || edits.is_some_and(|edits| edits.iter().all(|edit| edit["keep"] == "all"))
        }
        _ => member.is_off(),
    }
}

/// Refuses the first member of `object` that would change the result and for which `is_read` returns false.
pub fn refuse(object: &Field, is_read: impl Fn(&str) -> bool) -> Result<()> {
    refuse_with(object, is_read, |member, _| member.unread())
}

/// Works like [`refuse`], but `error` builds the error from the member and its name.
pub fn refuse_with(
    object: &Field,
    is_read: impl Fn(&str) -> bool,
    error: impl Fn(&Field, &str) -> ApiError,
) -> Result<()> {
    for name in object.object()?.keys().filter(|name| !is_read(name) && changes_a_result(name)) {
        if let Some(member) = object.get(name).filter(|member| !is_neutral(name, member)) {
            return Err(error(&member, name));
        }
    }
    Ok(())
}
