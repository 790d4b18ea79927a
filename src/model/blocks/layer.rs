//! A decoder layer: a token mixer (attention or Gated DeltaNet), and then a feed-forward block. Each has its own norms
//! and adds to the residual stream. This is the only file that lists the kinds of block.

use serde_json::Value;

use super::attention::{AttentionSpec, KeySource};
use super::block::{Block, Identity, Pass, RowCost, Stage, identity};
use super::delta_net::DeltaNetSpec;
use super::experts::ExpertsSpec;
use super::layer_inputs::LayerInputGateSpec;
use super::loader::Loader;
use super::mlp::GatedMlpSpec;
use super::mlp_and_experts::MlpAndExpertsSpec;
use super::sublayer::{NormPlacement, Stream, Sublayer, SublayerSpec};
use super::unfused_mlp::UnfusedMlpSpec;
use super::ungated_mlp::UngatedMlpSpec;
use crate::backend::Backend;
use crate::checkpoint::LoadError;
use crate::tensor::{CacheNeeds, Pointwise};

pub enum MixerSpec {
    Attention(Box<AttentionSpec>),
    DeltaNet(DeltaNetSpec),
}

pub enum FeedForwardSpec {
    GatedMlp(GatedMlpSpec),
    UngatedMlp(UngatedMlpSpec),
    UnfusedMlp(UnfusedMlpSpec),
    Experts(Box<ExpertsSpec>),
    MlpAndExperts(Box<MlpAndExpertsSpec>),
}

impl From<AttentionSpec> for MixerSpec {
    fn from(attention: AttentionSpec) -> Self {
        Self::Attention(Box::new(attention))
    }
}

impl From<UngatedMlpSpec> for FeedForwardSpec {
    fn from(mlp: UngatedMlpSpec) -> Self {
        Self::UngatedMlp(mlp)
    }
}

impl From<ExpertsSpec> for FeedForwardSpec {
    fn from(experts: ExpertsSpec) -> Self {
        Self::Experts(Box::new(experts))
    }
}

impl FeedForwardSpec {
    pub fn load<B: Backend>(&self, loader: &mut Loader<B>) -> Result<Box<dyn Block<B>>, LoadError> {
        Ok(match self {
            Self::GatedMlp(mlp) => Box::new(mlp.load(loader)?),
            Self::UngatedMlp(mlp) => Box::new(mlp.load(loader)?),
            Self::UnfusedMlp(mlp) => Box::new(mlp.load(loader)?),
            Self::Experts(experts) => Box::new(experts.load(loader)?),
            Self::MlpAndExperts(both) => Box::new(both.load(loader)?),
        })
    }
}

impl MixerSpec {
    pub fn load<B: Backend>(&self, loader: &mut Loader<B>) -> Result<Box<dyn Block<B>>, LoadError> {
        Ok(match self {
            Self::Attention(attention) => Box::new(attention.load(loader)?),
            Self::DeltaNet(delta_net) => Box::new(delta_net.load(loader)?),
        })
    }

    pub fn add_needs(&self, needs: &mut CacheNeeds) {
        match self {
            Self::Attention(attention) if attention.keys != KeySource::Own => {}
            Self::Attention(attention) => needs.attention.push((attention.heads, attention.window)),
            Self::DeltaNet(delta_net) => needs.recurrent.push(delta_net.shape),
        }
    }
}

pub struct LayerSpec {
    pub mixer: SublayerSpec<MixerSpec>,
    pub feed_forward: SublayerSpec<FeedForwardSpec>,
    /// If this is true, the feed-forward block reads the layer's input, without the mixer's result.
    pub is_parallel: bool,
    pub input_gate: Option<SublayerSpec<LayerInputGateSpec>>,
    /// This multiplies what each block adds to the residual stream.
    pub branch_scale: Option<f32>,
    /// The name of a one-value tensor that multiplies the residual stream at the end of the layer.
    pub output_scale: Option<String>,
}

impl LayerSpec {
    pub fn new(mixer: SublayerSpec<MixerSpec>, feed_forward: SublayerSpec<FeedForwardSpec>) -> Self {
        Self { mixer, feed_forward, is_parallel: false, input_gate: None, branch_scale: None, output_scale: None }
    }

