//! Runs a mixture-of-experts layer with the kernels of `experts.cu` and two grouped GEMMs, each over all experts.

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

/// The size of `Choice` in `experts.cu`, in words.
const CHOICE_WORDS: usize = 3;
const MIX_THREADS: usize = 256;

pub struct CudaExperts {
    experts: Experts<CudaMatrix, Allocation>,
    /// Three lists of addresses, each with an entry per expert: the fused gate and up projections, the down
    /// projections, and the down projections' biases.
    addresses: Allocation,
}

impl CudaExperts {
    pub fn new(stream: &Stream, experts: Experts<CudaMatrix, Allocation>) -> Result<Self> {
        let shapes = |expert: &Expert<CudaMatrix, Allocation>| [expert.gate_and_up.shape, expert.down.shape];
        if experts.all.iter().any(|expert| shapes(expert) != shapes(&experts.all[0])) {
            return Err(unbuilt("a layer whose experts have different types"));
        }
        let gated = experts.all.iter().map(|expert| expert.gate_and_up.address());
        let down = experts.all.iter().map(|expert| expert.down.address());
        let biases =
            experts.all.iter().map(|expert| expert.down_bias.as_ref().map_or(DeviceAddress::NULL, |bias| bias.address));
        let words = Vec::from_iter(gated.chain(down).chain(biases).flat_map(DeviceAddress::words));
        let addresses = stream.gpu.allocate(words.len(), WEIGHT_MEMORY)?;
        addresses.write(0, &words)?;
        Ok(Self { experts, addresses })
    }

    fn list(&self, index: usize) -> DeviceAddress {
        self.addresses.address.after_words(2 * index * self.experts.all.len())
    }
}

#[derive(Default)]
pub struct ExpertMixer {
    /// Each layer's routed experts, which are kept until the next pass.
    choices: Vec<Buffer>,
    /// The number of choices in each layer of this pass so far, not counting those of padding rows.
    counts: Vec<usize>,
    chosen_experts: Vec<u32>,
    routes: Buffer,
    /// The rows grouped by expert. The first GEMM writes their activations here, and the second their results.
    grouped: Buffer,
}

impl ExpertMixer {
    pub fn begin(&mut self) {
        self.counts.clear();
    }

    /// Copies the pass's routed experts to the host.
    pub fn chosen_experts(&mut self, stream: &mut Stream) -> Result<&[u32]> {
        self.chosen_experts.clear();
        for (choices, count) in self.choices.iter().zip(&self.counts) {
            let mut words = vec![0; count * CHOICE_WORDS];
            stream.download(choices, &mut words)?;
            self.chosen_experts.extend(words.iter().step_by(CHOICE_WORDS));
        }
        Ok(&self.chosen_experts)
    }

    /// Runs one mixture-of-experts layer. `slots` holds each row's cache slot, which is `NONE` for a padding row.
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
        let gated = all[0].gate_and_up.shape;
        let down = all[0].down.shape;
        let choice_count = rows * per_row;
        let used = count.min(rows * per_row);
        // Rows are spread unevenly over the experts, so a group has room for more rows than the mean.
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
        // Each GEMM has its shape, its input rows, and the `per_row` argument of `narrow_choices`.
        let gemms = [(gated, input.address(), *per_row), (down, grouped, 0)];
        for (list, (shape, source, readers)) in gemms.into_iter().enumerate() {
            let operand = operands.begin(stream, places, shape.inputs)?;
            let narrow = Launch::new("narrow_choices", [choice_count, 1, 1], operand.threads());
            stream.launch(narrow, operand.arguments().and(&[source, choices], &[readers]));
            let gemm = Gemm {
                operand,
                rows: places,
                useful_rows: input.rows * per_row,
                shape,
                matrix: layer.list(list),
                routes,
                addends: DeviceAddress::NULL,
                output: grouped,
                accumulates: false,
            };
            gemm.launch(stream, Schedule::new(stream, variant, shape, places * parts));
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
