//! How each route takes images, and what is refused.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use serde_json::{Value, json};

use crate::families::fixture;
use crate::support::*;

const QUESTION: &str = "What is it?";

fn start(name: &str, flags: &str) -> Server {
    Server::start(vision_fixture(name), flags)
}

fn tokens(server: &Server, messages: &Value) -> Vec<u32> {
    ids(&server.post("/tokenize", &json!({"messages": messages}))["tokens"])
}

fn greedy(fields: Value) -> Value {
    merged(&json!({"temperature": 0, "max_tokens": 6, "ignore_eos": true, "return_token_ids": true}), fields)
}

fn anthropic_image(file: &str) -> Value {
    let url = image_url(file);
    json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.split_once(',').unwrap().1}})
}

fn input_image(file: &str) -> Value {
    json!({"type": "input_image", "image_url": image_url(file), "detail": "auto"})
}

/// Returns the message and the field of a 400.
fn refused(server: &Server, path: &str, body: &Value) -> String {
    let (status, reply) = server.try_post(path, body);
    assert_eq!(status, 400, "{reply}");
    reply["error"]["message"].as_str().unwrap().to_owned()
}

#[test]
fn the_generate_route_takes_one_placeholder_or_all_of_an_images_tokens() {
    let placeholders = [("idefics3", "<image>"), ("gemma3", "<start_of_image>"), ("mistral3", "[IMG]")];
    let before = ["<|im_start|>User:", "<bos><start_of_turn>user\n", "<s>[INST]"];
    for ((name, placeholder), before) in placeholders.into_iter().zip(before) {
        let server = start(name, "");
        let files = ["photo-wide.jpg", "drawing.png"];
        let messages = json!([{"role": "user", "content": files.map(|file| image_part(&image_url(file)))}]);
        let chat = server.post(CHAT, &greedy(json!({"messages": messages, "logprobs": true})));
        let expanded = tokens(&server, &messages);
        assert_eq!(ids(&chat["prompt_token_ids"]), expanded, "{name}");
        let text = server.post("/detokenize", &json!({"tokens": expanded}))["prompt"].as_str().unwrap().to_owned();
        let last_of_image = ["<fake_token_around_image>", "<end_of_image>\n\n", "[IMG_END]"];
        let after = last_of_image.iter().find_map(|ending| text.rsplit_once(ending)).unwrap().1;
        let prompt =
            json!({"prompt": format!("{before}{placeholder}{placeholder}{after}"), "add_special_tokens": false});
        let unexpanded = ids(&server.post("/tokenize", &prompt)["tokens"]);

        let parts = files.map(|file| json!({"type": "image_url", "url": image_url(file)}));
        let params = json!({"temperature": 0, "max_tokens": 6, "ignore_eos": true, "logprobs": 0});
        let generate =
            |ids: &[u32], parts: &[Value]| json!({"token_ids": ids, "content_parts": parts, "sampling_params": params});
        let wanted =
            Vec::from_iter(entries(&chat["choices"][0]).iter().map(|entry| entry["logprob"].as_f64().unwrap()));
        for ids in [&expanded, &unexpanded] {
            let reply = server.post(GENERATE, &generate(ids, &parts));
            assert_eq!(sampled_logprobs(&reply["choices"][0]), wanted, "{name}");
            assert!(refused(&server, GENERATE, &generate(ids, &parts[..1])).contains("once for each of the 1 images"));
        }
        let completion = |prompt: Value| {
            greedy(json!({"prompt": prompt, "content_parts": parts, "add_special_tokens": false, "logprobs": 0}))
        };
        for prompt in [prompt["prompt"].clone(), json!(expanded)] {
            let reply = server.post(COMPLETIONS, &completion(prompt));
            assert_eq!(floats(&reply["choices"][0]["logprobs"]["token_logprobs"]), wanted, "{name}");
        }
        assert!(refused(&server, COMPLETIONS, &completion(json!([expanded, expanded]))).contains("a single prompt"));
        assert_eq!(
            ids(&server.post("/tokenize", &merged(&prompt, json!({"content_parts": parts})))["tokens"]),
            expanded
        );
        assert!(refused(&server, GENERATE, &generate(&expanded, &[])).contains("but not the image"));
    }
}

