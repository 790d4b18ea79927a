//! Measures how far a candidate model's distribution is from a reference model's, at one position.

use super::rows::Row;
use crate::backend::cpu::kernels::Ranked;
use crate::sampling::Softmax;

/// This value stands for an infinite divergence or logprob, which JSON can't hold.
const LARGEST: f64 = 9999.0;
/// Listed logprobs are rounded, so the mass of the unlisted tokens may be this much more than it seems.
const LISTED_MASS_SLACK: f64 = 1e-6;

#[derive(Default)]
pub struct DivergenceScratch {
    weights: Vec<f32>,
    ranked: Vec<Ranked>,
}

/// The comparison at one position. Each pair has the reference's value and then the candidate's.
#[derive(Clone, Copy, Debug)]
pub struct Divergence {
    /// The divergence KL(reference, candidate), in nats.
    pub kl: f64,
    /// The logprobs of the token that actually comes next in the text.
    pub logprobs: [f64; 2],
    pub best_ids: [u32; 2],
    /// The gap between the reference's best and second-best logprob.
    pub margin: f64,
}

/// A row of logits together with its softmax.
struct Normalized<'a> {
    row: Row<'a>,
    softmax: Softmax,
}

impl<'a> Normalized<'a> {
    fn new(row: Row<'a>, weights: &mut Vec<f32>) -> Self {
        Self { row, softmax: row.softmax(weights) }
    }

    fn logprob(&self, id: u32) -> f64 {
        self.softmax.logprob(self.row.logits()[id as usize])
    }
}

/// Returns the best id, and its lead over the second best.
fn leader(row: Row, ranked: &mut Vec<Ranked>) -> (u32, f64) {
    row.top_k(2, ranked);
    let margin = ranked.get(1).map_or(LARGEST, |second| f64::from(ranked[0].value) - f64::from(second.value));
    (ranked[0].id, margin)
}

impl Divergence {
    /// Computes the divergence over the whole vocabulary, which both rows must share.
    pub fn exact(reference: Row, candidate: Row, token: u32, scratch: &mut DivergenceScratch) -> Self {
        assert_eq!(reference.logits().len(), candidate.logits().len());
        let q = Normalized::new(candidate, &mut scratch.weights);
        let p = Normalized::new(reference, &mut scratch.weights);
        let mut sum = 0.0;
        let mut total = 0.0;
        for (id, &weight) in (0..).zip(&scratch.weights).filter(|(_, weight)| **weight > 0.0) {
            sum += f64::from(weight) * (p.logprob(id) - q.logprob(id));
            total += f64::from(weight);
        }
        let candidate_best = leader(candidate, &mut scratch.ranked).0;
        Self::new(sum / total, &p, (q.logprob(token), candidate_best), token, scratch)
    }

    /// Computes a lower bound from the candidate's logprobs of some distinct ids, which must include `token`. All other
    /// tokens are lumped into one, which can only shrink the divergence.
    pub fn bounded(reference: Row, listed: &[(u32, f64)], token: u32, scratch: &mut DivergenceScratch) -> Self {
        let p = Normalized::new(reference, &mut scratch.weights);
        let term = |p: f64, log_q: f64| if p > 0.0 { p * (libm::log(p) - log_q) } else { 0.0 };
        let mut kl = 0.0;
        let mut p_rest = 1.0;
        let mut q_rest = 1.0;
        for &(id, log_q) in listed {
            let mass = libm::exp(p.logprob(id));
            kl += term(mass, log_q);
            p_rest -= mass;
            q_rest -= libm::exp(log_q);
        }
        kl += term(p_rest, libm::log(f64::max(q_rest, 0.0) + LISTED_MASS_SLACK));
        let logprob = listed.iter().find(|(id, _)| *id == token).expect("the token is listed").1;
        let best = listed.iter().max_by(|a, b| a.1.total_cmp(&b.1).then(b.0.cmp(&a.0))).expect("the token is listed").0;
        Self::new(kl, &p, (logprob, best), token, scratch)
    }

    fn new(
        kl: f64,
        reference: &Normalized,
        candidate: (f64, u32),
        token: u32,
        scratch: &mut DivergenceScratch,
    ) -> Self {
        let (best, margin) = leader(reference.row, &mut scratch.ranked);
        // Logprobs are rounded to f32 as a server reports them, so the same model behind a URL shows no difference.
        let logprobs = [reference.logprob(token), candidate.0].map(|logprob| f64::from(logprob as f32).max(-LARGEST));
        Self { kl: kl.clamp(0.0, LARGEST), logprobs, best_ids: [best, candidate.1], margin }
    }
}
