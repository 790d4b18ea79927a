//! Small generated Llama checkpoints. Their heads are wider than their tokenizer, and the padding has the largest
//! logits of every row.

use std::collections::BTreeMap;
use std::path::Path;

use rand::{RngExt, SeedableRng};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::tiny_tokenizer::{END_ID, VOCABULARY, tokenizer_config, tokenizer_json};

pub const STRIDE: usize = 300;
pub(super) const LAYERS: usize = 2;
pub(super) const QUERY_HEADS: usize = 6;
pub(super) const KV_HEADS: usize = 2;
pub(super) const HEAD_DIM: usize = 12;
pub(super) const THETA: f64 = 500.0;
pub(super) const EPSILON: f64 = 1e-5;
const INTERMEDIATE: usize = 72;
const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

#[derive(Clone, Copy)]
pub enum Precision {
    Bf16,
    F16,
    F32,
}

pub struct TinyModel {
    /// The rows of each tensor, by name. A vector has one row.
    pub tensors: BTreeMap<String, Vec<Vec<f32>>>,
    pub config: Value,
}

impl TinyModel {
    /// `weight` makes each value of the layers' matrices, the embedding and the head.
    fn new(hidden: usize, mut weight: impl FnMut() -> f32) -> Self {
        let mut shapes = vec![(EMBEDDING.to_owned(), STRIDE, hidden), (HEAD.to_owned(), STRIDE, hidden)];
        shapes.push(("model.norm.weight".to_owned(), 1, hidden));
        for layer in 0..LAYERS {
            let parts = [
                ("input_layernorm", 1, hidden),
                ("self_attn.q_proj", QUERY_HEADS * HEAD_DIM, hidden),
                ("self_attn.k_proj", KV_HEADS * HEAD_DIM, hidden),
                ("self_attn.v_proj", KV_HEADS * HEAD_DIM, hidden),
                ("self_attn.o_proj", hidden, QUERY_HEADS * HEAD_DIM),
                ("post_attention_layernorm", 1, hidden),
                ("mlp.gate_proj", INTERMEDIATE, hidden),
                ("mlp.up_proj", INTERMEDIATE, hidden),
                ("mlp.down_proj", hidden, INTERMEDIATE),
            ];
            shapes.extend(
                parts.map(|(name, rows, columns)| (format!("model.layers.{layer}.{name}.weight"), rows, columns)),
            );
        }
        let mut tensors = BTreeMap::new();
        for (name, rows, columns) in shapes {
            let centre = if rows == 1 { 1.0 } else { 0.0 };
            tensors.insert(name, (0..rows).map(|_| (0..columns).map(|_| centre + weight()).collect()).collect());
        }
        let config = json!({
            "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": STRIDE, "hidden_size": hidden,
            "intermediate_size": INTERMEDIATE, "num_hidden_layers": LAYERS, "num_attention_heads": QUERY_HEADS,
            "num_key_value_heads": KV_HEADS, "head_dim": HEAD_DIM, "rope_theta": THETA, "rms_norm_eps": EPSILON,
            "max_position_embeddings": 512, "tie_word_embeddings": false, "eos_token_id": END_ID,
        });
        Self { tensors, config }
    }

    /// Returns a model that mostly says `a`, `b` and `c`, in an order that depends on the context, so that looked-up
    /// drafts are often right and often wrong. It hardly ever ends by itself. Its weights are exact in every precision.
    pub fn random() -> Self {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(7);
        let mut model = Self::new(56, || random.random_range(-32..=32) as f32 / 128.0);
        // Dimension 0 is a constant that no layer changes, and serves the head as a bias.
        for (name, rows) in &mut model.tensors {
            if name.ends_with("o_proj.weight") || name.ends_with("down_proj.weight") {
                rows[0].fill(0.0);
            }
        }
        for id in 0..STRIDE {
            let embedding = &mut model.tensors.get_mut(EMBEDDING).unwrap()[id];
            embedding.iter_mut().for_each(|value| *value *= 4.0);
            embedding[0] = 4.0;
            model.tensors.get_mut(HEAD).unwrap()[id][0] = match id {
                97..=99 => 2.5,
                VOCABULARY.. => 6.0,
                _ if id == END_ID as usize => -4.0,
                _ => 0.0,
            };
        }
        model
    }

    /// Returns the random model, with room for a reply that outlasts any test.
    pub fn endless() -> Self {
        let mut model = Self::random();
        model.config["max_position_embeddings"] = 200_000.into();
        model
    }

    /// Returns a model that follows each token of `script` with the next one, and ends after any other token.
    pub fn scripted(script: &[u32]) -> Self {
        let mut model = Self::new(STRIDE, || 0.0);
        for id in 0..VOCABULARY {
            let next = script.windows(2).find(|pair| pair[0] as usize == id).map_or(END_ID, |pair| pair[1]);
            model.tensors.get_mut(EMBEDDING).unwrap()[id][id] = 1.0;
            let head = model.tensors.get_mut(HEAD).unwrap();
            head[next as usize][id] = 0.5;
            head[VOCABULARY..].iter_mut().for_each(|padding| padding[id] = 1.0);
        }
        model
    }

    pub fn save(&self) -> TempDir {
        self.save_as(Precision::Bf16, 1)
    }

    pub fn save_as(&self, precision: Precision, shards: usize) -> TempDir {
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, json: &Value| std::fs::write(folder.path().join(name), json.to_string()).unwrap();
        write("config.json", &self.config);
        write("tokenizer.json", &tokenizer_json());
        write("tokenizer_config.json", &tokenizer_config());
        let mut index = json!({"weight_map": {}});
        for shard in 0..shards {
            let file = if shards == 1 { "model.safetensors".to_owned() } else { format!("model-{shard}.safetensors") };
            let tensors: Vec<_> = self.tensors.iter().skip(shard).step_by(shards).collect();
            write_tensors(&folder.path().join(&file), tensors.iter().copied(), precision);
            tensors.iter().for_each(|(name, _)| index["weight_map"][name] = file.as_str().into());
        }
        if shards > 1 {
            write("model.safetensors.index.json", &index);
        }
        folder
    }
}

pub fn write_tensors<'a>(
    path: &Path,
    tensors: impl IntoIterator<Item = (&'a String, &'a Vec<Vec<f32>>)>,
    precision: Precision,
) {
    let (dtype, encode): (_, fn(&f32) -> Vec<u8>) = match precision {
        Precision::Bf16 => (Dtype::BF16, |&value| half::bf16::from_f32(value).to_le_bytes().into()),
        Precision::F16 => (Dtype::F16, |&value| half::f16::from_f32(value).to_le_bytes().into()),
        Precision::F32 => (Dtype::F32, |value| value.to_le_bytes().into()),
    };
    let encoded = Vec::from_iter(tensors.into_iter().map(|(name, rows)| {
        let shape = if rows.len() == 1 { vec![rows[0].len()] } else { vec![rows.len(), rows[0].len()] };
        (name, shape, Vec::from_iter(rows.iter().flatten().flat_map(encode)))
    }));
    let views =
        encoded.iter().map(|(name, shape, bytes)| (name, TensorView::new(dtype, shape.clone(), bytes).unwrap()));
    safetensors::serialize_to_file(views, None, path).unwrap();
}
