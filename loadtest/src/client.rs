//! Sends one request.

use std::io::BufReader;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder, http};

use crate::accounts::Accounts;
use crate::answers::{Answer, Failure, Reader, broken};
use crate::job::Job;
use crate::scenario::Route;
use crate::server_process::ServerProcess;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(30);
/// The context length that is assumed for a server that doesn't report one.
const DEFAULT_CONTEXT: u64 = 2048;

pub struct Client {
    agent: Agent,
    /// The server's base URL, without `/v1`.
    pub url: String,
    metrics_url: Option<String>,
    /// The command that starts the server, if the load tester runs it. The server then runs only while it is measured.
    command: Option<String>,
    pub accounts: Accounts,
    model: String,
    pub context: usize,
}

impl Client {
    pub fn connect(
        url: &str,
        metrics_url: Option<String>,
        command: Option<String>,
        accounts: Accounts,
        model: Option<String>,
    ) -> Result<Self, String> {
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
        let config = Agent::config_builder().http_status_as_error(false).tls_config(tls);
        let url = url.trim_end_matches('/').trim_end_matches("/v1").to_owned();
        let mut client = Self {
            agent: config.build().into(),
            url,
            metrics_url,
            command,
            accounts,
            model: String::new(),
            context: 0,
        };
        let _server = client.start_server()?;
        let models = client.models().or_else(|failure| match model {
            Some(_) => Ok(Value::Null),
            None => Err(format!("{}/v1/models: {}", client.shown_url(), failure.label())),
        })?;
        let first = &models["data"][0];
        client.model =
            model.or(first["id"].as_str().map(str::to_owned)).ok_or("the server lists no model; give --model")?;
        client.context = first["max_model_len"].as_u64().unwrap_or(DEFAULT_CONTEXT) as usize;
        Ok(client)
    }

    fn models(&self) -> Result<Value, Failure> {
        let listing =
            prepare(self.agent.get(format!("{}/v1/models", self.url)), self.accounts.any_key(), LOOKUP_TIMEOUT);
        body_of(listing.call()).and_then(json_of)
    }

    /// Starts the server. Returns `None` if there is no command, which means that the server is already running.
    pub fn start_server(&self) -> Result<Option<ServerProcess>, String> {
        self.command.as_deref().map(|command| ServerProcess::start(command, || self.models().is_ok())).transpose()
    }

    /// Returns the URL without its credentials, because reports get shared.
    pub fn shown_url(&self) -> String {
        let authority = self.url.parse::<http::Uri>().ok().and_then(|uri| uri.authority().cloned());
        match authority.as_ref().and_then(|authority| authority.as_str().rsplit_once('@')) {
            Some((credentials, _)) => self.url.replacen(&format!("{credentials}@"), "", 1),
            None => self.url.clone(),
        }
    }

    /// Fetches the metrics page. An API key is sent only to the server's own URL, so this returns `None` if there is
    /// both a key and a separate metrics URL.
    pub fn metrics_page(&self, key: Option<&str>) -> Option<String> {
        let url = match &self.metrics_url {
            Some(_) if key.is_some() => return None,
            Some(url) => url.clone(),
            None => format!("{}/metrics", self.url),
        };
        let body = body_of(prepare(self.agent.get(url), key, LOOKUP_TIMEOUT).call()).ok()?;
        std::io::read_to_string(body.into_reader()).ok()
    }

    pub fn send(&self, job: &Job, key: Option<&str>, deadline: Instant) -> Result<Answer, Failure> {
        let leaving = job.leave_after.map(|delay| Instant::now() + delay).filter(|&leaving| leaving < deadline);
        self.exchange(job, key, leaving.unwrap_or(deadline)).map_err(|failure| match failure {
            Failure::Broken(_) if leaving.is_some_and(|leaving| Instant::now() >= leaving) => Failure::Left,
            Failure::Broken(_) if Instant::now() >= deadline => broken("no answer within max_seconds"),
            Failure::Invalid(_) if job.kind.oversized => Failure::Refused,
            failure => failure,
        })
    }

    fn exchange(
        &self,
        job @ Job { kind, prompt, seed, cache_salt, .. }: &Job,
        key: Option<&str>,
        deadline: Instant,
    ) -> Result<Answer, Failure> {
        let post = |path: &str, mut body: Value| {
            body["model"] = self.model.as_str().into();
            if let Some(salt) = cache_salt {
                body["cache_salt"] = salt.as_str().into();
            }
            let timeout = deadline.checked_duration_since(Instant::now()).ok_or_else(|| broken("too late"))?;
            let request = prepare(self.agent.post(format!("{}{path}", self.url)), key, timeout);
            body_of(request.content_type("application/json").send(body.to_string()))
        };
        let mut fields = kind.request.clone();
        fields.entry("seed").or_insert(json!(seed));
        let mut body = Value::from(fields);
        let reader = Reader::new(kind, Instant::now());
        let endings: Vec<String> = kind.endings.iter().map(|ending| format!("{prompt}{ending}")).collect();
        let (path, field, prompt) = match kind.route {
            Route::Chat => ("/v1/chat/completions", "messages", job.messages()),
            Route::Completions if endings.is_empty() => ("/v1/completions", "prompt", json!(prompt)),
            Route::Completions => ("/v1/completions", "prompt", json!(endings)),
            Route::Generate => {
                let tokenized = json_of(post("/tokenize", json!({"prompt": prompt}))?)?;
                let body = json!({"token_ids": tokenized["tokens"], "sampling_params": body});
                return reader.whole(json_of(post("/inference/v1/generate", body)?)?);
            }
        };
        body[field] = prompt;
        if body["stream"] == false {
            return reader.whole(json_of(post(path, body)?)?);
        }
        body["stream"] = json!(true);
        body["stream_options"] = json!({"include_usage": true});
        reader.stream(BufReader::new(post(path, body)?.into_reader()))
    }
}

fn prepare<B>(request: RequestBuilder<B>, key: Option<&str>, timeout: Duration) -> RequestBuilder<B> {
    let request = request.config().timeout_global(Some(timeout)).build();
    match key {
        Some(key) => request.header("Authorization", format!("Bearer {key}")),
        None => request,
    }
}

fn json_of(body: Body) -> Result<Value, Failure> {
    let text = std::io::read_to_string(body.into_reader()).map_err(broken)?;
    serde_json::from_str(&text).map_err(|_| Failure::Wrong("the reply is not JSON".to_owned()))
}

fn body_of(response: Result<http::Response<Body>, ureq::Error>) -> Result<Body, Failure> {
    let (head, mut body) = response.map_err(broken)?.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    let text = body.read_to_string().unwrap_or_default();
    if head.status == 429 && head.headers.contains_key("retry-after") {
        return Err(Failure::Refused);
    }
    let json: Value = serde_json::from_str(&text).unwrap_or_default();
    let message: String = json["error"]["message"].as_str().unwrap_or(&text).chars().take(200).collect();
    let cause = format!("HTTP {}: {}", head.status.as_u16(), message.replace(char::is_control, " "));
    Err(if [400, 413].contains(&head.status.as_u16()) { Failure::Invalid(cause) } else { Failure::Broken(cause) })
}
