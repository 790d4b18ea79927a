//! What a trainer asks of a teacher: entropies, and the logprobs of each prompt position's own ids.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use verirow::rollout::{Selection, decode};

use crate::audit::{audit, record};
use crate::cuda::{EXACT, NATS};
use crate::support::*;

const HEAD_ROWS: &str = "verirow_prompt_head_rows_total";

fn entropy_of(logprobs: impl IntoIterator<Item = f64>) -> f64 {
    logprobs.into_iter().map(|logprob| -logprob * logprob.exp()).sum()
}

/// Returns the f64 entropy of the row before each token but the first.
fn raw_entropies(model: &TinyModel, tokens: &[u32]) -> Vec<f64> {
    let rows = model.logits(&tokens[..tokens.len() - 1]);
    rows.iter().map(|row| entropy_of(log_softmax(&row[..VOCABULARY]))).collect()
}

/// Returns every `entropy` in a reply, in the order in which they are written.
fn entropies_in(value: &Value) -> Vec<f64> {
    match value {
        Value::Array(items) => items.iter().flat_map(entropies_in).collect(),
        Value::Object(members) => {
            let own = members.get("entropy").map(|entropy| entropy.as_f64().unwrap());
            own.into_iter().chain(members.values().flat_map(entropies_in)).collect()
        }
        _ => Vec::new(),
    }
}

/// Raw entropies are held to the f64 forward pass, and processed ones to the whole row of processed logprobs.
fn check_entropies(device: &str, nats: f64) {
    let model = TinyModel::random();
    let folder = model.save();
    let server = Server::start(folder.path(), &format!("{device} --draft-tokens 3"));
    let prompt = byte_ids(&"abcbbacab".repeat(2));
    let base = json!({
        "prompt": prompt, "max_tokens": 14, "seed": 1, "ignore_eos": true, "logprobs": 0, "echo": true,
        "return_entropy": true,
    });
    let options = [
        json!({"temperature": 1.7}),
        json!({"temperature": 0.1}),
        json!({"temperature": 2, "top_k": 2}),
        json!({"temperature": 1.5, "top_p": 0.6}),
        json!({"min_p": 0.5}),
        json!({"allowed_token_ids": [97, 98, 5], "frequency_penalty": 0.5}),
        json!({"temperature": 0, "logit_bias": {"97": 3}}),
    ];
    for options in options {
        let request = merged(&base, options.clone());
        let logprobs_with =
            |fields: Value| server.post(COMPLETIONS, &merged(&request, fields))["choices"][0]["logprobs"].take();
        let raw = logprobs_with(json!({"logprobs_mode": "raw"}));
        assert!(raw["entropies"][0].is_null());
        let served = floats(&json!(list(&raw["entropies"])[1..]));
        let wanted = raw_entropies(&model, &ids(&raw["token_ids"]));
        assert!(largest_gap(&served, &wanted) < nats, "{options}");
        assert!(largest_gap(&served[1..], &wanted[..wanted.len() - 1]) > 10.0 * nats, "a shift by one would show");

        let processed = logprobs_with(json!({"logprobs_mode": "processed"}));
        let (of_prompt, of_reply) = list(&processed["entropies"]).split_at(prompt.len());
        assert_eq!(of_prompt, &list(&raw["entropies"])[..prompt.len()], "a prompt's entropies are always raw");
        let of_reply = floats(&json!(of_reply));
        let whole = logprobs_with(json!({"logprobs_mode": "processed", "logprobs": -1, "echo": false}));
        let of_row = |row: &Value| entropy_of(row.as_object().unwrap().values().map(|value| value.as_f64().unwrap()));
        let of_rows = Vec::from_iter(list(&whole["top_logprobs"]).iter().map(of_row));
        assert!(largest_gap(&of_reply, &of_rows) < 2e-5, "{options}");
        assert_eq!(floats(&whole["entropies"]), of_reply, "the number of alternatives changes no bit");
        assert!(largest_gap(&of_reply, &served[prompt.len() - 1..]) > 0.01, "{options}: a raw entropy would show");
    }
    for outcome in ["accepted", "rejected"] {
        assert!(server.metric("verirow_draft_tokens_total", &[outcome]) > 0.0, "{outcome}");
    }
}

