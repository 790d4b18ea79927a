//! Reads a server's answer, and checks it while it is timed.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::BufRead;
use std::time::Instant;

use serde_json::Value;
use verirow::rollout::{self, Selection};

use crate::checks::{self, Head, items};
use crate::scenario::{Kind, Route};

#[derive(Clone, Debug, PartialEq)]
pub enum Failure {
    /// The server answered with a 429 that says when to retry, or refused a request that is `oversized`.
    Refused,
    /// The server answered with a 400 or a 413.
    Invalid(String),
    /// The client hung up on purpose, because its kind of request has `leave_within`.
    Left,
    /// The answer didn't arrive, or was incomplete.
    Broken(String),
    /// The answer failed a correctness check.
    Wrong(String),
}

impl Failure {
    pub fn label(&self) -> String {
        match self {
            Self::Refused => "refused: HTTP 429".to_owned(),
            Self::Left => "left".to_owned(),
            Self::Broken(cause) | Self::Invalid(cause) => cause.clone(),
            Self::Wrong(fault) => format!("wrong: {fault}"),
        }
    }
}

pub fn broken(cause: impl ToString) -> Failure {
    Failure::Broken(cause.to_string())
}

fn wrong(fault: impl ToString) -> Failure {
    Failure::Wrong(fault.to_string())
}

#[derive(Debug, Default)]
pub struct Answer {
    /// The seconds from sending the request to each chunk that had tokens.
    pub arrivals: Vec<f64>,
    pub computed_prompt_tokens: u64,
    pub generated_tokens: u64,
    /// A hash of everything that must be reproducible for a seeded request. It doesn't depend on the chunk boundaries.
    pub digest: u64,
}

#[derive(Default)]
struct Choice {
    /// Texts and lists of logprobs by name, each joined over the chunks.
    parts: BTreeMap<String, String>,
    characters: usize,
    positions: Vec<u64>,
    entries: usize,
    has_logprobs: bool,
    finished: bool,
}

pub struct Reader<'a> {
    kind: &'a Kind,
    sent: Instant,
    choices: BTreeMap<u64, Choice>,
    arrivals: Vec<f64>,
    usage: Value,
    /// This is true if the server is verirow, since only verirow promises the rules for logprob entries.
    is_strict: bool,
}

impl<'a> Reader<'a> {
    pub fn new(kind: &'a Kind, sent: Instant) -> Self {
        Self { kind, sent, choices: BTreeMap::new(), arrivals: Vec::new(), usage: Value::Null, is_strict: false }
    }

