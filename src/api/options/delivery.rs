//! The fields that control how a request is queued and how its reply is sent. They never change the generated tokens.

use crate::api::parsing::Parsing;
use crate::api::reading::{Integer, request_type};
use crate::engine::{CacheScope, Outputs, Prompt, Request};

request_type! {
    pub struct Delivery<'a> {
        /// If true, the reply is a stream of server-sent events that ends with `data: [DONE]`. Each event has the shape
        /// of a non-streamed reply.
        stream: Option<bool>,
        stream_options: Option<StreamOptions>,
        pub return_token_ids: Option<bool>,
        /// Writes every token as `token_id:N`.
        pub return_tokens_as_token_ids: Option<bool>,
        /// Adds `kept_drafts` to each choice, on the OpenAI routes.
        pub return_kept_drafts: Option<bool>,
        /// Adds `weight_versions` to each choice, on the OpenAI routes.
        pub return_weight_versions: Option<bool>,
    }
    includes { pub queue: QueueFields<'a> }
}

request_type! {
    pub struct QueueFields<'a> {
        /// Requests share cached prefixes, grammars and drafts only if their tenants and salts are equal.
        pub cache_salt: Option<&'a str>,
        /// The reply must come from the set-up with this fingerprint, or else it is a 409.
        system_fingerprint: Option<&'a str>,
        /// Among one tenant's requests, a lower value is scheduled first.
        priority: Option<Integer<{ i64::MIN as i128 }, { i64::MAX as i128 }>>,
        /// The client's own id for the request, which `/abort_requests` accepts.
        pub request_id: Option<&'a str>,
    }
    refuses ["lora_path"] with "Give the adapter's name as `model`."
}

impl QueueFields<'_> {
    /// Makes a request with one choice for each prompt, and with its id, tenant, priority and cache scope.
    pub fn request(&self, parsing: &Parsing, id_prefix: &str, prompts: Vec<Prompt>, outputs: Outputs) -> Request {
        Request {
            id: format!("{id_prefix}-{:032x}", rand::random::<u128>()),
            tenant: parsing.budget.tenant(),
            aliases: self.request_id.into_iter().chain(parsing.alias).map(str::to_owned).collect(),
            required_fingerprint: self.system_fingerprint.map(str::to_owned),
            max_logprob_cells: parsing.service.limits.max_logprob_cells,
            cache_scope: CacheScope::new(self.cache_salt.unwrap_or_default()),
            priority: self.priority.as_ref().map_or(0, |priority| priority.0 as i64),
            ..Request::of_prompts(prompts, outputs)
        }
    }
}

request_type! {
    struct StreamOptions {
        include_usage: Option<bool>,
        continuous_usage_stats: Option<bool>,
    }
}

/// Says which chunks of a stream have `usage`.
#[derive(Clone, Copy, Default)]
pub struct UsageReporting {
    pub at_end: bool,
    pub in_every_chunk: bool,
}

impl Delivery<'_> {
    /// Returns how the stream reports usage, or `None` if the reply is not streamed.
    pub fn stream(&self) -> Option<UsageReporting> {
        let reporting = self.stream_options.as_ref().map(|options| UsageReporting {
            at_end: options.include_usage == Some(true),
            in_every_chunk: options.continuous_usage_stats == Some(true),
        });
        (self.stream == Some(true)).then(|| reporting.unwrap_or_default())
    }
}
