//! A Gated DeltaNet layer's pass: a short convolution, then the delta rule, from and to the state in the cache.
//!
//! A row's result depends only on the inputs up to it, so it is the same whether they come from this pass, from the
//! log, or through a state or a snapshot.

use std::ops::Range;

use super::delta_rule::DeltaRule;
use super::norm::rms_norm;
use super::page_store::PageStore;
use super::pointwise::map;
use super::pool::{Disjoint, Pool};
use super::simd::Isa;
use crate::tensor::{Batch, DeltaShape, PageId, Pointwise, RecurrentPlace, Segment, Spot};

/// This is added to the squared length of a query or a key.
const LENGTH_EPSILON: f32 = 1e-6;
/// Above this, softplus is its argument.
const SOFTPLUS_LINEAR: f32 = 20.0;

#[derive(Clone, Copy)]
pub struct DeltaWeights<'a> {
    /// As `[tap][channel]`.
    pub convolution: &'a [f32],
    /// A head's state decays by `exp(rate * softplus(input + bias))` in each row.
    pub decay_rates: &'a [f32],
    pub decay_biases: &'a [f32],
}

#[derive(Default)]
pub struct RecurrenceScratch {
    /// For each sequence in turn: the inputs of its history, of its logged rows that count, and of its rows.
    inputs: Vec<f32>,
    /// For each row to run, the index among those inputs of the first that its convolution reads.
    first_taps: Vec<usize>,
    prepared: Vec<f32>,
    /// Each sequence that has rows, with the index of its first row to run.
    runs: Vec<(usize, usize)>,
    threads: Vec<HeadScratch>,
}

#[derive(Default)]
struct HeadScratch {
    matrix: Vec<f32>,
    outputs: Vec<f32>,
}

/// Finds the pieces of states in the cache's memory.
#[derive(Clone, Copy)]
struct Pieces {
    page_words: usize,
    words: usize,
}

impl Pieces {
    fn at(self, pages: &[PageId], spot: Spot) -> Range<usize> {
        let start = pages[spot.page] as usize * self.page_words + spot.offset;
        start..start + self.words
    }
}

/// Each row of `projected` begins with the layer's input, and each row of `output` gets all the heads' values.
#[allow(clippy::too_many_arguments)]
pub fn recur(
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
    let (place, memory) = (&format.recurrent[layer], memory.numbers_mut::<f32>());
    let (shape, width, page_words) = (place.shape, place.shape.input_width(), format.words);
    scratch.gather(place, Pieces { page_words, words: width }, memory, batch, projected);
    let RecurrenceScratch { inputs, first_taps, prepared, runs, threads } = scratch;

    prepared.resize(first_taps.len() * width, 0.0);
    let key_dim = shape.key_dim as f32;
    // These turn a root mean square into a length, and divide the queries by the root of their size.
    let lengths = [1.0 / key_dim, 1.0 / key_dim.sqrt()].map(|factor| vec![factor; shape.key_dim]);
    pool.for_chunks(prepared, width, |row, out| {
        prepare(isa, shape, weights, &lengths, &inputs[first_taps[row] * width..][..shape.taps * width], out);
    });

    threads.resize_with(pool.threads(), HeadScratch::default);
    let (memory, output) = (Disjoint::new(memory), Disjoint::new(output));
    let matrices = Pieces { page_words, words: shape.matrix_words() };
    pool.for_each_with(threads, runs.len() * shape.value_heads, |scratch, task| {
        let ((segment, first_row), head) = (runs[task / shape.value_heads], task % shape.value_heads);
        let (Segment { rows, first_position, state, .. }, spot) = (&batch.segments()[segment], place.matrices[head]);
        let end = first_position + rows.len();
        scratch.outputs.resize((end - state.position) * shape.value_dim, 0.0);
        let mut advance = |matrix: &mut [f32], positions: Range<usize>| {
            let (skipped, count) = (positions.start - state.position, positions.len());
            let rows = &prepared[(first_row + skipped) * width..][..count * width];
            isa.run(DeltaRule {
                shape,
                head,
                matrix,
                rows,
                outputs: &mut scratch.outputs[skipped * shape.value_dim..],
            });
        };
        // SAFETY: a sequence's own pages and new snapshots are no other's, and each of its heads has one task.
        let writable = |pages| unsafe { memory.slice(matrices.at(pages, spot)) };
        let (matrix, mut position) = (writable(&state.pages), state.position);
        if position == 0 {
            matrix.fill(0.0);
        } else if !state.source.is_empty() {
            // SAFETY: no pass writes the pages that it starts from.
            matrix.copy_from_slice(unsafe { memory.read(matrices.at(&state.source, spot)) });
        }
        for (mark, pages) in &state.snapshots {
            advance(matrix, std::mem::replace(&mut position, *mark)..*mark);
            writable(pages).copy_from_slice(matrix);
        }
        advance(matrix, position..state.settled);
        if state.settled < end {
            matrix.clone_into(&mut scratch.matrix);
            advance(&mut scratch.matrix, state.settled..end);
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
    /// Lines up each sequence's inputs, and stores those that later passes need.
    fn gather(&mut self, place: &RecurrentPlace, pieces: Pieces, memory: &mut [f32], batch: &Batch, projected: &[f32]) {
        let (width, projected_width) = (pieces.words, projected.len() / batch.tokens().len().max(1));
        self.inputs.clear();
        self.first_taps.clear();
        self.runs.clear();
        for (index, Segment { rows, first_position, state, .. }) in batch.segments().iter().enumerate() {
            if rows.is_empty() {
                continue;
            }
            let (start, end) = (self.inputs.len() / width, first_position + rows.len());
            assert!(state.settled == state.position || (*first_position..=end).contains(&state.settled));
            if state.position == 0 {
                self.inputs.resize((start + place.history.len()) * width, 0.0);
            } else {
                let source = if state.source.is_empty() { &state.pages } else { &state.source };
                place.history.iter().for_each(|&spot| self.inputs.extend(&memory[pieces.at(source, spot)]));
            }
            let logged = &place.log[..first_position - state.position];
            logged.iter().for_each(|&spot| self.inputs.extend(&memory[pieces.at(&state.log, spot)]));
            rows.clone().for_each(|row| self.inputs.extend(&projected[row * projected_width..][..width]));
            self.runs.push((index, self.first_taps.len()));
            self.first_taps.extend(start..start + end - state.position);

            let mut store = |pages: &[PageId], spots: &[Spot], first: usize| {
                for (&spot, input) in spots.iter().zip(self.inputs[first * width..].chunks_exact(width)) {
                    memory[pieces.at(pages, spot)].copy_from_slice(input);
                }
            };
            let history_of = |position: usize| start + position - state.position;
            state.snapshots.iter().for_each(|(mark, pages)| store(pages, &place.history, history_of(*mark)));
            store(&state.pages, &place.history, history_of(state.settled));
            store(&state.log, &place.log[..end - state.settled], history_of(state.settled) + place.history.len());
        }
    }
}

/// Turns the inputs under the convolution's taps into what [`DeltaRule`] reads of the last one's row.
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
