//! One line of the file: a request, and what its reply claims.

use serde::Deserialize;
use serde_json::Value;

use super::chunks;
use super::verdict::Verdict;
use crate::lines::parse_json;
use crate::server::Service;

pub struct Record {
    pub path: String,
    pub request: Value,
    /// A stream's chunks are joined.
    pub reply: Value,
}

/// What a choice says that the model generated.
pub enum Claim {
    Tokens(Vec<u32>),
    /// Without ids, tokens that show in no text are known only from the logprobs and the usage.
    Text {
        reasoning: String,
        content: String,
    },
}

fn unknown<T>(cause: impl Into<String>) -> Result<T, Verdict> {
    Err(Verdict::Unknown(cause.into()))
}

impl Record {
    /// The request comes out as it must be run again: with the reply's seed, and under this model's name.
    pub fn read(line: &str, service: &Service) -> Result<Self, Verdict> {
        let mut json = parse_json(line).map_err(Verdict::Unknown)?;
        let mut take = |key: &str| json.get_mut(key).map(Value::take).unwrap_or_default();
        let (Value::String(path), mut request @ Value::Object(_), reply @ (Value::Object(_) | Value::Array(_))) =
            (take("path"), take("request"), take("reply"))
        else {
            return unknown("a record needs a `path`, a `request` and a `reply`");
        };
        request["stream"] = reply.is_array().into();
        let reply = if let Value::Array(all) = reply { chunks::join(all) } else { reply };
        if !reply["error"].is_null() {
            return unknown("the reply is an error");
        }
        if request["model"].as_str().is_some_and(|name| service.adapters.get(name).is_none()) {
            request["model"] = Value::Null;
        }
        let options =
            if request["sampling_params"].is_object() { &mut request["sampling_params"] } else { &mut request };
        if options["seed"].is_null() || options["seed"] == -1 {
            if !reply["seed"].is_u64() && options["temperature"].as_f64() != Some(0.0) {
                return unknown("neither the request nor the reply has the `seed`");
            }
            options["seed"] = reply["seed"].clone();
        }
        Ok(Self { path, request, reply })
    }

    pub fn check_fingerprint(&self, of_model: &str) -> Result<(), Verdict> {
        let is_mixed = self.choices().iter().any(|choice| !choice["system_fingerprints"].is_null());
        match self.reply["system_fingerprint"].as_str() {
            None => unknown("the reply has no `system_fingerprint`"),
            Some(_) if is_mixed => unknown("the weights changed during the reply"),
            Some(found) if found != of_model => {
                unknown(format!("its fingerprint is {found}, and this set-up's is {of_model}"))
            }
            Some(_) => Ok(()),
        }
    }

    fn choices(&self) -> &[Value] {
        self.reply["choices"].as_array().map_or(&[], Vec::as_slice)
    }

    pub fn claims(&self) -> Vec<Claim> {
        let has_echo = self.request["echo"] == true;
        self.choices().iter().map(|choice| Claim::of(choice, has_echo)).collect()
    }
}

impl Claim {
    pub fn likely_tokens(&self, service: &Service) -> Vec<u32> {
        match self {
            Self::Tokens(ids) => ids.clone(),
            Self::Text { reasoning, content } => {
                service.info.tokenizer.encode(&[reasoning.as_str(), content].concat(), false).unwrap_or_default()
            }
        }
    }

    fn of(choice: &Value, has_echo: bool) -> Self {
        let ids = |list: &Value| Vec::deserialize(list).ok();
        let of_lists = || ids(&choice["logprobs"]["token_ids"]).filter(|_| !has_echo);
        let of_entries = || {
            // A client may have dropped `other`, which is no field of OpenAI's.
            let logprobs = Some(&choice["logprobs"]).filter(|logprobs| logprobs["other"].is_array())?;
            let entries = logprobs.as_object()?.values().filter_map(Value::as_array).flatten();
            let placed =
                |entry: &Value| Some((entry["position"].as_u64()?, u32::deserialize(&entry["token_id"]).ok()?));
            let mut tokens = entries.map(placed).collect::<Option<Vec<_>>>()?;
            tokens.sort_unstable();
            Some(tokens.into_iter().map(|(_, id)| id).collect())
        };
        let text = |values: [&Value; 2]| values.into_iter().find_map(Value::as_str).unwrap_or_default().to_owned();
        let message = &choice["message"];
        ids(&choice["token_ids"]).or_else(of_lists).or_else(of_entries).map_or_else(
            || Self::Text {
                reasoning: text([&message["reasoning_content"], &message["reasoning"]]),
                content: text([&message["content"], &choice["text"]]),
            },
            Self::Tokens,
        )
    }
}