#[test]
fn an_entropy_is_that_of_its_tokens_own_row_in_the_requested_mode() {
    check_entropies("", 1e-4);
}

#[test]
fn cuda_gives_entropies_too() {
    check_entropies(EXACT, NATS);
}

#[test]
fn every_route_gives_the_same_entropies_and_only_when_asked() {
    let model = TinyModel::random();
    let folder = model.save();
    let server = Server::start(folder.path(), "");
    let messages = json!([{"role": "user", "content": "abcab"}]);
    let prompt = ids(&server.post("/tokenize", &json!({"messages": messages}))["tokens"]);
    let options = json!({"temperature": 0, "return_entropy": true, "logprobs_mode": "raw"});
    let completion = merged(&options, json!({"prompt": prompt, "max_tokens": 8, "logprobs": 1}));
    let choice = server.post(COMPLETIONS, &completion)["choices"][0].take();
    let wanted = floats(&choice["logprobs"]["entropies"]);
    let tokens = [prompt.clone(), ids(&choice["logprobs"]["token_ids"])].concat();
    assert!(wanted.len() == 8 && largest_gap(&wanted, &raw_entropies(&model, &tokens)[prompt.len() - 1..]) < 1e-4);
    assert_chunks_join(&server.stream(COMPLETIONS, &completion), &choice);

    let chat = merged(&options, json!({"messages": messages, "max_tokens": 8, "logprobs": true, "top_logprobs": 2}));
    let rollout = |fields: Value| {
        let params = merged(&merged(&options, json!({"max_tokens": 8, "logprobs": 2})), fields);
        json!({"token_ids": prompt, "sampling_params": params})
    };
    let requests = [
        (CHAT, chat.clone()),
        (CHAT_BATCH, merged(&chat, json!({"messages": [messages]}))),
        (MESSAGES, chat.clone()),
        (RESPONSES, merged(&options, json!({"input": "abcab", "max_output_tokens": 8, "top_logprobs": 2}))),
        (GENERATE, rollout(json!({}))),
    ];
    for (route, body) in &requests {
        assert_eq!(entropies_in(&server.post(route, body)), wanted, "{route}");
    }
    assert_eq!(entropies_in(&Value::from(server.stream(CHAT, &chat))), wanted);
    assert_eq!(entropies_in(&Value::from(server.stream(GENERATE, &rollout(json!({}))))), wanted);
    let compact = server.post(GENERATE, &rollout(json!({"extra_args": {"prl_compact_logprobs": true}})));
    assert_eq!(floats(&compact["choices"][0]["compact_logprobs"]["entropies"]), wanted);
    assert_eq!(decode(&compact["choices"][0], Selection::Sampled).unwrap().len(), 8);

    // A sampling mask changes no entropy, unless the request is greedy and its support is therefore one token.
    let sampled = json!({"logprobs_mode": "processed", "temperature": 1.5, "top_k": 3, "seed": 1});
    let masked = merged(&sampled, json!({"extra_args": {"prl_replay": true}}));
    let greedy = merged(&masked, json!({"temperature": 0}));
    let [sampled, masked, greedy] =
        [sampled, masked, greedy].map(|fields| entropies_in(&server.post(GENERATE, &rollout(fields))));
    assert!(sampled == masked && sampled.iter().any(|&entropy| entropy > 0.01), "{sampled:?} and {masked:?}");
    assert_eq!(greedy, [0.0; 8]);

    for (route, body) in [(CHAT, &chat), (COMPLETIONS, &completion)] {
        let unasked = server.post(route, &merged(body, json!({"return_entropy": false})));
        assert!(!unasked.to_string().contains("entrop"), "{unasked}");
    }
    let (status, reply) = server.try_post(COMPLETIONS, &json!({"prompt": "a", "return_entropy": true}));
    assert!(status == 400 && reply["error"]["param"] == "return_entropy", "{reply}");
}

