//! Reads a LoRA adapter that PEFT saved, and rearranges its weights to match the network's fused matrices.

mod config;
mod head;

use std::collections::{BTreeMap, BTreeSet, HashMap};

pub use config::AdapterConfig;
use xxhash_rust::xxh3::Xxh3;

use super::blocks::{ModuleRun, ProductLayout};
use super::families::Architecture;
use super::heads::Head;
use crate::checkpoint::{Checkpoint, LoadError, Weights};
use crate::tensor::{LowRank, LowRankPart};
use crate::text::Tokenizer;

const PEFT_PREFIX: &str = "base_model.model.";
const TENSOR_ENDINGS: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];

/// One module's `lora_A` (`down`) and `lora_B` (`up`), row-major. `up` is already multiplied by the LoRA scale.
struct ModuleUpdate {
    rank: usize,
    down: Vec<f32>,
    up: Vec<f32>,
}

pub struct AdapterUpdates {
    /// One entry for each of the network's [`ProductLayout`]s. It is `None` where the adapter changes nothing.
    pub updates: Vec<Option<LowRank>>,
    /// The head of an adapter that is a classifier.
    pub head: Option<Head>,
    /// The hash of each module's update, and of the head. It doesn't depend on how the adapter's files are laid out.
    pub digest: u128,
    /// True if the adapter also has updates for the vision tower, which are not among `updates`.
    pub adapts_vision: bool,
}

impl AdapterUpdates {
    pub fn read(
        checkpoint: &Checkpoint,
        products: &[ProductLayout],
        model: &Architecture,
        tokenizer: &Tokenizer,
        max_rank: usize,
    ) -> Result<Self, LoadError> {
        let config = AdapterConfig::read(checkpoint)?;
        let weights = Weights::of_adapter(checkpoint)?;
        let (head, head_tensors) = head::read_head(checkpoint, &config, &weights, model, tokenizer)?;
        let renames = model.renames();
        let runs = products.iter().flat_map(|product| product.runs.iter().map(move |run| (run, product.inputs)));
        let shapes: HashMap<_, _> = runs.map(|(run, inputs)| (&run.module, [run.module_outputs, inputs])).collect();
        let mut modules = BTreeMap::new();
        for stem in stems(checkpoint, &weights, &head_tensors)? {
            let module = stem.strip_prefix(PEFT_PREFIX).unwrap_or(stem);
            let fail = |cause: &str| checkpoint.error(stem, cause);
            let mut ours = renames.iter().fold(module.to_owned(), |name, (stored, ours)| name.replace(stored, ours));
            // An embedding model is adapted as a bare model, whose modules lack the prefix.
            if !model.spec.has_lm_head && ours.starts_with("layers.") {
                ours.insert_str(0, "model.");
            }
            let Some(&[outputs, inputs]) = shapes.get(&ours) else {
                return Err(fail(
                    "the model has no such module that can take an adapter; embeddings, the head and experts can't",
                ));
            };
            if !config.targets(module) {
                return Err(fail("the config's `target_modules` leave this module out, so it would be ignored"));
            }
            let rank = config.rank_of(module);
            if !(1..=max_rank).contains(&rank) {
                return Err(fail(&format!("its rank is {rank}, and must be from 1 to {max_rank} (--max-lora-rank)")));
            }
            let read = |ending: &str, shape: &[usize]| {
                weights.tensor(&format!("{stem}{ending}"), shape).map(|tensor| tensor.values())
            };
            let down = read(TENSOR_ENDINGS[0], &[rank, inputs])?;
            let mut up = read(TENSOR_ENDINGS[1], &[outputs, rank])?;
            let scale = config.scale_of(module);
            up.iter_mut().for_each(|value| *value *= scale);
            if !down.iter().chain(&up).all(|value| value.is_finite()) {
                return Err(fail("it has a value that is not finite"));
            }
            // `lora_B` may be zero, because it is initialized that way. If `lora_A` were zero too, neither could have
            // been trained.
            if checkpoint.is_update() && down.iter().all(|&value| value == 0.0) {
                return Err(fail("its `lora_A` is all zeros; is the file still being written?"));
            }
            if modules.insert(ours, ModuleUpdate { rank, down, up }).is_some() {
                return Err(fail("the adapter has this module under two names"));
            }
        }
        Ok(Self {
            updates: products.iter().map(|product| arrange(product, &modules)).collect(),
            digest: digest(&modules, head.as_ref()),
            head,
            adapts_vision: weights.of_vision_tower(&[]).is_some(),
        })
    }

    pub fn bytes(&self) -> usize {
        self.updates.iter().flatten().map(LowRank::bytes).sum::<usize>() + self.head.as_ref().map_or(0, Head::bytes)
    }
}

/// Returns the names of the adapter's modules, as they are stored. The head is not among them.
fn stems<'a>(
    checkpoint: &Checkpoint,
    weights: &'a Weights,
    head_tensors: &[String],
) -> Result<BTreeSet<&'a str>, LoadError> {
    let stem = |name: &'a str| {
        let stem = TENSOR_ENDINGS.iter().find_map(|ending| name.strip_suffix(ending));
        let cause =
            "only the `lora_A` and `lora_B` of linear modules are supported; merge the adapter into its model instead";
        stem.ok_or_else(|| checkpoint.error(name, cause))
    };
    let mut names = weights.names();
    for name in head_tensors {
        names.remove(name.as_str());
    }
    let stems: BTreeSet<_> = names.into_iter().map(stem).collect::<Result<_, _>>()?;
    if stems.is_empty() {
        Err(checkpoint.error("tensors", "the adapter has none for the text model"))
    } else {
        Ok(stems)
    }
}

fn arrange(product: &ProductLayout, modules: &BTreeMap<String, ModuleUpdate>) -> Option<LowRank> {
    let mut update = LowRank { inputs: product.inputs, down: Vec::new(), parts: Vec::new() };
    let mut first_ranks = HashMap::new();
    let mut outputs = 0..0;
    for runs in product.runs.chunk_by(|a, b| a.module == b.module) {
        outputs = outputs.end..outputs.end + runs.iter().map(|run| run.rows.len()).sum::<usize>();
        let Some(&ModuleUpdate { rank, ref down, ref up }) = modules.get(&runs[0].module) else { continue };
        let first_rank = *first_ranks.entry(&runs[0].module).or_insert_with(|| {
            let first = update.padded_rank();
            update.down.extend(LowRank::in_blocks(down, product.inputs));
            first
        });
        let rows = runs.iter().flat_map(|ModuleRun { rows, .. }| &up[rows.start * rank..rows.end * rank]);
        let up = LowRank::in_blocks(&Vec::from_iter(rows.copied()), rank);
        update.parts.push(LowRankPart { ranks: first_rank..first_rank + rank, outputs: outputs.clone(), up });
    }
    update.down.shrink_to_fit();
    (!update.parts.is_empty()).then_some(update)
}

/// Users store fingerprints, so this must never change.
fn digest(modules: &BTreeMap<String, ModuleUpdate>, head: Option<&Head>) -> u128 {
    let mut hasher = Xxh3::new();
    for (name, ModuleUpdate { rank, down, up }) in modules {
        hasher.update(format!("{name} {rank}\n").as_bytes());
        hasher.update(bytemuck::cast_slice(down.as_slice()));
        hasher.update(bytemuck::cast_slice(up.as_slice()));
    }
    if let Some(head) = head {
        hasher.update(format!("score {:x}\n", head.digest()).as_bytes());
    }
    hasher.digest128()
}
