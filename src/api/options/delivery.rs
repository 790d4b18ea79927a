//! The fields that control how a request is queued and how its reply is sent. They never change the generated tokens.

use crate::api::reading::{Integer, request_type};

request_type! {
    pub struct Delivery<'a> {
        /// If true, the reply is a stream of server-sent events that ends with `data: [DONE]`. Each event has the shape
        /// of a non-streamed reply.
        stream: Option<bool>,
        stream_options: Option<StreamOptions>,
        /// Requests share cached prefixes, grammars and drafts only if their tenants and salts are equal.
        pub cache_salt: Option<&'a str>,
        /// Among one tenant's requests, a lower value is scheduled first.
        pub priority: Option<Integer<{ i64::MIN as i128 }, { i64::MAX as i128 }>>,
        /// The client's own id for the request, which `/abort_requests` accepts.
        pub request_id: Option<&'a str>,
        pub return_token_ids: Option<bool>,
        /// Writes every token as `token_id:N`.
        pub return_tokens_as_token_ids: Option<bool>,
        /// Adds `kept_drafts` to each choice, on the OpenAI routes.
        pub return_kept_drafts: Option<bool>,
        /// Adds `weight_versions` to each choice, on the OpenAI routes.
        pub return_weight_versions: Option<bool>,
    }
    refuses ["lora_path"] with "Give the adapter's name as `model`."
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
