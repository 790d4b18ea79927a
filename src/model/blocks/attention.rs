//! Grouped-query attention with RoPE, over the whole sequence or a sliding window.

use serde_json::json;

use super::block::{Block, Identity, Output, Pass, RowCost, Stage, identity, take};
use super::linear::{Arrangement, Linear, LinearSpec};
use super::loader::Loader;
use super::norm::NormSpec;
use crate::backend::{AttentionOp, Backend};
use crate::checkpoint::LoadError;
use crate::model::fingerprint::TensorRole;
use crate::tensor::{AttentionMask, HeadShape, Pointwise, Span};

/// The query and key norms. They run before RoPE and share an epsilon.
pub enum QkNorms<N> {
    None,
    EachHead([N; 2]),
    AllHeads([N; 2]),
    /// Only the query heads are normalized, because the layer has no keys of its own.
    EachQuery(N),
}

#[derive(Clone, Copy, PartialEq)]
pub enum KeySource {
    Own,
    /// The layer has only queries, and shares another layer's keys and values. The index counts only the layers that
    /// store keys and values.
    Shared(usize),
}

/// The order in which a checkpoint stores the outputs of the query, key and value projections.
#[derive(Clone, Copy, PartialEq)]
pub enum QkvOrder {
    /// All queries, then all keys, then all values.
    Stacked,
    /// Like `Stacked`, with a gate of the same size after each query head. The gate's sigmoid multiplies that head's
    /// output.
    GatedQueries,
    /// One module has the query, the key and the value of the first head, then those of the second, and so on.
    ByHead,
}

/// Llama 4's attention temperature: a query is multiplied by `1 + beta * ln(1 + floor(position / period))`.
#[derive(Clone, Copy)]
pub struct QueryScaling {
    pub beta: f32,
    pub period: usize,
}

impl QueryScaling {
    fn factor(self, position: usize) -> f32 {
        1.0 + self.beta * libm::logf((1 + position / self.period) as f32)
    }

    pub fn changes(self, position: usize) -> bool {
        self.factor(position) != 1.0
    }
}

pub struct AttentionSpec {
    pub heads: HeadShape,
    /// The sliding window: a token attends to this many positions, including its own. `None` means full attention.
    pub window: Option<usize>,
    pub span: Span,
    /// The width of a row of the input.
    pub inputs: usize,
    /// The index of the layer's RoPE in the model's list, or `None` if the layer has no RoPE.
    pub rope: Option<usize>,
    pub keys: KeySource,
    /// The modules of the queries, the keys and the values, in that order.
    pub qkv: LinearSpec,
    pub qkv_order: QkvOrder,
    pub qk_norms: QkNorms<NormSpec>,
    /// Each value head has a norm without a weight, which shares the others' epsilon.
    pub norms_values: bool,
    pub query_scaling: Option<QueryScaling>,
    /// Scores are divided by this. The default is `sqrt(head_dim)`.
    pub score_divisor: Option<f32>,
    /// The name of the tensor of attention sinks. A head's sink is an extra score that joins the softmax but has no
    /// value.
    pub sinks: Option<String>,
    pub output: LinearSpec,
}

impl AttentionSpec {
    pub(super) fn identity(&self) -> Identity {
        let flag = |is_set: bool| is_set.then_some(true.into());
        identity([
            ("window", Some(json!(self.window))),
            ("rotates", Some(self.rope.is_some().into())),
            ("score_divisor", self.score_divisor.map(|divisor| json!([divisor, self.heads.head_dim]))),
            ("shared_keys", if let KeySource::Shared(layer) = self.keys { Some(layer.into()) } else { None }),
            ("query_scaling", self.query_scaling.map(|scaling| json!([scaling.beta, scaling.period]))),
            ("value_norm", flag(self.norms_values)),
            ("sinks", flag(self.sinks.is_some())),
            ("attention_gate", flag(self.qkv_order == QkvOrder::GatedQueries)),
            ("qkv_by_head", flag(self.qkv_order == QkvOrder::ByHead)),
        ])
    }

    pub(super) fn cost(&self, hidden: usize) -> RowCost {
        let outputs = self.qkv.outputs() + self.heads.query_width();
        RowCost { weights: hidden.saturating_mul(outputs), per_position: 2 * self.heads.query_width() }
    }

