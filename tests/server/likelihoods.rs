//! `/v1/likelihoods`, against scoring each candidate's joined ids. `tests/training` holds the numbers to transformers.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::audit::{audit, record};
use crate::families::fixture;
use crate::support::*;

const LIKELIHOODS: &str = "/v1/likelihoods";
const ROWS: &str = "vllm:iteration_tokens_total_sum";
const HEAD_ROWS: &str = "verirow_prompt_head_rows_total";
const FINISHED: &str = "vllm:request_success_total";
/// The original context of the `phi3` fixture, after which LongRoPE changes its factors.
const SHORT_ROPE_TOKENS: usize = 48;

fn tokens(count: usize) -> Vec<u32> {
    (0..count as u32).map(|index| 20 + (index * index + 3 * index) % 229).collect()
}

/// Some of these end where others go on. They part at the first token, within a page and more than a page in.
fn nested_candidates() -> Vec<Vec<u32>> {
    let long = tokens(36);
    let parting = |shared: usize| [&long[..shared], &[5, 6, 7]].concat();
    let short = [vec![5, 7, 8], vec![5], vec![6], vec![5, 7], vec![5, 7, 9, 10], vec![5, 11, 12], vec![6, 7, 8]];
    short.into_iter().chain([parting(16), long.clone(), long[..3].to_vec(), parting(17), parting(22)]).collect()
}

/// Counts the distinct starts of the candidates that another token follows. Each needs one row of the model.
fn inner_nodes(candidates: &[Vec<u32>]) -> usize {
    BTreeSet::from_iter(candidates.iter().flat_map(|own| (1..own.len()).map(move |end| &own[..end]))).len()
}

/// Scores each candidate's joined ids with `/v1/completions`. The salt keeps its pages apart from those under test.
fn joined_scores(server: &Server, model: Option<&str>, context: &[u32], candidates: &[Vec<u32>]) -> Vec<Vec<f64>> {
    let prompts = Vec::from_iter(candidates.iter().map(|candidate| [context, &candidate[..]].concat()));
    let body = json!({"model": model, "prompt": prompts, "echo": true, "logprobs": 0, "max_tokens": 0, "cache_salt": "joined"});
    let own = |choice: &Value| floats(&json!(list(&choice["logprobs"]["token_logprobs"])[context.len()..]));
    list(&server.post(COMPLETIONS, &body)["choices"]).iter().map(own).collect()
}

fn token_logprobs(reply: &Value) -> Vec<Vec<f64>> {
    list(&reply["data"]).iter().map(|entry| floats(&entry["token_logprobs"])).collect()
}

fn token_ids(reply: &Value) -> Vec<Vec<u32>> {
    list(&reply["data"]).iter().map(|entry| ids(&entry["token_ids"])).collect()
}

/// Returns the prompt's ids and each candidate's, after checking that they are the ones that were scored.
fn scored_ids(server: &Server, body: &Value) -> (Vec<u32>, Vec<Vec<u32>>) {
    let reply = server.post(LIKELIHOODS, &merged(body, json!({"return_token_ids": true})));
    let context = ids(&reply["prompt_token_ids"]);
    let candidates = token_ids(&reply);
    assert_eq!(token_logprobs(&reply), joined_scores(server, None, &context, &candidates), "{body}");
    (context, candidates)
}

/// Returns the reply, the rows that the model ran for it, and the rows that went through the LM head.
fn measured(server: &Server, body: &Value) -> (Value, usize, usize) {
    let counts = || [ROWS, HEAD_ROWS].map(|name| server.metric(name, &[]) as usize);
    let before = counts();
    let reply = server.post(LIKELIHOODS, body);
    let after = counts();
    (reply, after[0] - before[0], after[1] - before[1])
}

fn cached_tokens(reply: &Value) -> usize {
    reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() as usize
}