    pub fn identity(&self) -> Identity {
        let mut settings = match &self.mixer.block {
            MixerSpec::Attention(attention) => attention.identity(),
            MixerSpec::DeltaNet(delta_net) => delta_net.identity(),
        };
        settings.extend(match &self.feed_forward.block {
            FeedForwardSpec::GatedMlp(mlp) => mlp.identity(),
            FeedForwardSpec::UngatedMlp(mlp) => mlp.identity(),
            FeedForwardSpec::UnfusedMlp(mlp) => mlp.identity(),
            FeedForwardSpec::Experts(experts) => experts.identity(),
            FeedForwardSpec::MlpAndExperts(both) => both.experts.identity(),
        });
        let placement = |norm: &NormPlacement| match norm {
            NormPlacement::Before(_) => None,
            NormPlacement::After(_) => Some("after".into()),
            NormPlacement::Around(_) => Some("around".into()),
        };
        settings.extend(identity([
            ("mixer_norm", placement(&self.mixer.norm)),
            ("feed_forward_norm", placement(&self.feed_forward.norm)),
            ("parallel", self.is_parallel.then_some(true.into())),
            ("branch_scale", self.branch_scale.map(Value::from)),
        ]));
        settings
    }

    pub fn cost(&self, hidden: usize) -> RowCost {
        let mixer = match &self.mixer.block {
            MixerSpec::Attention(attention) => attention.cost(hidden),
            MixerSpec::DeltaNet(delta_net) => delta_net.cost(hidden),
        };
        let feed_forward = match &self.feed_forward.block {
            FeedForwardSpec::GatedMlp(mlp) => mlp.cost(hidden).weights,
            FeedForwardSpec::UngatedMlp(mlp) => mlp.cost(hidden).weights,
            FeedForwardSpec::UnfusedMlp(mlp) => mlp.cost(hidden).weights,
            FeedForwardSpec::Experts(experts) => experts.cost(hidden).weights,
            FeedForwardSpec::MlpAndExperts(both) => {
                both.mlp.cost(hidden).weights.saturating_add(both.experts.cost(hidden).weights)
            }
        };
        RowCost { weights: mixer.weights.saturating_add(feed_forward), ..mixer }
    }

    pub fn load<B: Backend>(&self, loader: &mut Loader<B>) -> Result<Layer<B>, LoadError> {
        let mixer = self.mixer.load(loader, self.branch_scale, MixerSpec::load)?;
        let feed_forward = self.feed_forward.load(loader, self.branch_scale, FeedForwardSpec::load)?;
        let mut sublayers = vec![mixer, feed_forward];
        if let Some(gate) = &self.input_gate {
            sublayers.push(gate.load(loader, self.branch_scale, |gate, loader| Ok(Box::new(gate.load(loader)?)))?);
        }
        let output_scale = self.output_scale.as_ref().map(|name| loader.values(name, &[1])).transpose()?;
        Ok(Layer { sublayers, is_parallel: self.is_parallel, output_scale: output_scale.map(|values| values[0]) })
    }
}

/// Buffers that every pass reuses.
#[derive(Default)]
pub struct Activations<Rows> {
    pub(in crate::model) stream: Stream<Rows>,
    pub(in crate::model) layer_inputs: Rows,
}

pub struct Layer<B: Backend> {
    sublayers: Vec<Sublayer<B>>,
    is_parallel: bool,
    output_scale: Option<f32>,
}

impl<B: Backend> Layer<B> {
    /// Runs one of the two [`Stage`]s of a layer that has attention and an MLP. `queries` carries over between them.
    pub fn forward_stage(&self, pass: &mut Pass<B>, stream: &mut Stream<B::Rows>, queries: &mut B::Rows) {
        let [attention, mlp] = &self.sublayers[..] else { unreachable!("a tower's layers have two sublayers") };
        std::mem::swap(stream.queries(), queries);
        match pass.stage {
            Stage::Keys => attention.forward_into_branch(pass, stream),
            _ => attention.forward(pass, stream),
        }
        std::mem::swap(stream.queries(), queries);
        if pass.stage != Stage::Keys {
            mlp.forward(pass, stream);
        }
    }

    pub fn forward(&self, pass: &mut Pass<B>, stream: &mut Stream<B::Rows>) {
        match &self.sublayers[..] {
            [mixer, feed_forward] if self.is_parallel => mixer.forward_beside(feed_forward, pass, stream),
            sublayers => sublayers.iter().for_each(|sublayer| sublayer.forward(pass, stream)),
        }
        if let Some(scale) = self.output_scale {
            pass.backend.map_rows(&mut stream.residual, Pointwise::Scale(scale));
        }
    }
}
