//! Sends one streamed request and times it.

use std::io::{BufRead, BufReader};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder, http};

use crate::scenario::{Route, Scenario};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct Sample {
    pub first_token: Duration,
    pub total: Duration,
    pub computed_prompt_tokens: u64,
    pub generated_tokens: u64,
}

pub struct Client {
    agent: Agent,
    /// Without `/v1`.
    pub url: String,
    api_key: Option<String>,
    model: String,
}

impl Client {
    pub fn connect(url: &str, api_key: Option<String>, model: Option<String>) -> Result<Self, String> {
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
        let agent = Agent::config_builder().http_status_as_error(false).tls_config(tls).build().into();
        let url = url.trim_end_matches('/').trim_end_matches("/v1").to_owned();
        let mut client = Self { agent, url, api_key, model: String::new() };
        client.model = match model {
            Some(model) => model,
            None => client.first_model().map_err(|cause| format!("{}/v1/models: {cause}", client.url))?,
        };
        Ok(client)
    }

    fn prepare<B>(&self, request: RequestBuilder<B>, timeout: Duration) -> RequestBuilder<B> {
        let request = request.config().timeout_global(Some(timeout)).build();
        match &self.api_key {
            Some(key) => request.header("Authorization", format!("Bearer {key}")),
            None => request,
        }
    }

    fn first_model(&self) -> Result<String, String> {
        let body = body_of(self.prepare(self.agent.get(format!("{}/v1/models", self.url)), LOOKUP_TIMEOUT).call())?;
        let models: Value = serde_json::from_reader(body.into_reader()).map_err(|error| error.to_string())?;
        Ok(models["data"][0]["id"].as_str().ok_or("no model is listed")?.to_owned())
    }

    pub fn send(&self, scenario: &Scenario, prompt: &str, deadline: Instant) -> Result<Sample, String> {
        let mut body = scenario.request.clone();
        let (path, field, prompt) = match scenario.route {
            Route::Chat => ("chat/completions", "messages", json!([{"role": "user", "content": prompt}])),
            Route::Completions => ("completions", "prompt", json!(prompt)),
        };
        let usage = json!({"include_usage": true});
        let fixed = [("model", json!(self.model)), (field, prompt), ("stream", json!(true)), ("stream_options", usage)];
        body.extend(fixed.map(|(name, value)| (name.to_owned(), value)));
        let wants_logprobs = body.get("logprobs").is_some_and(|logprobs| *logprobs != false);

        let start = Instant::now();
        let timeout = deadline.checked_duration_since(start).ok_or("the round passed its max_seconds")?;
        let request = self.prepare(self.agent.post(format!("{}/v1/{path}", self.url)), timeout);
        let body = body_of(request.content_type("application/json").send(Value::from(body).to_string()))?;
        read_stream(BufReader::new(body.into_reader()), start, wants_logprobs)
    }
}

fn body_of(response: Result<http::Response<Body>, ureq::Error>) -> Result<Body, String> {
    let (head, mut body) = response.map_err(|error| error.to_string())?.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    let text = body.read_to_string().unwrap_or_default();
    Err(format!("HTTP {}: {}", head.status.as_u16(), text.chars().take(200).collect::<String>().escape_debug()))
}

/// A stream counts only if it is whole: it finishes, reports its usage, and has the logprobs that were asked for.
fn read_stream(stream: impl BufRead, start: Instant, wants_logprobs: bool) -> Result<Sample, String> {
    let (mut first_token, mut usage, mut finished, mut has_logprobs) = (None, Value::Null, false, false);
    for line in stream.lines() {
        let line = line.map_err(|error| error.to_string())?;
        let Some(data) = line.strip_prefix("data:").map(str::trim).filter(|&data| data != "[DONE]") else { continue };
        let mut chunk: Value = serde_json::from_str(data).map_err(|_| "a chunk is not JSON")?;
        if !chunk["error"].is_null() {
            return Err(format!("error event: {}", chunk["error"]));
        }
        let choice = &chunk["choices"][0];
        finished |= choice["finish_reason"].is_string();
        has_logprobs |= choice["logprobs"].is_object();
        let texts = [&choice["text"], &choice["delta"]["content"], &choice["delta"]["reasoning_content"]];
        if finished || texts.iter().any(|text| text.as_str().is_some_and(|text| !text.is_empty())) {
            first_token.get_or_insert_with(|| start.elapsed());
        }
        if chunk["usage"].is_object() {
            usage = chunk["usage"].take();
        }
    }
    let first_token = first_token.filter(|_| finished).ok_or("the stream ended without a finish_reason")?;
    if wants_logprobs && !has_logprobs {
        return Err("logprobs were asked for, and none came".to_owned());
    }
    let count = |name: &str| usage[name].as_u64().ok_or("the stream reported no usage");
    let cached = usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or(0);
    Ok(Sample {
        first_token,
        total: start.elapsed(),
        computed_prompt_tokens: count("prompt_tokens")?.saturating_sub(cached),
        generated_tokens: count("completion_tokens")?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOKEN: &str = r#"data: {"choices":[{"delta":{"content":"a"},"finish_reason":null}]}"#;
    const FINISH: &str = r#"data: {"choices":[{"delta":{},"finish_reason":"length"}]}"#;
    const USAGE: &str =
        r#"data: {"usage":{"prompt_tokens":9,"completion_tokens":2,"prompt_tokens_details":{"cached_tokens":4}}}"#;

    fn read(events: &[&str], wants_logprobs: bool) -> Result<Sample, String> {
        read_stream(events.join("\r\n\r\n").as_bytes(), Instant::now(), wants_logprobs)
    }

    #[test]
    fn cached_tokens_do_not_count_as_work() {
        let sample = read(&[": comment", TOKEN, FINISH, USAGE, "data: [DONE]"], false).unwrap();
        assert_eq!((sample.computed_prompt_tokens, sample.generated_tokens), (5, 2));
    }

    #[test]
    fn a_stream_that_is_not_whole_fails() {
        assert!(read(&[TOKEN, USAGE], false).unwrap_err().contains("finish_reason"));
        assert!(read(&[TOKEN, FINISH], false).unwrap_err().contains("no usage"));
        assert!(read(&[TOKEN, FINISH, USAGE], true).unwrap_err().contains("logprobs"));
        assert!(read(&[TOKEN, r#"data: {"error":{"message":"boom"}}"#], false).unwrap_err().contains("boom"));
    }
}