    pub(super) fn load<B: Backend>(&self, loader: &mut Loader<B>) -> Result<impl Block<B> + use<B>, LoadError> {
        let heads = self.heads;
        let mut load = |norm: &NormSpec, width| norm.load_weight(loader, TensorRole::InnerNorm, width);
        let (qk_norms, epsilon) = match &self.qk_norms {
            QkNorms::None => (QkNorms::None, 0.0),
            QkNorms::EachQuery(query) => (QkNorms::EachQuery(load(query, heads.head_dim)?), query.epsilon),
            QkNorms::EachHead([query, key]) => {
                (QkNorms::EachHead([load(query, heads.head_dim)?, load(key, heads.head_dim)?]), query.epsilon)
            }
            QkNorms::AllHeads([query, key]) => {
                (QkNorms::AllHeads([load(query, heads.query_width())?, load(key, heads.kv_width())?]), query.epsilon)
            }
        };
        let layer = if let KeySource::Shared(layer) = self.keys { layer } else { loader.kv_layers };
        loader.kv_layers += usize::from(self.keys == KeySource::Own);
        Ok(Attention {
            layer,
            stores_keys: self.keys == KeySource::Own,
            attention_mask: AttentionMask { window: self.window.unwrap_or(usize::MAX), span: self.span },
            rope: self.rope,
            heads,
            qk_norms,
            value_norm: self.norms_values.then(|| loader.backend.load_vector(vec![1.0; heads.head_dim])).transpose()?,
            epsilon,
            query_scaling: self.query_scaling,
            score_divisor: self.score_divisor.unwrap_or((heads.head_dim as f32).sqrt()),
            sinks: self.sinks.as_ref().map(|name| loader.vector(name, heads.query_heads)).transpose()?,
            is_gated: self.qkv_order == QkvOrder::GatedQueries,
            qkv: self.qkv.load_arranged(loader, self.inputs, loader.quantization, self.stacked())?,
            output: self.output.load(loader, heads.query_width())?,
        })
    }

    /// Puts the outputs in the order that the attention op reads: queries, keys, values, and any gates.
    fn stacked(&self) -> Arrangement {
        let HeadShape { query_heads, head_dim, .. } = self.heads;
        // This takes one of the `parts` of each head from the first module.
        let of_each_head = |part: usize, parts: usize| {
            (0..query_heads)
                .map(move |head| (head * parts + part) * head_dim)
                .map(move |start| (0, start..start + head_dim))
        };
        match self.qkv_order {
            QkvOrder::Stacked => self.qkv.in_order(),
            QkvOrder::GatedQueries => {
                let keys_and_values = self.qkv.in_order().into_iter().skip(1);
                of_each_head(0, 2).chain(keys_and_values).chain(of_each_head(1, 2)).collect()
            }
            QkvOrder::ByHead => (0..3).flat_map(|part| of_each_head(part, 3)).collect(),
        }
    }
}

struct Attention<B: Backend> {
    layer: usize,
    stores_keys: bool,
    attention_mask: AttentionMask,
    rope: Option<usize>,
    heads: HeadShape,
    qk_norms: QkNorms<B::Vector>,
    value_norm: Option<B::Vector>,
    epsilon: f32,
    query_scaling: Option<QueryScaling>,
    score_divisor: f32,
    sinks: Option<B::Vector>,
    is_gated: bool,
    qkv: Linear<B>,
    output: Linear<B>,
}

impl<B: Backend> Attention<B> {
    /// Computes the queries, keys and values, up to the norms that the attention op applies itself.
    fn project(&self, pass: &mut Pass<B>, input: &B::Rows, qkv: &mut B::Rows) {
        let &Self { heads, epsilon, .. } = self;
        let keys = heads.query_width();
        let values = heads.query_width() + heads.kv_width();
        let gates = heads.qkv_width();
        self.qkv.forward(pass, input, Output::Store(qkv));
        match &self.qk_norms {
            QkNorms::None | QkNorms::EachHead(_) => {}
            QkNorms::EachQuery(query) => pass.backend.rms_norm_columns(qkv, 0..keys, query, epsilon),
            QkNorms::AllHeads([query, key]) => {
                pass.backend.rms_norm_columns(qkv, 0..keys, query, epsilon);
                pass.backend.rms_norm_columns(qkv, keys..values, key, epsilon);
            }
        }
        if let Some(ones) = &self.value_norm {
            pass.backend.rms_norm_columns(qkv, values..gates, ones, epsilon);
        }
        if let Some(scaling) = self.query_scaling {
            let factors = Vec::from_iter(pass.batch.positions().iter().map(|&position| scaling.factor(position)));
            // A factor of one changes no bit, so skipping the op keeps each row independent of its batch.
            if factors.iter().any(|&factor| factor != 1.0) {
                pass.backend.scale_columns(qkv, 0..keys, &factors);
            }
        }
    }
}

impl<B: Backend> Block<B> for Attention<B> {
    fn forward(&self, pass: &mut Pass<B>, input: &B::Rows, scratch: &mut [B::Rows], output: Output<B::Rows>) {
        let &Self { layer, heads, epsilon, score_divisor, .. } = self;
        let ([qkv, attended], _) = take(scratch);
        let mut op = AttentionOp {
            layer,
            stores_keys: false,
            attention_mask: (pass.stage != Stage::Keys).then_some(self.attention_mask),
            rope: None,
            head_norms: None,
            epsilon,
            score_divisor,
            sinks: self.sinks.as_ref(),
        };
        if pass.stage != Stage::Queries {
            self.project(pass, input, qkv);
            op.stores_keys = self.stores_keys;
            op.rope = self.rope;
            if let QkNorms::EachHead(weights) = &self.qk_norms {
                op.head_norms = Some(weights);
            }
        }
        pass.backend.attend(op, pass.batch, qkv, pass.pages, attended);
        if pass.stage == Stage::Keys {
            return;
        }
        let gates = heads.qkv_width();
        if self.is_gated {
            pass.backend.multiply_rows(attended, qkv, gates..gates + heads.query_width(), Pointwise::Sigmoid);
        }
        self.output.forward(pass, attended, output);
    }
}
