//! What a trainer writes for the tiny models: later weights, and adapters in PEFT's files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::reference::log_softmax;
use super::replies::{floats, list};
use super::server::{COMPLETIONS, Server};
use super::tiny_model::{Precision, TinyModel, write_tensors};
use super::tiny_tokenizer::VOCABULARY;

pub const GENERATED: &str = "vllm:generation_tokens_total";

impl TinyModel {
    /// Returns the endless model after `step` steps. Its layers differ, and its weights are still exact in bf16.
    pub fn at_step(step: u64) -> Self {
        let mut model = Self::endless();
        let mut random = ChaCha8Rng::seed_from_u64(step);
        for (_, rows) in model.tensors.iter_mut().filter(|(name, _)| step > 0 && name.ends_with("_proj.weight")) {
            rows[1..].iter_mut().flatten().for_each(|value| *value += random.random_range(-4..=4) as f32 / 128.0);
        }
        model
    }

    /// Returns the logprob of each token but the first, in f64.
    pub fn scores(&self, tokens: &[u32]) -> Vec<f64> {
        let rows = self.logits(tokens);
        rows.iter().zip(&tokens[1..]).map(|(row, &id)| log_softmax(&row[..VOCABULARY])[id as usize]).collect()
    }
}

pub struct TinyAdapter {
    pub tensors: BTreeMap<String, Vec<Vec<f32>>>,
    pub config: Value,
}

impl TinyAdapter {
    /// Returns an adapter of scale 2 for the modules whose names end in one of `modules`.
    pub fn random(seed: u64, rank: usize, modules: &[&str]) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut tensors = BTreeMap::new();
        let mut matrix = |rows, columns| {
            Vec::from_iter((0..rows).map(|_| Vec::from_iter((0..columns).map(|_| random.random_range(-0.06..0.06)))))
        };
        for (name, rows) in TinyModel::random().tensors {
            let module = name.trim_end_matches(".weight");
            if modules.iter().any(|ending| module.ends_with(ending)) {
                tensors.insert(format!("base_model.model.{module}.lora_A.weight"), matrix(rank, rows[0].len()));
                tensors.insert(format!("base_model.model.{module}.lora_B.weight"), matrix(rows.len(), rank));
            }
        }
        let config = json!({"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": modules});
        Self { tensors, config }
    }

    pub fn on_every_module(seed: u64, rank: usize) -> Self {
        Self::random(seed, rank, &["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"])
    }

    /// Adds `2 * B * A` to each of its modules.
    pub fn merged_into(&self, mut model: TinyModel) -> TinyModel {
        for (name, rows) in &mut model.tensors {
            let of = |side| self.tensors.get(&format!("base_model.model.{}", name.replace(".weight", side)));
            let (Some(down), Some(up)) = (of(".lora_A.weight"), of(".lora_B.weight")) else { continue };
            for (row, up) in rows.iter_mut().zip(up) {
                for (column, value) in row.iter_mut().enumerate() {
                    *value += 2.0 * up.iter().zip(down).map(|(up, down)| up * down[column]).sum::<f32>();
                }
            }
        }
        model
    }
}

/// The folder for `--updates-from`.
pub struct Broadcasts(TempDir);

impl Broadcasts {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn flag(&self) -> String {
        format!("--updates-from {}", self.0.path().display())
    }

    pub fn folder(&self, name: &str) -> PathBuf {
        let folder = self.0.path().join(name);
        std::fs::create_dir_all(&folder).unwrap();
        folder
    }

    /// Writes bare weights, without a config or a tokenizer.
    pub fn weights(&self, name: &str, model: &TinyModel) -> PathBuf {
        let folder = self.folder(name);
        write_tensors(&folder.join("model.safetensors"), &model.tensors, Precision::Bf16);
        folder
    }

    pub fn adapter(&self, name: &str, adapter: &TinyAdapter) -> PathBuf {
        let folder = self.folder(name);
        write_tensors(&folder.join("adapter_model.safetensors"), &adapter.tensors, Precision::F32);
        std::fs::write(folder.join("adapter_config.json"), adapter.config.to_string()).unwrap();
        folder
    }
}

impl Server {
    /// Calls a training route that takes no body.
    pub fn order(&self, path: &str) -> Value {
        let (status, text) = self.post_text(path, "");
        assert_eq!(status, 200, "{path}: {text}");
        serde_json::from_str(&text).unwrap()
    }

    /// Pauses the server until `send` has queued this many sequences, so that they are certain to share steps.
    pub fn admit_together<T: Send>(&self, sequences: usize, send: impl FnOnce() -> T + Send) -> T {
        self.order("/pause?mode=keep&clear_cache=false");
        std::thread::scope(|scope| {
            let replies = scope.spawn(send);
            self.wait_for_metric("vllm:num_requests_waiting", &[], sequences as f64);
            self.order("/resume");
            replies.join().unwrap()
        })
    }

    pub fn update(&self, folder: &Path) {
        assert_eq!(self.post("/update_weights", &json!({"weight_dir": folder})), json!({"status": "ok"}));
    }

    pub fn load_adapter(&self, name: &str, folder: &Path) {
        self.post("/load_lora_adapter", &json!({"lora_name": name, "lora_path": folder}));
    }

    /// Returns the logprob of each token but the first, from the model or from an adapter.
    pub fn scores(&self, model: Option<&str>, tokens: &[u32]) -> Vec<f64> {
        let body = json!({"model": model, "prompt": tokens, "echo": true, "logprobs": 0, "max_tokens": 0});
        floats(&json!(list(&self.post(COMPLETIONS, &body)["choices"][0]["logprobs"]["token_logprobs"])[1..]))
    }

    /// Waits until a few more tokens have been generated.
    pub fn wait_for_tokens(&self) {
        let before = self.metric(GENERATED, &[]);
        self.wait_until(GENERATED, &[], |now| now > before + 20.0);
    }
}

/// Returns a request to the generate route that outlasts any test, and so ends only when it is aborted.
pub fn endless_rollout(prompt: &[u32], seed: u64) -> Value {
    let params =
        json!({"seed": seed, "logprobs": 0, "logprobs_mode": "raw", "ignore_eos": true, "max_tokens": 150_000});
    json!({"token_ids": prompt, "sampling_params": params})
}

pub fn sampled_logprobs(choice: &Value) -> Vec<f64> {
    list(&choice["logprobs"]["content"]).iter().map(|entry| entry["logprob"].as_f64().unwrap()).collect()
}

pub fn largest_gap(a: &[f64], b: &[f64]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max)
}
