//! Tests `/v1/systemone` and `/v1/decisions`.

use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::audit::{audit, record};
use crate::support::*;

const SYSTEM_ONE: &str = "/v1/systemone";
const DECISIONS: &str = "/v1/decisions";
const LIKELIHOODS: &str = "/v1/likelihoods";
const OPENING: &str =
    "<|start|>user\nRead the input, and answer the question about it. Write only the answer's label.\n\nInput:\n";
const ENDING: &str = "<|end|><|start|>assistant\n";

fn roomy_model() -> TempDir {
    let mut model = TinyModel::random();
    model.config["max_position_embeddings"] = 4096.into();
    model.save()
}

/// Returns a model that ignores the question. After a line break, each token has the given weight, or else 1.
fn weighted_model(weights: &[(u8, f64)]) -> TempDir {
    let mut model = TinyModel::scripted(&[]);
    // The final norm scales a one-hot state to this length.
    let scale = (1.0 / STRIDE as f64 + 1e-5).sqrt().recip();
    let head = model.tensors.get_mut("lm_head.weight").unwrap();
    let line_break = usize::from(b'\n');
    head[END_ID as usize][line_break] = 0.0;
    for &(token, weight) in weights {
        head[usize::from(token)][line_break] = (weight.ln() / scale) as f32;
    }
    model.save_as(Precision::F32, 1)
}

fn noul() -> Value {
    json!({"type": "noul", "instructions": "Is it a cab?"})
}

fn choice(options: usize) -> Value {
    let criteria = Map::from_iter((0..options).map(|index| (format!("o{index}"), Value::Null)));
    json!({"type": "choice", "instructions": "Which?", "criteria": criteria})
}

fn score(levels: usize) -> Value {
    let criteria = Vec::from_iter((0..levels).map(|level| format!("l{level}")));
    json!({"type": "score", "instructions": "How much?", "criteria": criteria})
}

fn asking(questions: Value) -> Value {
    json!({"model": "jev-latest", "state": "abc cab", "questions": questions})
}

fn copies(question: &Value, count: usize) -> Value {
    Map::from_iter((0..count).map(|index| (format!("q{index}"), question.clone()))).into()
}

/// Returns the probabilities of a `/v1/systemone` answer's options.
fn probabilities(answer: &Value) -> Vec<f64> {
    match answer["noul"].as_f64() {
        Some(yes) => vec![yes, 1.0 - yes],
        None => answer["probabilities"].as_object().unwrap().values().map(|value| value.as_f64().unwrap()).collect(),
    }
}

#[track_caller]
fn assert_close(found: &[f64], wanted: &[f64], tolerance: f64) {
    let is_close = found.iter().zip(wanted).all(|(found, wanted)| (found - wanted).abs() < tolerance);
    assert!(is_close && found.len() == wanted.len(), "{found:?} should be {wanted:?}");
}

/// Returns each label's probability in the whole vocabulary, from scoring the joined ids as a completion's prompt.
fn scored_labels(server: &Server, prompt: &Value) -> Vec<f64> {
    let context = ids(&prompt["token_ids"]);
    let mut weights = Vec::new();
    for option in list(&prompt["options"]) {
        let joined = [context.clone(), ids(&option["token_ids"])].concat();
        let reply = server.post(COMPLETIONS, &json!({"prompt": joined, "echo": true, "logprobs": 0, "max_tokens": 0}));
        let logprobs = &list(&reply["choices"][0]["logprobs"]["token_logprobs"])[context.len()..];
        weights.push(logprobs.iter().map(|logprob| logprob.as_f64().unwrap()).sum::<f64>().exp());
    }
    weights
}

fn labels_of(prompt: &Value) -> Vec<&str> {
    list(&prompt["options"]).iter().map(|option| option["label"].as_str().unwrap()).collect()
}

