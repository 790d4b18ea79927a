//! LoRA adapters, against an f64 pass over merged weights. `tests/training` holds them to PEFT itself.

use serde_json::{Value, json};

use crate::cuda::{EXACT, NATS};
use crate::same_bits::has_kernels;
use crate::support::*;

const NAMES: [Option<&str>; 4] = [None, Some("all"), Some("wide"), Some("few")];

/// Their ranks fill part of a block, and more than one.
fn adapters() -> [TinyAdapter; 3] {
    [
        TinyAdapter::on_every_module(1, 4),
        TinyAdapter::on_every_module(2, 19),
        TinyAdapter::random(3, 8, &["v_proj", "up_proj"]),
    ]
}

fn start_with_adapters(flags: &str) -> Server {
    let broadcasts = Broadcasts::new();
    let named = NAMES.into_iter().flatten().zip(adapters());
    let modules =
        Vec::from_iter(named.map(|(name, adapter)| format!("{name}={}", broadcasts.adapter(name, &adapter).display())));
    Server::start(TinyModel::random().save().path(), &format!("--lora-modules {} {flags}", modules.join(" ")))
}

fn request(model: Option<&str>) -> Value {
    json!({"model": model, "prompt": "abcbbacab".repeat(4), "max_tokens": 30, "logprobs": 2, "seed": 1, "echo": true, "ignore_eos": true})
}

fn check_adapters(device: &str, nats: f64, setups: &[String]) {
    let alone = start_with_adapters(&format!("{device} --speculation off --no-prefix-cache"));
    let tokens = byte_ids("abcbbacabccabacbbcab");
    for (name, adapter) in NAMES[1..].iter().zip(adapters()) {
        let models = [adapter.merged_into(TinyModel::random()), TinyModel::random()];
        let [apart, moved] = models.map(|model| largest_gap(&alone.scores(*name, &tokens), &model.scores(&tokens)));
        assert!(apart < nats && moved > 0.05, "{name:?}: {apart} and {moved}");
    }
    let requests = NAMES.map(request);
    let wanted = requests.each_ref().map(|request| bits(&alone.post(COMPLETIONS, request)));
    let without_any = Server::start(TinyModel::random().save().path(), device);
    assert_eq!(wanted[0], bits(&without_any.post(COMPLETIONS, &requests[0])));

    let exact_copy = "--draft-model self --draft-quantization none --draft-tokens 3";
    for flags in setups.iter().map(String::as_str).chain([exact_copy]) {
        let server = start_with_adapters(&format!("{device} {flags} {}", Broadcasts::new().flag()));
        let twice = [requests.clone(), requests.clone()].concat();
        for _cold_and_warm in 0..2 {
            let replies = server.admit_together(twice.len(), || server.post_together(COMPLETIONS, &twice));
            assert_eq!(Vec::from_iter(replies.iter().map(bits)), [wanted.clone(), wanted.clone()].concat(), "{flags}");
        }
        assert!(server.metric("vllm:prefix_cache_hits_total", &[]) > 0.0);
        if flags == exact_copy {
            let of = |outcome| server.metric("verirow_draft_tokens_total", &["drafter=\"self", outcome]);
            assert!(of("accepted") > 50.0 && of("rejected") == 0.0, "a copy without the adapter would be refused");
        }
    }
}

#[test]
fn adapters_match_their_merged_weights_and_keep_their_bits_in_any_company() {
    let sets = ["portable", "avx2", "avx512", "neon"].into_iter().filter(|set| has_kernels(set));
    let mut setups = Vec::from_iter(sets.map(|set| format!("--cpu-kernels {set}")));
    setups.push("--threads 3 --max-batch-tokens 7 --max-model-len 80 --kv-cache-tokens 160".to_owned());
    let drafter = TinyModel::random().save();
    setups.push(format!("--draft-tokens 3 --draft-model {}", drafter.path().display()));
    check_adapters("", 1e-4, &setups);
}

#[test]
fn cuda_serves_adapters_too() {
    check_adapters(EXACT, NATS, &[]);
}

