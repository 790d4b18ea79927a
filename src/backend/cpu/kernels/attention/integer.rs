//! Attention over a KV cache of 16-bit integers.
//!
//! A query visits its positions in blocks, whose boundaries depend only on absolute position. Each score is an exact
//! integer sum. A block's attention weights are rounded to integers, so its sum of weighted values is exact too. The
//! softmax is online, as in FlashAttention: it carries its maximum and its sum from block to block, so a task holds
//! only one block of scores.

use std::ops::Range;

use super::super::halves::{SMALLEST_PEAK, round_pairs, scale_for_length};
use super::super::memory::aligned;
use super::super::simd::{Kernel, MAX_PARTS, Simd, VIRTUAL_LANES, fold_lanes};
use super::query::{Context, Query};
use super::tiles::{self, TILE_QUERIES, Tile, run_shaped};
use crate::tensor::PAGE_TOKENS;

const BLOCK_PAGES: usize = 8;
const BLOCK: usize = BLOCK_PAGES * PAGE_TOKENS;
/// A block's weights are scaled to add up to this, and rounding adds at most a half to each. Each weight therefore fits
/// 16 bits, and a weighted sum fits 32.
const WEIGHT_TOTAL: f32 = 32_700.0;
/// Rows of floats have this much padding, because a tile's last iteration may write vectors past the end.
const OVERRUN: usize = 4 * VIRTUAL_LANES;

#[derive(Default)]
pub struct IntegerScratch {
    tiles: Vec<Tile>,
    /// The rounded queries, as `[pair of dimensions][query]`.
    words: Vec<u32>,
    softmaxes: Vec<Softmax>,
    outputs: Vec<f32>,
    block: Box<BlockScratch>,
}

#[repr(align(64))]
struct BlockScratch {
    scores: [[f32; BLOCK + OVERRUN]; TILE_QUERIES],
    weights: [[u32; BLOCK / 2]; TILE_QUERIES],
}

impl Default for BlockScratch {
    fn default() -> Self {
        Self { scores: [[0.0; _]; _], weights: [[0; _]; _] }
    }
}

/// One query's online softmax state. Scores are multiplied by log2(e), so that the exponential has base two.
struct Softmax {
    totals: [f32; VIRTUAL_LANES],
    peak: f32,
    /// The factor that turns an integer dot product, times its key's scale, into a score.
    factor: f32,
}

/// Computes attention for one task's queries.
pub struct IntegerTask<'a, 'q> {
    pub context: Context<'a, u32>,
    pub score_divisor: f32,
    pub queries: &'a mut [Query<'q>],
    pub scratch: &'a mut IntegerScratch,
}

impl Kernel for IntegerTask<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { context, score_divisor, queries, scratch } = self;
        let IntegerScratch { tiles, words, softmaxes, outputs, block } = scratch;
        let count = queries.len();
        let pairs = context.layout.head_dim.div_ceil(2);
        let stride = context.layout.value_width + OVERRUN;
        tiles::plan::<BLOCK>(queries, tiles);
        words.resize((count + 1) * pairs, 0);
        let (words, rounded) = words.split_at_mut(count * pairs);
        let outputs = aligned(outputs, count * stride);
        outputs.fill(0.0);
        softmaxes.clear();
        for (index, query) in queries.iter().enumerate() {
            let scale = scale_for_length(simd, query.values);
            round_pairs(query.values, scale, rounded);
            words[index..].iter_mut().step_by(count).zip(&*rounded).for_each(|(place, word)| *place = *word);
            let factor = scale * std::f32::consts::LOG2_E / score_divisor;
            let mut softmax = Softmax { totals: [0.0; _], peak: f32::MIN, factor };
            if let Some(sink) = query.sink {
                softmax.totals[0] = 1.0;
                softmax.peak = sink * std::f32::consts::LOG2_E;
            }
            softmaxes.push(softmax);
        }

        for tile in &*tiles {
            let first = tile.queries.start;
            let operands = Operands {
                context,
                tile,
                queries: &queries[tile.queries.clone()],
                words: &words[first..],
                word_stride: count,
                softmaxes: &mut softmaxes[first..],
                outputs: &mut outputs[first * stride..],
                block,
            };
            run_shaped!(simd, tile.queries.len(), Shaped(operands));
        }

        for ((query, softmax), sums) in queries.iter_mut().zip(softmaxes).zip(outputs.chunks_exact(stride)) {
            let total: f32 = softmax.totals.iter().sum();
            query.output.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum / total);
        }
    }
}

/// What one tile works on. The slices begin at its first query.
struct Operands<'a, 'q> {
    context: Context<'a, u32>,
    tile: &'a Tile,
    queries: &'a [Query<'q>],
    words: &'a [u32],
    word_stride: usize,
    softmaxes: &'a mut [Softmax],
    outputs: &'a mut [f32],
    block: &'a mut BlockScratch,
}

impl Operands<'_, '_> {
    /// Returns the positions of the block that a query sees, counted from its origin.
    #[inline(always)]
    fn seen(&self, query: usize) -> Range<usize> {
        self.queries[query].seen(self.tile.origin, BLOCK)
    }

