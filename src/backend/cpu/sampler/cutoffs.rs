//! Applies the cutoffs `min_p`, `top_k` and `top_p`, in that order, without sorting the row. Each cutoff keeps all
//! tokens that tie at its boundary.

use super::rows::Row;
use crate::backend::cpu::kernels::{self, Ranked};
use crate::sampling::SamplingParams;

/// Weights are summed in fixed point, so the sum doesn't depend on the order in which quickselect leaves them.
const MASS_BITS: u32 = 40;
const MASS_UNIT: f64 = (1_u64 << MASS_BITS) as f64;

/// The `top_p` search first builds a histogram of logits. Its bands cover the first 16 nats below the peak, and the
/// last band also takes everything lower.
const BANDS: usize = 512;
const BANDS_PER_NAT: f32 = 32.0;

/// Converts a weight of at most 1 to fixed point, rounding down. Shifts avoid the range checks of a float-to-integer
/// cast.
fn mass(weight: f32) -> u64 {
    let exponent = weight.to_bits() >> 23;
    let mantissa = u64::from(weight.to_bits() & 0x7f_ffff | 1 << 23);
    mantissa << (MASS_BITS - 23) >> 127_u32.saturating_sub(exponent).min(63)
}

/// Keeps the ids for which `passes` is true. It has no branch, because a flat distribution would make one
/// unpredictable.
fn keep(ids: &mut Vec<u32>, passes: impl Fn(u32) -> bool) {
    let mut kept = 0;
    for index in 0..ids.len() {
        let id = ids[index];
        ids[kept] = id;
        kept += usize::from(passes(id));
    }
    ids.truncate(kept);
}

/// Sets `survivors` to the ids that pass the cutoffs, in ascending order. If no cutoff is on, it returns false and
/// leaves `survivors` unchanged.
pub fn apply(
    params: &SamplingParams,
    row: Row,
    (weights, total): (&[f32], f64),
    ranked: &mut Vec<Ranked>,
    survivors: &mut Vec<u32>,
) -> bool {
    let isa = row.isa();
    let logits = row.logits();
    let top_k = params.top_k.filter(|&k| k < logits.len());
    let mut kept_mass = None;
    if let Some(k) = top_k {
        row.top_k(k, ranked);
        let floor = ranked.last().expect("a row has a finite peak").value;
        kernels::ids_at_least(isa, logits, floor, survivors);
        keep(survivors, |id| weights[id as usize] >= params.min_p);
    } else if params.min_p > 0.0 {
        kernels::ids_at_least(isa, weights, params.min_p, survivors);
    } else if params.top_p < 1.0 {
        // All tokens below this floor together weigh less than what `top_p` drops.
        let floor = (1.0 - params.top_p) * total / logits.len() as f64;
        kernels::ids_at_least(isa, weights, (floor as f32).next_down().max(f32::MIN_POSITIVE), survivors);
        kept_mass = Some(total * MASS_UNIT);
    } else {
        return false;
    }
    if params.top_p < 1.0 {
        let kept_mass =
            kept_mass.unwrap_or_else(|| survivors.iter().map(|&id| mass(weights[id as usize])).sum::<u64>() as f64);
        let wanted = (params.top_p * kept_mass).ceil() as u64;
        let wanted = gather_crossing_band(row, weights, params.temperature, survivors, wanted, ranked);
        let floor = crossing_logit(ranked, weights, wanted);
        keep(survivors, |id| logits[id as usize] >= floor);
    }
    true
}

/// Finds the histogram band in which the cumulative mass reaches `wanted`, or the last band if it never does. Sets
/// `ranked` to that band's candidates, and returns the mass that is still wanted from them. On a flat distribution,
/// this lets quickselect skip nearly the whole row.
fn gather_crossing_band(
    row: Row,
    weights: &[f32],
    temperature: f32,
    candidates: &[u32],
    wanted: u64,
    ranked: &mut Vec<Ranked>,
) -> u64 {
    let logits = row.logits();
    let peak = row.peak();
    let scale = BANDS_PER_NAT / temperature;
    // Any mapping is correct as long as a lower logit never gets an earlier band.
    let band_of = |id: u32| {
        let distance = (peak - logits[id as usize]) * scale;
        let clamped = if distance < (BANDS - 1) as f32 { distance } else { (BANDS - 1) as f32 };
        // Adding 2^23 leaves the nearest integer in the low bits.
        (clamped + 8_388_608.0).to_bits() as usize % BANDS
    };
    let mut masses = [0; BANDS];
    let mut last = 0;
    for &id in candidates {
        let band = band_of(id);
        masses[band] += mass(weights[id as usize]);
        last = last.max(band);
    }
    let mut band = 0;
    let mut above = 0;
    while band < last && above + masses[band] < wanted {
        above += masses[band];
        band += 1;
    }
    ranked.clear();
    let members = candidates.iter().filter(|&&id| band_of(id) == band);
    ranked.extend(members.map(|&id| Ranked { id, value: logits[id as usize] }));
    wanted - above
}

/// Returns the logit at which the cumulative mass, from the best token down, reaches `wanted`. The search is a weighted
/// quickselect.
fn crossing_logit(mut candidates: &mut [Ranked], weights: &[f32], mut wanted: u64) -> f32 {
    while candidates.len() > 1 {
        let half = candidates.len() / 2;
        candidates.select_nth_unstable_by_key(half, Ranked::order);
        let (better, worse) = candidates.split_at_mut(half);
        let better_mass: u64 = better.iter().map(|token| mass(weights[token.id as usize])).sum();
        if better_mass >= wanted {
            candidates = better;
        } else {
            wanted -= better_mass;
            candidates = worse;
        }
    }
    candidates[0].value
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mass_is_the_weight_in_fixed_point() {
        for weight in (0..=1_f32.to_bits()).rev().step_by(9973).chain([0]).map(f32::from_bits) {
            assert_eq!(mass(weight), (f64::from(weight) * MASS_UNIT) as u64, "{weight}");
        }
    }
}
