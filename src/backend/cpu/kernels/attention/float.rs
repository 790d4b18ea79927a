//! Attention over a KV cache of floats.
//!
//! Each score is one chain of fused multiply-adds over the head's dimensions. Each output is one chain over the
//! positions that its query attends to. The softmax sums in an order that absolute position fixes. A query's result is
//! therefore the same in any tile.
//!
//! The softmax needs each query's highest score, so one pass reads all the keys, and a second reads the values.

use std::ops::Range;

use super::super::memory::aligned;
use super::super::page_store::Cached;
use super::super::simd::{Kernel, MAX_PARTS, Simd, VIRTUAL_LANES, fold_lanes};
use super::query::{Context, Query};
use super::tiles::{self, Tile, run_shaped};
use crate::tensor::PAGE_TOKENS;

/// A block's keys, or its values, stay in the L1 cache while the tiles read them.
const BLOCK_PAGES: usize = 4;
const BLOCK: usize = BLOCK_PAGES * PAGE_TOKENS;
/// Rows of outputs have this much padding, because a tile's last iteration may write vectors past the end.
const OVERRUN: usize = 4 * VIRTUAL_LANES;
const _: () = assert!(PAGE_TOKENS == VIRTUAL_LANES, "a page's scores are one block of the softmax");

#[derive(Default)]
pub struct FloatScratch {
    tiles: Vec<Tile>,
    /// The queries, as `[dimension][query]`.
    transposed: Vec<f32>,
    /// The scores, as `[tile][query][position in the block]`.
    scores: Vec<f32>,
    softmaxes: Vec<Softmax>,
    outputs: Vec<f32>,
}

#[derive(Clone)]
#[repr(C, align(64))]
struct Softmax {
    peaks: [f32; VIRTUAL_LANES],
    totals: [f64; VIRTUAL_LANES],
}

/// Computes attention for one task's queries.
pub struct FloatTask<'a, 'q, T> {
    pub context: Context<'a, T>,
    pub score_divisor: f32,
    pub queries: &'a mut [Query<'q>],
    pub scratch: &'a mut FloatScratch,
}

impl<T: Cached> Kernel for FloatTask<'_, '_, T> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { context, score_divisor, queries, scratch } = self;
        let FloatScratch { tiles, transposed, scores, softmaxes, outputs } = scratch;
        let count = queries.len();
        let output_stride = context.layout.value_width + OVERRUN;
        tiles::plan::<BLOCK>(queries, tiles);
        transposed.resize(context.layout.head_dim * count, 0.0);
        for (index, query) in queries.iter().enumerate() {
            transposed[index..].iter_mut().step_by(count).zip(query.values).for_each(|(place, value)| *place = *value);
        }
        softmaxes.clear();
        softmaxes.resize(count, Softmax { peaks: [f32::NEG_INFINITY; _], totals: [0.0; _] });
        let scores = aligned(scores, tiles.iter().map(|tile| tile.queries.len() * BLOCK).sum()).as_chunks_mut().0;
        let outputs = aligned(outputs, count * output_stride);
        outputs.fill(0.0);

        let mut rest = &mut *scores;
        for tile in &*tiles {
            let operands = Operands::new(context, tile, queries, softmaxes, &mut rest);
            let columns = Columns { values: &transposed[tile.queries.start..], stride: count };
            run_shaped!(simd, tile.queries.len(), Score<T>((operands, columns)));
        }
        for Softmax { peaks, .. } in softmaxes.iter_mut() {
            let mut parts = [simd.splat(0.0); MAX_PARTS];
            for part in 0..S::PARTS {
                parts[part] = simd.read(&peaks[part * S::LANES..]);
            }
            peaks.fill(fold_lanes(simd, parts, |a, b| if a > b { a } else { b }));
        }
        let mut rest = scores;
        for tile in &*tiles {
            let mut operands = Operands::new(context, tile, queries, softmaxes, &mut rest);
            operands.weigh(simd, score_divisor);
            let sums = Sums { values: &mut outputs[tile.queries.start * output_stride..], stride: output_stride };
            run_shaped!(simd, tile.queries.len(), Mix<T>((operands, sums)));
        }

        for ((query, softmax), sums) in queries.iter_mut().zip(softmaxes).zip(outputs.chunks_exact(output_stride)) {
            let sunk = query.sink.map_or(0.0, |sink| libm::exp(f64::from(sink - softmax.peaks[0] / score_divisor)));
            let total = (softmax.totals.iter().sum::<f64>() + sunk) as f32;
            query.output.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum / total);
        }
    }
}