/// Checks a cold and a warm run. With `counts_rows`, no token of the candidates' trie may be computed twice.
fn check_run(server: &Server, context: &[u32], wanted: &[Vec<f64>], counts_rows: bool, case: &str) {
    let candidates = nested_candidates();
    let nodes = inner_nodes(&candidates);
    let body = json!({"prompt": context, "candidates": candidates, "cache_salt": context.len().to_string()});
    for is_warm in [false, true] {
        let case = format!("{case}, {} tokens, warm: {is_warm}", context.len());
        let (reply, rows, head_rows) = measured(server, &body);
        assert_eq!(token_logprobs(&reply), wanted, "{case}");
        assert_eq!(reply["usage"]["prompt_tokens"], context.len() + nodes, "{case}");
        assert_eq!(head_rows, 1 + nodes, "{case}");
        if counts_rows {
            assert_eq!(rows, context.len() + nodes - cached_tokens(&reply), "{case}");
            assert_eq!(cached_tokens(&reply) > 0, is_warm && !case.contains("--no-prefix-cache"), "{case}");
        }
    }
}

fn check_family(name: &str, context_lengths: &[usize]) {
    let start = |flags: &str| Server::start(fixture(name), &format!("--max-model-len 96 {flags}"));
    let too_small = refusal(command(fixture(name), "--max-model-len 96 --kv-cache-tokens 16"));
    let smallest = too_small.split("which takes ").nth(1).unwrap().trim();
    let tiny_cache = format!("--kv-cache-tokens {smallest}");
    let setups = ["--no-prefix-cache", "", "--max-batch-tokens 5 --plan-ahead on", tiny_cache.as_str()];
    let servers = setups.map(start);
    let candidates = nested_candidates();
    let longest = candidates.iter().map(Vec::len).max().unwrap();
    for &length in context_lengths {
        let context = tokens(length);
        let wanted = joined_scores(&servers[0], None, &context, &candidates);
        // A sequence that passes the original context is computed again with the other factors.
        let changes_rope = name == "phi3" && length + longest > SHORT_ROPE_TOKENS;
        for (server, flags) in servers.iter().zip(setups) {
            let counts_rows = !changes_rope && flags != tiny_cache;
            check_run(server, &context, &wanted, counts_rows, &format!("{name} {flags}"));
        }
    }
}

#[test]
fn dense_windowed_and_expert_models_give_the_bits_of_the_joined_ids_and_compute_each_token_once() {
    for name in ["llama3", "gemma3", "qwen3_moe-sparse"] {
        check_family(name, &[1, 31, 32, 33]);
    }
}

#[test]
fn so_does_a_recurrent_model() {
    check_family("qwen3_5", &[1, 31, 32, 33]);
}

#[test]
fn each_token_has_the_long_rope_factors_of_its_own_prefix() {
    check_family("phi3", &[5, 31, SHORT_ROPE_TOKENS - 2, SHORT_ROPE_TOKENS, SHORT_ROPE_TOKENS + 1]);
}

#[test]
fn cuda_shares_prefixes_within_a_page_too() {
    let context = tokens(17);
    for name in ["gemma3", "qwen3_5"] {
        let server = Server::start(fixture(name), "--device cuda --max-model-len 96 --kv-cache-tokens 16384");
        let wanted = joined_scores(&server, None, &context, &nested_candidates());
        check_run(&server, &context, &wanted, true, name);
    }
}

#[test]
fn a_page_that_was_copied_and_then_filled_serves_a_later_request() {
    let flags = "--max-model-len 96 --kv-cache-tokens 96 --enable-return-routed-experts";
    let server = Server::start(fixture("qwen3_moe-sparse"), flags);
    let echo = |prompt: Vec<u32>| json!({"prompt": prompt, "echo": true, "logprobs": 2, "max_tokens": 0});
    let repeating = |first: u32, length: usize| [vec![first], vec![5; length - 1]].concat();
    // This leaves a logprob of token 5 in every slot of the cache, and a copy must not inherit any of them.
    server.post(COMPLETIONS, &echo(repeating(6, 96)));
    // The candidate with the higher ids runs first, so the other one fills a copy of the second page.
    server.post(LIKELIHOODS, &json!({"prompt": repeating(7, 20), "candidates": [[9, 9], vec![5; 21]]}));

    let later = echo(repeating(7, 41));
    let warm = server.post(COMPLETIONS, &later);
    let cold = server.post(COMPLETIONS, &merged(&later, json!({"cache_salt": "cold"})));
    assert_eq!([cached_tokens(&warm), cached_tokens(&cold)], [32, 0]);
    assert!(warm["choices"][0]["routed_experts"].is_string());
    assert_eq!(bits(&warm), bits(&cold));
}

/// Every candidate needs a sequence of its own.
fn most_candidates() -> Vec<Vec<u32>> {
    (0..1024).map(|index| vec![40 + index / 32, 40 + index % 32, 97]).collect()
}

