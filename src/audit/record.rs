//! A recorded request, and what its reply claims.

use serde::Deserialize;
use serde_json::{Value, json};

use super::chunks::ChunkFingerprints;
use super::difference::judge;
use super::verdict::{Verdict, unknown};
use super::{chunks, events, numbers};
use crate::api::judging::judging_route;
use crate::api::{Service, messages, responses};
use crate::lines::parse_json;

/// A request and its reply, as they were recorded.
pub struct Exchange {
    pub path: Value,
    pub request: Value,
    pub reply: Value,
}

impl Exchange {
    pub fn of_line(line: &str) -> Result<Self, Verdict> {
        let mut json = parse_json(line).map_err(Verdict::Unknown)?;
        let mut take = |key: &str| json.get_mut(key).map(Value::take).unwrap_or_default();
        Ok(Self { path: take("path"), request: take("request"), reply: take("reply") })
    }
}

pub struct Record {
    pub path: String,
    pub request: Value,
    /// The reply. For a stream, this is the result of joining its chunks or events.
    pub reply: Value,
    pub chunk_fingerprints: ChunkFingerprints,
    /// The events of a Responses or Messages stream, with consecutive deltas merged.
    events: Option<Value>,
    /// True for a stream of chunks whose request didn't ask for the usage, and which has none.
    omits_usage: bool,
    /// True if the request had no seed, so that the server chose one for each choice.
    was_unseeded: bool,
    has_seed: bool,
}

/// What a choice says that the model generated.
pub enum Claim {
    Tokens(Vec<u32>),
    /// The reply has no token ids. Tokens that don't appear in the text then show only in the logprobs and the usage.
    Text {
        reasoning: String,
        content: String,
    },
}

/// Returns true for the Responses and Messages APIs, which reply with items or blocks and stream typed events.
fn is_typed(path: &str) -> bool {
    [responses::PATH, messages::PATH].contains(&path)
}

impl Record {
    /// Joins a streamed reply, and gives the request the reply's seed.
    pub fn read(exchange: Exchange) -> Result<Self, Verdict> {
        let (Value::String(path), mut request @ Value::Object(_), mut reply @ (Value::Object(_) | Value::Array(_))) =
            (exchange.path, exchange.request, exchange.reply)
        else {
            return unknown("a record needs a `path`, a `request` and a `reply`");
        };
        // The spelling of a number can reach the prompt through a tool's schema, so we normalize the request only if
        // the reply shows that the record's numbers were rewritten.
        if numbers::were_rewritten(&reply) {
            numbers::normalize(&mut request);
        }
        numbers::normalize(&mut reply);
        let mut chunk_fingerprints = ChunkFingerprints::default();
        if judging_route(&path).is_some() {
            if !reply["error"].is_null() || !reply["detail"].is_null() {
                return unknown("the reply is an error");
            }
            let events = None;
            return Ok(Self {
                path,
                request,
                reply,
                chunk_fingerprints,
                events,
                omits_usage: false,
                was_unseeded: false,
                has_seed: false,
            });
        }
        request["stream"] = reply.is_array().into();
        if path == responses::PATH {
            // A stored response would take memory until the audit ends.
            request["store"] = false.into();
        }
        let mut events = None;
        let mut omits_usage = false;
        let reply = match reply {
            Value::Array(all) if is_typed(&path) => {
                let joined =
                    if path == responses::PATH { events::join_response(&all) } else { events::join_message(&all) };
                events = Some(events::merge_deltas(all));
                joined
            }
            Value::Array(all) => {
                chunk_fingerprints = ChunkFingerprints::of(&all);
                let joined = chunks::join(all).map_err(Verdict::Fails)?;
                let asked =
                    ["include_usage", "continuous_usage_stats"].map(|key| request["stream_options"][key] == true);
                omits_usage = asked == [false; 2] && joined["usage"].is_null();
                // A server may send the usage without being asked, so the replayed stream always includes it.
                request["stream_options"] = json!({"include_usage": true});
                joined
            }
            whole => whole,
        };
        if !reply["error"].is_null() {
            return unknown("the reply is an error");
        }
        let options =
            if request["sampling_params"].is_object() { &mut request["sampling_params"] } else { &mut request };
        let was_unseeded = options["seed"].is_null() || options["seed"].as_f64() == Some(-1.0);
        if was_unseeded {
            let reported = reply["seed"].as_u64().or(reply["choices"][0]["seed"].as_u64());
            if reported.is_none() && options["temperature"].as_f64() != Some(0.0) {
                return unknown("neither the request nor the reply has the `seed`");
            }
            options["seed"] = reported.into();
        }
        let has_seed = !options["seed"].is_null();
        Ok(Self { path, request, reply, chunk_fingerprints, events, omits_usage, was_unseeded, has_seed })
    }

    /// Makes the request go to the adapter of this name, or else to the model, whatever the server called it.
    pub fn direct_at(&mut self, adapter: Option<&str>) {
        if adapter.is_some() || self.request["model"].is_string() {
            self.request["model"] = adapter.into();
        }
    }

    /// Returns the time that the reply states, in Unix seconds.
    pub fn time(&self) -> Option<i64> {
        ["created", "created_at", "x_created"]
            .into_iter()
            .find_map(|key| self.reply[key].as_f64())
            .map(|time| time as i64)
    }