    /// Returns the offset of one of the block's pages. A page past the sequence's end is clamped to its last page.
    #[inline(always)]
    fn page_at(&self, page: usize) -> usize {
        let pages = self.queries[0].pages;
        self.context.layout.keys_at(pages[(self.tile.origin / PAGE_TOKENS + page).min(pages.len() - 1)])
    }
}

/// A tile of `Q` queries, with `V` vectors of accumulators for each.
struct Shaped<'a, 'q, const Q: usize, const V: usize>(Operands<'a, 'q>);

/// How a block changes a query's output sums. They are multiplied by `decay`, and then the block's integer sums times
/// `scale` are added.
#[derive(Clone, Copy)]
struct Update {
    decay: f32,
    scale: f32,
}

impl<const Q: usize, const V: usize> Kernel for Shaped<'_, '_, Q, V> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        let pages = self.0.tile.pages.clone();
        self.score(simd, pages.clone());
        let updates = self.weigh(simd, pages.clone());
        self.mix(simd, pages, updates);
    }
}

impl<const Q: usize, const V: usize> Shaped<'_, '_, Q, V> {
    /// Scores every position of the pages, and prefetches their values.
    #[inline(always)]
    fn score<S: Simd>(&mut self, simd: S, pages: Range<usize>) {
        let tile = &mut self.0;
        let vectors = pages.start * S::PARTS..pages.end * S::PARTS;
        let memory = tile.context.memory;
        let parts = tile.context.layout.integer_parts();
        let pairs = tile.context.layout.head_dim.div_ceil(2);
        assert!(tile.words.len() >= (pairs - 1) * tile.word_stride + Q);
        for first in vectors.clone().step_by(V) {
            let mut keys = [memory; V];
            for offset in 0..V {
                let vector = (first + offset).min(vectors.end - 1);
                keys[offset] = &memory[tile.page_at(vector / S::PARTS)..][vector % S::PARTS * S::LANES..parts.end];
                simd.prefetch(keys[offset][parts.key_scales..].as_ptr().cast());
                simd.prefetch(keys[offset][parts.value_scales..].as_ptr().cast());
            }
            let mut dots = [[simd.splat_word(0); V]; Q];
            for pair in 0..pairs {
                let mut loaded = [simd.splat_word(0); V];
                for offset in 0..V {
                    let line = keys[offset].as_ptr().wrapping_add(pair * PAGE_TOKENS);
                    if offset.is_multiple_of(S::PARTS) {
                        simd.prefetch(line.wrapping_add(parts.values).cast());
                    }
                    // SAFETY: the slice has the page's keys, which have a line for each of the queries' pairs.
                    loaded[offset] = unsafe { simd.load_halves(line.cast()) };
                }
                for query in 0..Q {
                    // SAFETY: the assertion keeps the last query of the last pair within the slice.
                    let word = simd.splat_word(unsafe { *tile.words.get_unchecked(pair * tile.word_stride + query) });
                    for offset in 0..V {
                        dots[query][offset] = simd.dot_pairs(dots[query][offset], loaded[offset], word);
                    }
                }
            }
            for offset in 0..V {
                let scales = read_floats(simd, &keys[offset][parts.key_scales..]);
                for query in 0..Q {
                    let scales = simd.mul(scales, simd.splat(tile.softmaxes[query].factor));
                    let scores = &mut tile.block.scores[query][(first + offset) * S::LANES..];
                    simd.write(simd.mul(simd.to_floats(dots[query][offset]), scales), scores);
                }
            }
        }
    }