#[test]
fn cached_prompt_logprobs_gain_their_entropies_and_show_them_only_when_asked() {
    let model = TinyModel::random();
    let folder = model.save();
    let server = Server::start(folder.path(), "");
    // Every scored row of these 33 tokens lies in a full page.
    let prompt = byte_ids(&"abcbbacabcc".repeat(3));
    let score = |with_entropy: bool| {
        let before = server.metric(HEAD_ROWS, &[]);
        let body = json!({"prompt": prompt, "max_tokens": 0, "prompt_logprobs": 2, "return_entropy": with_entropy});
        let maps = server.post(COMPLETIONS, &body)["choices"][0]["prompt_logprobs"].take();
        (maps, server.metric(HEAD_ROWS, &[]) - before)
    };
    let (plain, _) = score(false);
    let (first, head_rows) = score(true);
    assert_eq!(head_rows, 32.0);
    assert!(entropies_in(&plain).is_empty());
    assert!(largest_gap(&entropies_in(&first), &raw_entropies(&model, &prompt)) < 1e-4);
    for (position, token) in prompt.iter().enumerate().skip(1) {
        assert!(first[position][token.to_string()]["entropy"].is_number(), "the prompt's own token has it");
    }
    assert_eq!(score(true), (first, 0.0));
    assert_eq!(score(false), (plain, 0.0));
}

/// Reads base64 of a `.npy` file, which must hold float32 values of this shape.
fn read_npy(encoded: &Value, rows: usize, width: usize) -> Vec<Vec<f64>> {
    let file = STANDARD.decode(encoded.as_str().unwrap()).unwrap();
    let array = npyz::NpyFile::new(&file[..]).unwrap();
    assert_eq!(array.shape(), [rows as u64, width as u64]);
    assert!(matches!(array.order(), npyz::Order::C));
    let values = Vec::from_iter(array.into_vec::<f32>().unwrap().into_iter().map(f64::from));
    values.chunks(width).map(<[f64]>::to_vec).collect()
}

#[test]
fn each_position_from_the_start_on_scores_its_own_ids() {
    check_chosen_ids("");
}

#[test]
fn cuda_scores_each_positions_own_ids_too() {
    check_chosen_ids(EXACT);
}

