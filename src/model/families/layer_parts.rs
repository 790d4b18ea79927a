//! Builds one layer's blocks under the names that most families give them.

use super::decoder::Biases;
use crate::model::blocks::{
    AttentionSpec, ExpertWeightsSpec, ExpertsSpec, FeedForwardSpec, GateAndUp, GatedMlpSpec, KeySource, LayerSpec,
    LinearSpec, MixerSpec, NormKind, NormPlacement, NormSpec, QkNorms, QkvOrder, SublayerSpec, UnfusedMlpSpec,
};
use crate::model::config::{Config, ConfigError, Result};
use crate::tensor::{Activation, HeadShape, Pointwise, Span};

#[derive(Clone, Copy)]
pub struct LayerParts {
    /// The name of the module that lists the layers.
    pub stack: &'static str,
    pub index: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: HeadShape,
    pub epsilon: f32,
    pub norm_kind: NormKind,
    pub activation: Activation,
    /// If this is true, sliding layers use the model's second RoPE.
    pub has_sliding_rope: bool,
}

impl LayerParts {
    pub fn module(&self, name: &str) -> String {
        format!("{}.{}.{name}", self.stack, self.index)
    }

    pub fn linear(&self, modules: &[(&str, usize)], has_bias: bool) -> LinearSpec {
        let modules = modules.iter().map(|&(name, outputs)| (self.module(name), outputs)).collect();
        LinearSpec { modules, has_bias, is_transposed: false, is_clipped: false }
    }

    pub fn norm(&self, name: &str) -> NormSpec {
        NormSpec { module: self.module(name), epsilon: self.epsilon, kind: self.norm_kind }
    }

    pub fn qk_norms(&self) -> [NormSpec; 2] {
        ["self_attn.q_norm", "self_attn.k_norm"].map(|name| self.norm(name))
    }

    pub fn attention(&self, biases: Biases, window: Option<usize>) -> AttentionSpec {
        let heads = self.heads;
        let kv_width = self.heads.kv_width();
        let qkv =
            [("self_attn.q_proj", heads.query_width()), ("self_attn.k_proj", kv_width), ("self_attn.v_proj", kv_width)];
        AttentionSpec {
            heads,
            window,
            span: Span::Causal,
            inputs: self.hidden,
            rope: Some(usize::from(self.has_sliding_rope && window.is_some())),
            keys: KeySource::Own,
            qkv: self.linear(&qkv, biases != Biases::None),
            qkv_order: QkvOrder::Stacked,
            qk_norms: QkNorms::None,
            norms_values: false,
            query_scaling: None,
            score_divisor: None,
            sinks: None,
            output: self.linear(&[("self_attn.o_proj", self.hidden)], biases == Biases::All),
        }
    }

    /// Builds attention with a norm over each query head and each key head.
    pub fn normed_attention(&self, biases: Biases, window: Option<usize>) -> AttentionSpec {
        AttentionSpec { qk_norms: QkNorms::EachHead(self.qk_norms()), ..self.attention(biases, window) }
    }

    pub fn mlp(&self, module: &str, intermediate: usize) -> GatedMlpSpec {
        GatedMlpSpec {
            intermediate,
            activation: self.activation,
            gate_and_up: GateAndUp::Apart(["gate", "up"].map(|part| self.module(&format!("{module}.{part}_proj")))),
            down: self.linear(&[(&format!("{module}.down_proj"), self.hidden)], false),
        }
    }

    pub fn unfused_mlp(&self, module: &str, activation: Pointwise) -> UnfusedMlpSpec {
        let linear = |part: &str, outputs| self.linear(&[(&format!("{module}.{part}_proj"), outputs)], false);
        UnfusedMlpSpec {
            gate: linear("gate", self.intermediate),
            up: linear("up", self.intermediate),
            activation,
            down: linear("down", self.hidden),
        }
    }

    pub fn gated_mlp(&self) -> FeedForwardSpec {
        FeedForwardSpec::GatedMlp(self.mlp("mlp", self.intermediate))
    }

    /// Builds `mlp.experts` with the router `mlp.gate`. `default_counts` holds the defaults for the number of experts
    /// and the number of experts per token.
    pub fn experts(&self, config: Config, default_counts: [usize; 2], intermediate: usize) -> Result<ExpertsSpec> {
        let count = config.size("num_experts", Some(config.size("num_local_experts", Some(default_counts[0]))?))?;
        let per_row = config.size("num_experts_per_tok", Some(default_counts[1]))?;
        if per_row > count {
            return Err(ConfigError::invalid("num_experts_per_tok", format!("at most the {count} experts"), per_row));
        }
        let module = self.module("mlp.experts");
        let activation = self.activation;
        Ok(ExpertsSpec {
            router: self.linear(&[("mlp.gate", count)], false),
            weights: ExpertWeightsSpec { module, count, intermediate, activation, is_interleaved: false },
            per_row,
            renormalizes: true,
            scales: None,
            shared: None,
        })
    }

    /// Builds Llama's layer around `attention`: a gated MLP, and a norm before each block.
    pub fn pre_norm_layer(&self, attention: AttentionSpec) -> LayerSpec {
        self.pre_norm_blocks(attention.into(), self.gated_mlp())
    }

    pub fn pre_norm_blocks(&self, mixer: MixerSpec, feed_forward: FeedForwardSpec) -> LayerSpec {
        let before = |name| NormPlacement::Before(self.norm(name));
        LayerSpec::new(
            SublayerSpec { norm: before("input_layernorm"), block: mixer },
            SublayerSpec { norm: before("post_attention_layernorm"), block: feed_forward },
        )
    }
}
