//! One line of the file: a request, and what its reply claims.

use serde::Deserialize;
use serde_json::Value;

use super::verdict::Verdict;
use super::{chunks, events};
use crate::lines::parse_json;
use crate::server::{Service, messages, responses};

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
        let reply = match reply {
            Value::Array(all) if path == responses::PATH => events::join_response(&all),
            Value::Array(all) if path == messages::PATH => events::join_message(&all),
            Value::Array(all) => chunks::join(all),
            whole => whole,
        };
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
        if self.has_choices() {
            self.reply["choices"].as_array().map_or(&[], Vec::as_slice)
        } else {
            std::slice::from_ref(&self.reply)
        }
    }

    /// A reply of the other routes is itself the one choice.
    pub fn has_choices(&self) -> bool {
        ![responses::PATH, messages::PATH].contains(&self.path.as_str())
    }

    pub fn claims(&self) -> Vec<Claim> {
        let has_echo = self.request["echo"] == true;
        self.choices()
            .iter()
            .map(|choice| if self.has_choices() { Claim::of(choice, has_echo) } else { Claim::of_segments(choice) })
            .collect()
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

    /// `lists` have an entry for each generated token.
    fn of_entries<'a>(lists: impl Iterator<Item = &'a Value>) -> Option<Vec<u32>> {
        let placed = |entry: &Value| Some((entry["position"].as_u64()?, u32::deserialize(&entry["token_id"]).ok()?));
        let mut tokens = lists.filter_map(Value::as_array).flatten().map(placed).collect::<Option<Vec<_>>>()?;
        tokens.sort_unstable();
        Some(tokens.into_iter().map(|(_, id)| id).collect())
    }

    fn of_segments(reply: &Value) -> Self {
        let items = reply["output"].as_array().map_or(std::slice::from_ref(reply), Vec::as_slice);
        let parts = || items.iter().filter_map(|item| item["content"].as_array()).flatten();
        let other = Some(&reply["other_logprobs"]).filter(|other| other.is_array());
        let of_entries = || Self::of_entries(parts().map(|part| &part["logprobs"]).chain([other?]));
        let text = |is_reasoning: bool| {
            let of_side =
                parts().filter(|part| (part["type"] == "reasoning_text" || part["type"] == "thinking") == is_reasoning);
            of_side.filter_map(|part| part["text"].as_str().or(part["thinking"].as_str())).collect()
        };
        Vec::deserialize(&reply["token_ids"])
            .ok()
            .or_else(of_entries)
            .map_or_else(|| Self::Text { reasoning: text(true), content: text(false) }, Self::Tokens)
    }

    fn of(choice: &Value, has_echo: bool) -> Self {
        let ids = |list: &Value| Vec::deserialize(list).ok();
        let of_lists = || ids(&choice["logprobs"]["token_ids"]).filter(|_| !has_echo);
        // A client may have dropped `other`, which is no field of OpenAI's.
        let of_entries = || {
            Self::of_entries(
                choice["logprobs"].as_object().filter(|_| choice["logprobs"]["other"].is_array())?.values(),
            )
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
