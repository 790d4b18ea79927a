//! Kernels that scan one long row for its maximum, its softmax weights or its largest values.

use std::cmp::Reverse;

use super::simd::{Isa, Kernel, MAX_PARTS, Simd, VIRTUAL_LANES, padded_block, total};

/// A scan takes this many blocks at a time, so that their chains of dependent instructions overlap.
const RUN_BLOCKS: usize = 4;
const RUN: usize = RUN_BLOCKS * VIRTUAL_LANES;

#[inline(always)]
fn padded_run(tail: &[f32]) -> [f32; RUN] {
    let mut run = [f32::NEG_INFINITY; RUN];
    run[..tail.len()].copy_from_slice(tail);
    run
}

/// The largest values of a row.
#[derive(Clone, Copy)]
pub struct Peaks {
    /// The largest value of all, or NaN if the row holds one.
    pub overall: f32,
    /// The largest value at each place in a run.
    by_place: [f32; RUN],
}

pub fn peaks(isa: Isa, values: &[f32]) -> Peaks {
    isa.run(FindPeaks(values))
}

struct FindPeaks<'a>(&'a [f32]);

impl Kernel for FindPeaks<'_> {
    type Output = Peaks;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> Peaks {
        let (runs, tail) = self.0.as_chunks::<RUN>();
        let last = padded_run(tail);
        let mut peaks = [simd.splat(f32::NEG_INFINITY); RUN_BLOCKS * MAX_PARTS];
        let mut nans = 0;
        for index in 0..=runs.len() {
            let run = runs.get(index).unwrap_or(&last);
            for vector in 0..RUN / S::LANES {
                let values = simd.read(&run[vector * S::LANES..]);
                peaks[vector] = simd.max(values, peaks[vector]);
                nans |= simd.nan_mask(values);
            }
        }
        let mut by_place = [0.0; RUN];
        for vector in 0..RUN / S::LANES {
            simd.write(peaks[vector], &mut by_place[vector * S::LANES..]);
        }
        // Adding zero turns -0 into 0, so that it doesn't matter which of the two a comparison kept.
        let largest = by_place.into_iter().fold(f32::NEG_INFINITY, f32::max) + 0.0;
        Peaks { overall: if nans == 0 { largest } else { f32::NAN }, by_place }
    }
}

/// Sets `weights` to `exp((value - peak) / temperature)`, and returns their sum.
pub fn exp_sum(isa: Isa, values: &[f32], peak: f32, temperature: f32, weights: &mut Vec<f32>) -> f64 {
    weights.resize(values.len(), 0.0);
    isa.run(Weigh::<true> { values, peak, temperature, weights })
}

/// Returns what [`exp_sum`] does at a temperature of one, without the weights.
pub fn exp_total(isa: Isa, values: &[f32], peak: f32) -> f64 {
    isa.run(Weigh::<false> { values, peak, temperature: 1.0, weights: &mut [] })
}

struct Weigh<'a, const KEEPS: bool> {
    values: &'a [f32],
    peak: f32,
    temperature: f32,
    weights: &'a mut [f32],
}

impl<const KEEPS: bool> Kernel for Weigh<'_, KEEPS> {
    type Output = f64;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> f64 {
        let (runs, tail) = self.values.as_chunks::<RUN>();
        let peak = simd.splat(self.peak);
        let temperature = simd.splat(self.temperature);
        let mut sums = [simd.zero_sums(); MAX_PARTS];
        let (kept, kept_tail) = self.weights.as_chunks_mut();
        let last = padded_run(tail);
        let mut last_weights = [0.0; RUN];
        for index in 0..=runs.len() {
            let run = runs.get(index).unwrap_or(&last);
            let out = kept.get_mut(index).unwrap_or(&mut last_weights);
            for part in 0..S::PARTS {
                let mut exponents = [peak; RUN_BLOCKS];
                for block in 0..RUN_BLOCKS {
                    let below_peak = simd.sub(simd.read(&run[block * VIRTUAL_LANES + part * S::LANES..]), peak);
                    exponents[block] = if KEEPS { simd.div(below_peak, temperature) } else { below_peak };
                }
                let weights = simd.exps(exponents);
                for block in 0..RUN_BLOCKS {
                    if KEEPS {
                        simd.write(weights[block], &mut out[block * VIRTUAL_LANES + part * S::LANES..]);
                    }
                    sums[part] = simd.add_to_sums(sums[part], weights[block]);
                }
            }
        }
        kept_tail.copy_from_slice(&last_weights[..kept_tail.len()]);
        total(simd, sums)
    }
}

/// Returns the sum of `x * exp(x)` over the values that are at least `floor`, where `x` is `(value - peak) /
/// temperature`. The entropy of a softmax follows from this sum and from [`exp_sum`].
pub fn weighted_exponents(isa: Isa, values: &[f32], peak: f32, temperature: f32, floor: f32) -> f64 {
    isa.run(WeightedExponents { values, peak, temperature, floor })
}

struct WeightedExponents<'a> {
    values: &'a [f32],
    peak: f32,
    temperature: f32,
    floor: f32,
}