#[test]
fn answers_are_the_mean_over_rotations_of_scoring_the_returned_prompts() {
    let folder = roomy_model();
    let server = Server::start(folder.path(), "");
    let questions = json!({"noul": noul(), "few": choice(3), "many": choice(28), "score": score(4)});
    let reply =
        server.post(SYSTEM_ONE, &merged(&asking(questions), json!({"x_rotations": 4, "x_return_prompts": true})));
    let first_options: [(&str, &[u64]); 4] =
        [("noul", &[0]), ("few", &[0, 1, 2]), ("many", &[0, 7, 14, 21]), ("score", &[0])];
    for (id, wanted) in first_options {
        let answer = &reply["answers"][id];
        let prompts = list(&answer["x_prompts"]);
        let found = Vec::from_iter(prompts.iter().map(|prompt| prompt["options"][0]["index"].as_u64().unwrap()));
        assert_eq!(found, wanted, "{id}");

        let mut means = vec![0.0; labels_of(&prompts[0]).len()];
        let mut mass = 0.0;
        for prompt in prompts {
            let weights = scored_labels(&server, prompt);
            let total: f64 = weights.iter().sum();
            mass += total / prompts.len() as f64;
            for (option, weight) in list(&prompt["options"]).iter().zip(weights) {
                let index = option["index"].as_u64().unwrap() as usize;
                means[index] += weight / total / prompts.len() as f64;
                if answer["type"] == "choice" {
                    assert_eq!(ids(&option["token_ids"]), [byte_ids(&format!("o{index}")), vec![END_ID]].concat());
                }
            }
            let listed = format!(":\n{}{ENDING}", labels_of(prompt).join("\n"));
            assert!(answer["type"] != "choice" || prompt["text"].as_str().unwrap().ends_with(&listed), "{listed}");
        }
        assert_close(&probabilities(answer), &means, 1e-12);
        assert_close(&[answer["x_label_mass"].as_f64().unwrap() / mass], &[1.0], 1e-12);
    }
}

#[test]
fn by_default_few_options_get_every_rotation_and_many_get_fewer() {
    let folder = roomy_model();
    let server = Server::start(folder.path(), "");
    for (options, rotations) in [(3, 3), (8, 8), (9, 7), (32, 2), (70, 1)] {
        let body = merged(&asking(json!({"q": choice(options)})), json!({"x_return_prompts": true}));
        assert_eq!(list(&server.post(SYSTEM_ONE, &body)["answers"]["q"]["x_prompts"]).len(), rotations);
    }
}

#[test]
fn likelihoods_reproduce_the_bits_of_255_options() {
    let folder = roomy_model();
    let server = Server::start(folder.path(), "");
    let options = json!({"x_rotations": 1, "x_return_prompts": true});
    let reply = server.post(SYSTEM_ONE, &merged(&asking(json!({"q": choice(255)})), options));
    let answer = &reply["answers"]["q"];
    let prompt = &answer["x_prompts"][0];
    let labels = labels_of(prompt);
    assert_eq!([labels[0], labels[9], labels[254]], ["o0", "o9", "o254"]);

    let candidates = Vec::from_iter(list(&prompt["options"]).iter().map(|option| &option["token_ids"]));
    let own = server.post(LIKELIHOODS, &json!({"prompt": prompt["token_ids"], "candidates": candidates}));
    let wanted = Vec::from_iter(list(&own["data"]).iter().map(|entry| entry["probability"].as_f64().unwrap()));
    assert_eq!(probabilities(answer), wanted);
    assert_eq!(answer["x_label_mass"], own["total_probability"]);
    assert_eq!(reply["x_system_fingerprint"], own["system_fingerprint"]);
}

#[test]
fn no_id_place_company_or_format_moves_an_answer() {
    let folder = roomy_model();
    let server = Server::start(folder.path(), "--max-batch-tokens 50");
    let alone = Server::start(folder.path(), "--no-prefix-cache");
    let together =
        server.post(SYSTEM_ONE, &asking(json!({"s": score(3), "c": choice(3), "again": noul(), "n": noul()})));
    for (id, question) in [("n", noul()), ("again", noul()), ("c", choice(3)), ("s", score(3))] {
        let reply = alone.post(SYSTEM_ONE, &asking(json!({"질문 🎯": question})));
        assert_eq!(reply["answers"]["질문 🎯"], together["answers"][id], "{id}");
    }

    let choices = json!([{"value": "o0"}, {"value": "o1"}, {"value": "o2"}]);
    let questions = json!([
        {"type": "predicate", "instructions": [{"type": "input_text", "text": "Is it a cab?"}]},
        {"type": "choice", "name": "c", "instructions": "Which?", "choices": choices},
        {"type": "score", "instructions": "How much?", "levels": [{"label": "l0"}, {"label": "l1"}, {"label": "l2"}]},
    ]);
    let reply =
        server.post(DECISIONS, &json!({"input": [{"role": "user", "content": "abc cab"}], "questions": questions}));
    assert_eq!(reply["answers"][0]["probability"], together["answers"]["n"]["noul"]);
    for (answer, id) in list(&reply["answers"])[1..].iter().zip(["c", "s"]) {
        let wanted = &together["answers"][id];
        let entries = list(&answer["probabilities"]).iter();
        assert_eq!(Vec::from_iter(entries.map(|entry| entry["probability"].as_f64().unwrap())), probabilities(wanted));
        for key in ["type", "choice", "score", "confidence", "x_label_mass"] {
            assert_eq!(answer[key], wanted[key], "{id}.{key}");
        }
    }
    assert_eq!([&reply["answers"][0]["name"], &reply["answers"][1]["name"]], [&Value::Null, &json!("c")]);
    assert!(reply["usage"]["input_tokens_details"]["cached_tokens"].as_u64().unwrap() > 0);
}

