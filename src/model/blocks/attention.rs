//! Grouped-query attention with rotary positions, over the whole sequence or a window of it.

use serde_json::{Value, json};

use super::block::{Block, Output, Pass, RowCost};
use super::kv_groups::KvPlace;
use super::linear::{Linear, LinearSpec};
use super::loader::Loader;
use super::norm::NormSpec;
use crate::backend::{AttentionOp, Backend};
use crate::checkpoint::LoadError;
use crate::model::digest::TensorRole;
use crate::tensor::HeadShape;

pub struct AttentionSpec {
    pub heads: HeadShape,
    /// A row sees this many positions, its own included. Without a window it sees all.
    pub window: Option<usize>,
    pub rotates: bool,
    /// The modules of the queries, the keys and the values, in that order.
    pub qkv: LinearSpec,
    /// Norms over each head of the queries and of the keys, before the rotation. They share an epsilon.
    pub head_norms: Option<[NormSpec; 2]>,
    pub output: LinearSpec,
}

impl AttentionSpec {
    pub(super) fn identity(&self) -> Value {
        json!({"window": self.window, "rotates": self.rotates})
    }

    pub(super) fn cost(&self, hidden: usize) -> RowCost {
        let weights = hidden.saturating_mul(self.heads.qkv_width() + self.heads.query_width());
        RowCost { weights, per_position: 2 * self.heads.query_width() }
    }

    pub(super) fn load<B: Backend>(&self, loader: &mut Loader<B>) -> Result<impl Block<B> + use<B>, LoadError> {
        let mut head_norm = |norm: &NormSpec| norm.load_weight(loader, TensorRole::InnerNorm, self.heads.head_dim);
        let (head_norms, epsilon) = match &self.head_norms {
            Some([query, key]) => (Some([head_norm(query)?, head_norm(key)?]), query.epsilon),
            None => (None, 0.0),
        };
        Ok(Attention {
            place: loader.kv_groups.add_layer(self.heads),
            window: self.window.unwrap_or(usize::MAX),
            rotates: self.rotates,
            head_norms,
            epsilon,
            qkv: self.qkv.load(loader, loader.hidden)?,
            output: self.output.load(loader, self.heads.query_width())?,
        })
    }
}

struct Attention<B: Backend> {
    place: KvPlace,
    window: usize,
    rotates: bool,
    head_norms: Option<[B::Vector; 2]>,
    epsilon: f32,
    qkv: Linear<B>,
    output: Linear<B>,
}

impl<B: Backend> Block<B> for Attention<B> {
    fn forward(
        &self,
        pass: &mut Pass<B>,
        input: &B::Rows,
        [qkv, attended]: &mut [B::Rows; 2],
        output: Output<B::Rows>,
    ) {
        let &Self { place: KvPlace { group, layer }, window, rotates, epsilon, .. } = self;
        let op = AttentionOp { layer, window, rotates, head_norms: self.head_norms.as_ref(), epsilon };
        self.qkv.forward(pass.backend, input, Output::Store(qkv));
        pass.backend.attend(op, pass.batch, qkv, &mut pass.kv_pages[group], attended);
        self.output.forward(pass.backend, attended, output);
    }
}
