//! What each route accepts, as types from which the OpenAPI document is made.
//!
//! Bodies are read field by field, for errors that name the field and the limit. Two checks keep that in step with
//! these types: a debug build can read no field that isn't declared here, and a test sends a wrong value for each that is.
#![allow(dead_code)]

use std::collections::{BTreeMap, HashSet};
use std::sync::LazyLock;

use schemars::JsonSchema;
use serde_json::{Map, Value};

pub fn is_declared(name: &str) -> bool {
    fn collect(schema: &Value, names: &mut HashSet<String>) {
        names.extend(schema["properties"].as_object().into_iter().flat_map(Map::keys).cloned());
        let (fields, items) =
            (schema.as_object().into_iter().flat_map(Map::values), schema.as_array().into_iter().flatten());
        fields.chain(items).for_each(|inner| collect(inner, names));
    }
    static NAMES: LazyLock<HashSet<String>> = LazyLock::new(|| {
        type All = (ChatRequest, CompletionRequest, GenerateRequest, TokenizeRequest, DetokenizeRequest);
        let mut names = HashSet::new();
        collect(schemars::schema_for!(All).as_value(), &mut names);
        names
    });
    NAMES.contains(name)
}

#[derive(JsonSchema)]
#[serde(untagged)]
#[schemars(inline)]
enum Either<A, B> {
    First(A),
    Second(B),
}

type Object = Map<String, Value>;
/// Alternatives for each token, where true is 1.
type Count = Either<i32, bool>;

#[derive(JsonSchema)]
struct Delivery {
    /// Another model's name is a 404.
    model: Option<String>,
    /// The reply is server-sent events, each shaped like a whole reply, that end in `data: [DONE]`.
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    /// Requests share cached prefixes, grammars and drafts only if their tenants and salts are equal.
    cache_salt: Option<String>,
    /// Lower goes first, among one tenant's requests.
    priority: Option<i64>,
    return_token_ids: Option<bool>,
    /// Spells every token `token_id:N`.
    return_tokens_as_token_ids: Option<bool>,
    /// Adds `kept_drafts` to each choice, on the OpenAI routes.
    return_kept_drafts: Option<bool>,
}

#[derive(JsonSchema)]
struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
}

#[derive(JsonSchema)]
struct Sampling {
    #[schemars(range(min = 1, max = 4096))]
    n: Option<u32>,
    /// Cut to what the context has room for. 0 only scores the prompt.
    max_tokens: Option<u64>,
    min_tokens: Option<u64>,
    /// 0 is greedy.
    #[schemars(range(min = 0, max = 2))]
    temperature: Option<f64>,
    #[schemars(range(max = 1), extend("exclusiveMinimum" = 0))]
    top_p: Option<f64>,
    /// 0 or -1 is off.
    #[schemars(range(min = -1))]
    top_k: Option<i64>,
    #[schemars(range(min = 0, max = 1))]
    min_p: Option<f64>,
    /// -1 is random. The same seed gives the same bits.
    seed: Option<Either<i64, u64>>,
    #[schemars(range(max = 100), extend("exclusiveMinimum" = 0))]
    repetition_penalty: Option<f64>,
    #[schemars(range(min = -2, max = 2))]
    frequency_penalty: Option<f64>,
    #[schemars(range(min = -2, max = 2))]
    presence_penalty: Option<f64>,
    /// From token id to a bias of -100 to 100.
    logit_bias: Option<BTreeMap<u32, f64>>,
    #[schemars(length(min = 1))]
    allowed_token_ids: Option<Vec<u32>>,
    stop: Option<Either<String, Vec<String>>>,
    #[schemars(length(max = 1024))]
    stop_token_ids: Option<Vec<u32>>,
    include_stop_str_in_output: Option<bool>,
    ignore_eos: Option<bool>,
    skip_special_tokens: Option<bool>,
    response_format: Option<ResponseFormat>,
    structured_outputs: Option<StructuredOutputs>,
    logprobs_mode: Option<LogprobsMode>,
    /// Scores the prompt, with this many alternatives.
    prompt_logprobs: Option<Count>,
    /// Reported at each token in place of the top k. Needs `logprobs`.
    #[schemars(length(max = 1024))]
    logprob_token_ids: Option<Vec<u32>>,
}

/// Raw logprobs are the model's own; processed ones are of the distribution that the token was drawn from.
#[derive(JsonSchema)]
#[serde(rename_all = "snake_case")]
enum LogprobsMode {
    Raw,
    Processed,
    RawLogprobs,
    ProcessedLogprobs,
}

#[derive(JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ResponseFormat {
    Text,
    JsonObject { schema: Option<Object> },
    JsonSchema { json_schema: NamedSchema },
}

#[derive(JsonSchema)]
struct NamedSchema {
    schema: Object,
}

/// At most one of `json`, `json_object`, `regex`, `choice` and `grammar`.
#[derive(JsonSchema)]
struct StructuredOutputs {
    /// A JSON schema, or its text.
    json: Option<Either<Object, String>>,
    json_object: Option<bool>,
    regex: Option<String>,
    #[schemars(length(min = 1, max = 10000))]
    choice: Option<Vec<String>>,
    /// In Lark or GBNF.
    grammar: Option<String>,
    /// JSON gets one space after each comma and colon, and no other.
    disable_any_whitespace: Option<bool>,
    /// A regex for the white space in JSON.
    whitespace_pattern: Option<String>,
}