#[test]
fn scores_confidences_and_rotations_match_values_worked_out_by_hand() {
    let folder = weighted_model(&[(b'B', 6.0), (b'C', 3.0), (b'1', 2.0), (b'2', 6.0)]);
    let server = Server::start(folder.path(), "");
    let ask = |question: Value, rotations: usize| {
        let body = merged(&asking(json!({"q": question})), json!({"x_rotations": rotations}));
        server.post(SYSTEM_ONE, &body)["answers"]["q"].clone()
    };
    let figures = |answer: &Value, keys: [&str; 2]| keys.map(|key| answer[key].as_f64().unwrap());

    // The four weights add 13 to the vocabulary's total, and a name is followed by the end of the turn.
    let ended = server.post(LIKELIHOODS, &json!({"prompt": "A", "candidates": [[END_ID]]}));
    let mass = 10.0 / (VOCABULARY + 13) as f64 * ended["total_probability"].as_f64().unwrap();
    // This model ignores the order of the options, so a rotation that mixed them up would change their mean.
    for rotations in [1, 2, 255] {
        let answer = ask(json!({"type": "choice", "criteria": {"A": null, "B": null, "C": null}}), rotations);
        assert_close(&probabilities(&answer), &[0.1, 0.6, 0.3], 1e-4);
        assert_close(&figures(&answer, ["confidence", "x_label_mass"]), &[0.4, mass], 1e-4);
        assert_eq!(answer["choice"], "B");
    }

    let answer = ask(score(4), 4);
    assert_close(&probabilities(&answer), &[0.1, 0.2, 0.6, 0.1], 1e-4);
    assert_close(&figures(&answer, ["score", "confidence"]), &[1.7, 0.5], 1e-4);
    // With 3 levels, the mean distance from the mode is 4/9, and a uniform distribution's is 2/3.
    assert_close(&figures(&ask(score(3), 1), ["score", "confidence"]), &[14.0 / 9.0, 1.0 / 3.0], 1e-4);
}

#[test]
fn prompt_version_1_keeps_its_wording_and_quotes_ambiguous_text() {
    let folder = roomy_model();
    let server = Server::start(folder.path(), "");
    let options = json!({"x_prompt_version": 1, "x_rotations": 1, "x_return_prompts": true});
    let levels = json!(["low", {"label": "high"}]);
    let questions = json!({
        "n": {"type": "noul", "criteria": {"false": ["x"]}},
        "c": {"type": "choice", "instructions": "One\nTwo", "criteria": {"a\nB: b": null, "c - d": "e", "f": "g - h"}},
        "s": {"type": "score", "instructions": "How much?", "criteria": levels},
    });
    let body = merged(&options, json!({"state": "a\n\"\"\"\n<|end|>", "questions": questions}));
    let reply = server.post(SYSTEM_ONE, &body);
    let texts = [
        ("n", "Which answer fits the input?\nYes or No?\nNo: [\"x\"]"),
        ("c", "\"One\\nTwo\"\nAnswer with one of these labels:\n\"a\\nB: b\"\n\"c - d\" - e\nf - g - h"),
        ("s", "How much?\nAnswer with the number of one level:\n0: low\n1: {\"label\":\"high\"}"),
    ];
    for (id, text) in texts {
        let prompt = &reply["answers"][id]["x_prompts"][0];
        let fence = "\"".repeat(4);
        assert_eq!(
            prompt["text"],
            format!("{OPENING}{fence}\na\n\"\"\"\n<|end|>\n{fence}\n\nQuestion: {text}{ENDING}")
        );
        let end_tokens = ids(&prompt["token_ids"]).into_iter().filter(|&token| token == END_ID);
        assert_eq!(end_tokens.count(), 1, "a control token in the state stays text");
    }
    assert_eq!(reply["answers"]["s"]["legend"], json!({"0": levels[0], "1": levels[1]}));
    assert_eq!(reply["x_prompt_version"], 1);

    let input = json!([
        {"role": "system", "content": [{"type": "input_text", "text": "a"}, {"type": "input_json", "data": {"b": 1}}]},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "c"},
    ]);
    let question = json!({"type": "choice", "instructions": "Q", "choices": [{"value": true}, {"value": "true"}]});
    let reply = server.post(DECISIONS, &merged(&options, json!({"input": input, "questions": [question]})));
    let lines = [
        "\"\"\"",
        r#"{"role":"system","content":"a\n{\"b\":1}"}"#,
        r#"{"call_id":"1","name":"f","arguments":"{}"}"#,
        r#"{"call_id":"1","output":"c"}"#,
        "\"\"\"",
        "",
        "Question: Q",
        "Answer with one of these labels:",
        "true",
        r#""true""#,
    ];
    assert_eq!(reply["answers"][0]["x_prompts"][0]["text"], format!("{OPENING}{}{ENDING}", lines.join("\n")));
}