fn check_chosen_ids(device: &str) {
    const START: usize = 21;
    const WIDTH: usize = 5;
    let model = TinyModel::random();
    let folder = model.save();
    let server = Server::start(folder.path(), &format!("{device} --max-batch-tokens 7"));
    let messages = json!([{"role": "user", "content": "abcbbacabccabacbbcab"}]);
    let prompt = ids(&server.post("/tokenize", &json!({"messages": messages}))["tokens"]);
    let positions = START..prompt.len() - 1;
    // The rows have every width from none to the widest, with padding and a repeated id inside.
    let ids_at = |position: usize| {
        let own = [i64::from(prompt[position + 1]), -1, position as i64, 97, 97];
        own[..position % (WIDTH + 1)].to_vec()
    };
    let rows = Vec::from_iter(positions.clone().map(ids_at));
    let options = json!({"max_tokens": 0, "prompt_logprob_start": START, "prompt_logprob_token_ids": rows});
    let rollout = json!({"token_ids": prompt, "sampling_params": options});
    let encoded = server.post(GENERATE, &rollout)["prompt_token_id_logprobs"].take();
    assert_eq!(server.metric(HEAD_ROWS, &[]), rows.len() as f64, "no row before the start goes through the head");

    let logits = model.logits(&prompt);
    let scores = server.scores(None, &prompt);
    for (position, values) in positions.zip(read_npy(&encoded, rows.len(), WIDTH)) {
        let wanted = log_softmax(&logits[position][..VOCABULARY]);
        let own_ids = ids_at(position);
        for (column, &value) in values.iter().enumerate() {
            match own_ids.get(column).and_then(|&id| usize::try_from(id).ok()) {
                Some(id) => assert!((value - wanted[id]).abs() < 1e-4, "position {position}, column {column}"),
                None => assert_eq!(value, f64::NEG_INFINITY, "position {position}, column {column}"),
            }
        }
        assert!(own_ids.is_empty() || values[0] == scores[position], "position {position}");
    }

    // The cache now has every position's logprobs, which know nothing of these ids.
    let beside = json!({"prompt_logprobs": 1, "logprob_token_ids": [3], "return_entropy": true, "max_tokens": 2});
    let beside = merged(&options, beside);
    let completion = merged(&beside, json!({"prompt": prompt, "echo": true, "logprobs": 0}));
    let records = [
        record(&server, GENERATE, rollout),
        record(&server, CHAT, merged(&beside, json!({"messages": messages}))),
        record(&server, COMPLETIONS, completion),
    ];
    let choice = &records[2]["reply"]["choices"][0];
    for holder in [&records[0]["reply"], &records[1]["reply"], choice] {
        assert_eq!(holder["prompt_token_id_logprobs"], encoded);
    }
    assert_eq!(records[1]["reply"]["prompt_logprobs"], choice["prompt_logprobs"]);
    assert_eq!(list(&choice["prompt_logprobs"]).len(), prompt.len());
    for (position, map) in list(&choice["prompt_logprobs"]).iter().enumerate() {
        let wanted = json!((position > START).then(|| scores[position - 1]));
        assert_eq!(map[prompt[position].to_string()]["logprob"], wanted, "position {position}");
        assert_eq!(choice["logprobs"]["token_logprobs"][position], wanted, "position {position}");
        assert_eq!(map["3"].is_object(), position > START, "position {position}");
    }
    let (status, printed) = audit(folder.path(), device, &records);
    assert!(status == 0 && printed.starts_with("Replies that hold: 3 ("), "{printed}");
}

#[test]
fn ids_that_do_not_fit_the_prompt_are_refused_by_name() {
    const IDS: &str = "prompt_logprob_token_ids";
    const START: &str = "prompt_logprob_start";
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "--max-logprobs 2");
    let options = json!({"max_tokens": 0, START: 1, IDS: [[7, 2], [8, 2]]});
    let rollout = |fields: Value| json!({"token_ids": [5, 6, 7, 8], "sampling_params": merged(&options, fields)});
    server.post(GENERATE, &rollout(json!({})));
    let cases = [
        (rollout(json!({IDS: [[7]]})), IDS, "must have 2 rows"),
        (rollout(json!({IDS: [[6], [7], [8]]})), IDS, "must have 2 rows"),
        (rollout(json!({IDS: [[7], [8, VOCABULARY]]})), "prompt_logprob_token_ids[1][1]", "-1"),
        (rollout(json!({IDS: [[-2], [8]]})), "prompt_logprob_token_ids[0][0]", "-1"),
        (rollout(json!({IDS: [[7], [1, 2, 3]]})), "prompt_logprob_token_ids[1]", "--max-logprobs"),
        (merged(&rollout(json!({})), json!({"stream": true})), IDS, "can't be streamed"),
        (rollout(json!({START: 3, IDS: []})), START, "nothing to score"),
        (rollout(json!({START: 9, IDS: null, "prompt_logprobs": 1})), START, "nothing to score"),
        (rollout(json!({IDS: null})), START, "needs `prompt_logprobs`"),
    ];
    for (body, param, cause) in cases {
        let (status, reply) = server.try_post(GENERATE, &body);
        assert!(status == 400 && reply["error"]["param"] == format!("sampling_params.{param}"), "{body}: {reply}");
        assert!(reply["error"]["message"].as_str().unwrap().contains(cause), "{body}: {reply}");
    }
    let (status, reply) = server.try_post(COMPLETIONS, &merged(&options, json!({"prompt": ["abca", "abcb"]})));
    assert!(status == 400 && reply["error"]["param"] == IDS, "{reply}");
}
