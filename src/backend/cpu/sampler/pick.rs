//! Chooses a token from one row.

use super::cutoffs;
use super::race::{lead, race};
use super::rows::Row;
use crate::backend::cpu::kernels::Ranked;
use crate::sampling::{Pick, RowEdits, RowError, RowSampler};

#[derive(Default)]
pub struct PickScratch {
    edits: RowEdits,
    edited: Vec<f32>,
    weights: Vec<f32>,
    ranked: Vec<Ranked>,
    ids: Vec<u32>,
}

/// A sampled token, with its row of logits and the distribution that it was drawn from.
pub struct PickedRow<'a> {
    pub pick: Pick,
    pub raw: Row<'a>,
    /// The row after masks, bias and penalties.
    pub edited: Row<'a>,
    /// This is `None` for a greedy pick.
    pub draw: Option<Draw<'a>>,
}

pub struct Draw<'a> {
    pub weights: &'a [f32],
    /// The sum of all `weights`, whether or not they passed the cutoffs.
    pub total: f64,
    /// The ids that passed the cutoffs, in rising order, or `None` if no cutoff is on.
    pub survivors: Option<&'a [u32]>,
}

pub fn pick<'a>(
    sampler: &mut RowSampler,
    raw: Row<'a>,
    scratch: &'a mut PickScratch,
) -> Result<PickedRow<'a>, RowError> {
    let PickScratch { edits, edited, weights, ranked, ids } = scratch;
    sampler.next_edits(raw.logits().len(), edits)?;
    let edited = if edits.is_empty() { raw } else { raw.edited(edited, |logits| edits.apply(logits))? };
    let best = edited.argmax(ids);
    let params = sampler.params();
    if params.is_greedy() {
        let lead = sampler.max_lead().map_or(0.0, |max_lead| {
            edited.top_k(2, ranked);
            ranked.get(1).map_or(max_lead, |second| (edited.peak() - second.value).min(max_lead))
        });
        return Ok(PickedRow { pick: Pick { token: best, lead }, raw, edited, draw: None });
    }
    let total = edited.weigh(params.temperature, weights);
    let is_cut = cutoffs::apply(params, edited, (weights, total), ranked, ids);
    let survivors = is_cut.then_some(&ids[..]);
    let token = race(sampler.noise_key().noise(), weights, survivors, best);
    let lead = sampler.max_lead().map_or(0.0, |max_lead| {
        // The lead is capped at 100 nats, because a weight that is further behind is zero in f32.
        let most = f64::from(max_lead / params.temperature).min(100.0);
        lead(sampler.noise_key().noise(), weights, survivors, token, most) as f32 * params.temperature
    });
    Ok(PickedRow { pick: Pick { token, lead }, raw, edited, draw: Some(Draw { weights, total, survivors }) })
}
