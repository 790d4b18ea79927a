//! Legal requests from a seed, each large in its own way.

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Map, Value, json};

use crate::support::{CHAT, COMPLETIONS, GENERATE, merged};

/// Between them, these make many words, few words, escapes, marks for control tokens, and unfinished characters.
const ALPHABETS: [&str; 6] = ["abc ", "a1", "a!", "<|é\n", "\u{1}\"\\", "日本😀 "];

pub struct Case {
    pub kind: &'static str,
    pub path: &'static str,
    pub body: Value,
}

pub fn warm_up() -> Vec<Case> {
    let wide = json!({"max_tokens": 4, "logprobs": 265, "n": 256, "top_p": 0.9, "repetition_penalty": 1.1});
    let scored = |id: u32| json!({"prompt": vec![id; 4095], "max_tokens": 1, "echo": true, "logprobs": 1});
    let grammar = json!({"prompt": "a", "structured_outputs": {"regex": "ab"}});
    let mut bodies = vec![(GENERATE, json!({"token_ids": [97], "sampling_params": wide})), (COMPLETIONS, grammar)];
    // These fill the cache, whose remembered scores outlive the request that made them.
    bodies.extend((97..101).map(|id| (COMPLETIONS, scored(id))));
    bodies.into_iter().map(|(path, body)| Case { kind: "warm-up", path, body }).collect()
}

pub struct Requests {
    random: ChaCha8Rng,
    made: usize,
}

impl Requests {
    pub fn new(seed: u64) -> Self {
        Self { random: ChaCha8Rng::seed_from_u64(seed), made: 0 }
    }

    /// Returns a size up to `most`, as likely to be near it as to be of any lower order.
    fn size(&mut self, most: usize) -> usize {
        let power = if self.random.random() { self.random.random_range(0.9..1.0) } else { self.random.random() };
        (most as f64).powf(power) as usize
    }

    fn flag(&mut self) -> bool {
        self.random.random()
    }

    fn text(&mut self, most_bytes: usize) -> String {
        let letters: Vec<_> = ALPHABETS.choose(&mut self.random).unwrap().chars().collect();
        let bytes = self.size(most_bytes);
        let mut text = String::new();
        let in_turn = self.flag();
        for index in 0.. {
            text.push(if in_turn {
                letters[index % letters.len()]
            } else {
                *letters.choose(&mut self.random).unwrap()
            });
            if text.len() >= bytes {
                break;
            }
        }
        text
    }

    fn ids(&mut self, most: usize) -> Vec<u32> {
        (0..self.size(most)).map(|_| self.random.random_range(0..256)).collect()
    }

    /// Returns JSON with many small values.
    fn values(&mut self, most: usize) -> Value {
        let item =
            [json!(0), json!(""), json!([0]), json!({"a": 0}), json!([[[[{}]]]])].choose(&mut self.random).cloned();
        match (self.size(most), self.flag()) {
            (count, true) => json!({"list": vec![item; count]}),
            (count, false) => (0..count).map(|key| (key.to_string(), json!(item))).collect::<Map<_, _>>().into(),
        }
    }

    fn schema(&mut self, most: usize) -> Value {
        let types = [
            json!({"type": "string", "maxLength": self.size(200)}),
            json!({"type": "integer", "minimum": -123_456, "maximum": 987_654}),
            json!({"type": "string", "format": "date-time"}),
            json!({"type": "array", "items": {"type": "object"}, "maxItems": self.size(1000)}),
            json!({"enum": (0..self.size(30)).map(|index| format!("choice {index}")).collect::<Value>()}),
        ];
        let count = self.size(most);
        let property = |index| (format!("p{index}"), types.choose(&mut self.random).unwrap().clone());
        json!({"type": "object", "properties": (0..count).map(property).collect::<Map<_, _>>()})
    }

    fn grammar(&mut self) -> Value {
        match self.random.random_range(0..7) {
            0 => json!({"json": self.schema(400)}),
            1 => json!({"json": self.schema(400).to_string()}),
            2 => json!({"regex": format!("[ab]*a[ab]{{{}}}c", self.size(30))}),
            3 => {
                json!({"choice": (0..self.size(9000)).map(|index| format!("{} {index}", index * 7919)).collect::<Value>()})
            }
            4 => json!({"grammar": "root ::= item item\nitem ::= item item | [abc]"}),
            5 => json!({"grammar": format!("start: item{{1,{}}}\nitem: \"a\" item? | \"b\"", 1 + self.size(20_000))}),
            _ => {
                let patterns: Map<_, _> =
                    (0..self.size(64)).map(|index| (format!("^p{index}_[a-z]+$"), json!({}))).collect();
                json!({"json": {"type": "object", "patternProperties": patterns, "additionalProperties": false}})
            }
        }
    }

    /// Returns options for replies of at most `tokens` in all.
    fn sampling(&mut self, most_choices: usize, tokens: usize) -> Value {
        let choices = self.size(most_choices);
        json!({
            "n": choices, "max_tokens": self.size(tokens / choices), "ignore_eos": true, "seed": 1,
            "temperature": if self.flag() { 1 } else { 2 }, "repetition_penalty": if self.flag() { 1.0 } else { 1.2 },
        })
    }

