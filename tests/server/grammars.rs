//! Under a grammar, each token still gets its own row's logprobs and the same bits, and no feature is switched off.

use serde_json::{Value, json};

use crate::support::*;

fn constrained(structure: Value) -> Value {
    json!({"prompt": "abcab", "max_tokens": 400, "logprobs": 2, "seed": 1, "structured_outputs": structure})
}

fn text(reply: &Value) -> &str {
    assert_eq!(reply["choices"][0]["finish_reason"], "stop", "{reply}");
    reply["choices"][0]["text"].as_str().unwrap()
}

fn schema() -> Value {
    let fields = json!({
        "a_long_and_forced_name": {"type": "string", "pattern": "^[abc]{12,20}$"},
        "letters": {"type": "array", "items": {"enum": ["ab", "ac", "cab"]}, "minItems": 4, "maxItems": 6},
    });
    let names: Vec<_> = fields.as_object().unwrap().keys().collect();
    json!({"type": "object", "properties": fields, "required": names, "additionalProperties": false})
}

#[test]
fn raw_logprobs_ignore_the_mask_and_processed_ones_reflect_it_at_every_verify_row() {
    let model = TinyModel::random();
    let folder = model.save();
    let server = Server::start(folder.path(), "--draft-tokens 4");
    // `allowed` restates the regex by hand: 12 pairs of two different letters, and then the end token.
    let regex = "(ab|ac|ba|bc|ca|cb){12}";
    let allowed = |position: usize, last: u32| -> Vec<u32> {
        if position == 24 {
            vec![END_ID]
        } else {
            (97..100).filter(|&id| position.is_multiple_of(2) || id != last).collect()
        }
    };
    let mut moved = 0;
    for (seed, mode) in (0..12).zip(["raw", "processed"].into_iter().cycle()) {
        let request = merged(&constrained(json!({"regex": regex})), json!({"seed": seed, "logprobs_mode": mode}));
        let logprobs = &server.post(COMPLETIONS, &request)["choices"][0]["logprobs"];
        let tokens = ids(&logprobs["token_ids"]);
        let served = floats(&logprobs["token_logprobs"]);
        assert_eq!(tokens.len(), 25);
        for (position, row) in model.deciding_rows(&byte_ids("abcab"), &tokens).iter().enumerate() {
            let allowed = allowed(position, tokens[position.saturating_sub(1)]);
            let masked = log_softmax(&allowed.iter().map(|&id| row[id as usize]).collect::<Vec<_>>());
            let masked = masked[allowed.iter().position(|&id| id == tokens[position]).unwrap()];
            let raw = log_softmax(&row[..VOCABULARY])[tokens[position] as usize];
            assert!((served[position] - if mode == "raw" { raw } else { masked }).abs() < 1e-4, "{mode} at {position}");
            moved += usize::from((raw - masked).abs() > 1e-3);
        }
    }
    assert!(moved > 150, "{moved}");
    for outcome in ["accepted", "rejected"] {
        assert!(server.metric("verirow_draft_tokens_total", &["lookup", outcome]) > 10.0);
    }
}

#[test]
fn a_schema_gives_the_same_bits_with_any_drafter_and_forced_tokens_are_drafts() {
    let folder = TinyModel::random().save();
    let options = [
        json!({"temperature": 0}),
        json!({"n": 3, "presence_penalty": 0.5}),
        json!({"seed": 2, "top_k": 2, "logprobs_mode": "processed"}),
    ];
    let requests = options.map(|options| merged(&constrained(json!({"json": schema()})), options));
    let wanted = Server::start(folder.path(), "--speculation off --threads 1").post_together(COMPLETIONS, &requests);
    for reply in &wanted {
        let value: Value = serde_json::from_str(text(reply)).unwrap();
        assert!((12..=20).contains(&value["a_long_and_forced_name"].as_str().unwrap().len()));
        assert!(list(&value["letters"]).len() >= 4 && value.as_object().unwrap().len() == 2);
    }
    for flags in ["", "--draft-tokens 6", "--draft-model self --draft-tokens 3 --kv-cache-tokens 416"] {
        let server = Server::start(folder.path(), flags);
        for (reply, wanted) in server.post_together(COMPLETIONS, &requests).iter().zip(&wanted) {
            assert_eq!(bits(reply), bits(wanted), "{flags}");
        }
        let forced = ["accepted", "rejected"].map(|end| server.metric("verirow_draft_tokens_total", &["grammar", end]));
        assert!(forced[1] == 0.0 && (flags.is_empty() || forced[0] > 40.0), "{flags}: {forced:?}");
    }
}