/// What both passes have for one tile. The slices have an element for each of its queries.
struct Operands<'a, 'q, T> {
    context: Context<'a, T>,
    tile: &'a Tile,
    queries: &'a [Query<'q>],
    softmaxes: &'a mut [Softmax],
    scores: &'a mut [[f32; BLOCK]],
}

/// A tile's queries, whose values for one dimension are side by side.
struct Columns<'a> {
    values: &'a [f32],
    stride: usize,
}

/// A tile's sums of weighted values, with a row for each query.
struct Sums<'a> {
    values: &'a mut [f32],
    stride: usize,
}

/// Where a tile reads a block's keys or values, and what it prefetches meanwhile.
struct Pages<T> {
    starts: [*const T; BLOCK_PAGES],
    ahead: [*const T; BLOCK_PAGES],
}

impl<'a, 'q, T: Cached> Operands<'a, 'q, T> {
    /// Takes the tile's scores from the front of `scores`.
    #[inline(always)]
    fn new<'s: 'a>(
        context: Context<'a, T>,
        tile: &'a Tile,
        queries: &'a [Query<'q>],
        softmaxes: &'a mut [Softmax],
        scores: &mut &'s mut [[f32; BLOCK]],
    ) -> Self {
        let scores = scores.split_off_mut(..tile.queries.len()).expect("each tile has scores");
        Self {
            context,
            tile,
            queries: &queries[tile.queries.clone()],
            softmaxes: &mut softmaxes[tile.queries.clone()],
            scores,
        }
    }

    /// Finds the `length` numbers at `offset` in each of the block's pages. A page that no query sees is replaced with
    /// one that is seen.
    #[inline(always)]
    fn pages(&self, offset: usize, length: usize) -> Pages<T> {
        let Context { memory, layout } = self.context;
        let tile = self.tile;
        let table = &self.queries[0].pages[tile.origin / PAGE_TOKENS..];
        let share = if tile.reader == 0 { 0 } else { (length * tile.reader) as u32 / tile.readers as u32 };
        let mut pages = Pages { starts: [memory.as_ptr(); _], ahead: [memory.as_ptr(); _] };
        for page in 0..BLOCK_PAGES {
            let seen = table[page.max(tile.pages.start).min(tile.pages.end - 1)];
            let later = table.get(page + BLOCK_PAGES).unwrap_or(&seen);
            pages.starts[page] = memory[layout.keys_at(seen) + offset..][..length].as_ptr();
            pages.ahead[page] = memory.as_ptr().wrapping_add(layout.keys_at(*later) + offset + share as usize);
        }
        pages
    }

    /// Turns the scores into softmax weights, and adds those to each query's total.
    #[inline(always)]
    fn weigh<S: Simd>(&mut self, simd: S, score_divisor: f32) {
        let divisor = simd.splat(score_divisor);
        // A product is cheaper than a quotient, and has the same bits if the divisor is a power of two.
        let has_exact_inverse = score_divisor.to_bits().trailing_zeros() >= f32::MANTISSA_DIGITS - 1;
        let inverse = simd.splat(1.0 / score_divisor);
        for (scores, softmax) in self.scores.iter_mut().zip(&mut *self.softmaxes) {
            let peak = simd.read(&softmax.peaks);
            for part in 0..S::PARTS {
                let mut exponents = [peak; BLOCK_PAGES];
                for page in 0..BLOCK_PAGES {
                    let below_peak = simd.sub(simd.read(&scores[page * PAGE_TOKENS + part * S::LANES..]), peak);
                    exponents[page] =
                        if has_exact_inverse { simd.mul(below_peak, inverse) } else { simd.div(below_peak, divisor) };
                }
                let weights = simd.exps(exponents);
                let mut totals = simd.read_sums(&softmax.totals[part * S::LANES..]);
                for page in 0..BLOCK_PAGES {
                    simd.write(weights[page], &mut scores[page * PAGE_TOKENS + part * S::LANES..]);
                    totals = simd.add_to_sums(totals, weights[page]);
                }
                simd.write_sums(totals, &mut softmax.totals[part * S::LANES..]);
            }
        }
    }
}

