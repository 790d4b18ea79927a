//! A candidate behind an OpenAI-compatible `/v1/completions` that echoes a prompt's logprobs.

use std::collections::HashMap;
use std::time::Duration;

use serde_json::{Value, json};
use ureq::Agent;

use super::Error;
use crate::engine::ModelInfo;

const TIMEOUT: Duration = Duration::from_secs(1800);
/// The remote server is asked to echo this text's token ids. If it has another tokenizer, the text comes back
/// different.
const PROBE: &str = "The quick brown fox, aged 1,234, jumps over the lazy dog's kennel:\n  naïve_code(λ) == \"日本語\"";

pub struct RemoteModel {
    agent: Agent,
    /// The server's base URL, without `/v1`.
    url: String,
    api_key: Option<String>,
    model: String,
    /// Maps a token's text to its id, for servers that name tokens by their text.
    ids_by_label: HashMap<String, u32>,
    vocabulary: usize,
    pub(super) top_k: usize,
    pub(super) context: usize,
}

impl RemoteModel {
    pub fn connect(
        url: &str,
        api_key: Option<String>,
        model: Option<String>,
        top_k: usize,
        reference: &ModelInfo,
    ) -> Result<Self, Error> {
        let tls = crate::tls::client_config();
        let config = Agent::config_builder().http_status_as_error(false).timeout_global(Some(TIMEOUT)).tls_config(tls);
        let tokens = reference.tokenizer.bytes();
        let mut remote = Self {
            agent: config.build().into(),
            url: url.trim_end_matches('/').trim_end_matches("/v1").to_owned(),
            api_key,
            model: String::new(),
            ids_by_label: (0..tokens.vocabulary() as u32).map(|id| (tokens.unique_label(id), id)).collect(),
            vocabulary: tokens.vocabulary(),
            top_k,
            context: usize::MAX,
        };
        let models = remote.call("models", None).or_else(|error| model.as_ref().map(|_| Value::Null).ok_or(error))?;
        let mut listed = models["data"].as_array().into_iter().flatten();
        let entry =
            listed.find(|entry| model.as_ref().is_none_or(|name| entry["id"] == **name)).unwrap_or(&Value::Null);
        remote.model =
            model.or(entry["id"].as_str().map(str::to_owned)).ok_or_else(|| remote.error("it lists no model"))?;
        if let Some(length) = entry["max_model_len"].as_u64() {
            // One position of the context is left for the token that each request has to generate.
            remote.context = (length as usize).saturating_sub(1).max(2);
        }

        let probe = reference.tokenizer.encode(PROBE, false)?;
        let request = json!({"model": remote.model, "prompt": probe, "echo": true, "max_tokens": 1, "temperature": 0});
        let reply = remote.call("completions", Some(request))?;
        if !reply["choices"][0]["text"].as_str().is_some_and(|text| text.contains(PROBE)) {
            let source = &reference.source;
            return Err(remote.error(format!("it doesn't echo prompts, or it and {source} have different tokenizers")));
        }
        Ok(remote)
    }

    pub(super) fn name(&self) -> String {
        format!("{} at {}", self.model, self.shown_url())
    }

    /// Returns the URL without its credentials, because reports get shared.
    fn shown_url(&self) -> String {
        let authority = self.url.parse::<ureq::http::Uri>().ok().and_then(|uri| uri.authority().cloned());
        match authority.as_ref().and_then(|authority| authority.as_str().rsplit_once('@')) {
            Some((credentials, _)) => self.url.replacen(&format!("{credentials}@"), "", 1),
            None => self.url.clone(),
        }
    }

    fn error(&self, cause: impl std::fmt::Display) -> Error {
        format!("{}: {cause}", self.shown_url()).into()
    }

    fn call(&self, route: &str, body: Option<Value>) -> Result<Value, Error> {
        let mut request = ureq::http::Request::builder().uri(format!("{}/v1/{route}", self.url));
        if let Some(key) = &self.api_key {
            request = request.header("Authorization", format!("Bearer {key}"));
        }
        let response = match body {
            Some(body) => self
                .agent
                .run(request.method("POST").header("Content-Type", "application/json").body(body.to_string())?),
            None => self.agent.run(request.body(())?),
        };
        let (head, body) = response.map_err(|error| self.error(error))?.into_parts();
        let reply: Option<Value> = serde_json::from_reader(std::io::BufReader::new(body.into_reader())).ok();
        match reply {
            Some(reply) if head.status.is_success() => Ok(reply),
            reply => {
                let message = reply.map_or("no JSON".to_owned(), |reply| reply["error"]["message"].to_string());
                Err(self.error(format!("/v1/{route} answered {} with {message}", head.status.as_u16())))
            }
        }
    }

    /// Returns, for each token but the first, the ids and logprobs that the server lists at its position, the token's
    /// own included.
    pub(super) fn score(&self, tokens: &[u32]) -> Result<Vec<Vec<(u32, f64)>>, Error> {
        let request = json!({
            "model": self.model, "prompt": tokens, "echo": true, "max_tokens": 1, "temperature": 0,
            "logprobs": self.top_k, "return_tokens_as_token_ids": true,
        });
        let reply = self.call("completions", Some(request))?;
        let logprobs = &reply["choices"][0]["logprobs"];
        let entries = logprobs["token_logprobs"].as_array().map_or(0, Vec::len);
        if !(tokens.len()..=tokens.len() + 1).contains(&entries) {
            return Err(self.error(format!("it gave {entries} logprobs for a prompt of {} tokens", tokens.len())));
        }
        let row = |index: usize| {
            let own = logprobs["token_logprobs"][index]
                .as_f64()
                .ok_or_else(|| self.error(format!("token {index} has no logprob")))?;
            let top = logprobs["top_logprobs"][index].as_object().into_iter().flatten();
            // A token whose name isn't known is left out, which only loosens the lower bound on KL.
            let others = top.filter_map(|(name, logprob)| Some((self.id_of(name)?, logprob.as_f64()?)));
            let mut row: Vec<_> = std::iter::once((tokens[index], own)).chain(others).collect();
            row.sort_by_key(|(id, _)| *id);
            row.dedup_by_key(|(id, _)| *id);
            Ok(row)
        };
        (1..tokens.len()).map(row).collect()
    }

    fn id_of(&self, name: &str) -> Option<u32> {
        let spelled = name.strip_prefix("token_id:").and_then(|id| id.parse().ok());
        spelled.or_else(|| self.ids_by_label.get(name).copied()).filter(|&id| (id as usize) < self.vocabulary)
    }
}