    fn chat(&mut self, messages: Value) -> Value {
        json!({"messages": messages, "stream": self.flag(), "logprobs": true, "top_logprobs": self.size(21).min(20)})
    }
}

impl Iterator for Requests {
    type Item = Case;

    fn next(&mut self) -> Option<Case> {
        self.made += 1;
        let user = |text: String| json!({"role": "user", "content": text});
        let (kind, path, body) = match self.made % 16 {
            0 => {
                let own =
                    json!({"prompt": self.ids(2000), "echo": true, "logprobs": self.size(20), "stream": self.flag()});
                ("echo", COMPLETIONS, merged(&own, self.sampling(32, 64)))
            }
            1 => {
                let prompts: Vec<_> = (0..self.size(200)).map(|_| self.text(60)).collect();
                let own = json!({"prompt": prompts, "prompt_logprobs": self.size(265), "stream": self.flag()});
                ("many prompts", COMPLETIONS, merged(&own, self.sampling(4, 8)))
            }
            2 => {
                let messages = json!([user(self.text(1000))]);
                ("chat", CHAT, merged(&self.chat(messages), self.sampling(1000, 2000)))
            }
            3 => {
                let stream = self.flag();
                let replay = self.flag();
                let extra = json!({"prl_replay": replay, "prl_compact_logprobs": !stream && self.flag()});
                let own = json!({"logprobs": self.size(265), "extra_args": extra, "top_k": self.size(300)});
                let params = merged(&own, self.sampling(64, 2000));
                (
                    "rollouts",
                    GENERATE,
                    json!({"token_ids": self.ids(1000), "sampling_params": params, "stream": stream}),
                )
            }
            4 => ("tokenize", "/tokenize", json!({"prompt": self.text(200_000), "return_token_strs": self.flag()})),
            5 => ("detokenize", "/detokenize", json!({"tokens": self.ids(200_000)})),
            6 => {
                let count = self.size(3000);
                (
                    "many messages",
                    "/tokenize",
                    json!({"messages": (0..count).map(|_| user(self.text(60_000 / count))).collect::<Value>()}),
                )
            }
            7 => {
                let call = json!({"id": "a", "function": {"name": "f", "arguments": self.values(10_000).to_string()}});
                let messages = json!([user("a".into()), {"role": "assistant", "tool_calls": [call]}]);
                ("past call", "/tokenize", json!({"messages": messages, "chat_template_kwargs": self.values(10_000)}))
            }
            8 => {
                let stop: Vec<_> = (0..self.size(256)).map(|_| format!("stop{}", self.text(4000))).collect();
                let own = json!({"prompt": "a", "stop": stop, "allowed_token_ids": self.ids(256), "unread": self.values(100_000)});
                ("large options", COMPLETIONS, merged(&own, self.sampling(64, 256)))
            }
            9 => {
                let count = self.size(8);
                let name = |index| format!("f{index}");
                let tool = |index| json!({"function": {"name": name(index), "parameters": self.schema(3)}});
                let own = json!({"tools": (0..count.min(3)).map(tool).collect::<Value>(), "tool_choice": "required"});
                let messages = json!([user("a".into())]);
                ("tools", CHAT, merged(&merged(&self.chat(messages), own), self.sampling(16, 256)))
            }
            10 => {
                let input: Vec<_> = (0..self.size(4)).map(|_| self.ids(2000)).collect();
                let format = if self.flag() { "base64" } else { "float" };
                ("token states", "/pooling", json!({"input": input, "task": "token_embed", "encoding_format": format}))
            }
            11 => {
                let input: Vec<_> = (0..self.size(500)).map(|_| self.text(30)).collect();
                ("many states", "/pooling", json!({"input": input, "use_activation": self.flag()}))
            }
            12 => {
                let numbered = |index: usize, text: String| format!("{text}{index}");
                let candidates: Vec<_> = (0..self.size(1024)).map(|index| numbered(index, self.text(6))).collect();
                ("candidates", "/v1/likelihoods", json!({"prompt": self.ids(2000), "candidates": candidates}))
            }
            13 => {
                let criteria: Map<_, _> = (0..=self.size(30)).map(|index| (format!("o{index}"), Value::Null)).collect();
                let question = json!({"type": "choice", "instructions": "?", "criteria": criteria});
                let questions: Map<_, _> = (0..self.size(100)).map(|id| (format!("q{id}"), question.clone())).collect();
                let own = json!({"x_rotations": self.size(3), "x_return_prompts": self.flag()});
                ("decisions", "/v1/systemone", merged(&own, json!({"state": self.text(1500), "questions": questions})))
            }
            _ => {
                let own = json!({"prompt": "a", "structured_outputs": self.grammar(), "stream": self.flag()});
                ("grammar", COMPLETIONS, merged(&merged(&own, self.sampling(8, 100)), json!({"ignore_eos": false})))
            }
        };
        Some(Case { kind, path, body })
    }
}