#[test]
fn an_adapter_scores_the_most_candidates() {
    let files = Broadcasts::new();
    let adapter = files.adapter("tuned", &TinyAdapter::on_every_module(1, 4));
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), &format!("--lora-modules tuned={}", adapter.display()));
    let context = byte_ids("abc");
    let candidates = most_candidates();
    let body = json!({"prompt": context, "candidates": candidates});
    let base = server.post(LIKELIHOODS, &body);
    let (tuned, rows, _) = measured(&server, &merged(&body, json!({"model": "tuned"})));
    assert_eq!(token_logprobs(&tuned), joined_scores(&server, Some("tuned"), &context, &candidates));
    assert_eq!(rows, context.len() + 32 + 1024);
    assert!(largest_gap(&token_logprobs(&tuned).concat(), &token_logprobs(&base).concat()) > 0.05);
    assert_eq!(tuned["model"], "tuned");
    assert_ne!(tuned["system_fingerprint"], base["system_fingerprint"]);
}

#[test]
fn a_candidate_that_merges_with_the_prompt_moves_the_start_of_every_candidate() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let pair = token_id(b" w");
    // A long prompt is tokenized with its candidates only from near its end.
    for start in ["abc".to_owned(), "abé".repeat(90)] {
        let prompt = format!("{start} ");
        let apart = scored_ids(&server, &json!({"prompt": prompt, "candidates": ["a", "b w"]}));
        assert_eq!(apart, (byte_ids(&prompt), vec![vec![97], vec![98, pair]]));
        let merging = scored_ids(&server, &json!({"prompt": prompt, "candidates": ["a", "wa", [119]]}));
        assert_eq!(merging, (byte_ids(&start), vec![vec![32, 97], vec![pair, 97], vec![32, 119]]));
    }
    let after_ids = scored_ids(&server, &json!({"prompt": [97, 32], "candidates": ["w"]}));
    assert_eq!(after_ids, (vec![97, 32], vec![vec![119]]));
}

#[test]
fn a_tokenizer_adds_its_first_token_and_its_space_only_before_the_prompt() {
    let server = Server::start(fixture("mistral"), "");
    let tokenize = |text: &str| ids(&server.post("/tokenize", &json!({"prompt": text}))["tokens"]);
    let (context, candidates) = scored_ids(&server, &json!({"prompt": "a cat", "candidates": ["s", " the"]}));
    for (candidate, whole) in candidates.iter().zip(["a cats", "a cat the"]) {
        assert_eq!([&context[..], &candidate[..]].concat(), tokenize(whole));
    }
    let (context, candidates) = scored_ids(&server, &json!({"prompt": tokenize("a cat"), "candidates": ["s"]}));
    let joined = [&context[..], &candidates[0][..]].concat();
    let text = server.post("/detokenize", &json!({"tokens": joined}))["prompt"].take();
    assert!(text.as_str().unwrap().ends_with("a cats"), "{text}");
}

#[test]
fn a_candidate_in_a_chat_is_the_whole_answer_after_any_reasoning() {
    let folder = TinyModel::random().save();
    let template = "{% for m in messages %}<|start|>{{ m.role }}:{{ m.content }}<|end|>{{ '\\n' }}{% endfor %}\
        {% if add_generation_prompt %}<|start|>assistant:{{ opening }}{% endif %}";
    std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    let server = Server::start(folder.path(), "");
    let question = json!({"role": "user", "content": "abc"});
    let context_with = |rest: &str| {
        let prompt = format!("<|start|>user:abc<|end|>\n<|start|>assistant:{rest}");
        ids(&server.post("/tokenize", &json!({"prompt": prompt}))["tokens"])
    };
    let chat = json!({"messages": [question], "candidates": ["a", "ab", "a<|end|>", [99], [100, END_ID]]});
    // The template's line break after the end of the turn is in none of them.
    let answers = ["a", "ab", "a<|end|>", "c", "d"].map(|text| [byte_ids(text), vec![END_ID]].concat()).to_vec();
    let openings = [
        ("", ""),
        ("<think>", "<think></think>"),
        ("<think>\n", "<think>\n\n</think>\n\n"),
        ("<think></think>", "<think></think>"),
    ];
    for (opening, closed) in openings {
        let body = merged(&chat, json!({"chat_template_kwargs": {"opening": opening}}));
        assert_eq!(scored_ids(&server, &body), (context_with(closed), answers.clone()), "{opening:?}");
    }
    let begun = json!({"messages": [question, {"role": "assistant", "content": "cb"}], "continue_final_message": true});
    assert_eq!(scored_ids(&server, &merged(&chat, begun)), (context_with("cb"), answers));
}