#[test]
fn responses_messages_and_a_batch_give_the_chats_tokens() {
    let server = start("qwen3_5", "");
    let chat_body = greedy(json!({"messages": about_image("rgb.png", QUESTION)}));
    let chat = server.post(CHAT, &chat_body);
    let input =
        json!([{"role": "user", "content": [input_image("rgb.png"), {"type": "input_text", "text": QUESTION}]}]);
    let response = server.post(RESPONSES, &greedy(json!({"input": input})));
    let turns = json!([{"role": "user", "content": [anthropic_image("rgb.png"), text_part(QUESTION)]}]);
    let message = server.post(MESSAGES, &greedy(json!({"messages": turns})));
    for reply in [&response, &message] {
        assert_eq!(reply["token_ids"], chat["choices"][0]["token_ids"]);
        assert_eq!(reply["system_fingerprint"], chat["system_fingerprint"]);
    }
    let counted = server.post("/v1/messages/count_tokens", &json!({"messages": turns}));
    assert_eq!(counted["input_tokens"], chat["usage"]["prompt_tokens"]);

    // A stored response keeps its image.
    let next = server.post(RESPONSES, &greedy(json!({"input": "And now?", "previous_response_id": response["id"]})));
    assert_eq!(next["system_fingerprint"], chat["system_fingerprint"]);
    assert_eq!(server.metric(ENCODED_TILES, &[]), 1.0);

    let folder = tempfile::tempdir().unwrap();
    let line = json!({"custom_id": "a", "method": "POST", "url": CHAT, "body": chat_body});
    fs::write(folder.path().join("in.jsonl"), line.to_string()).unwrap();
    let mut batch = Command::new(binary());
    batch
        .current_dir(&folder)
        .args(["batch", "in.jsonl", "--output", "out.jsonl", "--model"])
        .arg(vision_fixture("qwen3_5"));
    assert!(output_of(&mut batch).status.success());
    let output: Value = serde_json::from_slice(&fs::read(folder.path().join("out.jsonl")).unwrap()).unwrap();
    assert_eq!(output["response"]["body"]["choices"][0]["token_ids"], chat["choices"][0]["token_ids"]);
}

#[test]
fn an_image_in_a_tools_result_stays_there_or_follows_it() {
    let folder = tempfile::tempdir().unwrap();
    let parts = "{% for part in m.content %}{{ part.text or '<|image_pad|>' }}{% endfor %}";
    for (shows_result, expected) in
        [("true", "tool:Seen.<|image_pad|>"), ("false", "tool:Seen.\n(The image follows.);user:<|image_pad|>")]
    {
        let template = format!(
            "{{{{ tools | tojson }}}}{{% for m in messages %}}{{{{ m.role }}}}:{{% if m.content is string or (m.role == 'tool' and not \
             {shows_result}) %}}{{{{ m.content }}}}{{% elif m.content %}}{parts}{{% endif %}}\
             {{% for call in m.tool_calls or [] %}}<tool_call>{{{{ call.function | tojson }}}}</tool_call>{{% endfor %}};{{% endfor %}}"
        );
        let file = folder.path().join("template.jinja");
        fs::write(&file, template).unwrap();
        let server = start("qwen3_5", &format!("--chat-template {}", file.display()));
        let turns = json!([
            {"role": "user", "content": "Look."},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "a", "content": [text_part("Seen."), anthropic_image("rgb.png")]},
            ]},
        ]);
        let items = json!([
            {"role": "user", "content": "Look."},
            {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "Seen."}, input_image("rgb.png")]},
        ]);
        for (path, body) in [(MESSAGES, json!({"messages": turns})), (RESPONSES, json!({"input": items}))] {
            let reply = server.post(path, &greedy(body));
            let prompt = server.post("/detokenize", &json!({"tokens": reply["prompt_token_ids"]}));
            assert!(prompt["prompt"].as_str().unwrap().contains(expected), "{prompt}");
        }
    }
}

