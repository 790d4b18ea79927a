//! A mixture of experts: a router picks a few gated MLPs for each row.

use serde_json::json;

use super::block::{Block, Identity, Output, Pass, RowCost, identity, take};
use super::expert_weights::ExpertWeightsSpec;
use super::linear::{Linear, LinearSpec};
use super::loader::Loader;
use super::mlp::{GatedMlp, GatedMlpSpec};
use crate::backend::{self, Backend};
use crate::checkpoint::LoadError;
use crate::model::fingerprint::activation_name;
use crate::tensor::Pointwise;

/// A shared expert, which every row goes through. Its output is multiplied by the sigmoid of `gate`'s single output.
pub struct SharedExpertSpec {
    pub mlp: GatedMlpSpec,
    pub gate: LinearSpec,
}

pub struct ExpertsSpec {
    pub router: LinearSpec,
    pub weights: ExpertWeightsSpec,
    pub per_row: usize,
    /// If this is true, the routing weights are a softmax over the chosen experts' scores (`norm_topk_prob`). Otherwise
    /// the softmax is over all experts.
    pub renormalizes: bool,
    /// The name of a tensor with an extra factor for each expert's routing weight.
    pub scales: Option<String>,
    pub shared: Option<SharedExpertSpec>,
}

impl ExpertsSpec {
    pub(super) fn identity(&self) -> Identity {
        identity([(
            "experts",
            Some(json!([self.per_row, self.renormalizes, activation_name(self.weights.activation)])),
        )])
    }

    pub(super) fn cost(&self, hidden: usize) -> RowCost {
        let shared = self.shared.as_ref().map_or(0, |shared| shared.mlp.cost(hidden).weights);
        let routed = (3 * hidden * self.weights.intermediate).saturating_mul(self.per_row);
        RowCost { weights: routed.saturating_add(shared), per_position: 0 }
    }

    pub(super) fn load<B: Backend>(&self, loader: &mut Loader<B>) -> Result<Experts<B>, LoadError> {
        let mut load_shared = |shared: &SharedExpertSpec| {
            Ok::<_, LoadError>((shared.mlp.load(loader)?, shared.gate.load(loader, loader.hidden)?))
        };
        Ok(Experts {
            shared: self.shared.as_ref().map(&mut load_shared).transpose()?,
            // A small error in a score can change which experts a row gets, so the router is never quantized.
            router: self.router.load_arranged(loader, loader.hidden, None, self.router.in_order())?,
            routed: self.load_routed(loader)?,
        })
    }

    fn load_routed<B: Backend>(&self, loader: &mut Loader<B>) -> Result<B::Experts, LoadError> {
        let experts = backend::Experts {
            all: self.weights.load(loader)?,
            per_row: self.per_row,
            renormalizes: self.renormalizes,
            scales: self.scales.as_ref().map(|name| loader.vector(name, self.weights.count)).transpose()?,
        };
        Ok(loader.backend.load_experts(experts)?)
    }
}

pub struct Experts<B: Backend> {
    pub(super) router: Linear<B>,
    pub(super) routed: B::Experts,
    shared: Option<(GatedMlp<B>, Linear<B>)>,
}

impl<B: Backend> Block<B> for Experts<B> {
    fn forward(&self, pass: &mut Pass<B>, input: &B::Rows, scratch: &mut [B::Rows], output: Output<B::Rows>) {
        let ([scores, mixed, of_shared], scratch) = take(scratch);
        self.router.forward(pass, input, Output::Store(scores));
        pass.backend.mix_experts(&self.routed, scores, input, mixed);
        if let Some((mlp, gate)) = &self.shared {
            mlp.forward(pass, input, scratch, Output::Store(of_shared));
            gate.forward(pass, input, Output::Store(scores));
            pass.backend.multiply_rows(of_shared, scores, 0..1, Pointwise::Sigmoid);
            pass.backend.add_rows(mixed, of_shared);
        }
        output.put(pass.backend, mixed);
    }
}