/// Writes each query's dot product with every key of the block, or minus infinity where it doesn't see the key.
struct Score<'a, 'q, T, const Q: usize, const V: usize>((Operands<'a, 'q, T>, Columns<'a>));

impl<T: Cached, const Q: usize, const V: usize> Kernel for Score<'_, '_, T, Q, V> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let (operands, columns) = self.0;
        let head_dim = operands.context.layout.head_dim;
        let pages = operands.pages(0, PAGE_TOKENS * head_dim);
        let Operands { tile, queries, softmaxes, scores, .. } = operands;
        let scores = &mut scores[..Q];
        let ahead_step = (PAGE_TOKENS * size_of::<T>()).div_ceil(tile.readers);
        assert!(columns.values.len() >= (head_dim - 1) * columns.stride + Q);
        let pages_at_once = V / S::PARTS;
        for first in (0..BLOCK_PAGES).step_by(pages_at_once) {
            if first >= tile.pages.end || first + pages_at_once <= tile.pages.start {
                continue;
            }
            let mut chains = [[simd.splat(0.0); V]; Q];
            let mut ahead = 0;
            for dimension in 0..head_dim {
                let mut keys = [simd.splat(0.0); V];
                for vector in 0..V {
                    let page = first + vector / S::PARTS;
                    let lane = vector % S::PARTS * S::LANES;
                    if lane == 0 {
                        simd.prefetch(pages.ahead[page].cast::<u8>().wrapping_add(ahead));
                    }
                    // SAFETY: the page has a line of keys for each dimension.
                    keys[vector] = unsafe { T::load(simd, pages.starts[page].add(dimension * PAGE_TOKENS + lane)) };
                }
                ahead += ahead_step;
                for query in 0..Q {
                    // SAFETY: the assertion keeps the last query of the last dimension within the slice.
                    let value =
                        simd.splat(unsafe { *columns.values.get_unchecked(dimension * columns.stride + query) });
                    for vector in 0..V {
                        chains[query][vector] = simd.mul_add(value, keys[vector], chains[query][vector]);
                    }
                }
            }
            for query in 0..Q {
                for vector in 0..V {
                    simd.write(chains[query][vector], &mut scores[query][first * PAGE_TOKENS + vector * S::LANES..]);
                }
            }
        }

        for query in 0..Q {
            let seen = queries[query].seen(tile.origin, BLOCK);
            if seen.len() < BLOCK {
                scores[query][..seen.start].fill(f32::NEG_INFINITY);
                scores[query][seen.end..].fill(f32::NEG_INFINITY);
            }
            // A NaN is passed over here, and reaches the output through its weight.
            for part in 0..S::PARTS {
                let peaks = &mut softmaxes[query].peaks[part * S::LANES..];
                let mut peak = simd.read(peaks);
                for page in 0..BLOCK_PAGES {
                    peak = simd.max(simd.read(&scores[query][page * PAGE_TOKENS + part * S::LANES..]), peak);
                }
                simd.write(peak, peaks);
            }
        }
    }
}

