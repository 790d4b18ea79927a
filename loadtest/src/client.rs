//! Sends one request and times it.

use std::io::BufReader;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder, http};
use verirow::rollout::Selection;

use crate::answers::{Sample, read_rollout, read_stream};
use crate::scenario::{Route, Scenario};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(30);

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
        let models = json_of(body)?;
        Ok(models["data"][0]["id"].as_str().ok_or("no model is listed")?.to_owned())
    }

    fn post(&self, path: &str, mut body: Value, deadline: Instant) -> Result<Body, String> {
        body["model"] = self.model.as_str().into();
        let timeout = deadline.checked_duration_since(Instant::now()).ok_or("the round passed its max_seconds")?;
        let request = self.prepare(self.agent.post(format!("{}{path}", self.url)), timeout);
        body_of(request.content_type("application/json").send(body.to_string()))
    }

    pub fn send(&self, scenario: &Scenario, prompt: &str, deadline: Instant) -> Result<Sample, String> {
        let mut body = Value::from(scenario.request.clone());
        let wants_logprobs = body.get("logprobs").is_some_and(|logprobs| *logprobs != false);
        let endings: Vec<String> = scenario.prompt.endings.iter().map(|ending| format!("{prompt}{ending}")).collect();
        let (path, field, prompt) = match scenario.route {
            Route::Chat => ("/v1/chat/completions", "messages", json!([{"role": "user", "content": prompt}])),
            Route::Completions if endings.is_empty() => ("/v1/completions", "prompt", json!(prompt)),
            Route::Completions => ("/v1/completions", "prompt", json!(endings)),
            Route::Generate => {
                let selection = scenario.head.map(Selection::Head).or(wants_logprobs.then_some(Selection::Sampled));
                return self.roll_out(prompt, body, selection, deadline);
            }
        };
        (body[field], body["stream"], body["stream_options"]) = (prompt, json!(true), json!({"include_usage": true}));
        let start = Instant::now();
        read_stream(BufReader::new(self.post(path, body, deadline)?.into_reader()), start, wants_logprobs)
    }

    fn roll_out(
        &self,
        prompt: &str,
        params: Value,
        selection: Option<Selection>,
        deadline: Instant,
    ) -> Result<Sample, String> {
        let tokenized = json_of(self.post("/tokenize", json!({"prompt": prompt}), deadline)?)?;
        let (start, body) = (Instant::now(), json!({"token_ids": tokenized["tokens"], "sampling_params": params}));
        let reply = json_of(self.post("/inference/v1/generate", body, deadline)?)?;
        read_rollout(&reply, start.elapsed(), selection)
    }
}

fn json_of(body: Body) -> Result<Value, String> {
    serde_json::from_reader(BufReader::new(body.into_reader())).map_err(|error| error.to_string())
}

fn body_of(response: Result<http::Response<Body>, ureq::Error>) -> Result<Body, String> {
    let (head, mut body) = response.map_err(|error| error.to_string())?.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    let text = body.read_to_string().unwrap_or_default();
    Err(format!("HTTP {}: {}", head.status.as_u16(), text.chars().take(200).collect::<String>().escape_debug()))
}