    /// Turns the scores into softmax weights, multiplies each by its value's scale, and rounds it.
    ///
    /// Each stage ends in a long chain of dependent instructions. It loops over all the queries so that their chains
    /// overlap.
    #[inline(always)]
    fn weigh<S: Simd>(&mut self, simd: S, pages: Range<usize>) -> [Update; Q] {
        let tile = &mut self.0;
        let span = pages.start * PAGE_TOKENS..pages.end * PAGE_TOKENS;
        let mut scales = [0.0; BLOCK];
        let parts = tile.context.layout.integer_parts();
        for page in pages {
            let words = &tile.context.memory[tile.page_at(page) + parts.value_scales..][..PAGE_TOKENS];
            for place in 0..PAGE_TOKENS {
                scales[page * PAGE_TOKENS + place] = f32::from_bits(words[place]);
            }
        }

        let mut peaks = [0.0; Q];
        for query in 0..Q {
            let seen = tile.seen(query);
            let scores = &mut tile.block.scores[query];
            if seen != span {
                scores[..seen.start].fill(f32::NEG_INFINITY);
                scores[seen.end..BLOCK].fill(f32::NEG_INFINITY);
            }
            let mut lanes = [simd.splat(tile.softmaxes[query].peak); MAX_PARTS];
            for scores in scores[span.clone()].as_chunks::<VIRTUAL_LANES>().0 {
                for part in 0..S::PARTS {
                    lanes[part] = simd.max(simd.read(&scores[part * S::LANES..]), lanes[part]);
                }
            }
            peaks[query] = fold_lanes(simd, lanes, |a, b| if a > b { a } else { b });
        }

        let mut updates = [Update { decay: 0.0, scale: 0.0 }; Q];
        for query in 0..Q {
            let seen = tile.seen(query);
            let softmax = &mut tile.softmaxes[query];
            // The scale of a masked position may be NaN, and a weight of zero wouldn't cancel it, so we zero the scale.
            let mut own;
            let scales = if seen == span {
                &scales
            } else {
                own = [0.0; BLOCK];
                own[seen.clone()].copy_from_slice(&scales[seen]);
                &own
            };
            let peak = simd.splat(peaks[query]);
            let scores = &mut tile.block.scores[query][span.clone()];
            let [mut totals, mut scaled_totals] = [[simd.splat(0.0); MAX_PARTS]; 2];
            let pages = scores.as_chunks_mut::<PAGE_TOKENS>().0.iter_mut();
            for (scores, scales) in pages.zip(scales[span.clone()].as_chunks::<PAGE_TOKENS>().0) {
                for part in 0..S::PARTS {
                    let scores = &mut scores[part * S::LANES..];
                    let weights = simd.rough_exp2(simd.sub(simd.read(scores), peak));
                    let scaled = simd.mul(weights, simd.read(&scales[part * S::LANES..]));
                    simd.write(scaled, scores);
                    totals[part] = simd.add(totals[part], weights);
                    scaled_totals[part] = simd.add(scaled_totals[part], scaled);
                }
            }
            let decay = simd.rough_exp2(simd.splat(softmax.peak - peaks[query]));
            let mut decays = [0.0; VIRTUAL_LANES];
            for part in 0..S::PARTS {
                let so_far = &mut softmax.totals[part * S::LANES..];
                simd.write(simd.mul_add(simd.read(so_far), decay, totals[part]), so_far);
            }
            simd.write(decay, &mut decays);
            softmax.peak = peaks[query];
            let total = fold_lanes(simd, scaled_totals, |a, b| a + b);
            let scale = if total < SMALLEST_PEAK { 0.0 } else { total * (1.0 / WEIGHT_TOTAL) };
            updates[query] = Update { decay: decays[0], scale };
        }

        for query in 0..Q {
            let BlockScratch { scores, weights } = &mut *tile.block;
            // Scores outside `span` are stale, but their weights are never read.
            round_pairs(&scores[query][..BLOCK], updates[query].scale, &mut weights[query]);
        }
        updates
    }

    /// Adds the weighted values of the pages to each query's sums, and prefetches the next block's keys.
    #[inline(always)]
    fn mix<S: Simd>(&mut self, simd: S, pages: Range<usize>, updates: [Update; Q]) {
        const STEPS: usize = PAGE_TOKENS / 2;
        let tile = &mut self.0;
        let memory = tile.context.memory;
        let width = tile.context.layout.value_width;
        let parts = tile.context.layout.integer_parts();
        for first in (0..width).step_by(V * S::LANES) {
            let mut columns = [0; V];
            for offset in 0..V {
                columns[offset] = (first + offset * S::LANES).min(width - S::LANES);
            }
            let mut dots = [[simd.splat_word(0); V]; Q];
            for page in pages.start..pages.end.min(BLOCK_PAGES) {
                let values = &memory[tile.page_at(page) + parts.values..][..STEPS * width];
                let ahead = memory.as_ptr().wrapping_add(tile.page_at(page + BLOCK_PAGES));
                for step in 0..STEPS {
                    let mut loaded = [simd.splat_word(0); V];
                    for offset in 0..V {
                        let place = step * width + columns[offset];
                        if offset.is_multiple_of(S::PARTS) {
                            simd.prefetch(ahead.wrapping_add(place).cast());
                        }
                        // SAFETY: the slice has `STEPS` lines of `width`, and a column leaves room for a vector.
                        loaded[offset] = unsafe { simd.load_halves(values.as_ptr().add(place).cast()) };
                    }
                    for query in 0..Q {
                        let word = simd.splat_word(tile.block.weights[query][page * STEPS + step]);
                        for offset in 0..V {
                            dots[query][offset] = simd.dot_pairs(dots[query][offset], loaded[offset], word);
                        }
                    }
                }
            }
            for query in 0..Q {
                let Update { decay, scale } = updates[query];
                let sums = &mut tile.outputs[query * (width + OVERRUN) + first..][..V * S::LANES];
                for offset in 0..V {
                    let sums = &mut sums[offset * S::LANES..];
                    let decayed = simd.mul(simd.read(sums), simd.splat(decay));
                    simd.write(simd.mul_add(simd.to_floats(dots[query][offset]), simd.splat(scale), decayed), sums);
                }
            }
        }
    }
}

#[inline(always)]
fn read_floats<S: Simd>(simd: S, words: &[u32]) -> S::Vector {
    // SAFETY: the slicing checks the length, and any word is a valid f32.
    unsafe { simd.load(words[..S::LANES].as_ptr().cast()) }
}