#[derive(JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

#[derive(JsonSchema)]
struct TextPart {
    #[schemars(extend("enum" = ["text", null]))]
    r#type: Option<String>,
    text: String,
}

/// Further fields, such as `tool_call_id`, go to the template.
#[derive(JsonSchema)]
struct Message {
    role: Role,
    /// Only an assistant's may be left out.
    content: Option<Either<String, Vec<TextPart>>>,
    tool_calls: Option<Vec<EarlierCall>>,
}

#[derive(JsonSchema)]
struct EarlierCall {
    id: Option<String>,
    function: CalledFunction,
}

#[derive(JsonSchema)]
struct CalledFunction {
    name: String,
    arguments: Option<Either<String, Object>>,
}

#[derive(JsonSchema)]
struct Tool {
    #[schemars(extend("enum" = ["function", null]))]
    r#type: Option<String>,
    function: Function,
}

/// Further fields, such as `description`, go to the template.
#[derive(JsonSchema)]
struct Function {
    #[schemars(regex(pattern = "^[A-Za-z0-9_.:/-]{1,128}$"))]
    name: String,
    /// A JSON schema.
    parameters: Option<Object>,
}

#[derive(JsonSchema)]
#[serde(rename_all = "snake_case")]
enum ToolMode {
    None,
    Auto,
    Required,
}

#[derive(JsonSchema)]
struct ChatOptions {
    #[schemars(length(max = 512))]
    tools: Option<Vec<Tool>>,
    /// `required` and a named tool are enforced by a grammar.
    tool_choice: Option<Either<ToolMode, Tool>>,
    parallel_tool_calls: Option<bool>,
    add_generation_prompt: Option<bool>,
    /// The model goes on with the last message.
    continue_final_message: Option<bool>,
    /// Variables for the template.
    chat_template_kwargs: Option<Object>,
    add_special_tokens: Option<bool>,
}

#[derive(JsonSchema)]
#[schemars(example = serde_json::json!({"messages": [{"role": "user", "content": "Name a city."}], "max_tokens": 8, "logprobs": true, "top_logprobs": 2}))]
pub struct ChatRequest {
    #[schemars(length(min = 1, max = 65536))]
    messages: Vec<Message>,
    /// Goes before `max_tokens`.
    max_completion_tokens: Option<u64>,
    logprobs: Option<bool>,
    /// Needs `logprobs`.
    #[schemars(range(max = 20))]
    top_logprobs: Option<u32>,
    #[serde(flatten)]
    chat: ChatOptions,
    #[serde(flatten)]
    sampling: Sampling,
    #[serde(flatten)]
    delivery: Delivery,
}

type Prompt = Either<String, Vec<u32>>;

#[derive(JsonSchema)]
#[schemars(example = serde_json::json!({"prompt": "The sky is", "max_tokens": 4, "logprobs": 2, "echo": true}))]
pub struct CompletionRequest {
    prompt: Either<Prompt, Vec<Prompt>>,
    /// As `max_tokens`.
    max_completion_tokens: Option<u64>,
    /// 0 to 20 alternatives.
    logprobs: Option<Count>,
    /// The text and the logprobs begin with the prompt's.
    echo: Option<bool>,
    add_special_tokens: Option<bool>,
    #[serde(flatten)]
    sampling: Sampling,
    #[serde(flatten)]
    delivery: Delivery,
}

#[derive(JsonSchema)]
#[schemars(example = serde_json::json!({"token_ids": [5, 6], "sampling_params": {"max_tokens": 4, "logprobs": 2}}))]
pub struct GenerateRequest {
    #[schemars(length(min = 1))]
    token_ids: Vec<u32>,
    sampling_params: SamplingParams,
    request_id: Option<String>,
    #[schemars(extend("enum" = ["tokens", "text", null]))]
    output_mode: Option<String>,
    logprobs_mode: Option<LogprobsMode>,
    #[serde(flatten)]
    delivery: Delivery,
}

#[derive(JsonSchema)]
struct SamplingParams {
    /// Up to the server's `--max-logprobs`; -1 is all.
    logprobs: Option<Count>,
    extra_args: Option<ExtraArgs>,
    #[serde(flatten)]
    sampling: Sampling,
}

#[derive(JsonSchema)]
struct ExtraArgs {
    /// Returns each token's sampling support, packed.
    prl_replay: Option<bool>,
    /// Returns the logprobs as one base64 block.
    prl_compact_logprobs: Option<bool>,
    /// Packs the sampling support, if there is one.
    prl_packed_logprobs: Option<bool>,
}

/// One of `prompt` and `messages`.
#[derive(JsonSchema)]
#[schemars(example = serde_json::json!({"prompt": "The sky is"}))]
pub struct TokenizeRequest {
    model: Option<String>,
    prompt: Option<String>,
    messages: Option<Vec<Message>>,
    return_token_strs: Option<bool>,
    #[serde(flatten)]
    chat: ChatOptions,
}

#[derive(JsonSchema)]
pub struct DetokenizeRequest {
    model: Option<String>,
    tokens: Vec<u32>,
}
