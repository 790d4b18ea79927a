//! An MLP and experts side by side, each between two norms of its own.

use super::block::{Block, Output, Pass, take};
use super::experts::{Experts, ExpertsSpec};
use super::loader::Loader;
use super::mlp::{GatedMlp, GatedMlpSpec};
use super::norm::{Norm, NormSpec};
use crate::backend::Backend;
use crate::checkpoint::LoadError;

pub struct MlpAndExpertsSpec {
    pub mlp: GatedMlpSpec,
    pub mlp_norms: [NormSpec; 2],
    pub experts: ExpertsSpec,
    pub expert_norms: [NormSpec; 2],
    /// The name of the router's scale tensor. The router's norm uses that tensor divided by `sqrt(hidden)` as its
    /// weight.
    pub router_scale: String,
}

impl MlpAndExpertsSpec {
    pub(super) fn load<B: Backend>(&self, loader: &mut Loader<B>) -> Result<impl Block<B> + use<B>, LoadError> {
        let scale = loader.values(&self.router_scale, &[loader.hidden])?;
        let root = (loader.hidden as f32).sqrt();
        let weight = loader.backend.load_vector(scale.iter().map(|scale| scale / root).collect())?;
        Ok(MlpAndExperts {
            router_norm: Norm::rms(weight, self.expert_norms[0].epsilon),
            mlp: self.mlp.load(loader)?,
            mlp_norms: [self.mlp_norms[0].load(loader)?, self.mlp_norms[1].load(loader)?],
            experts: self.experts.load(loader)?,
            expert_norms: [self.expert_norms[0].load(loader)?, self.expert_norms[1].load(loader)?],
        })
    }
}

struct MlpAndExperts<B: Backend> {
    mlp: GatedMlp<B>,
    mlp_norms: [Norm<B>; 2],
    router_norm: Norm<B>,
    experts: Experts<B>,
    expert_norms: [Norm<B>; 2],
}

impl<B: Backend> Block<B> for MlpAndExperts<B> {
    fn forward(&self, pass: &mut Pass<B>, input: &B::Rows, scratch: &mut [B::Rows], output: Output<B::Rows>) {
        let ([normed, result, sum], scratch) = take(scratch);
        self.mlp_norms[0].forward(pass.backend, input, normed);
        self.mlp.forward(pass, normed, scratch, Output::Store(result));
        self.mlp_norms[1].forward(pass.backend, result, sum);

        let ([scores], _) = take(scratch);
        self.router_norm.forward(pass.backend, input, normed);
        self.experts.router.forward(pass, normed, Output::Store(scores));
        self.expert_norms[0].forward(pass.backend, input, normed);
        pass.backend.mix_experts(&self.experts.routed, scores, normed, result);
        self.expert_norms[1].forward(pass.backend, result, normed);
        pass.backend.add_rows(sum, normed);
        output.put(pass.backend, sum);
    }
}