    fn option(&self, name: &str) -> &'a Value {
        self.kind.request.get(name).unwrap_or(&Value::Null)
    }

    fn wants_logprobs(&self) -> bool {
        !self.option("logprobs").is_null() && *self.option("logprobs") != false
    }

    fn head(&self, option: &str) -> Head {
        let size = self.option(option).as_u64().unwrap_or(u64::from(*self.option(option) == true)) as usize;
        Head { size, is_raw: self.option("logprobs_mode").as_str().is_none_or(|mode| mode.starts_with("raw")) }
    }

    pub fn whole(mut self, reply: Value) -> Result<Answer, Failure> {
        self.absorb(reply)?;
        self.finish()
    }

    pub fn stream(mut self, stream: impl BufRead) -> Result<Answer, Failure> {
        for line in stream.lines() {
            let line = line.map_err(broken)?;
            let Some(data) = line.strip_prefix("data:").map(str::trim).filter(|&data| data != "[DONE]") else {
                continue;
            };
            self.absorb(serde_json::from_str(data).map_err(|_| wrong("a chunk is not JSON"))?)?;
        }
        self.finish()
    }

    fn absorb(&mut self, mut chunk: Value) -> Result<(), Failure> {
        match &chunk["error"] {
            Value::Null => {}
            error if error["code"] == "rate_limit_exceeded" => return Err(Failure::Refused),
            error => return Err(broken(format!("error event: {}", error["message"]))),
        }
        self.is_strict |= chunk["system_fingerprint"].as_str().is_some_and(|name| name.starts_with("verirow-"));
        let elapsed = self.sent.elapsed().as_secs_f64();
        let mut has_tokens = false;
        for part in items(&chunk["choices"]) {
            let index = part["index"].as_u64().unwrap_or(0);
            let mut choice = self.choices.remove(&index).unwrap_or_default();
            has_tokens |= match self.kind.route {
                Route::Generate => self.absorb_rollout(part, &mut choice)?,
                _ => self.absorb_text(part, &mut choice)?,
            };
            choice.finished |= part["finish_reason"].is_string();
            self.choices.insert(index, choice);
        }
        // A reply may finish without any text. Its finishing chunk then counts as the first arrival.
        if has_tokens || (self.arrivals.is_empty() && self.choices.values().any(|choice| choice.finished)) {
            self.arrivals.push(elapsed);
        }
        if chunk["usage"].is_object() {
            self.usage = chunk["usage"].take();
        }
        Ok(())
    }

    fn absorb_rollout(&self, part: &Value, choice: &mut Choice) -> Result<bool, Failure> {
        let support = (self.option("extra_args")["prl_replay"] == true).then_some(Selection::Support);
        let selection =
            self.kind.head.map(Selection::Head).or(support).or(self.wants_logprobs().then_some(Selection::Sampled));
        if let Some(selection) = selection {
            let rows =
                rollout::decode(part, selection).map_err(|error| wrong(format!("a rollout: {:?}", error.problem())))?;
            choice.entries = rows.len();
            choice.has_logprobs = true;
        }
        choice.parts.insert(String::new(), part.to_string());
        Ok(true)
    }

    fn absorb_text(&self, part: &Value, choice: &mut Choice) -> Result<bool, Failure> {
        let message = part.get("delta").unwrap_or(&part["message"]);
        let logprobs = &part["logprobs"];
        let texts = [&part["text"], &message["content"], &message["reasoning_content"]]
            .map(|text| text.as_str().unwrap_or_default());
        for (lane, text) in texts.iter().enumerate() {
            choice.parts.entry(lane.to_string()).or_default().push_str(text);
        }
        for (name, list) in logprobs.as_object().into_iter().flatten() {
            choice.parts.entry(name.clone()).or_default().extend(items(list).iter().map(|item| format!("{item},")));
            choice.has_logprobs = true;
        }
        let shows_text =
            *self.option("return_tokens_as_token_ids") != true && self.option("logprob_token_ids").is_null();
        if self.is_strict && self.wants_logprobs() && shows_text {
            if self.kind.route == Route::Chat {
                choice.positions.extend(checks::chat(message, logprobs, self.head("top_logprobs")).map_err(wrong)?);
                choice.entries = choice.positions.len();
            } else {
                choice.entries +=
                    checks::completion(texts[0], choice.characters, logprobs, self.head("logprobs")).map_err(wrong)?;
            }
        } else {
            for name in ["tokens", "content", "reasoning_content", "other"] {
                choice.entries += items(&logprobs[name]).len();
            }
        }
        choice.characters += texts[0].chars().count();
        Ok(texts.iter().any(|text| !text.is_empty()))
    }

    fn finish(mut self) -> Result<Answer, Failure> {
        let copies = self.option("n").as_u64().unwrap_or(1);
        let finished = self.choices.values().filter(|choice| choice.finished).count();
        if finished as u64 != copies * self.kind.endings.len().max(1) as u64 {
            return Err(broken("a choice ended without a finish_reason"));
        }
        let count = |name: &str| self.usage[name].as_u64().ok_or_else(|| wrong("the answer reported no usage"));
        let prompt_tokens = count("prompt_tokens")?;
        let generated_tokens = count("completion_tokens")?;
        if self.wants_logprobs() {
            if !self.choices.values().all(|choice| choice.has_logprobs) {
                return Err(wrong("logprobs were asked for, and none came"));
            }
            let echoed = if *self.option("echo") == true { copies * prompt_tokens } else { 0 };
            let entries: usize = self.choices.values().map(|choice| choice.entries).sum();
            self.choices.values_mut().for_each(|choice| choice.positions.sort_unstable());
            let in_place = |choice: &Choice| choice.positions.iter().zip(0..).all(|(&found, wanted)| found == wanted);
            if self.is_strict && (entries as u64 != echoed + generated_tokens || !self.choices.values().all(in_place)) {
                return Err(wrong("there isn't one entry for each token"));
            }
        }
        let mut hasher = DefaultHasher::new();
        self.choices.values().for_each(|choice| choice.parts.hash(&mut hasher));
        let cached = self.usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or(0);
        let computed_prompt_tokens = prompt_tokens.saturating_sub(cached);
        Ok(Answer { arrivals: self.arrivals, computed_prompt_tokens, generated_tokens, digest: hasher.finish() })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn chunk(text: &str, first: u64, logprob: f64, finish: Option<&str>) -> Value {
        let entry = |(byte, position): (u8, u64)| json!({"token": char::from(byte), "bytes": [byte], "logprob": logprob, "position": position});
        let logprobs = json!({"content": text.bytes().zip(first..).map(entry).collect::<Value>()});
        let choice = json!({"delta": {"content": text}, "logprobs": logprobs, "finish_reason": finish});
        json!({"system_fingerprint": "verirow-n1", "choices": [choice]})
    }

    fn read(chunks: &[Value]) -> Result<Answer, Failure> {
        let kind = toml::from_str("prompt = ''\nrequest = { logprobs = true }").unwrap();
        let usage = json!({"usage": {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}}});
        let text: String =
            chunks.iter().chain([&usage]).map(|chunk| format!(": comment\ndata: {chunk}\r\n\r\n")).collect();
        Reader::new(&kind, Instant::now()).stream(text.as_bytes())
    }

    #[test]
    fn the_digest_sees_one_bit_and_not_the_chunking() {
        let split = read(&[chunk("a", 0, -0.5, None), chunk("b", 1, -0.5, Some("stop"))]).unwrap();
        assert_eq!((split.computed_prompt_tokens, split.generated_tokens, split.arrivals.len()), (5, 2, 2));
        let digest = |logprob| read(&[chunk("ab", 0, logprob, Some("stop"))]).unwrap().digest;
        assert!(split.digest == digest(-0.5) && split.digest != digest((-0.5_f32).next_up().into()));
    }

    #[test]
    fn an_answer_that_is_not_whole_fails() {
        let cases = [
            (vec![chunk("ab", 0, -0.5, None)], "finish_reason"),
            (vec![chunk("a", 0, -0.5, Some("stop"))], "one entry for each token"),
            (vec![chunk("a", 0, -0.5, None), chunk("b", 0, -0.5, Some("stop"))], "one entry for each token"),
            (vec![json!({"choices": [{"finish_reason": "stop"}]})], "none came"),
            (vec![json!({"error": {"message": "boom"}})], "boom"),
        ];
        for (chunks, fault) in cases {
            assert!(read(&chunks).unwrap_err().label().contains(fault), "{fault}");
        }
    }

    #[test]
    fn a_rollout_counts_only_if_its_rows_yield_the_head() {
        let entry = json!({"token_id": 4, "logprob": -0.5});
        let choice = json!({"token_ids": [4], "logprobs": {"content": [entry]}, "finish_reason": "stop"});
        let reply = json!({"choices": [choice], "usage": {"prompt_tokens": 2, "completion_tokens": 1}});
        let read = |head: &str| {
            let kind =
                toml::from_str(&format!("route = 'generate'\nprompt = ''\nrequest.logprobs = 0\n{head}")).unwrap();
            Reader::new(&kind, Instant::now()).whole(reply.clone()).map(|answer| answer.generated_tokens)
        };
        assert_eq!([read(""), read("head = 8")], [Ok(1), Err(wrong("a rollout: Missing"))]);
    }
}
