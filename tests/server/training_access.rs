//! Who may call the training routes, what they may read, and what trainers are told of the server.

use std::os::unix::fs::symlink;

use serde_json::{Value, json};

use crate::support::*;

fn get(server: &Server, path: &str) -> Value {
    serde_json::from_str(&server.get(path).1).unwrap()
}

#[test]
fn only_a_marked_key_may_train_and_only_with_the_flag() {
    let broadcasts = Broadcasts::new();
    let model = TinyModel::random().save();
    let tenants = model.path().join("tenants.toml");
    std::fs::write(&tenants, "[[tenant]]\nname = 'lab'\nkeys = ['sk-user']\ntraining_keys = ['sk-trainer']").unwrap();
    let flags = format!("--tenants {}", tenants.display());
    let mut off = Server::start(model.path(), &flags);
    let mut on = Server::start(model.path(), &format!("{flags} {}", broadcasts.flag()));
    let plain = get(&off, "/openapi.json")["paths"].take();
    let all = get(&on, "/openapi.json")["paths"].take();
    let routes = Vec::from_iter(all.as_object().unwrap().iter().filter(|(path, _)| plain.get(path).is_none()));
    assert!(routes.len() > 15);
    for (path, operations) in routes {
        let call =
            |server: &Server| if operations["post"].is_null() { server.get(path) } else { server.post_text(path, "") };
        off.key = Some("sk-trainer");
        assert!(matches!(call(&off), (404, text) if text.contains("--updates-from")), "{path}");
        let statuses = [None, Some("sk-user"), Some("sk-trainer")].map(|key| {
            on.key = key;
            call(&on).0
        });
        assert!(matches!(statuses, [401, 403, 200 | 400]), "{path}: {statuses:?}");
    }
    on.order("/resume");
    on.post(COMPLETIONS, &json!({"prompt": "a"}));
}

#[test]
fn nothing_outside_the_folder_is_read_or_revealed() {
    let broadcasts = Broadcasts::new();
    let outside = TinyModel::at_step(1).save();
    let server =
        Server::start(TinyModel::at_step(0).save().path(), &format!("{} --max-model-len 64", broadcasts.flag()));
    let inside = broadcasts.folder("run");
    symlink(outside.path(), inside.join("link")).unwrap();
    symlink(outside.path().join("none"), inside.join("dangling")).unwrap();
    for file in ["model.safetensors", "adapter_config.json"] {
        symlink(outside.path().join("model.safetensors"), broadcasts.folder("files").join(file)).unwrap();
    }
    let climbing = inside.join("../..").join(outside.path().file_name().unwrap());
    let paths =
        [outside.path().into(), outside.path().join("none"), climbing, inside.join("link"), inside.join("dangling")];
    for path in paths.into_iter().chain([broadcasts.folder("files"), "acme/on-the-hub".into(), "".into()]) {
        for route in ["/update_weights", "/load_lora_adapter"] {
            let (status, reply) =
                server.try_post(route, &json!({"weight_dir": path, "lora_path": path, "lora_name": "a"}));
            assert!(status == 400 && reply.to_string().contains("not within"), "{path:?}: {reply}");
        }
    }
    symlink(broadcasts.weights("step_1", &TinyModel::at_step(1)), inside.join("latest")).unwrap();
    server.update(&inside.join("latest"));
}

#[test]
fn direct_transfers_are_refused_with_the_way_that_works() {
    let server = Server::start(TinyModel::random().save().path(), &Broadcasts::new().flag());
    for path in ["/init_weight_transfer_engine", "/start_weight_update", "/update_weights", "/init_broadcaster"] {
        let (status, reply) = server.try_post(path, &json!({"update_info": {"names": []}}));
        assert!(
            status == 400 && ["NCCL", "`weight_dir`"].iter().all(|word| reply.to_string().contains(word)),
            "{reply}"
        );
    }
    let (status, reply) = server.try_post("/collective_rpc", &json!({"method": "sleep"}));
    assert!(status == 400 && reply.to_string().contains("reload_weights"), "{reply}");
}

#[test]
fn the_servers_mode_is_every_routes_default_and_is_what_it_reports() {
    let model = TinyModel::random();
    let folder = model.save();
    let row = &model.logits(&[97])[0][..VOCABULARY];
    let raw = log_softmax(row);
    let processed = log_softmax(&Vec::from_iter(row.iter().map(|logit| logit / 2.0)));
    let cases = [
        ("", "raw_logprobs", [&raw, &processed]),
        ("--logprobs-mode raw_logprobs", "raw_logprobs", [&raw, &raw]),
        ("--logprobs-mode processed", "processed_logprobs", [&processed, &processed]),
    ];
    for (flags, reported, [of_completions, of_generate]) in cases {
        let server = Server::start(folder.path(), flags);
        let config = get(&server, "/server_info?config_format=json")["vllm_config"].take();
        assert!(config["model_config"]["logprobs_mode"] == reported && config["lora_config"].is_null(), "{config}");
        let params = json!({"max_tokens": 1, "temperature": 2, "logprobs": 0, "seed": 1});
        let choice = server.post(GENERATE, &json!({"token_ids": [97], "sampling_params": params}))["choices"][0].take();
        let id = ids(&choice["token_ids"])[0] as usize;
        assert!(
            (sampled_logprobs(&choice)[0] - of_generate[id]).abs() < 1e-4 && (raw[id] - processed[id]).abs() > 0.01
        );
        for (mode, wanted) in [(Value::Null, of_completions), (json!("raw"), &raw)] {
            let reply = server.post(COMPLETIONS, &merged(&params, json!({"prompt": [97], "logprobs_mode": mode})));
            assert!(
                (floats(&reply["choices"][0]["logprobs"]["token_logprobs"])[0] - wanted[id]).abs() < 1e-4,
                "{flags}"
            );
        }
    }
}