#[test]
fn four_hundred_questions_pay_for_the_state_once() {
    let folder = roomy_model();
    let server = Server::start(folder.path(), "--tenant-memory-mib 64");
    let question = |index: usize| json!({"type": "noul", "instructions": format!("{index}?")});
    let questions = Map::from_iter((0..400).map(|index| (index.to_string(), question(index))));
    let reply = server.post(SYSTEM_ONE, &json!({"state": "abc ".repeat(250), "questions": questions}));
    assert!(reply["answers"].as_object().unwrap().keys().eq(questions.keys()));
    let tokens = reply["usage"]["input_tokens"].as_u64().unwrap();
    assert!((1000..1200 + 400 * 32).contains(&tokens), "{tokens}");
}

#[test]
fn an_adapter_answers_under_its_own_name() {
    let broadcasts = Broadcasts::new();
    let adapter = broadcasts.adapter("tuned", &TinyAdapter::on_every_module(1, 4));
    let folder = roomy_model();
    let server =
        Server::start(folder.path(), &format!("--served-model-name base --lora-modules tuned={}", adapter.display()));
    let ask = |model: &str| server.post(SYSTEM_ONE, &merged(&asking(json!({"q": noul()})), json!({"model": model})));
    let [default, base, tuned] = ["jev-latest", "base", "tuned"].map(ask);
    assert_eq!([&default["model"], &tuned["model"]], [&json!("base"), &json!("tuned")]);
    assert_eq!(default["answers"], base["answers"]);
    assert_ne!(tuned["answers"], base["answers"]);
}

#[test]
fn systemone_refuses_in_its_own_error_shapes() {
    let folder = roomy_model();
    let mut server = Server::start(folder.path(), "--api-key secret");
    let valid = asking(json!({"q": noul()}));
    let (status, reply) = server.try_post(SYSTEM_ONE, &valid);
    assert_eq!((status, &reply["detail"]["error_type"]), (401, &json!("authentication_error")));
    server.key = Some("secret");
    let (status, reply) = server.try_post(SYSTEM_ONE, &merged(&valid, json!({"model": "other"})));
    assert_eq!((status, &reply["detail"]["error_type"]), (404, &json!("not_found_error")));
    assert_eq!(server.post_text(SYSTEM_ONE, "{").0, 422);

    let one = |question: Value| json!({"questions": {"a.b": question}});
    let cases = [
        (json!({"state": null}), json!(["state"]), "is required"),
        (json!({"state": 1}), json!(["state"]), "a string, an object or a list"),
        (json!({"questions": {}}), json!(["questions"]), "at least 1"),
        (json!({"questions": copies(&noul(), 401)}), json!(["questions"]), "at most 400"),
        (json!({"x_prompt_version": 2}), json!(["x_prompt_version"]), "got 2"),
        (json!({"x_rotations": 0}), json!(["x_rotations"]), "from 1 to 255"),
        (json!({"temperature": 0.5}), json!(["temperature"]), "is not read here"),
        (json!({"assets": {"photo": {}}}), json!(["assets"]), "only text"),
        (json!({"state": "a".repeat(5000)}), json!(["questions", "q"]), "maximum context length"),
        (one(json!({"type": "box"})), json!(["questions", "a.b", "type"]), "noul, choice and score"),
        (one(json!({"type": "noul"})), json!(["questions", "a.b", "instructions"]), "is required"),
        (one(json!({"type": "noul", "criteria": {"yes": "a"}})), json!(["questions", "a.b", "criteria"]), "`true`"),
        (one(choice(1)), json!(["questions", "a.b", "criteria"]), "at least 2"),
        (one(choice(256)), json!(["questions", "a.b", "criteria"]), "at most 255"),
        (one(json!({"type": "score", "criteria": ["a", null]})), json!(["questions", "a.b", "criteria", 1]), "null"),
        (json!({"questions": copies(&choice(11), 400), "x_rotations": 11}), json!(["questions"]), "4400 prompts"),
        (json!({"questions": {"q": choice(255)}, "x_rotations": 255}), json!(["questions"]), "65025 labels"),
        (json!({"questions": copies(&noul(), 400), "state": "a".repeat(90_000)}), json!(["questions"]), "bytes of"),
    ];
    for (changes, place, words) in cases {
        let (status, reply) = server.try_post(SYSTEM_ONE, &merged(&valid, changes));
        assert_eq!(status, 422, "{words}: {reply}");
        let detail = &reply["detail"][0];
        assert_eq!(list(&detail["loc"]).split_first(), Some((&json!("body"), list(&place))), "{reply}");
        assert!(detail["msg"].as_str().unwrap().contains(words), "{reply}");
    }
}

