//! Groups a step's rows by expert, so that each expert's weights are read once.

use super::kernels::{Epilogue, MatmulScratch, PackedMatrix, Pool, RowGroup, matmul_groups};
use crate::backend::{Expert, Experts};

type CpuExpert = Expert<PackedMatrix, Vec<f32>>;
type CpuExperts = Experts<PackedMatrix, Vec<f32>>;

#[derive(Clone, Copy, Default)]
struct Choice {
    expert: usize,
    weight: f32,
    /// The row's index among the rows that are grouped by expert.
    place: usize,
}

#[derive(Default)]
pub struct ExpertMixer {
    /// The routed experts of this forward pass so far, by layer and then by row.
    pub routes: Vec<u32>,
    /// Each row's choices, in rising order of expert.
    choices: Vec<Choice>,
    /// The indices of the choices, grouped by expert.
    order: Vec<usize>,
    /// The grouped rows: first their inputs, and then their results.
    grouped: Vec<f32>,
    activations: Vec<f32>,
}

impl ExpertMixer {
    pub fn mix(
        &mut self,
        pool: &mut Pool,
        scratch: &mut MatmulScratch,
        experts: &CpuExperts,
        [scores, input]: [&[f32]; 2],
        output: &mut [f32],
    ) {
        let Self { routes, choices, order, grouped, activations } = self;
        let count = experts.all.len();
        let per_row = experts.per_row;
        let first = &experts.all[0].gate_and_up;
        let width = first.inputs();
        let pairs = scores.len() / count * per_row;
        choices.resize(pairs, Choice::default());
        pool.for_chunks(choices, per_row, |row, choices| route(experts, &scores[row * count..][..count], choices));
        routes.extend(choices.iter().map(|choice| choice.expert as u32));
        order.clear();
        order.extend(0..pairs);
        order.sort_by_key(|&choice| choices[choice].expert);
        order.iter().enumerate().for_each(|(place, &choice)| choices[choice].place = place);

        let grouped = grown(grouped, pairs * width);
        let activations = grown(activations, pairs * first.outputs());
        pool.for_chunks(grouped, width, |place, row| {
            row.copy_from_slice(&input[order[place] / per_row * width..][..width])
        });
        let groups = |matrix: fn(&CpuExpert) -> &PackedMatrix| {
            let group = |run: &[usize]| {
                let Choice { expert, place, .. } = choices[run[0]];
                RowGroup { rows: place..place + run.len(), weights: matrix(&experts.all[expert]) }
            };
            Vec::from_iter(order.chunk_by(|&a, &b| choices[a].expert == choices[b].expert).map(group))
        };
        matmul_groups(pool, scratch, grouped, &groups(|expert| &expert.gate_and_up), Epilogue::Store, activations);
        matmul_groups(pool, scratch, activations, &groups(|expert| &expert.down), Epilogue::Store, grouped);

        pool.for_chunks(output, width, |row, sums| {
            sums.fill(0.0);
            for &Choice { expert, weight, place } in &choices[row * per_row..][..per_row] {
                let results = sums.iter_mut().zip(&grouped[place * width..]);
                match &experts.all[expert].down_bias {
                    None => results.for_each(|(sum, value)| *sum += weight * value),
                    Some(bias) => results.zip(bias).for_each(|((sum, value), bias)| *sum += weight * (value + bias)),
                }
            }
        });
    }
}

fn grown(buffer: &mut Vec<f32>, length: usize) -> &mut [f32] {
    buffer.resize(buffer.len().max(length), 0.0);
    &mut buffer[..length]
}

/// Returns the ids of the `count` best scores, in rising order.
fn best(scores: &[f32], count: usize) -> Vec<usize> {
    let mut ids = Vec::from_iter(0..scores.len());
    // Adding zero turns -0 into 0, so that the two tie.
    ids.select_nth_unstable_by(count - 1, |&a, &b| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)).then(a.cmp(&b)));
    ids.truncate(count);
    ids.sort_unstable();
    ids
}

fn route(experts: &CpuExperts, scores: &[f32], choices: &mut [Choice]) {
    let chosen = best(scores, choices.len());
    let peak = chosen.iter().map(|&id| scores[id]).fold(f32::NEG_INFINITY, f32::max);
    let weight = |id: usize| f64::from(libm::expf(scores[id] - peak));
    let total: f64 = match experts.renormalizes {
        _ if scores.iter().any(|score| score.is_nan()) => f64::NAN,
        true => chosen.iter().copied().map(weight).sum(),
        false => (0..scores.len()).map(weight).sum(),
    };
    for (choice, expert) in choices.iter_mut().zip(chosen) {
        let scale = experts.scales.as_ref().map_or(1.0, |scales| scales[expert]);
        *choice = Choice { expert, weight: (weight(expert) / total) as f32 * scale, place: 0 };
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_tie_goes_to_the_lower_id() {
        assert_eq!(super::best(&[1.0; 32], 8), Vec::from_iter(0..8));
        assert_eq!(super::best(&[-1.0, -0.0, 0.0, 3.0, 0.0], 3), [1, 2, 3]);
    }
}
