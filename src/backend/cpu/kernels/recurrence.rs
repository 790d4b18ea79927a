//! The forward pass of a Gated DeltaNet layer: a short convolution, and then the gated delta rule. It reads and updates
//! the recurrent state in the cache.
//!
//! A row's result depends only on the inputs up to that row. It is the same whether the earlier inputs come from this
//! pass, from the cache's log of inputs, from a stored state or from a snapshot.

use std::ops::Range;

use super::delta_rule::DeltaRule;
use super::norm::rms_norm;
use super::page_store::PageStore;
use super::pointwise::map;
use super::pool::{Disjoint, Pool};
use super::simd::Isa;
use crate::tensor::{
    Batch, CachedInput, DeltaShape, InputSource, PageId, PageOffset, Pointwise, RecurrentPlace, RecurrentPlan, Segment,
    StatePages,
};

/// This is added to the squared length of a query or a key.
const LENGTH_EPSILON: f32 = 1e-6;
/// Above this, softplus is its argument.
const SOFTPLUS_LINEAR: f32 = 20.0;

#[derive(Clone, Copy)]
pub struct DeltaWeights<'a> {
    /// The convolution's weights, as `[tap][channel]`.
    pub convolution: &'a [f32],
    /// A head's state decays by `exp(rate * softplus(input + bias))` in each row.
    pub decay_rates: &'a [f32],
    pub decay_biases: &'a [f32],
}

#[derive(Default)]
pub struct RecurrenceScratch {
    plan: RecurrentPlan,
    /// The buffer that the plan gathers the inputs into.
    inputs: Vec<f32>,
    prepared: Vec<f32>,
    threads: Vec<HeadScratch>,
}

#[derive(Default)]
struct HeadScratch {
    matrix: Vec<f32>,
    outputs: Vec<f32>,
}

/// Locates parts of a recurrent state, each `words` long, in the cache's memory.
#[derive(Clone, Copy)]
struct Pieces {
    page_words: usize,
    words: usize,
}

impl Pieces {
    fn at(self, pages: &[PageId], page_offset: PageOffset) -> Range<usize> {
        let start = pages[page_offset.page] as usize * self.page_words + page_offset.offset;
        start..start + self.words
    }
}

/// Runs one layer. Each row of `projected` begins with the layer's input, and each row of `output` receives the values
/// of all heads.
#[allow(clippy::too_many_arguments)]
pub fn gated_delta_rule(
    isa: Isa,
    pool: &mut Pool,
    scratch: &mut RecurrenceScratch,
    PageStore { memory, format, .. }: &mut PageStore,
    layer: usize,
    weights: DeltaWeights,
    batch: &Batch,
    projected: &[f32],
    output: &mut [f32],
) {
    let place = &format.recurrent[layer];
    let memory = memory.numbers_mut::<f32>();
    let shape = place.shape;
    let width = place.shape.input_width();
    let page_words = format.words;
    scratch.gather(pool, place, Pieces { page_words, words: width }, memory, batch, projected);
    let RecurrenceScratch { plan, inputs, prepared, threads } = scratch;

    prepared.resize(prepared.len().max(plan.first_inputs.len() * width), 0.0);
    let prepared = &mut prepared[..plan.first_inputs.len() * width];
    let key_dim = shape.key_dim as f32;
    // These weights turn the RMS norm into an L2 norm. The first also divides the queries by `sqrt(key_dim)`.
    let lengths = [1.0 / key_dim, 1.0 / key_dim.sqrt()].map(|factor| vec![factor; shape.key_dim]);
    pool.for_chunks(prepared, width, |row, out| {
        prepare(isa, shape, weights, &lengths, &inputs[plan.first_inputs[row] * width..][..shape.taps * width], out);
    });

    threads.resize_with(pool.threads(), HeadScratch::default);
    let memory = Disjoint::new(memory);
    let output = Disjoint::new(output);
    let matrices = Pieces { page_words, words: shape.matrix_words() };
    pool.for_each_with(threads, plan.sequences.len() * shape.value_heads, |scratch, task| {
        let sequence = plan.sequences[task / shape.value_heads];
        let head = task % shape.value_heads;
        let Segment { rows, first_position, state, .. } = &batch.segments()[sequence.segment];
        let page_offset = place.matrices[head];
        let end = first_position + rows.len();
        scratch.outputs.resize((end - state.position) * shape.value_dim, 0.0);
        let mut advance = |matrix: &mut [f32], positions: Range<usize>| {
            let skipped = positions.start - state.position;
            let count = positions.len();
            let rows = &prepared[(sequence.first_computed + skipped) * width..][..count * width];
            isa.run(DeltaRule {
                shape,
                head,
                matrix,
                rows,
                outputs: &mut scratch.outputs[skipped * shape.value_dim..],
            });
        };
        // SAFETY: no other sequence uses this sequence's state pages or new snapshots, and each head has one task.
        let writable = |pages| unsafe { memory.slice(matrices.at(pages, page_offset)) };
        let matrix = writable(&state.pages);
        let mut position = state.position;
        if position == 0 {
            matrix.fill(0.0);
        } else if !state.source.is_empty() {
            // SAFETY: a pass never writes the source pages that it copies a state from.
            matrix.copy_from_slice(unsafe { memory.read(matrices.at(&state.source, page_offset)) });
        }
        for (mark, pages) in &state.snapshots {
            advance(matrix, std::mem::replace(&mut position, *mark)..*mark);
            writable(pages).copy_from_slice(matrix);
        }
        advance(matrix, position..state.committed);
        if state.committed < end {
            matrix.clone_into(&mut scratch.matrix);
            advance(&mut scratch.matrix, state.committed..end);
        }
        let values = scratch.outputs.chunks_exact(shape.value_dim).skip(first_position - state.position);
        for (row, values) in rows.clone().zip(values) {
            let start = row * shape.value_width() + head * shape.value_dim;
            // SAFETY: each row's head belongs to one task.
            unsafe { output.slice(start..start + shape.value_dim) }.copy_from_slice(values);
        }
    });
}

