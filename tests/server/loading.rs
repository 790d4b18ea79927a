//! Tests good and bad model folders and flags.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::*;

fn answer(folder: &Path) -> Value {
    let request =
        json!({"messages": [{"role": "user", "content": "abc"}], "max_tokens": 12, "seed": 1, "logprobs": true});
    Server::start(folder, "").post(CHAT, &request)
}

#[test]
fn precision_sharding_and_windows_text_files_change_nothing() {
    let model = TinyModel::random();
    let wanted = answer(model.save().path());
    assert_eq!(bits(&answer(model.save_as(Precision::Bf16, 3).path())), bits(&wanted));
    for precision in [Precision::F16, Precision::F32] {
        assert_eq!(answer(model.save_as(precision, 2).path())["choices"], wanted["choices"]);
    }
    let folder = model.save();
    for name in ["config.json", "tokenizer_config.json"] {
        let json: Value = serde_json::from_slice(&fs::read(folder.path().join(name)).unwrap()).unwrap();
        fs::write(folder.path().join(name), format!("\u{feff}{json:#}\n\n").replace('\n', "\r\n")).unwrap();
    }
    assert_eq!(bits(&answer(folder.path())), bits(&wanted));
}

#[test]
fn the_fingerprint_follows_weights_settings_and_template() {
    let fingerprint = |folder: &Path| answer(folder)["system_fingerprint"].as_str().unwrap().to_owned();
    let mut model = TinyModel::random();
    let folder = model.save();
    let mut seen = vec![fingerprint(folder.path())];
    fs::write(folder.path().join("chat_template.jinja"), "{{ messages[0].content }}").unwrap();
    seen.push(fingerprint(folder.path()));
    model.config["rope_theta"] = 600.into();
    seen.push(fingerprint(model.save().path()));
    model.tensors.get_mut("model.layers.1.mlp.up_proj.weight").unwrap()[5][5] += 1.0;
    seen.push(fingerprint(model.save().path()));
    assert_eq!(seen.iter().collect::<std::collections::HashSet<_>>().len(), 4);
}

#[test]
fn a_bad_config_is_refused_by_name() {
    let changes = [
        (
            json!({"architectures": ["MambaForCausalLM"], "model_type": "mamba"}),
            "\"MambaForCausalLM\" is not supported",
        ),
        (json!({"hidden_act": "gelu"}), "`hidden_act` \"gelu\" is not supported"),
        (json!({"rope_scaling": {"rope_type": "dynamic"}}), "dynamic"),
        (json!({"rope_scaling": {"rope_type": "longrope"}}), "`short_factor` must be 6 positive numbers"),
        (json!({"vocab_size": null}), "`vocab_size` is missing"),
        (json!({"num_attention_heads": 0}), "`num_attention_heads` must be an integer from 1"),
        (json!({"num_hidden_layers": 3}), "model.layers.2.input_layernorm.weight: the weights have no such tensor"),
        (json!({"intermediate_size": 80}), "its shape is [72, 56], but the model's settings imply [80, 56]"),
    ];
    for (change, phrase) in changes {
        let mut model = TinyModel::random();
        model.config = merged(&model.config, change);
        let message = refusal(command(model.save().path(), ""));
        assert!(message.contains(phrase), "{message}");
    }
}

#[test]
fn a_missing_or_cut_file_is_named() {
    let model = TinyModel::random();
    for name in ["config.json", "tokenizer.json", "model-1.safetensors"] {
        let folder = model.save_as(Precision::Bf16, 2);
        let path = folder.path().join(name);
        let whole = fs::read(&path).unwrap();
        fs::write(&path, &whole[..whole.len() - 9]).unwrap();
        assert!(refusal(command(folder.path(), "")).contains(name));
        fs::remove_file(&path).unwrap();
        assert!(refusal(command(folder.path(), "")).contains(&format!("{name}: no such file")));
    }
    assert!(refusal(command("./no/such/folder", "")).contains("neither a folder nor a Hub id"));
}

#[test]
fn a_bad_flag_gets_one_line() {
    let folder = TinyModel::random().save();
    let cases = [
        ("--threads 0", "--threads"),
        ("--speculation maybe", "possible values: auto, lookup, off"),
        ("--thread 2", "a similar argument exists: '--threads'"),
        ("--max-model-len 513", "more than the model's 512 positions"),
        ("--max-model-len 100 --kv-cache-tokens 64", "can't hold one context"),
    ];
    for (flags, phrase) in cases {
        let message = refusal(command(folder.path(), flags));
        assert!(message.contains(phrase), "{message}");
    }
    let mut from_environment = command(folder.path(), "");
    from_environment.env("VERIROW_MAX_MODEL_LEN", "513").env("VERIROW_NO_PREFIX_CACHE", "1");
    assert!(refusal(from_environment).contains("--max-model-len 513"));
}