/// Adds the block's weighted values to each query's sums.
struct Mix<'a, 'q, T, const Q: usize, const V: usize>((Operands<'a, 'q, T>, Sums<'a>));

impl<T: Cached, const Q: usize, const V: usize> Kernel for Mix<'_, '_, T, Q, V> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let (operands, mut sums) = self.0;
        let layout = operands.context.layout;
        let pages = operands.pages(PAGE_TOKENS * layout.head_dim, PAGE_TOKENS * layout.value_width);
        let Operands { tile, queries, scores: weights, .. } = operands;
        let values = Values { pages: &pages, width: layout.value_width, readers: tile.readers };
        let mut shared = 0..BLOCK;
        for query in 0..Q {
            let seen = queries[query].seen(tile.origin, BLOCK);
            shared = shared.start.max(seen.start)..shared.end.min(seen.end);
        }
        if shared.len() == BLOCK {
            return values.mix::<S, Q, V, true>(simd, shared, weights, sums);
        }
        // Masked positions are skipped, because multiplying a NaN value by a weight of zero would still give NaN.
        shared.end = shared.end.max(shared.start);
        for query in 0..Q {
            let seen = queries[query].seen(tile.origin, BLOCK);
            let before = seen.start..shared.start.min(seen.end);
            values.mix::<S, 1, V, false>(simd, before, &weights[query..], sums.from(query));
        }
        values.mix::<S, Q, V, false>(simd, shared.clone(), weights, sums.from(0));
        for query in 0..Q {
            let after = shared.end..queries[query].seen(tile.origin, BLOCK).end;
            values.mix::<S, 1, V, false>(simd, after, &weights[query..], sums.from(query));
        }
    }
}

impl Sums<'_> {
    #[inline(always)]
    fn from(&mut self, query: usize) -> Sums<'_> {
        Sums { values: &mut self.values[query * self.stride..], stride: self.stride }
    }
}

/// A block's values, in lines of `width` for each position.
#[derive(Clone, Copy)]
struct Values<'a, T> {
    pages: &'a Pages<T>,
    width: usize,
    readers: usize,
}

impl<T: Cached> Values<'_, T> {
    /// `IS_WHOLE` says that `positions` are the whole block, which makes the loops' bounds constants.
    #[inline(always)]
    fn mix<S: Simd, const Q: usize, const V: usize, const IS_WHOLE: bool>(
        self,
        simd: S,
        positions: Range<usize>,
        weights: &[[f32; BLOCK]],
        sums: Sums,
    ) {
        let Self { pages, width, readers } = self;
        let positions = if IS_WHOLE { 0..BLOCK } else { positions.start..positions.end.min(BLOCK) };
        if positions.is_empty() {
            return;
        }
        let weights = &weights[..Q];
        let bytes_in_step = V * S::LANES * size_of::<T>();
        let ahead_step = bytes_in_step.div_ceil(readers);
        for (pass, first) in (0..width).step_by(V * S::LANES).enumerate() {
            let mut columns = [0; V];
            let mut chains = [[simd.splat(0.0); V]; Q];
            for vector in 0..V {
                columns[vector] = (first + vector * S::LANES).min(width - S::LANES);
            }
            for query in 0..Q {
                let row = &sums.values[query * sums.stride + first..][..V * S::LANES];
                for vector in 0..V {
                    chains[query][vector] = simd.read(&row[vector * S::LANES..]);
                }
            }
            for page in positions.start / PAGE_TOKENS..positions.end.div_ceil(PAGE_TOKENS) {
                let origin = page * PAGE_TOKENS;
                let mut ahead = pages.ahead[page].cast::<u8>().wrapping_add(pass * PAGE_TOKENS * ahead_step);
                let in_page = positions.start.saturating_sub(origin)..PAGE_TOKENS.min(positions.end - origin);
                for place in if IS_WHOLE { 0..PAGE_TOKENS } else { in_page } {
                    let mut values = [simd.splat(0.0); V];
                    simd.prefetch_lines(ahead, bytes_in_step);
                    ahead = ahead.wrapping_add(ahead_step);
                    for vector in 0..V {
                        // SAFETY: the page has a line of `width` for each place, and a column leaves room for a vector.
                        values[vector] =
                            unsafe { T::load(simd, pages.starts[page].add(place * width + columns[vector])) };
                    }
                    for query in 0..Q {
                        let weight = simd.splat(weights[query][origin + place]);
                        for vector in 0..V {
                            chains[query][vector] = simd.mul_add(weight, values[vector], chains[query][vector]);
                        }
                    }
                }
            }
            for query in 0..Q {
                let row = &mut sums.values[query * sums.stride + first..][..V * S::LANES];
                for vector in 0..V {
                    simd.write(chains[query][vector], &mut row[vector * S::LANES..]);
                }
            }
        }
    }
}
