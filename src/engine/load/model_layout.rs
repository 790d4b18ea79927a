//! Describes everything about a served model except its weights. New weights and adapters must match it.

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use super::vision::TowerLayout;
use crate::backend::Backend;
use crate::checkpoint::{Checkpoint, LoadError};
use crate::engine::adapter::Adapter;
use crate::model::{AdapterUpdates, Architecture, Network, Precision, ProductLayout, Tasks};
use crate::sampling::RowLayout;
use crate::tensor::Arithmetic;
use crate::text::Tokenizer;

#[derive(Clone, Copy)]
pub struct AdapterLimits {
    pub count: usize,
    pub rank: usize,
    /// The memory that all adapters may take together.
    pub bytes: usize,
}

impl Default for AdapterLimits {
    fn default() -> Self {
        Self { count: usize::MAX, rank: usize::MAX, bytes: usize::MAX }
    }
}

pub(super) struct ModelLayout {
    pub architecture: Architecture,
    /// The served vision tower, and the digest of the weights that it was first loaded with.
    pub tower: Option<(TowerLayout, u128)>,
    pub tasks: Tasks,
    pub products: Vec<ProductLayout>,
    pub layout: RowLayout,
    pub precision: Precision,
    pub tokenizer: Arc<Tokenizer>,
    /// The identities of the model's settings, its sampling defaults and its template.
    pub identities: [String; 3],
}

impl ModelLayout {
    pub fn fingerprint<B: Backend>(&self, backend: &B, network: &Network<B>) -> String {
        let mut text = format!("{:x} {:x}\n{}", network.digest, self.tokenizer.digest(), self.identities.join("\n"));
        // Users have stored fingerprints for these weights with rounded activations, which give other bits.
        if network.has_weight_only && backend.kind() == "cpu" && self.precision.arithmetic == Arithmetic::Exact {
            text += "\nunrounded activations";
        }
        if let Some(head) = &network.score_head {
            text += &format!("\nscore {:x}", head.digest());
        }
        // Users have stored fingerprints for generating models that also embed, so those must not change.
        if let Some(embedding) = self.tasks.embedding.as_ref().filter(|_| !self.tasks.generates) {
            text += &format!("\nembedding {}", embedding.identity());
        }
        let digest = xxh3_64(text.as_bytes());
        format!("verirow-n{}-{}-{}-{digest:016x}", B::NUMERICS_VERSION, backend.kind(), self.precision.label())
    }

    /// Returns the fingerprint for prompts with images. `updated` is the digest of a tower that came with an update.
    pub fn image_fingerprint(&self, fingerprint: &str, updated: Option<u128>) -> Option<String> {
        self.tower.as_ref().map(|(layout, first)| layout.fingerprint(fingerprint, updated.unwrap_or(*first)))
    }

    /// Loads an adapter. `limits.bytes` is the memory that is left for it.
    pub fn load_adapter<B: Backend>(
        &self,
        backend: &mut B,
        name: &str,
        checkpoint: &Checkpoint,
        limits: AdapterLimits,
    ) -> Result<Adapter, LoadError> {
        let read = AdapterUpdates::read(checkpoint, &self.products, &self.architecture, &self.tokenizer, limits.rank)?;
        let bytes = read.bytes();
        let digest = read.digest;
        if bytes > limits.bytes {
            let needed = bytes.div_ceil(1 << 20);
            let left = limits.bytes >> 20;
            let cause = format!("it takes {needed} MiB, and other adapters leave {left} of --lora-memory-mib");
            return Err(checkpoint.error("too little memory", cause));
        }
        let weights = Box::new(backend.load_adapter(read.updates)?);
        backend.finish_loading()?;
        let source = checkpoint.name().to_owned();
        let head = read.head.map(Arc::new);
        Ok(Adapter {
            name: name.to_owned(),
            source,
            label: None,
            digest,
            bytes,
            head,
            adapts_vision: read.adapts_vision,
            weights,
        })
    }
}