#[test]
fn each_kind_of_grammar_holds_on_each_route() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let gbnf = "\u{feff}# Nested.\r\nroot ::= \"(\" nest-ed \")\" [\\x41-B]{2}\r\n\r\nnest-ed ::= \"[/\" nest-ed \"]\" |\r\n  \"é\\\"\" [^\\x00-`d-\\U0010ffff]\r\n";
    let is_nested = |text: &str| {
        let inner = text.trim_end_matches(['A', 'B']).trim_matches(['(', ')']);
        let core = inner.trim_start_matches("[/").trim_end_matches(']');
        ["é\"a", "é\"b", "é\"c"].contains(&core) && inner.matches('[').count() == inner.matches(']').count()
    };
    let choices = ["yes", "yes, \"é\"\n", "<|end|>", "a|b"];
    type Check<'a> = &'a dyn Fn(&str) -> bool;
    let cases: [(Value, Check); 5] = [
        (json!({"choice": choices}), &|text| choices.contains(&text)),
        (json!({"regex": "\\d/x?"}), &|text| text.as_bytes()[1] == b'/'),
        (json!({"grammar": "start: \"<\" WORD \">\"\nWORD: /[xy]{3}/"}), &|text| {
            text.len() == 5 && text.starts_with('<')
        }),
        (json!({"grammar": gbnf}), &is_nested),
        (json!({"json": "{\"const\": [1, 2]}", "disable_any_whitespace": true}), &|text| text == "[1, 2]"),
    ];
    for (structure, holds) in cases {
        for seed in 0..8 {
            let request = merged(&constrained(structure.clone()), json!({"seed": seed, "temperature": 2}));
            let reply = server.post(COMPLETIONS, &request);
            assert!(holds(text(&reply)), "{structure}: {:?}", text(&reply));
            let params = merged(&request, json!({"prompt": null}));
            let body = json!({"token_ids": byte_ids("abcab"), "sampling_params": params, "output_mode": "text"});
            assert_eq!(text(&server.post(GENERATE, &body)), text(&reply));
        }
    }
}

#[test]
fn white_space_cannot_run_on() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let request = json!({
        "messages": [{"role": "user", "content": "a"}], "max_tokens": 200, "temperature": 0,
        "response_format": {"type": "json_object"}, "logit_bias": {"32": 99, "10": 100, "125": 50, THINKING_IDS[0].to_string(): -100},
    });
    let choice = &server.post(CHAT, &request)["choices"][0];
    let content = choice["message"]["content"].as_str().unwrap();
    assert!(choice["finish_reason"] == "stop" && content == format!("{{\n{}}}", " ".repeat(24)), "{choice}");
}

