//! One layer of the decoder: attention, then a gated MLP, each added to the residual.

use super::config::{LayerConfig, ModelConfig};
use crate::backend::{Attention, Backend, BackendError};
use crate::checkpoint::{LoadError, Weights};
use crate::tensor::{Batch, Quantization};

impl From<BackendError> for LoadError {
    fn from(error: BackendError) -> Self {
        Self::new(error)
    }
}

/// Buffers that every layer of every step reuses.
#[derive(Default)]
pub struct Activations<R> {
    pub residual: R,
    pub normed: R,
    qkv: R,
    inner: R,
}

pub struct Layer<B: Backend> {
    index: usize,
    config: LayerConfig,
    epsilon: f32,
    attention_norm: B::Vector,
    qkv: B::Matrix,
    qkv_bias: Option<B::Vector>,
    head_norms: Option<[B::Vector; 2]>,
    attention_out: B::Matrix,
    attention_out_bias: Option<B::Vector>,
    mlp_norm: B::Vector,
    gate_and_up: B::Matrix,
    down: B::Matrix,
}

impl<B: Backend> Layer<B> {
    pub fn load(
        backend: &mut B,
        weights: &Weights,
        config: &ModelConfig,
        quantization: Option<Quantization>,
        index: usize,
    ) -> Result<Self, LoadError> {
        let ModelConfig { hidden, intermediate, heads, .. } = *config;
        let tensor = |name: &str, shape: &[usize]| weights.tensor(&format!("model.layers.{index}.{name}"), shape);
        let mut vector = |parts: &[(&str, usize)]| -> Result<_, LoadError> {
            let parts: Vec<_> = parts.iter().map(|&(name, width)| tensor(name, &[width])).collect::<Result<_, _>>()?;
            Ok(backend.load_vector(parts.iter().flat_map(|part| part.values()).collect())?)
        };
        let qkv_biases = [
            ("self_attn.q_proj.bias", heads.query_width()),
            ("self_attn.k_proj.bias", heads.kv_width()),
            ("self_attn.v_proj.bias", heads.kv_width()),
        ];
        let mut head_norm = |name| vector(&[(name, heads.head_dim)]);
        let head_norms = if config.head_norms {
            Some([head_norm("self_attn.q_norm.weight")?, head_norm("self_attn.k_norm.weight")?])
        } else {
            None
        };
        Ok(Self {
            index,
            config: config.layers[index],
            epsilon: config.norm_epsilon,
            head_norms,
            attention_norm: vector(&[("input_layernorm.weight", hidden)])?,
            mlp_norm: vector(&[("post_attention_layernorm.weight", hidden)])?,
            qkv_bias: config.qkv_bias.then(|| vector(&qkv_biases)).transpose()?,
            attention_out_bias: config
                .attention_out_bias
                .then(|| vector(&[("self_attn.o_proj.bias", hidden)]))
                .transpose()?,
            qkv: backend.load_matrix(
                &[
                    tensor("self_attn.q_proj.weight", &[heads.query_width(), hidden])?,
                    tensor("self_attn.k_proj.weight", &[heads.kv_width(), hidden])?,
                    tensor("self_attn.v_proj.weight", &[heads.kv_width(), hidden])?,
                ],
                quantization,
            )?,
            attention_out: backend
                .load_matrix(&[tensor("self_attn.o_proj.weight", &[hidden, heads.query_width()])?], quantization)?,
            gate_and_up: backend.load_gated_matrix(
                tensor("mlp.gate_proj.weight", &[intermediate, hidden])?,
                tensor("mlp.up_proj.weight", &[intermediate, hidden])?,
                quantization,
            )?,
            down: backend.load_matrix(&[tensor("mlp.down_proj.weight", &[hidden, intermediate])?], quantization)?,
        })
    }

    pub fn forward(&self, backend: &mut B, batch: &Batch, cache: &mut B::Cache, buffers: &mut Activations<B::Rows>) {
        let Activations { residual, normed, qkv, inner } = buffers;
        let attention = Attention {
            layer: self.index,
            window: self.config.window.unwrap_or(usize::MAX),
            rotates: self.config.rotates,
            head_norms: self.head_norms.as_ref(),
            epsilon: self.epsilon,
        };
        backend.rms_norm(residual, &self.attention_norm, self.epsilon, normed);
        backend.project(normed, &self.qkv, qkv);
        self.qkv_bias.iter().for_each(|bias| backend.add_bias(qkv, bias));
        backend.attend(attention, batch, qkv, cache, inner);
        backend.project_onto(inner, &self.attention_out, residual);
        self.attention_out_bias.iter().for_each(|bias| backend.add_bias(residual, bias));

        backend.rms_norm(residual, &self.mlp_norm, self.epsilon, normed);
        backend.project(normed, &self.gate_and_up, inner);
        backend.project_onto(inner, &self.down, residual);
    }
}
