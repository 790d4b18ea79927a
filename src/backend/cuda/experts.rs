//! The launches of `experts.cu`, around two products that each take all experts at once.

use super::arena::WEIGHT_MEMORY;
use super::driver::{Allocation, DeviceAddress};
use super::launch::{Arguments, Launch, WARP};
use super::matmul::{Gemm, Schedule, Variant};
use super::matrix::{CudaMatrix, MatrixShape};
use super::operand::OperandBuffer;
use super::rows::CudaRows;
use super::stream::{Buffer, Stream};
use super::unbuilt::unbuilt;
use crate::backend::staging::Memory;
use crate::backend::{Expert, Experts, Result};

/// The size of a `Choice`.
const CHOICE_WORDS: usize = 3;
const MIX_THREADS: usize = 256;

pub struct CudaExperts {
    experts: Experts<CudaMatrix, Allocation>,
    /// The addresses of each expert's gate and up projection, then of each one's down projection, and then of its bias.
    addresses: Allocation,
}

impl CudaExperts {
    pub fn new(stream: &Stream, experts: Experts<CudaMatrix, Allocation>) -> Result<Self> {
        let shapes = |expert: &Expert<CudaMatrix, Allocation>| [expert.gate_and_up.shape, expert.down.shape];
        if experts.all.iter().any(|expert| shapes(expert) != shapes(&experts.all[0])) {
            return Err(unbuilt("a layer whose experts have different types"));
        }
        let all = || experts.all.iter();
        let matrices =
            all().map(|expert| expert.gate_and_up.address()).chain(all().map(|expert| expert.down.address()));
        let biases = all().map(|expert| expert.down_bias.as_ref().map_or(DeviceAddress::NULL, |bias| bias.address));
        let words = Vec::from_iter(matrices.chain(biases).flat_map(DeviceAddress::words));
        let addresses = stream.gpu.allocate(words.len(), WEIGHT_MEMORY)?;
        addresses.write(0, &words).map(|()| Self { experts, addresses })
    }

    fn list(&self, index: usize) -> DeviceAddress {
        self.addresses.address.after_words(2 * index * self.experts.all.len())
    }
}

#[derive(Default)]
pub struct ExpertMixer {
    /// Each layer keeps its choices until the next pass.
    choices: Vec<Buffer>,
    /// For each layer of this pass so far, the count of its choices, without those of padding rows.
    counts: Vec<usize>,
    chosen_experts: Vec<u32>,
    routes: Buffer,
    /// The grouped rows: first their activations, and then their results.
    grouped: Buffer,
}

impl ExpertMixer {
    pub fn begin(&mut self) {
        self.counts.clear();
    }

    /// Brings the experts that the pass chose to the host.
    pub fn chosen_experts(&mut self, stream: &mut Stream) -> Result<&[u32]> {
        self.chosen_experts.clear();
        for (choices, count) in self.choices.iter().zip(&self.counts) {
            let mut words = vec![0; count * CHOICE_WORDS];
            stream.download(choices, &mut words)?;
            self.chosen_experts.extend(words.iter().step_by(CHOICE_WORDS));
        }
        Ok(&self.chosen_experts)
    }

    /// `slots` tells rows from padding.
    pub fn mix(
        &mut self,
        stream: &mut Stream,
        operands: &mut OperandBuffer,
        layer: &CudaExperts,
        slots: DeviceAddress,
        [scores, input]: [&CudaRows; 2],
        out: &mut CudaRows,
    ) -> Result<()> {
        let Experts { all, per_row, renormalizes, scales } = &layer.experts;
        let parts = stream.target.parts;
        let count = all.len();
        let rows = input.padded_rows();
        let [gated, down] = [&all[0].gate_and_up, &all[0].down].map(|matrix| matrix.shape);
        let choice_count = rows * per_row;
        let used = count.min(rows * per_row);
        // Experts get uneven shares, so a group has room for more than the mean.
        let expected = (3 * choice_count).div_ceil(2 * used).min(rows) * parts;
        let fastest = |shape: MatrixShape| Variant::fastest(stream, shape, used, expected);
        let variant = std::cmp::min_by_key(fastest(gated), fastest(down), |variant| variant.columns);
        let group_rows = variant.columns / parts;
        // Each expert may leave one group partly empty.
        let max_groups = used + (choice_count - used) / group_rows;
        let places = max_groups * group_rows;
        self.counts.push(input.rows * per_row);
        self.choices.resize_with(self.choices.len().max(self.counts.len()), Buffer::default);
        let choices = stream.reserve(&mut self.choices[self.counts.len() - 1], choice_count * CHOICE_WORDS)?;
        let routes = stream.reserve(&mut self.routes, 1 + max_groups)?;
        let grouped = stream.reserve(&mut self.grouped, places * gated.outputs.max(down.outputs))?;

        let scales = scales.as_ref().map_or(DeviceAddress::NULL, |scales| scales.address);
        stream.launch(
            Launch::new("route_rows", [rows, 1, 1], WARP).sharing(8 * count),
            Arguments::new(&[scores.address(), scales, slots, choices], &[count, *per_row, (*renormalizes).into()]),
        );
        stream.launch(
            Launch::new("group_choices", [1; 3], choice_count.max(count).next_power_of_two().clamp(WARP, 1024))
                .sharing(8 * count),
            Arguments::new(&[choices, routes], &[choice_count, count, group_rows]),
        );
        for (list, (shape, source, readers)) in
            [(gated, input.address(), *per_row), (down, grouped, 0)].into_iter().enumerate()
        {
            let operand = operands.begin(stream, places, shape.inputs)?;
            let narrow = Launch::new("narrow_choices", [choice_count, 1, 1], operand.threads());
            stream.launch(narrow, operand.arguments().and(&[source, choices], &[readers]));
            let product = Gemm {
                operand,
                rows: places,
                shape,
                matrix: layer.list(list),
                routes,
                addends: DeviceAddress::NULL,
                output: grouped,
                accumulates: false,
            };
            product.launch(stream, Schedule::new(stream, variant, shape, places * parts));
        }
        let output = out.reshape(stream, input.rows, input.width)?;
        let threads = input.width.next_power_of_two().clamp(WARP, MIX_THREADS);
        stream.launch(
            Launch::new("mix_choices", [rows, input.width.div_ceil(threads), 1], threads),
            Arguments::new(&[grouped, choices, layer.list(2), output], &[input.width, *per_row]),
        );
        Ok(())
    }
}