#[test]
fn a_stop_id_waits_for_the_grammar_and_min_tokens_does_not_outlast_it() {
    let folder = TinyModel::random().save();
    let object = json!({"properties": {"a": {"enum": ["xy", "zz"]}, "b": {"const": 1}}, "required": ["a", "b"], "type": "object"});
    let structure = json!({"json": object, "disable_any_whitespace": true});
    // The model would love to write an `x`, and it can't do without the comma.
    let stops = json!({"stop_token_ids": [b'x', b','], "logit_bias": {b'x'.to_string(): 100}});
    let digits = merged(&constrained(json!({"regex": "[0-9]{3}x*"})), stops.clone());
    for flags in ["--speculation off", "--draft-tokens 4"] {
        let server = Server::start(folder.path(), flags);
        for options in [&stops, &json!({"min_tokens": 100, "logit_bias": {b'z'.to_string(): 100}})] {
            let reply = server.post(COMPLETIONS, &merged(&constrained(structure.clone()), options.clone()));
            assert_eq!((text(&reply), &reply["choices"][0]["stop_reason"]), (r#"{"a": "zz", "b": 1}"#, &Value::Null));
        }
        let reply = server.post(COMPLETIONS, &digits);
        assert_eq!((text(&reply).len(), &reply["choices"][0]["stop_reason"]), (3, &json!(b'x')));
        let reply = server.post(
            COMPLETIONS,
            &merged(
                &constrained(json!({"regex": "a{1,40}"})),
                json!({"min_tokens": 30, "logit_bias": {END_ID.to_string(): 100}}),
            ),
        );
        assert_eq!(text(&reply).len(), 30);
    }
}

#[test]
fn a_thinking_model_is_constrained_after_its_reasoning() {
    let [open, close] = THINKING_IDS;
    // Without a grammar, this model would go on with tabs for ever.
    let folder = TinyModel::scripted(&[10, open, 104, 109, close, 9, 9]).save();
    let servers = ["--draft-tokens 9", "--speculation off"].map(|flags| Server::start(folder.path(), flags));
    let request = json!({
        "messages": [{"role": "user", "content": "\n<think>hm</think>\t\t"}], "temperature": 0, "logprobs": true,
        "structured_outputs": {"choice": ["\tyes", "no"]},
    });
    let choice = &reply_in_every_form(&servers, &request)["choices"][0];
    assert_eq!(
        choice["message"],
        json!({"role": "assistant", "content": "\tyes", "reasoning_content": "hm", "reasoning": "hm"})
    );
    assert_eq!(texts(&choice["logprobs"]["other"]), ["<think>", "</think>", "\t", "<|end|>"]);
}

#[test]
fn a_bad_or_costly_grammar_is_a_400_that_says_why() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let cases = [
        (json!({"regex": "(a"}), "unclosed group"),
        (json!({"regex": "((a{1,1000}b?){1,1000}c?){1,1000}x(?=y)"}), "look-around"),
        (json!({"json": {"type": "array", "not": {"uniqueItems": true}}}), "at #/not, `uniqueItems`"),
        (
            json!({"json": {"$ref": "#/$defs/a", "$defs": {"a": {"properties": {"b": {"unevaluatedItems": false}}}}}}),
            "at #/$defs/a/properties/b, `unevaluatedItems`",
        ),
        (json!({"json": {"enum": [1, [1e20]]}}), "`enum` has the number 1e+20, which is beyond 64 bits"),
        (json!({"json": {"type": "integer", "minimum": 1e50}}), "no value that the server can write"),
        (json!({"json": {"pattern": "(a)\\1"}}), "has look-behind, a back-reference"),
        (
            json!({"json": {"type": "array", "minItems": 1, "items": {"$ref": "#"}}}),
            "no value that the server can write",
        ),
        (json!({"grammar": "start: a\na: b"}), "enforced: line 2: "),
        (json!({"grammar": "root ::= a\na ::= 'b'"}), "enforced: line 2: GBNF has no use for"),
        (json!({"json": {"type": "integer", "minimum": 2, "maximum": 1}}), "no value that the server can write"),
        (json!({"json": {"$ref": "other.json"}}), "other.json"),
        (json!({"grammar": "start: missing"}), "missing"),
        (json!({"grammar": "root ::= missing"}), "the rule `missing` is not defined"),
        (json!({"grammar": "root ::= \"a"}), "is never closed"),
        (json!({"choice": ["ab".repeat(3000)]}), "no choice for more than 4096 bytes"),
        (
            json!({"grammar": format!("start: C\nA: \"{}\"\nB: {}\nC: {}", "x".repeat(1000), "A ".repeat(1000), "B \"y:\" ".repeat(20))}),
            "terminals written out",
        ),
        (json!({"choice": ["x".repeat(300_000)]}), "the limit is 262144"),
    ];
    for (structure, cause) in cases {
        let (status, reply) = server.try_post(COMPLETIONS, &constrained(structure));
        assert!(status == 400 && reply["error"]["message"].as_str().unwrap().contains(cause), "{cause}: {reply}");
        assert!(
            reply["error"]["code"] == "invalid_grammar"
                && reply["error"]["param"].as_str().unwrap().starts_with("structured_outputs.")
        );
    }
    // These deep grammars may be served or refused, but must not take the server down.
    let chain =
        |name: &str| (0..9000).map(|link| format!("{name}{link}: \"a\" {name}{}?\n", link + 1)).collect::<String>();
    for grammar in ["r", "R"].map(|name| format!("start: {name}0\n{}{name}9000: \"a\"", chain(name))) {
        assert!([200, 400].contains(&server.try_post(COMPLETIONS, &constrained(json!({"grammar": grammar}))).0));
    }
    let contradiction = merged(&constrained(json!({"regex": "ab"})), json!({"allowed_token_ids": [97]}));
    let (status, reply) = server.try_post(COMPLETIONS, &contradiction);
    assert!(status == 400 && reply["error"]["code"] == "impossible_reply", "{reply}");
    assert_eq!(text(&server.post(COMPLETIONS, &constrained(json!({"regex": "ab"})))), "ab");
}

#[test]
fn a_grammar_under_another_name_or_in_another_place_is_never_ignored() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let cases = [
        (COMPLETIONS, json!({"grammar": "root ::= \"a\""}), "grammar"),
        (COMPLETIONS, json!({"json_schema": {"const": 1}}), "json_schema"),
        (COMPLETIONS, json!({"structured_outputs": {"choices": ["a"]}}), "structured_outputs.choices"),
        (
            GENERATE,
            json!({"prompt": null, "token_ids": [97], "sampling_params": {}, "structured_outputs": {"regex": "a"}}),
            "structured_outputs",
        ),
    ];
    for (route, fields, field) in cases {
        let (status, reply) = server.try_post(route, &merged(&json!({"prompt": "a"}), fields));
        assert_eq!((status, reply["error"]["param"].as_str()), (400, Some(field)), "{reply}");
    }
    let format = json!({"response_format": {"type": "json_object", "schema": {"const": {"a": [1, 2]}}}});
    let request = merged(&constrained(json!({"disable_any_whitespace": true})), format);
    assert_eq!(text(&server.post(COMPLETIONS, &request)), r#"{"a": [1, 2]}"#);
}

#[test]
fn a_grammar_is_cached_for_its_tenant_alone() {
    let folder = TinyModel::random().save();
    let file = folder.path().join("tenants.toml");
    std::fs::write(&file, "[[tenant]]\nname = 'a'\nkeys = ['key-a']\n[[tenant]]\nname = 'b'\nkeys = ['key-b']")
        .unwrap();
    let mut server = Server::start(folder.path(), &format!("--tenants {}", file.display()));
    for (key, compiled) in [("key-a", 1.0), ("key-a", 1.0), ("key-b", 2.0)] {
        server.key = Some(key);
        server.post(COMPLETIONS, &constrained(json!({"regex": "a|b"})));
        assert_eq!(server.metric("verirow_grammars_total", &["compiled"]), compiled);
    }
}