#[test]
fn a_continued_message_keeps_its_last_space_and_a_model_that_always_reasons_gets_an_empty_block() {
    let folder = TinyModel::random().save();
    let template = "{% for m in messages %}<|start|>{{ m.role }}:{{ m.content.split('</think>')[-1] | trim }}<|end|>\
        {% endfor %}{% if add_generation_prompt %}<|start|>assistant:{% endif %}";
    std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    let server = Server::start(folder.path(), "");
    let question = json!({"role": "user", "content": "abc"});
    let context_with = |rest: &str| {
        let prompt = format!("<|start|>user:abc<|end|><|start|>assistant:{rest}");
        ids(&server.post("/tokenize", &json!({"prompt": prompt}))["tokens"])
    };
    let chat = json!({"messages": [question], "candidates": ["a", "b"]});
    assert_eq!(scored_ids(&server, &chat).0, context_with("<think>\n\n</think>\n\n"));
    for begun in ["So: ", "So:\n", ""] {
        let messages = json!([question, {"role": "assistant", "content": begun}]);
        let body = merged(&chat, json!({"messages": messages, "continue_final_message": true}));
        assert_eq!(scored_ids(&server, &body).0, context_with(begun), "{begun:?}");
    }
}

#[test]
fn the_total_leaves_out_a_candidate_that_begins_with_another() {
    let model = TinyModel::random();
    let folder = model.save();
    let server = Server::start(folder.path(), "");
    let candidates = ["ab", "bc", "a"];
    let reply = server.post(LIKELIHOODS, &json!({"prompt": "abcab", "candidates": candidates}));
    let logprobs = candidates.map(|text| model.scores(&byte_ids(&format!("abcab{text}")))[4..].iter().sum::<f64>());
    let shares = log_softmax(&logprobs);
    assert_eq!(list(&reply["data"]).len(), candidates.len());
    for (index, entry) in list(&reply["data"]).iter().enumerate() {
        assert_eq!(entry["index"], index);
        assert!((entry["logprob"].as_f64().unwrap() - logprobs[index]).abs() < 2e-4);
        assert!((entry["probability"].as_f64().unwrap().ln() - shares[index]).abs() < 4e-4);
    }
    let [nested, other, outer] = logprobs.map(f64::exp);
    let total = reply["total_probability"].as_f64().unwrap();
    assert!((total / (other + outer) - 1.0).abs() < 2e-4, "{total}");
    assert!(nested / total > 2e-3, "counting the nested candidate would show");
}

#[test]
fn a_candidate_is_greedy_only_if_greedy_decoding_writes_every_one_of_its_tokens() {
    let server = Server::start(fixture("llama3"), "");
    let context = tokens(9);
    let greedy_after = |start: &[u32], count: usize| {
        let prompt = [&context[..], start].concat();
        let body = json!({
            "prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": true, "return_token_ids": true,
        });
        [start, &ids(&server.post(COMPLETIONS, &body)["choices"][0]["token_ids"])[..]].concat()
    };
    let greedy = greedy_after(&[], 3);
    let other_than = |id: u32| if id == 20 { 21 } else { 20 };
    let wrong_first = greedy_after(&[other_than(greedy[0])], 2);
    let wrong_last = vec![greedy[0], greedy[1], other_than(greedy[2])];
    let candidates = [wrong_first, greedy[..1].to_vec(), wrong_last, greedy.clone()];
    let reply = server.post(LIKELIHOODS, &json!({"prompt": context, "candidates": candidates}));
    let found = Vec::from_iter(list(&reply["data"]).iter().map(|entry| entry["is_greedy"].as_bool().unwrap()));
    assert_eq!(found, [false, true, false, true]);
}

