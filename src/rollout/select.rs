//! Checks one row's values, and keeps the tokens that were asked for.

use super::parse::RawRow;
use super::{Candidate, DecodeError, IMPOSSIBLE, Problem, Row, Selection};

/// Rounding may put the logprob of a token with probability one this far above zero.
const MAX_LOGPROB: f32 = 1e-6;
const MASS_TOLERANCE: f64 = 1e-4;

fn fail<T>(problem: Problem, message: String) -> Result<T, DecodeError> {
    Err(DecodeError::new(problem, message))
}

pub fn select(RawRow { sampled_id, mut entries, mask }: RawRow, selection: Selection) -> Result<Row, DecodeError> {
    if let Some(Candidate { id, logprob }) =
        entries.iter().find(|entry| !(f32::MIN..=MAX_LOGPROB).contains(&entry.logprob))
    {
        return fail(Problem::Mass, format!("id {id} has the logprob {logprob}"));
    }
    entries.sort_by_key(|entry| entry.id);
    entries.dedup();
    if let Some(pair) = entries.windows(2).find(|pair| pair[0].id == pair[1].id) {
        return fail(Problem::Repeated, format!("id {} has two different logprobs", pair[0].id));
    }
    let listed = entries.len();
    entries.retain(|entry| entry.logprob > IMPOSSIBLE);
    let Some(&sampled) = entries.iter().find(|entry| entry.id == sampled_id) else {
        return fail(Problem::Missing, format!("the sampled id {sampled_id} has no probability"));
    };
    let mass: f64 = entries.iter().map(|entry| f64::from(entry.logprob).exp()).sum();
    if mass > 1.0 + MASS_TOLERANCE {
        return fail(Problem::Mass, format!("the row's mass is {mass}"));
    }
    let mask = mask.map(|mask| sorted_mask(mask, sampled_id)).transpose()?;
    match (selection, &mask) {
        (Selection::Sampled, _) => entries.clear(),
        (_, Some(mask)) => check_support(&entries, mask, mass)?,
        (Selection::Support, None) => return fail(Problem::Missing, "there is no sampling mask".to_owned()),
        (Selection::Head(k), None) if listed < k.saturating_add(2) => {
            return fail(Problem::Missing, format!("a head of {k} needs two more ids than that; the row has {listed}"));
        }
        (Selection::Head(_), None) => {}
    }

    entries.sort_by(|a, b| b.logprob.partial_cmp(&a.logprob).expect("NaN was refused"));
    // Which tied tokens a server lists may depend on the sampled token, so we drop all that tie with token k + 1.
    if let Selection::Head(k) = selection
        && let Some(&next) = entries.get(k)
    {
        entries.retain(|entry| entry.logprob > next.logprob);
    }
    Ok(Row { sampled, candidates: entries })
}

fn sorted_mask(mut mask: Vec<u32>, sampled_id: u32) -> Result<Vec<u32>, DecodeError> {
    mask.sort_unstable();
    if let Some(pair) = mask.windows(2).find(|pair| pair[0] == pair[1]) {
        return fail(Problem::Repeated, format!("id {} is twice in the mask", pair[0]));
    }
    if mask.binary_search(&sampled_id).is_err() {
        return fail(Problem::SampledToken, format!("the sampled id {sampled_id} is not in the mask"));
    }
    Ok(mask)
}

/// Checks that `entries` are exactly the tokens of `mask`, with a total mass of one. Both must be sorted by id.
fn check_support(entries: &[Candidate], mask: &[u32], mass: f64) -> Result<(), DecodeError> {
    if let Some(id) = mask.iter().find(|id| entries.binary_search_by_key(*id, |entry| entry.id).is_err()) {
        return fail(Problem::Missing, format!("id {id} of the mask has no probability"));
    }
    if entries.len() > mask.len() {
        return fail(Problem::Mass, "an id outside the mask has a probability".to_owned());
    }
    if mass < 1.0 - MASS_TOLERANCE {
        return fail(Problem::Mass, format!("the support's mass is {mass}"));
    }
    Ok(())
}