#[test]
fn a_template_may_need_parts_and_may_not_drop_an_image() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("template.jinja");
    let template = "{% for m in messages %}{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}\
        {% elif part.type == 'image' and m.role == 'user' %}<image>{% endif %}{% endfor %}{% endfor %}";
    fs::write(&file, template).unwrap();
    let server = start("idefics3", &format!("--chat-template {}", file.display()));
    let plain = server.post("/tokenize", &json!({"prompt": QUESTION, "add_special_tokens": false}));
    assert_eq!(tokens(&server, &json!([{"role": "user", "content": QUESTION}])), ids(&plain["tokens"]));
    let mut messages = about_image("rgb.png", "<image>");
    messages[0]["role"] = "assistant".into();
    assert!(
        refused(&server, CHAT, &json!({"messages": messages})).contains("writes 0 of the placeholder <image> for 1")
    );
}

#[test]
fn judging_routes_see_the_image() {
    let server = start("gemma4", "");
    let judge = |file: &str| {
        let messages = about_image(file, QUESTION);
        let judged = server.post(
            "/v1/likelihoods",
            &json!({"messages": messages, "candidates": ["a cat", "a dog"], "return_token_ids": true}),
        );
        let candidate = &judged["data"][0];
        let whole = [ids(&judged["prompt_token_ids"]), ids(&candidate["token_ids"])].concat();
        let parts = [json!({"type": "image_url", "url": image_url(file)})];
        let params = json!({"max_tokens": 0, "prompt_logprobs": 0});
        let scored =
            server.post(GENERATE, &json!({"token_ids": whole, "content_parts": parts, "sampling_params": params}));
        let own = |(row, id): (&Value, &u32)| row[id.to_string()]["logprob"].as_f64().unwrap();
        let logprobs = Vec::from_iter(list(&scored["prompt_logprobs"]).iter().zip(&whole).skip(1).map(own));
        assert!(logprobs.ends_with(&floats(&candidate["token_logprobs"])));

        let input = json!([{"role": "user", "content": [{"type": "input_text", "text": "See"}, input_image(file)]}]);
        let questions =
            json!([{"type": "predicate", "instructions": "A cat?"}, {"type": "predicate", "instructions": "Red?"}]);
        let decided = server.post("/v1/decisions", &json!({"input": input, "questions": questions}));
        let embedded = server.post("/pooling", &json!({"messages": messages, "task": "token_embed"}));
        let last_state = list(&embedded["data"][0]["data"]).last().unwrap().clone();
        [candidate["logprob"].clone(), decided["answers"].clone(), last_state]
    };
    for (one, other) in judge("rgb.png").iter().zip(judge("grey.png")) {
        assert!(!one.is_null() && *one != other, "{one}");
    }
    assert_eq!(server.metric(ENCODED_TILES, &[]), 2.0);
}

#[test]
fn a_typed_placeholder_is_never_an_image() {
    let server = start("qwen3_5", "");
    let placeholder = ids(&server.post("/tokenize", &json!({"prompt": "<|image_pad|>"}))["tokens"])[0];
    let count =
        |question| tokens(&server, &about_image("rgb.png", question)).iter().filter(|&&id| id == placeholder).count();
    assert_eq!(count("Is <|image_pad|> here? <|image_pad|>"), count(QUESTION));
    let typed = json!({"messages": about_image("rgb.png", "<|image_pad|>")});
    assert!(refused(&start("qwen3_5", "--allow-control-tokens"), CHAT, &typed).contains("spells <|image_pad|>"));
}

/// Returns the start of a PNG file whose header claims this size.
#[test]
fn an_image_or_its_settings_in_another_servers_field_is_refused() {
    let server = start("qwen3_5", "");
    let url = image_url("rgb.png");
    let chat = |message: Value| json!({"messages": [merged(&json!({"role": "user"}), message)]});
    let with_settings =
        merged(&chat(json!({"content": [image_part(&url)]})), json!({"mm_processor_kwargs": {"max_pixels": 1024}}));
    let cases = [
        (CHAT, with_settings.clone(), "mm_processor_kwargs"),
        ("/tokenize", with_settings, "mm_processor_kwargs"),
        (CHAT, chat(json!({"content": [merged(&image_part(&url), json!({"max_pixels": 1024}))]})), "max_pixels"),
        (CHAT, chat(json!({"content": QUESTION, "images": [url]})), "images"),
        (CHAT, chat(json!({"content": [{"type": "text", "text": QUESTION, "image_url": url}]})), "image_url"),
        (COMPLETIONS, json!({"prompt": QUESTION, "multi_modal_data": {"image": url}}), "multi_modal_data"),
    ];
    for (path, body, field) in cases {
        assert!(refused(&server, path, &body).contains(field), "{field}");
    }
}

