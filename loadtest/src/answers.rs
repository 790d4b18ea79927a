//! Reads a server's answer, and checks that it is whole.

use std::io::BufRead;
use std::time::{Duration, Instant};

use serde_json::Value;
use verirow::rollout::{self, Selection};

#[derive(Debug)]
pub struct Sample {
    pub first_token: Duration,
    pub total: Duration,
    pub computed_prompt_tokens: u64,
    pub generated_tokens: u64,
}

impl Sample {
    fn new(usage: &Value, first_token: Duration, total: Duration) -> Result<Self, String> {
        let count = |name: &str| usage[name].as_u64().ok_or("the answer reported no usage");
        let cached = usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or(0);
        let computed_prompt_tokens = count("prompt_tokens")?.saturating_sub(cached);
        Ok(Self { first_token, total, computed_prompt_tokens, generated_tokens: count("completion_tokens")? })
    }
}

/// If there is a `selection`, every row of every choice must yield it.
pub fn read_rollout(reply: &Value, took: Duration, selection: Option<Selection>) -> Result<Sample, String> {
    let choices =
        reply["choices"].as_array().filter(|choices| !choices.is_empty()).ok_or("the answer has no choices")?;
    for (choice, selection) in choices.iter().filter_map(|choice| Some((choice, selection?))) {
        rollout::decode(choice, selection).map_err(|error| format!("bad logprobs: {error}"))?;
    }
    Sample::new(&reply["usage"], took, took)
}

/// A stream counts only if it is whole: it finishes, reports its usage, and has the logprobs that were asked for.
pub fn read_stream(stream: impl BufRead, start: Instant, wants_logprobs: bool) -> Result<Sample, String> {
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
    Sample::new(&usage, first_token, start.elapsed())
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
    fn a_rollout_counts_only_if_its_rows_yield_the_head() {
        let entry = serde_json::json!({"token_id": 4, "logprob": -0.5});
        let choice = serde_json::json!({"token_ids": [4], "logprobs": {"content": [entry]}});
        let reply = serde_json::json!({"choices": [choice], "usage": {"prompt_tokens": 2, "completion_tokens": 1}});
        let read = |selection| read_rollout(&reply, Duration::ZERO, Some(selection));
        assert_eq!(read(Selection::Sampled).unwrap().generated_tokens, 1);
        assert!(read(Selection::Head(8)).unwrap_err().contains("a head of 8"));
    }

    #[test]
    fn a_stream_that_is_not_whole_fails() {
        assert!(read(&[TOKEN, USAGE], false).unwrap_err().contains("finish_reason"));
        assert!(read(&[TOKEN, FINISH], false).unwrap_err().contains("no usage"));
        assert!(read(&[TOKEN, FINISH, USAGE], true).unwrap_err().contains("logprobs"));
        assert!(read(&[TOKEN, r#"data: {"error":{"message":"boom"}}"#], false).unwrap_err().contains("boom"));
    }
}