#[test]
fn a_quantized_base_takes_adapters() {
    let server = start_with_adapters("--quantization q8_0");
    let tokens = byte_ids("abcbbacabccabacbbcab");
    let models = [adapters()[1].merged_into(TinyModel::random()), TinyModel::random()];
    let [apart, moved] = models.map(|model| largest_gap(&server.scores(NAMES[2], &tokens), &model.scores(&tokens)));
    assert!(apart < moved / 5.0, "{apart} and {moved}");
    let requests = NAMES.map(|name| merged(&request(name), json!({"max_tokens": 300})));
    let together = Vec::from_iter(server.post_together(COMPLETIONS, &requests).iter().map(bits));
    assert_eq!(together, requests.map(|request| bits(&server.post(COMPLETIONS, &request))));
}

#[test]
fn a_new_adapter_under_an_old_name_is_safe_and_a_request_finishes_on_its_own() {
    let broadcasts = Broadcasts::new();
    let [old, new, _] = adapters();
    let server =
        Server::start(TinyModel::endless().save().path(), &format!("{} --kv-cache-tokens 200000", broadcasts.flag()));
    server.load_adapter("policy", &broadcasts.adapter("latest", &old));
    server.load_adapter("reference", &broadcasts.folder("latest"));
    let first = server.post(COMPLETIONS, &request(Some("policy")));
    let same = server.post(COMPLETIONS, &request(Some("reference")));
    assert!(bits(&first) == bits(&same) && same["usage"]["prompt_tokens_details"]["cached_tokens"] == 32);
    assert_eq!([&first["model"], &same["model"]], ["policy", "reference"]);

    std::thread::scope(|scope| {
        let rollout =
            scope.spawn(|| server.post(GENERATE, &merged(&endless_rollout(&[97], 1), json!({"model": "policy"}))));
        server.wait_for_tokens();
        server.load_adapter("policy", &broadcasts.adapter("latest", &new));
        let second = server.post(COMPLETIONS, &request(Some("policy")));
        let fresh = start_with_adapters("");
        assert_eq!(bits(&second), bits(&fresh.post(COMPLETIONS, &request(Some("wide")))));
        assert_ne!(second["system_fingerprint"], first["system_fingerprint"]);
        assert_eq!(server.post_text("/v1/unload_lora_adapter", r#"{"lora_name": "policy"}"#).0, 200);
        server.wait_for_tokens();
        server.order("/abort_requests");
        let reply = rollout.join().unwrap();
        let tokens = [vec![97], ids(&reply["choices"][0]["token_ids"])].concat();
        assert_eq!(sampled_logprobs(&reply["choices"][0]), server.scores(Some("reference"), &tokens));
        assert_eq!(reply["system_fingerprint"], first["system_fingerprint"]);
    });
    assert_eq!(server.try_post(COMPLETIONS, &request(Some("policy"))).0, 404);
    assert_eq!(server.try_post("/v1/unload_lora_adapter", &json!({"lora_name": "policy"})).0, 404);
    let models: Value = serde_json::from_str(&server.get("/v1/models").1).unwrap();
    let [base, listed] = list(&models["data"]) else { panic!("{models}") };
    assert!(
        listed["id"] == "reference" && listed["parent"] == base["id"] && server.get("/v1/models/reference").0 == 200
    );
    assert_eq!(server.metric("verirow_adapters", &[]), 1.0);
}

#[test]
fn what_can_not_be_honoured_or_held_is_refused_by_name() {
    let broadcasts = Broadcasts::new();
    let flags =
        format!("{} --served-model-name base --max-loras 2 --max-lora-rank 200 --lora-memory-mib 1", broadcasts.flag());
    let server = Server::start(TinyModel::random().save().path(), &flags);
    let load = |name: &str, adapter: &TinyAdapter| {
        let body = json!({"lora_name": name, "lora_path": broadcasts.adapter("next", adapter)});
        server.post_text("/v1/load_lora_adapter", &body.to_string())
    };
    let refuses = |name: &str, adapter: &TinyAdapter, cause: &str| {
        let (status, text) = load(name, adapter);
        assert!(status == 400 && text.contains(cause), "{cause}: {text}");
    };
    let usual = || TinyAdapter::on_every_module(1, 4);
    let settings = json!({
        "peft_type": "IA3", "use_dora": true, "modules_to_save": ["norm"], "bias": "all", "lora_bias": true,
        "init_lora_weights": "pissa_niter_4", "target_parameters": ["experts"], "layer_replication": [[0, 1]],
        "alora_invocation_tokens": [1], "trainable_token_indices": [1], "a_later_variant": {"size": 2},
        "target_modules": ["q_proj"], "rank_pattern": {"(": 1},
    });
    for (name, value) in settings.as_object().unwrap() {
        refuses("a", &TinyAdapter { config: merged(&usual().config, json!({name: value})), ..usual() }, name);
    }
    refuses("a", &TinyAdapter { config: merged(&usual().config, json!({"r": 5})), ..usual() }, "its shape is [4, 72]");
    refuses(
        "a",
        &TinyAdapter::random(1, 4, &["lm_head"]),
        "lm_head: the model has no such module that can take an adapter",
    );
    let changed = |change: fn(&mut TinyAdapter)| {
        let mut adapter = usual();
        change(&mut adapter);
        adapter
    };
    refuses(
        "a",
        &changed(|adapter| drop(adapter.tensors.pop_last())),
        "lora_B.weight: the weights have no such tensor",
    );
    refuses("a", &changed(|adapter| adapter.tensors.values_mut().for_each(|rows| rows[0][0] = f32::NAN)), "not finite");
    refuses(
        "a",
        &changed(|adapter| drop(adapter.tensors.insert("model.norm.weight".into(), vec![vec![1.0]]))),
        "model.norm.weight",
    );
    refuses("a", &TinyAdapter::on_every_module(1, 201), "--max-lora-rank");
    refuses("a", &TinyAdapter::on_every_module(1, 200), "--lora-memory-mib");
    refuses("base", &usual(), "the model's own name");

    assert_eq!([load("a", &usual()).0, load("a", &usual()).0, load("b", &usual()).0], [200; 3]);
    refuses("a", &TinyAdapter::on_every_module(2, 4), "load_inplace");
    refuses("c", &usual(), "--max-loras");
    let in_place =
        json!({"lora_name": "a", "lora_path": broadcasts.adapter("next", &adapters()[2]), "load_inplace": true});
    assert_eq!(server.post_text("/v1/load_lora_adapter", &in_place.to_string()).0, 200);
    let missing = json!({"lora_name": "a", "lora_path": broadcasts.folder("next").join("none")});
    assert_eq!(server.try_post("/load_lora_adapter", &missing).0, 404);
    assert_eq!(
        server.try_post(COMPLETIONS, &json!({"prompt": "a", "lora_path": "a"})).1["error"]["param"],
        "lora_path"
    );
}

#[test]
fn an_adapters_folder_is_a_model_to_serve_and_to_compare() {
    let broadcasts = Broadcasts::new();
    let base = TinyModel::random().save();
    let mut adapter = TinyAdapter::on_every_module(1, 4);
    assert!(refusal(command(broadcasts.adapter("a", &adapter), "")).contains("base_model_name_or_path"));
    adapter.config["base_model_name_or_path"] = json!(base.path());
    // prime-rl leaves PEFT's prefix out.
    let short_names = adapter.tensors.iter().map(|(name, rows)| (name.replace("base_model.model.", ""), rows.clone()));
    let folder =
        broadcasts.adapter("a", &TinyAdapter { tensors: short_names.collect(), config: adapter.config.clone() });
    let served = Server::start(&folder, "").post(COMPLETIONS, &request(None));
    assert_eq!(bits(&served), bits(&start_with_adapters("").post(COMPLETIONS, &request(Some("all")))));

    let with_template = broadcasts.adapter("b", &adapter);
    std::fs::write(with_template.join("chat_template.jinja"), "cab{{ messages[0].content }}").unwrap();
    let chat = json!({"messages": [{"role": "user", "content": "a"}]});
    assert_eq!(ids(&Server::start(&with_template, "").post("/tokenize", &chat)["tokens"]), byte_ids("caba"));

    let texts = base.path().join("texts.txt");
    let merged = adapter.merged_into(TinyModel::random()).save_as(Precision::F32, 1);
    std::fs::write(&texts, "abcbbacabccabacbbcab").unwrap();
    let [apart, moved] = [merged.path(), base.path()].map(|reference| {
        let mut compare = std::process::Command::new(env!("CARGO_BIN_EXE_verirow"));
        let output = broadcasts.folder("out");
        compare.arg("compare").arg(&texts).arg("--reference").arg(reference).arg("--candidate").arg(&folder);
        assert!(output_of(compare.arg("--output").arg(&output)).status.success());
        crate::families::read_json(output.join("summary.json"))["kl"]["mean"].as_f64().unwrap()
    });
    assert!(apart < 1e-8 && moved > 1e-4, "{apart} and {moved}");
}