    /// Returns the seeds that the choices report, if the server chose them.
    pub fn chosen_seeds(&self) -> Option<Vec<Option<u64>>> {
        self.was_unseeded.then(|| self.choices().iter().map(|choice| choice["seed"].as_u64()).collect())
    }

    /// Compares the reply with `own`, the one that the server would give. Returns `None` if they agree.
    pub fn judge(&self, mut own: Value) -> Option<Verdict> {
        numbers::normalize(&mut own);
        match (&self.events, own) {
            (Some(recorded), Value::Array(own)) => judge(recorded, &events::merge_deltas(own), self.has_seed),
            (_, Value::Array(own)) => {
                let mut own = chunks::join(own).expect("the server's own chunks agree");
                if self.omits_usage {
                    own["usage"] = Value::Null;
                }
                judge(&self.reply, &own, self.has_seed)
            }
            (_, own) => judge(&self.reply, &own, self.has_seed),
        }
    }

    /// Returns the fingerprint of the latest weights that generated any of the reply.
    pub fn fingerprint(&self) -> Result<&str, Verdict> {
        match self.reply["system_fingerprint"].as_str().or(self.reply["x_system_fingerprint"].as_str()) {
            Some(fingerprint) => Ok(fingerprint),
            None => unknown("the reply has no `system_fingerprint`"),
        }
    }

    /// Returns true if the reply says that the weights changed while it was generated.
    pub fn is_mixed(&self) -> bool {
        let lists_fingerprints = self.choices().iter().any(|choice| !choice["system_fingerprints"].is_null());
        judging_route(&self.path).is_none() && (lists_fingerprints || self.chunk_fingerprints.all.len() > 1)
    }

    pub fn check_fingerprint(&self, of_model: &str) -> Result<(), Verdict> {
        let found = self.fingerprint()?;
        if self.is_mixed() {
            return unknown(format!("the weights changed during the reply, to {found}; pass --updates-from"));
        }
        if found != of_model {
            return unknown(format!("its fingerprint is {found}, and this set-up's is {of_model}"));
        }
        Ok(())
    }

    /// Returns the number of tokens that the choice at `index` says it had when it was aborted, or `None` if it wasn't.
    pub fn aborted_after(&self, index: usize, claim: &Claim) -> Result<Option<usize>, Verdict> {
        let choices = self.choices();
        let choice = &choices[index];
        let is_aborted = match self.path.as_str() {
            responses::PATH => choice["status"] == "incomplete" && choice["incomplete_details"].is_null(),
            messages::PATH => choice["stop_reason"] == "pause_turn",
            _ => choice["finish_reason"] == "abort",
        };
        if !is_aborted {
            return Ok(None);
        }
        let of_spans = choice["weight_versions"].as_array().and_then(|spans| spans.last()?["end"].as_u64());
        let of_ids = claim.token_ids().map(|ids| ids.len() as u64);
        let usage = &self.reply["usage"];
        let of_usage = usage["completion_tokens"].as_u64().or(usage["output_tokens"].as_u64());
        match of_spans.or(of_ids).or(of_usage.filter(|_| choices.len() == 1)) {
            Some(tokens) => Ok(Some(tokens as usize)),
            None => unknown(format!("choice {index} was aborted, and has no `weight_versions` to say where")),
        }
    }

    pub fn choices(&self) -> &[Value] {
        if self.has_choices() {
            self.reply["choices"].as_array().map_or(&[], Vec::as_slice)
        } else {
            std::slice::from_ref(&self.reply)
        }
    }

    /// Returns false for the Responses and Messages APIs, where the reply itself is the only choice.
    fn has_choices(&self) -> bool {
        !is_typed(&self.path)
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
    pub fn token_ids(&self) -> Option<&[u32]> {
        match self {
            Self::Tokens(ids) => Some(ids.as_slice()),
            Self::Text { .. } => None,
        }
    }

    pub fn likely_tokens(&self, service: &Service) -> Vec<u32> {
        match self {
            Self::Tokens(ids) => ids.clone(),
            Self::Text { reasoning, content } => {
                service.info.tokenizer.encode(&[reasoning.as_str(), content].concat(), false).unwrap_or_default()
            }
        }
    }

    /// Collects the token ids from `lists`, which together have one logprob entry for each generated token.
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
        match Vec::deserialize(&reply["token_ids"]).ok().or_else(of_entries) {
            Some(tokens) => Self::Tokens(tokens),
            None => Self::Text { reasoning: text(true), content: text(false) },
        }
    }

    fn of(choice: &Value, has_echo: bool) -> Self {
        let ids = |list: &Value| Vec::deserialize(list).ok();
        let of_lists = || ids(&choice["logprobs"]["token_ids"]).filter(|_| !has_echo);
        // A client may have dropped `other`, which isn't part of OpenAI's format. The entries are then incomplete.
        let of_entries = || {
            let lists = choice["logprobs"].as_object()?;
            if choice["logprobs"]["other"].is_array() { Self::of_entries(lists.values()) } else { None }
        };
        let text = |values: [&Value; 2]| values.into_iter().find_map(Value::as_str).unwrap_or_default().to_owned();
        let message = &choice["message"];
        match ids(&choice["token_ids"]).or_else(of_lists).or_else(of_entries) {
            Some(tokens) => Self::Tokens(tokens),
            None => Self::Text {
                reasoning: text([&message["reasoning_content"], &message["reasoning"]]),
                content: text([&message["content"], &choice["text"]]),
            },
        }
    }
}