#[test]
fn decisions_refuses_by_name_what_it_cannot_honour() {
    let folder = roomy_model();
    let server = Server::start(folder.path(), "");
    let predicate = json!({"type": "predicate", "instructions": "Q"});
    let valid = json!({"input": "a", "questions": [predicate]});
    let image = json!([{"type": "input_image", "image_url": "data:,"}]);
    let one = |changes: Value| json!({"questions": [merged(&predicate, changes)]});
    let cases = [
        (json!({"input": [{"role": "user", "content": image}]}), "input[0].content[0].image_url", "no vision tower"),
        (json!({"input": [{"type": "reasoning"}]}), "input[0].type", "reasoning"),
        (one(json!({"instructions": image})), "questions[0].instructions[0].image_url", "no vision tower"),
        (json!({"questions": [{"id": "a", "type": "yes_no", "question": "Q"}]}), "questions", "SGLang"),
        (one(json!({"criteria": {"true": "a"}})), "questions[0].criteria", "`choices` or `levels`"),
        (one(json!({"type": "choice"})), "questions[0].choices", "is required"),
        (one(json!({"levels": [{"label": "a"}, {"label": "b"}]})), "questions[0].levels", "another `type`"),
        (
            one(json!({"type": "choice", "choices": [{"value": "a"}, {"value": true}, {"value": "a"}]})),
            "questions[0].choices[2].value",
            "`choices[0]`",
        ),
    ];
    for (changes, field, words) in cases {
        let (status, reply) = server.try_post(DECISIONS, &merged(&valid, changes));
        assert_eq!((status, &reply["error"]["param"]), (400, &json!(field)), "{reply}");
        assert!(reply["error"]["message"].as_str().unwrap().contains(words), "{reply}");
    }

    std::fs::write(folder.path().join("tokenizer_config.json"), r#"{"eos_token": "<|end|>"}"#).unwrap();
    let (status, reply) = Server::start(folder.path(), "").try_post(DECISIONS, &valid);
    assert!(status == 400 && reply["error"]["message"].as_str().unwrap().contains("no chat template"), "{reply}");
}

#[test]
fn an_audit_holds_and_catches_edits_under_any_name() {
    let folder = roomy_model();
    let server = Server::start(folder.path(), "");
    // An audit ignores the fields `id` and `model` elsewhere.
    let questions =
        json!({"id": noul(), "c": {"type": "choice", "criteria": {"model": null, "b": null}}, "s": score(2)});
    let options = json!({"x_rotations": 2, "x_return_prompts": true});
    let records = [
        record(&server, SYSTEM_ONE, merged(&asking(questions), options)),
        record(&server, DECISIONS, json!({"input": "a", "questions": [{"type": "predicate", "instructions": "Q"}]})),
    ];
    let (status, printed) = audit(folder.path(), "", &records);
    assert!(status == 0 && printed.starts_with("Replies that hold: 2 ("), "{printed}");

    let edits = [(0_usize, "/answers/id/noul"), (0, "/answers/c/probabilities/model"), (1, "/answers/0/probability")];
    let edited = edits.map(|(index, pointer)| {
        let mut edited = records[index].clone();
        let value = edited["reply"].pointer_mut(pointer).unwrap();
        *value = json!(value.as_f64().unwrap().next_down());
        edited
    });
    let (status, printed) = audit(folder.path(), "", &edited);
    assert!(status == 1 && printed.contains("Failed: 3."), "{printed}");
}
