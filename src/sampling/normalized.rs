//! A row's logits as log-probabilities.

use super::rows::Row;
use super::sampler::Draw;

pub struct Normalized<'a> {
    pub row: Row<'a>,
    temperature: f64,
    log_total: f64,
    /// The only possible ids, rising; none if all are.
    pub survivors: Option<&'a [u32]>,
}

impl<'a> Normalized<'a> {
    /// The row's own distribution. `weights` is left with its numerators.
    pub fn whole(row: Row<'a>, weights: &mut Vec<f32>) -> Self {
        Self { row, temperature: 1.0, log_total: libm::log(row.weigh(1.0, weights)), survivors: None }
    }

    pub fn drawn(row: Row<'a>, draw: &Draw<'a>) -> Self {
        let sum = |ids: &[u32]| ids.iter().map(|&id| f64::from(draw.weights[id as usize])).sum();
        let log_total = libm::log(draw.survivors.map_or(draw.total, sum));
        Self { row, temperature: draw.temperature.into(), log_total, survivors: draw.survivors }
    }

    /// All mass on `token`, which has the row's peak.
    pub fn certain(row: Row<'a>, token: &'a u32) -> Self {
        Self { row, temperature: 1.0, log_total: 0.0, survivors: Some(std::slice::from_ref(token)) }
    }

    pub fn allows(&self, id: u32) -> bool {
        self.survivors.is_none_or(|ids| ids.binary_search(&id).is_ok())
    }

    /// Of a token that it allows.
    pub fn logprob(&self, id: u32) -> f64 {
        (f64::from(self.row.logits()[id as usize]) - f64::from(self.row.peak())) / self.temperature - self.log_total
    }
}
