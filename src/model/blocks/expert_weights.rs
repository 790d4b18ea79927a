//! Reads a layer's experts, in each of the ways that checkpoints store them.

use super::interleaved::InterleavedTensor;
use super::loader::Loader;
use crate::backend::{Backend, Expert};
use crate::checkpoint::LoadError;
use crate::model::fingerprint::TensorRole;
use crate::tensor::{Activation, Gating, HeldTensor, StoredTensor};

type Loaded<B> = Expert<<B as Backend>::Matrix, <B as Backend>::Vector>;
const PROJECTIONS: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

pub struct ExpertWeightsSpec {
    /// The name of the module that has the experts' tensors.
    pub module: String,
    pub count: usize,
    pub intermediate: usize,
    pub activation: Activation,
    /// If this is true, the experts have biases, as in gpt-oss. In a fused tensor, the gate's and the up projection's
    /// outputs then alternate, and the input dimension comes first.
    pub is_interleaved: bool,
}

impl ExpertWeightsSpec {
    fn name(&self, part: &str) -> String {
        format!("{}.{part}", self.module)
    }

    /// Returns the outputs and inputs of the gate, the up projection and the down projection.
    fn shapes(&self, hidden: usize) -> [[usize; 2]; 3] {
        [[self.intermediate, hidden], [self.intermediate, hidden], [hidden, self.intermediate]]
    }

    pub(super) fn load<B: Backend>(&self, loader: &mut Loader<B>) -> Result<Vec<Loaded<B>>, LoadError> {
        if loader.weights.has(&self.name("gate_proj.weight")) {
            self.load_stacked(loader)
        } else if self.is_interleaved {
            self.load_interleaved(loader)
        } else if loader.weights.has(&self.name("gate_up_proj")) {
            self.load_fused(loader)
        } else {
            (0..self.count).map(|index| self.load_single(loader, index)).collect()
        }
    }

    fn load_single<B: Backend>(&self, loader: &mut Loader<B>, index: usize) -> Result<Loaded<B>, LoadError> {
        let shapes = self.shapes(loader.hidden);
        let mut read = |part: usize| {
            loader.matrix(&self.name(&format!("{index}.{}", PROJECTIONS[part])), shapes[part][0], shapes[part][1])
        };
        let parts = [read(0)?, read(1)?, read(2)?];
        self.expert(loader, parts.each_ref().map(HeldTensor::view), None)
    }

    /// GGUF has one tensor for each projection of all experts.
    fn load_stacked<B: Backend>(&self, loader: &mut Loader<B>) -> Result<Vec<Loaded<B>>, LoadError> {
        let mut matrices = Vec::new();
        let mut biases = Vec::new();
        for (projection, [outputs, inputs]) in PROJECTIONS.into_iter().zip(self.shapes(loader.hidden)) {
            matrices.push(loader.tensor(
                TensorRole::Matrix,
                &self.name(&format!("{projection}.weight")),
                &[self.count, outputs, inputs],
            )?);
            if self.is_interleaved {
                biases.push(loader.tensor(
                    TensorRole::Bias,
                    &self.name(&format!("{projection}.bias")),
                    &[self.count, outputs],
                )?);
            }
        }
        let load = |index| {
            let biases =
                self.is_interleaved.then(|| [0, 1, 2].map(|part| biases[part].part(index, self.count).values()));
            self.expert(loader, [0, 1, 2].map(|part| matrices[part].part(index, self.count)), biases)
        };
        (0..self.count).map(load).collect()
    }

    fn load_fused<B: Backend>(&self, loader: &mut Loader<B>) -> Result<Vec<Loaded<B>>, LoadError> {
        let count = self.count;
        let size = self.intermediate;
        let hidden = loader.hidden;
        let both = loader.tensor(TensorRole::Matrix, &self.name("gate_up_proj"), &[count, 2 * size, hidden])?;
        let with_suffix = self.name("down_proj.weight");
        let down_name = if loader.weights.has(&with_suffix) { with_suffix } else { self.name("down_proj") };
        let down = loader.tensor(TensorRole::Matrix, &down_name, &[count, hidden, size])?;
        let parts =
            |index| [both.part(2 * index, 2 * count), both.part(2 * index + 1, 2 * count), down.part(index, count)];
        (0..count).map(|index| self.expert(loader, parts(index), None)).collect()
    }

    fn load_interleaved<B: Backend>(&self, loader: &mut Loader<B>) -> Result<Vec<Loaded<B>>, LoadError> {
        let count = self.count;
        let size = self.intermediate;
        let hidden = loader.hidden;
        let both_biases = loader.values(&self.name("gate_up_proj_bias"), &[count, 2 * size])?;
        let down_biases = loader.values(&self.name("down_proj_bias"), &[count, hidden])?;
        let both = InterleavedTensor::read(loader, &self.name("gate_up_proj"), [count, 2 * size, hidden])?;
        let down = InterleavedTensor::read(loader, &self.name("down_proj"), [count, hidden, size])?;
        let load = |index: usize| {
            let parts = [both.outputs(index, 0, 2), both.outputs(index, 1, 2), down.outputs(index, 0, 1)];
            let bias =
                |first: usize| both_biases[2 * size * index + first..].iter().step_by(2).take(size).copied().collect();
            let biases = [bias(0), bias(1), down_biases[hidden * index..][..hidden].to_vec()];
            self.expert(loader, parts.each_ref().map(HeldTensor::view), Some(biases))
        };
        (0..count).map(load).collect()
    }

    fn expert<B: Backend>(
        &self,
        Loader { backend, quantization, .. }: &mut Loader<B>,
        [gate, up, down]: [StoredTensor; 3],
        biases: Option<[Vec<f32>; 3]>,
    ) -> Result<Loaded<B>, LoadError> {
        let (biases, down_bias) = biases.map(|[gate, up, down]| ([gate, up], down)).unzip();
        let gating = Gating { activation: self.activation, biases };
        Ok(Expert {
            gate_and_up: backend.load_gated_matrix([gate, up], gating, *quantization)?,
            down: backend.load_matrix(&[down], *quantization)?,
            down_bias: down_bias.map(|bias| backend.load_vector(bias)).transpose()?,
        })
    }
}