#[test]
fn a_bad_request_is_refused_by_name_and_only_a_request_for_it_truncates() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "--max-model-len 64");
    let messages = json!([{"role": "user", "content": "a"}]);
    let chat = |fields: Value| merged(&json!({"prompt": null, "messages": messages}), fields);
    let too_many = [most_candidates(), vec![vec![5]]].concat();
    let thinking = json!({"chat_template_kwargs": {"enable_thinking": true}});
    let cases = [
        (json!({"candidates": null}), "candidates", "is required"),
        (chat(json!({"reasoning_effort": "low"})), "reasoning_effort", "must be none"),
        (json!({"candidates": []}), "candidates", "at least 1"),
        (json!({"candidates": too_many}), "candidates", "at most 1024"),
        (json!({"candidates": ["a", ""]}), "candidates[1]", "must not be empty"),
        (json!({"candidates": ["a", []]}), "candidates[1]", "at least 1"),
        (json!({"candidates": ["a", "b", "a"]}), "candidates[2]", "the same tokens as `candidates[0]`"),
        (json!({"candidates": ["b", "a", [97]]}), "candidates[2]", "the same tokens as `candidates[1]`"),
        (json!({"prompt": "x", "candidates": ["S"]}), "candidates[0]", "merges with the prompt's first token"),
        (json!({"prompt": null}), "prompt", "is required"),
        (json!({"prompt": ""}), "prompt", "at least 1 token"),
        (json!({"prompt": tokens(62)}), "prompt", "maximum context length is 64"),
        (json!({"prompt": "ab".repeat(40)}), "prompt", "maximum context length is 64"),
        (chat(json!({"candidates": [tokens(60)]})), "messages", "maximum context length is 64"),
        (json!({"messages": messages}), "prompt", "beside `messages`"),
        (json!({"truncate_prompt_tokens": 2, "truncation_side": "right"}), "truncation_side", "must be left"),
        (json!({"truncate_prompt_tokens": -1, "candidates": [tokens(64)]}), "truncate_prompt_tokens", "leaves none"),
        (json!({"temperature": 0.5}), "temperature", "`temperature`"),
        (json!({"stream": true}), "stream", "`stream`"),
        (chat(json!({"add_generation_prompt": false})), "add_generation_prompt", "can't be false"),
        (chat(thinking), "chat_template_kwargs.enable_thinking", "must be false"),
    ];
    let plain = json!({"prompt": "abc", "candidates": ["a", "bca"]});
    for (fields, param, cause) in cases {
        let (status, reply) = server.try_post(LIKELIHOODS, &merged(&plain, fields));
        let error = &reply["error"];
        assert!(status == 400 && error["param"] == param, "{param} {cause}: {reply}");
        assert!(error["message"].as_str().unwrap().contains(cause), "{cause}: {reply}");
        assert_eq!(error["code"] == "context_length_exceeded", cause.starts_with("maximum context"), "{reply}");
    }

    // The longest candidate has three tokens, so 61 are left for the prompt.
    for (length, truncation, kept) in [(61, None, 61), (100, Some(-1), 61), (100, Some(10), 10), (5, Some(10), 5)] {
        let prompt = tokens(length);
        let body = merged(&plain, json!({"prompt": prompt, "truncate_prompt_tokens": truncation}));
        assert_eq!(scored_ids(&server, &body).0, prompt[length - kept..], "{length} {truncation:?}");
    }
}

#[test]
fn a_tenant_pays_once_for_each_shared_token() {
    let folder = TinyModel::random().save();
    let file = folder.path().join("tenants.toml");
    std::fs::write(&file, "[[tenant]]\nname = 'one'\nkeys = ['key']\ntokens_per_minute = 1\n").unwrap();
    let mut server = Server::start(folder.path(), &format!("--tenants {}", file.display()));
    server.key = Some("key");
    let body = json!({"prompt": tokens(20), "candidates": ["ab", "ba", "cab", "cba"]});
    let usage = server.post(LIKELIHOODS, &body)["usage"].take();
    // The rows are those of the prompt, and of "a", "b", "c", "ca" and "cb".
    assert_eq!([&usage["prompt_tokens"], &usage["completion_tokens"], &usage["total_tokens"]], [25, 0, 25]);
    assert_eq!(server.metric("vllm:prompt_tokens_total", &[]), 25.0);
    assert_eq!(server.metric("vllm:prefix_cache_hits_total", &[]), 0.0);
    assert_eq!(server.metric("verirow_tenant_tokens_total", &["kind=\"prompt"]), 25.0);

    // At one token a minute, the wait tells how many tokens were charged. The joined ids would be 90.
    let refused = read_to_end(server.send_without_reading(LIKELIHOODS, &body));
    let seconds: u32 = refused.lines().find_map(|line| line.strip_prefix("retry-after: ")).unwrap().parse().unwrap();
    assert!(refused.starts_with("HTTP/1.1 429") && (20..=25).contains(&(seconds / 60)), "{refused}");
}