impl RecurrenceScratch {
    /// Gathers each sequence's inputs, and stores those that later passes need.
    fn gather(
        &mut self,
        pool: &mut Pool,
        place: &RecurrentPlace,
        pieces: Pieces,
        memory: &mut [f32],
        batch: &Batch,
        projected: &[f32],
    ) {
        let Self { plan, inputs, .. } = self;
        let width = pieces.words;
        let projected_width = projected.len() / batch.tokens().len().max(1);
        plan.write(batch, place.history.len());
        let words_of = |input: CachedInput| {
            let rows = if input.pages == StatePages::Log { &place.log } else { &place.history };
            pieces.at(plan.pages_of(batch, input), rows[input.row])
        };
        inputs.resize(inputs.len().max(plan.inputs.len() * width), 0.0);
        pool.for_chunks(&mut inputs[..plan.inputs.len() * width], width, |index, out| match plan.inputs[index] {
            InputSource::Zeros => out.fill(0.0),
            InputSource::Cache(input) => out.copy_from_slice(&memory[words_of(input)]),
            InputSource::Row(row) => out.copy_from_slice(&projected[row * projected_width..][..width]),
        });
        for &(index, input) in &plan.stores {
            memory[words_of(input)].copy_from_slice(&inputs[index * width..][..width]);
        }
    }
}

/// Computes one row of [`DeltaRule`]'s input. `taps` holds the inputs in the convolution's window, and the row's own
/// input is the last of them.
fn prepare(isa: Isa, shape: DeltaShape, weights: DeltaWeights, lengths: &[Vec<f32>; 2], taps: &[f32], out: &mut [f32]) {
    let (channels, gates) = out.split_at_mut(shape.channels());
    channels.fill(0.0);
    for (input, tap) in taps.chunks_exact(shape.input_width()).zip(weights.convolution.chunks_exact(channels.len())) {
        channels.iter_mut().zip(input.iter().zip(tap)).for_each(|(sum, (input, weight))| *sum += input * weight);
    }
    map(isa, Pointwise::Silu, channels);
    for (heads, factors) in channels.chunks_exact_mut(shape.key_width()).zip(lengths) {
        rms_norm(isa, heads, factors, LENGTH_EPSILON / shape.key_dim as f32);
    }

    gates.copy_from_slice(&taps[taps.len() - gates.len()..]);
    let (decays, strengths) = gates.split_at_mut(shape.value_heads);
    for ((decay, rate), bias) in decays.iter_mut().zip(weights.decay_rates).zip(weights.decay_biases) {
        let input = *decay + bias;
        let softplus = if input > SOFTPLUS_LINEAR { input } else { libm::log1pf(libm::expf(input)) };
        *decay = libm::expf(rate * softplus);
    }
    map(isa, Pointwise::Sigmoid, strengths);
}