impl Kernel for WeightedExponents<'_> {
    type Output = f64;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> f64 {
        let (blocks, tail) = self.values.as_chunks::<VIRTUAL_LANES>();
        let peak = simd.splat(self.peak);
        let temperature = simd.splat(self.temperature);
        let floor = simd.splat(self.floor);
        let mut sums = [simd.zero_sums(); MAX_PARTS];
        for block in blocks.iter().chain([&padded_block(tail, f32::NEG_INFINITY)]) {
            for part in 0..S::PARTS {
                let values = simd.read(&block[part * S::LANES..]);
                // An impossible token's exponent is minus infinity, whose product with a weight of zero would be NaN.
                let exponents = simd.max(simd.splat(f32::MIN), simd.div(simd.sub(values, peak), temperature));
                let terms = simd.mul(exponents, simd.exp(exponents));
                sums[part] = simd.add_to_sums(sums[part], simd.zero_where_less(terms, values, floor));
            }
        }
        total(simd, sums)
    }
}

/// Visits each block that has values of at least `floor`, in order. The visitor gets the block's first index and a bit
/// for each such value, and returns the new floor.
struct Scan<'a, F> {
    values: &'a [f32],
    floor: f32,
    visit: F,
}

impl<F: FnMut(u32, u32) -> f32> Kernel for Scan<'_, F> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        let (blocks, tail) = self.values.as_chunks::<VIRTUAL_LANES>();
        for (index, block) in blocks.iter().enumerate() {
            self.scan_block(simd, index, block, VIRTUAL_LANES);
        }
        self.scan_block(simd, blocks.len(), &padded_block(tail, 0.0), tail.len());
    }
}

impl<F: FnMut(u32, u32) -> f32> Scan<'_, F> {
    #[inline(always)]
    fn scan_block<S: Simd>(&mut self, simd: S, index: usize, block: &[f32; VIRTUAL_LANES], lanes: usize) {
        let mut below = 0;
        for part in 0..S::PARTS {
            let values = simd.read(&block[part * S::LANES..]);
            below |= simd.less_mask(values, simd.splat(self.floor)) << (part * S::LANES);
        }
        let hits = !below & ((1 << lanes) - 1);
        if hits != 0 {
            self.floor = (self.visit)((index * VIRTUAL_LANES) as u32, hits);
        }
    }
}

/// Sets `ids` to the indices of the values that are at least `floor`, in ascending order.
pub fn ids_at_least(isa: Isa, values: &[f32], floor: f32, ids: &mut Vec<u32>) {
    ids.clear();
    let visit = |first: u32, hits: u32| {
        // Writing every id and keeping some needs no branch, which matters where most values pass.
        let mut found = [0; VIRTUAL_LANES];
        let mut count = 0;
        for lane in 0..VIRTUAL_LANES as u32 {
            found[count % VIRTUAL_LANES] = first + lane;
            count += (hits >> lane & 1) as usize;
        }
        ids.extend_from_slice(&found);
        ids.truncate(ids.len() - VIRTUAL_LANES + count);
        floor
    };
    isa.run(Scan { values, floor, visit });
}

/// Counts the values that are at least `floor`. Neither `floor` nor any value may be NaN.
pub fn count_at_least(isa: Isa, values: &[f32], floor: f32) -> usize {
    values.len() - isa.run(CountBelow { values, floor })
}

struct CountBelow<'a> {
    values: &'a [f32],
    floor: f32,
}

impl Kernel for CountBelow<'_> {
    type Output = usize;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> usize {
        let vectors = self.values.chunks_exact(S::LANES);
        let mut count = vectors.remainder().iter().filter(|&&value| value < self.floor).count();
        for values in vectors {
            count += simd.less_mask(simd.read(values), simd.splat(self.floor)).count_ones() as usize;
        }
        count
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ranked {
    pub id: u32,
    pub value: f32,
}

impl Ranked {
    /// Returns a key that sorts larger values first, and equal ones by ascending id. It treats -0 and 0 as equal.
    pub fn order(&self) -> (Reverse<i32>, u32) {
        let bits = (self.value + 0.0).to_bits() as i32;
        (Reverse(bits ^ ((bits >> 31) & i32::MAX)), self.id)
    }
}

/// Sets `best` to the `k` largest values above minus infinity, in [`Ranked::order`]. `peaks` are those of `values`.
pub fn top_k(isa: Isa, values: &[f32], peaks: &Peaks, k: usize, best: &mut Vec<Ranked>) {
    best.clear();
    let k = k.min(values.len());
    if k == 0 {
        return;
    }
    // At least `k` values reach the `k`-th of these peaks, and few more do, so that is a floor to start from.
    let mut by_place = peaks.by_place;
    let kth_peak = RUN.checked_sub(k).map(|index| *by_place.select_nth_unstable_by(index, f32::total_cmp).1);
    let first_floor = kth_peak.map_or(f32::MIN, |peak| peak.max(f32::MIN));
    let mut floor = first_floor;
    let visit = |first: u32, mut hits: u32| {
        while hits != 0 {
            let id = first + hits.trailing_zeros();
            best.push(Ranked { id, value: values[id as usize] });
            hits &= hits - 1;
        }
        if best.len() >= 2 * k + VIRTUAL_LANES {
            // A later value that ties with the k-th has a higher id and loses the tie, so the floor can exclude it.
            floor = best.select_nth_unstable_by_key(k - 1, Ranked::order).1.value.next_up();
            best.truncate(k);
        }
        floor
    };
    isa.run(Scan { values, floor: first_floor, visit });
    best.sort_unstable_by_key(Ranked::order);
    best.truncate(k);
}