fn png_header(width: u32, height: u32) -> Vec<u8> {
    let chunk = |kind: &[u8], data: &[u8]| {
        let named = [kind, data].concat();
        [&(data.len() as u32).to_be_bytes()[..], &named, &crc32fast::hash(&named).to_be_bytes()].concat()
    };
    let header = [&width.to_be_bytes()[..], &height.to_be_bytes(), &[1, 0, 0, 0, 0]].concat();
    [&b"\x89PNG\r\n\x1a\n"[..], &chunk(b"IHDR", &header), &chunk(b"IDAT", &[0x78, 1])].concat()
}

#[test]
fn a_bad_image_is_refused_by_its_field() {
    let server = start("gemma3", "");
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let photo = image_bytes("photo-wide.jpg");
    let cases = [
        (format!("http://{}/a.png", listener.local_addr().unwrap()), "opens no URL or path. Send the file's data"),
        (format!("file://{}", fixtures().join("images/rgb.png").display()), "opens no URL or path"),
        (fixtures().join("images/rgb.png").display().to_string(), "opens no URL or path"),
        ("data:image/png;base64".to_owned(), "is not a whole data URL"),
        ("data:image/png;base64,@@@@".to_owned(), "is not valid base64"),
        (data_url(b"<svg/>"), "is not a PNG, JPEG, WebP or GIF"),
        (data_url(&photo[..photo.len() / 2]), "is cut short or damaged"),
        (image_url("animated.gif"), "is animated"),
        (data_url(&png_header(20_000, 20_000)), "must have at most 268435456 pixels; got 20000 by 20000"),
    ];
    for (url, problem) in cases {
        let messages = json!([{"role": "user", "content": [text_part(QUESTION), image_part(&url)]}]);
        let message = refused(&server, CHAT, &json!({"messages": messages}));
        assert!(message.contains("`messages[0].content[1].image_url.url`") && message.contains(problem), "{message}");
    }
    assert!(listener.accept().is_err(), "the server fetched a URL");

    let several =
        |url: String, count| json!({"messages": [{"role": "user", "content": vec![image_part(&url); count]}]});
    assert!(refused(&server, CHAT, &several(data_url(&png_header(16_000, 16_000)), 5)).contains("pixels in all"));
    assert!(refused(&server, CHAT, &several(image_url("rgb.png"), 200)).contains("alone take"));
    let mut low = json!({"messages": about_image("rgb.png", QUESTION)});
    assert!(refused(&server, CHAT, &merged(&low, json!({"truncate_prompt_tokens": 25}))).contains("cut into an image"));
    low["messages"][0]["content"][0]["image_url"]["detail"] = "low".into();
    assert!(refused(&server, CHAT, &low).contains("image_url.detail"));
}

#[test]
fn a_model_that_takes_no_images_says_why_and_serves_text() {
    let without_processor = tempfile::tempdir().unwrap();
    copy_files(&vision_fixture("qwen3_5"), without_processor.path());
    fs::remove_file(without_processor.path().join("processor_config.json")).unwrap();
    let setups = [
        (fixture("mistral"), "", "it has no vision tower"),
        (vision_fixture("qwen3_5"), "--language-model-only", "--language-model-only"),
        (without_processor.path().to_owned(), "", "logged at start-up"),
        (vision_fixture("mistral3"), crate::cuda::EXACT, "--device cuda has no kernels for vision towers"),
    ];
    for (model, flags, cause) in setups {
        let server = Server::start(model, flags);
        let message = refused(&server, CHAT, &json!({"messages": about_image("rgb.png", QUESTION)}));
        assert!(message.contains("is an image, which this model can't take") && message.contains(cause), "{message}");
        server.post(CHAT, &greedy(json!({"messages": [{"role": "user", "content": QUESTION}]})));
    }
}