#[test]
fn a_weight_update_between_candidates_runs_them_again_and_an_abort_is_an_error() {
    let broadcasts = Broadcasts::new();
    let folder = TinyModel::at_step(0).save();
    let server =
        Server::start(folder.path(), &format!("{} --max-model-len 512 --max-batch-tokens 1", broadcasts.flag()));
    let context = byte_ids("abc");
    let candidates = most_candidates();
    let body = json!({"prompt": context, "candidates": candidates, "request_id": "judge"});
    let later = TinyModel::at_step(1);
    let later_folder = broadcasts.weights("step_1", &later);
    let reply = wait_for("a pause between two candidates", || {
        let before = server.metric(FINISHED, &[]);
        std::thread::scope(|scope| {
            let request = scope.spawn(|| server.post(LIKELIHOODS, &body));
            server.wait_until(FINISHED, &[], |now| now > before);
            server.order("/pause?mode=keep");
            let is_between = server.metric(FINISHED, &[]) < before + 1000.0;
            if is_between {
                server.update(&later_folder);
            }
            server.order("/resume");
            let reply = request.join().unwrap();
            is_between.then_some(reply)
        })
    });
    let afterwards = server.post(LIKELIHOODS, &body);
    for field in ["data", "total_probability", "system_fingerprint"] {
        assert_eq!(reply[field], afterwards[field], "{field}");
    }
    // The last candidate runs first, so the old weights had scored it.
    let joined = [&context[..], &candidates[1023][..]].concat();
    let served = &token_logprobs(&reply)[1023];
    assert!(largest_gap(served, &later.scores(&joined)[2..]) < 1e-4);
    assert!(largest_gap(served, &TinyModel::at_step(0).scores(&joined)[2..]) > 1e-3);

    server.order("/pause?mode=keep");
    std::thread::scope(|scope| {
        let request = scope.spawn(|| server.try_post(LIKELIHOODS, &body));
        server.wait_for_metric("vllm:num_requests_waiting", &[], 1024.0);
        assert_eq!(server.post("/abort_requests", &json!({"request_ids": ["judge"]}))["aborted"], 1);
        let (status, reply) = request.join().unwrap();
        assert!(status == 409 && reply["error"]["code"] == "aborted", "{reply}");
    });
}

#[test]
fn an_audit_passes_true_scores_and_names_an_edited_one() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let text = json!({"prompt": "abcab ".repeat(4), "candidates": ["wa", "ab", [99, 98]], "return_token_ids": true});
    let chat = json!({"messages": [{"role": "user", "content": "abc"}], "candidates": ["a", "ab"]});
    // The second record comes from a warm cache, so its usage differs from the audit's.
    let mut records = Vec::from([text.clone(), text, chat].map(|body| record(&server, LIKELIHOODS, body)));
    let nudged = |pointer: &str| {
        let value = records[0].pointer(pointer).unwrap().as_f64().unwrap();
        json!(f64::from((value as f32).next_down()))
    };
    let edits = [
        ("/reply/data/1/token_logprobs/2", nudged("/reply/data/1/token_logprobs/2"), "`data[1].token_logprobs[2]`"),
        ("/reply/data/2/probability", nudged("/reply/data/2/probability"), "`data[2].probability`"),
        ("/reply/total_probability", nudged("/reply/total_probability"), "`total_probability`"),
        ("/request/candidates/0", json!("wb"), "`data[0]."),
    ];
    for (pointer, value, _) in &edits {
        let mut edited = records[0].clone();
        *edited.pointer_mut(pointer).unwrap() = value.clone();
        records.push(edited);
    }
    let (status, printed) = audit(folder.path(), "", &records);
    assert!(status == 1 && printed.contains("Replies that hold: 3 (") && printed.contains("Failed: 4."), "{printed}");
    for (line, (_, _, cause)) in printed.lines().zip(edits) {
        assert!(line.contains(cause), "{cause}: {printed}");
    }
}
