//! Applies `min_p`, `top_k` and `top_p`, in that order, without sorting the row. Each keeps all ties at its boundary.

use super::rows::Row;
use crate::backend::cpu::kernels::{self, Ranked};
use crate::sampling::SamplingParams;

/// Weights are summed in fixed point, so that the order in which a selection leaves them can't matter.
const MASS_UNIT: f64 = (1_u64 << 40) as f64;

fn mass(weight: f32) -> u64 {
    (f64::from(weight) * MASS_UNIT) as u64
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
    let (isa, logits) = (row.isa(), row.logits());
    let top_k = params.top_k.filter(|&k| k < logits.len());
    let mut kept_mass = None;
    if let Some(k) = top_k {
        kernels::top_k(isa, logits, k, ranked);
        let floor = ranked.last().expect("a row has a finite peak").value;
        kernels::ids_at_least(isa, logits, floor, survivors);
        survivors.retain(|&id| weights[id as usize] >= params.min_p);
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
        ranked.clear();
        ranked.extend(survivors.iter().map(|&id| Ranked { id, value: logits[id as usize] }));
        let floor = crossing_logit(ranked, weights, (params.top_p * kept_mass).ceil() as u64);
        survivors.retain(|&id| logits[id as usize] >= floor);
    }
    true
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
