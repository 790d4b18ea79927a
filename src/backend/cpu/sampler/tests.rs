//! Tests the sampler and the collector against distributions that are worked out in f64 with a full sort.

use std::sync::Arc;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::pick::{PickScratch, pick};
use super::race::race;
use super::rows::Row;
use super::{HostLogits, SamplerWorker};
use crate::backend::cpu::kernels::Isa;
use crate::sampling::*;

const DRAWS: u64 = 200_000;
const PROMPT: [u32; 2] = [3, 5];
/// These logits have ties at 2.0 and 0.5, for cutoffs to land on.
const LOGITS: [f32; 19] =
    [0.5, 2.0, -1.0, 3.0, 0.5, -0.4, 2.0, 1.2, -3.0, 0.0, 2.6, -2.0, 0.9, -6.0, 1.6, 0.5, -0.7, 0.2, -1.5];

fn batch(values: &[f32], width: usize) -> HostLogits<'_> {
    HostLogits::new(Isa::best(), values, values.len() / width, RowLayout::new("test", width, width).unwrap()).unwrap()
}

fn spec(mode: LogprobMode, top: usize) -> LogprobSpec {
    LogprobSpec::new(mode, top)
}

fn sampler(params: &SamplingParams, seed: u64, prompt: &[u32]) -> RowSampler {
    RowSampler::new(Arc::new(SamplingParams { seed, ..params.clone() }), 0, prompt)
}

fn token(mut sampler: RowSampler, row: Row, scratch: &mut PickScratch) -> u32 {
    pick(&mut sampler, row, scratch).unwrap().pick.token
}

/// Samples one token from `logits`, and returns it with the collector that recorded it.
fn recorded(mut sampler: RowSampler, logits: &[f32], spec: LogprobSpec) -> (u32, LogprobCollector) {
    let mut collector = LogprobCollector::new(spec);
    let verify_result = &mut VerifyResult::default();
    let mut sequence =
        Verification { rows: 0..1, drafts: &[], sampler: &mut sampler, collector: Some(&mut collector), verify_result };
    SamplerWorker::default().sample(batch(logits, logits.len()), &mut sequence);
    (verify_result.tokens[0], collector)
}

fn analytic(logits: &[f32], params: &SamplingParams, generated: &[u32]) -> Vec<f64> {
    let weight = |id: u32| {
        let bias = params.logit_bias.iter().find(|(biased, _)| *biased == id).map_or(0.0, |(_, bias)| *bias);
        let mut logit = f64::from(logits[id as usize]) + f64::from(bias);
        let count = generated.iter().filter(|&&token| token == id).count() as f64;
        if count > 0.0 || PROMPT.contains(&id) {
            logit *= f64::from(params.repetition_penalty).powi(if logit > 0.0 { -1 } else { 1 });
        }
        logit -= count * f64::from(params.frequency_penalty) + count.min(1.0) * f64::from(params.presence_penalty);
        let banned = params.allowed_ids.as_ref().is_some_and(|allowed| !allowed.contains(&id))
            || (generated.len() < params.min_tokens && params.ending_ids.contains(&id));
        if banned { 0.0 } else { (logit / f64::from(params.temperature)).exp() }
    };
    let mut weights: Vec<f64> = (0..logits.len() as u32).map(weight).collect();
    let mut sorted = weights.clone();
    sorted.sort_by(|a, b| b.total_cmp(a));
    let floor = (sorted[0] * f64::from(params.min_p)).max(params.top_k.map_or(0.0, |k| sorted[k - 1]));
    sorted.retain(|&weight| weight >= floor);
    let mut missing = params.top_p * sorted.iter().sum::<f64>();
    let crossing = sorted.iter().find(|&&weight| {
        missing -= weight;
        missing <= 0.0
    });
    let floor = crossing.filter(|_| params.top_p < 1.0).copied().unwrap_or(floor);
    weights.iter_mut().filter(|weight| **weight < floor).for_each(|weight| *weight = 0.0);
    let total: f64 = weights.iter().sum();
    weights.iter().map(|weight| weight / total).collect()
}

fn total_variation(counts: &[u64], wanted: &[f64]) -> f64 {
    let draws = counts.iter().sum::<u64>() as f64;
    counts.iter().zip(wanted).map(|(&count, wanted)| (count as f64 / draws - wanted).abs()).sum::<f64>() / 2.0
}

fn parameter_sets() -> Vec<SamplingParams> {
    let plain = SamplingParams::default;
    vec![
        plain(),
        SamplingParams { temperature: 0.6, ..plain() },
        SamplingParams { top_k: Some(3), ..plain() },
        SamplingParams { temperature: 1.4, top_p: 0.75, ..plain() },
        SamplingParams { min_p: 0.15, ..plain() },
        SamplingParams { temperature: 1.8, min_p: 0.05, top_k: Some(8), top_p: 0.7, ..plain() },
        SamplingParams { logit_bias: vec![(13, 8.0), (10, -100.0)], repetition_penalty: 1.7, ..plain() },
        SamplingParams { allowed_ids: Some(vec![0, 3, 7, 9]), min_tokens: 1, ending_ids: vec![3], ..plain() },
    ]
}

#[test]
fn draws_follow_the_analytic_distribution() {
    let row = batch(&LOGITS, LOGITS.len()).row(0).unwrap();
    let scratch = &mut PickScratch::default();
    for (index, params) in parameter_sets().iter().enumerate() {
        let mut counts = [0; LOGITS.len()];
        for seed in 0..DRAWS {
            counts[token(sampler(params, seed, &PROMPT), row, scratch) as usize] += 1;
        }
        let wanted = analytic(&LOGITS, params, &[]);
        assert!(total_variation(&counts, &wanted) < 0.01, "{params:?}");
        assert!(counts.iter().zip(&wanted).all(|(&count, &wanted)| wanted > 0.0 || count == 0), "{params:?}");
        // The test is sensitive enough that a sampler which ignored the parameters would fail it.
        assert!(index == 0 || total_variation(&counts, &analytic(&LOGITS, &SamplingParams::default(), &[])) > 0.05);
    }
}

#[test]
fn processed_logprobs_are_the_distribution_drawn_from() {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    // The logits are rounded, so that every cutoff lands on a tie.
    let wide: Vec<f32> = (0..3001).map(|_| (random.random_range(-40.0_f32..24.0)).round() / 8.0).collect();
    for (logits, params) in
        [&LOGITS[..], &wide].into_iter().flat_map(|row| parameter_sets().into_iter().map(move |set| (row, set)))
    {
        let (token, mut collector) =
            recorded(sampler(&params, 1, &PROMPT), logits, spec(LogprobMode::Processed, logits.len()));
        let record = collector.take(&[token]).unwrap().remove(0);
        let wanted = analytic(logits, &params, &[]);
        let possible = |id: &usize| wanted[*id] > 0.0;
        assert_eq!(record.top.len(), (0..logits.len()).filter(possible).count(), "{params:?}");
        for entry in record.top.iter().chain([&record.chosen]) {
            let wanted = wanted[entry.id as usize].ln();
            assert!((f64::from(entry.logprob) - wanted).abs() <= 1e-6 * wanted.abs().max(1.0), "{params:?}");
        }
    }
}

/// A three-token model: `CHAIN[token]` is the row of logits after that token.
const CHAIN: [[f32; 3]; 3] = [[0.9, 0.0, -0.6], [-0.3, 0.4, 1.1], [0.7, 1.0, -0.2]];

/// Counts how often each three-token reply to [`PROMPT`] is sampled, when every step proposes as many drafts of token 0
/// as fit.
fn speculated_replies(params: &SamplingParams, keep_every_draft: bool) -> Vec<u64> {
    let mut counts = vec![0; 27];
    let mut worker = SamplerWorker::default();
    for seed in 0..DRAWS {
        let mut sampler = sampler(params, seed, &PROMPT);
        let mut reply = Vec::new();
        while reply.len() < 3 {
            let drafts = &[0, 0][reply.len()..];
            let fed = std::iter::once(reply.last().unwrap_or(&2)).chain(drafts);
            let rows: Vec<f32> = fed.flat_map(|&token| CHAIN[token as usize]).collect();
            let verify_result = &mut VerifyResult::default();
            let mut sequence = Verification {
                rows: 0..drafts.len() + 1,
                drafts,
                sampler: &mut sampler,
                collector: None,
                verify_result,
            };
            worker.sample(batch(&rows, 3), &mut sequence);
            assert!(!verify_result.tokens.is_empty(), "a step decided nothing: {:?}", verify_result.fault);
            reply.extend(if keep_every_draft {
                [drafts, &verify_result.tokens[verify_result.accepted_drafts..]].concat()
            } else {
                verify_result.tokens.clone()
            });
        }
        counts[reply.iter().fold(0, |index, &token| index * 3 + token as usize)] += 1;
    }
    counts
}

#[test]
fn speculated_replies_follow_the_exact_product() {
    let penalized =
        SamplingParams { temperature: 0.8, frequency_penalty: 0.5, presence_penalty: 0.3, ..SamplingParams::default() };
    for params in [SamplingParams::default(), penalized] {
        let product = |index: u32| {
            let reply = [index / 9, index / 3 % 3, index % 3];
            let row = |step: usize| &CHAIN[if step == 0 { 2 } else { reply[step - 1] as usize }];
            (0..3).map(|step| analytic(row(step), &params, &reply[..step])[reply[step] as usize]).product()
        };
        let wanted: Vec<f64> = (0..27).map(product).collect();
        assert!(total_variation(&speculated_replies(&params, false), &wanted) < 0.01);
        assert!(total_variation(&speculated_replies(&params, true), &wanted) > 0.5);
    }
}

#[test]
fn the_far_tail_of_a_wide_row_wins_as_often_as_its_mass() {
    const WIDTH: usize = 150_000;
    const ROWS: u64 = 6000;
    let scratch = &mut PickScratch::default();
    // Uniforms of 24 bits would give the tail about 54 wins too many, whatever its mass.
    for tail_mass in [0.05, 0.002, 1e-9] {
        let mut logits = vec![f64::ln(tail_mass / (1.0 - tail_mass) / (WIDTH - 1) as f64) as f32; WIDTH];
        logits[77] = 0.0;
        let row = batch(&logits, WIDTH).row(0).unwrap();
        let tail_wins = |&seed: &u64| token(sampler(&SamplingParams::default(), seed, &PROMPT), row, scratch) != 77;
        let wins = (0..ROWS).filter(tail_wins).count() as f64;
        let expected = ROWS as f64 * tail_mass;
        assert!((wins - expected).abs() <= 3.5 * expected.sqrt(), "{wins} wins for {expected}");
    }
}

#[test]
fn the_shortcuts_of_the_race_never_change_its_winner() {
    let mut random = ChaCha8Rng::seed_from_u64(2);
    for seed in 0..500 {
        let weights: Vec<f32> = (0..700).map(|_| random.random_range(-9.0_f32..0.0).exp()).collect();
        let key = NoiseKey::new(seed, 0);
        let time = |token: u32| {
            let mut noise = key.noise();
            let high = noise.high_bits(token);
            -(1.0 - noise.uniform(token, high)).ln() / f64::from(weights[token as usize])
        };
        let first = |tokens: &[u32]| *tokens.iter().min_by(|&&a, &&b| time(a).total_cmp(&time(b))).unwrap();
        let all: Vec<u32> = (0..700).collect();
        let some: Vec<u32> = (0..700).step_by(7).collect();
        assert_eq!(race(key.noise(), &weights, None, 14), first(&all));
        assert_eq!(race(key.noise(), &weights, Some(&some), 14), first(&some));

        // A rival wins if its log weight rises by just over the lead, and loses if it rises by just under it.
        let winner = first(&all);
        let rivals: Vec<_> = all.iter().copied().filter(|&id| id != winner).collect();
        let second = first(&rivals);
        let lead = super::race::lead(key.noise(), &weights, None, winner, 100.0);
        for (margin, wanted) in [(0.001, second), (-0.001, winner)] {
            let mut raised = weights.clone();
            raised[second as usize] *= (lead + margin).exp() as f32;
            assert_eq!(race(key.noise(), &raised, None, 14), wanted);
        }
    }
}

#[test]
fn one_seed_draws_independently_on_different_prompts() {
    let params = SamplingParams::default();
    let logits = [1.0, 0.3, 0.0, -0.5];
    let row = batch(&logits, 4).row(0).unwrap();
    let scratch = &mut PickScratch::default();
    let mut pairs = [0; 16];
    for index in 0..DRAWS as u32 {
        // The prompts are equally long and end alike, so noise keyed by position or last token would repeat itself.
        let [a, b] = [0, 1].map(|side| token(sampler(&params, 42, &[side, index, 9]), row, scratch));
        pairs[(a * 4 + b) as usize] += 1;
    }
    let single = analytic(&logits, &params, &[]);
    let product: Vec<f64> = single.iter().flat_map(|a| single.iter().map(move |b| a * b)).collect();
    assert!(total_variation(&pairs, &product) < 0.01);
}

#[test]
fn greedy_ties_go_to_the_lower_id() {
    let greedy = SamplingParams { temperature: 0.0, ..SamplingParams::default() };
    let row = batch(&[-1.0, -0.0, 0.0, -0.0], 4).row(0).unwrap();
    assert_eq!(token(sampler(&greedy, 0, &[]), row, &mut PickScratch::default()), 1);
}

#[test]
fn a_narrow_stride_a_short_batch_and_a_row_past_the_end_are_refused() {
    let narrow = RowLayout::new("acme/tiny", 10, 8).unwrap_err().to_string();
    assert_eq!(narrow, "the head of acme/tiny has 8 rows, fewer than the 10 ids of its tokenizer");
    let layout = RowLayout::new("test", 6, 8).unwrap();
    let values = [0.0; 16];
    // Fifteen values are enough for two rows of the vocabulary, but not for two rows of the stride.
    let short = HostLogits::new(Isa::best(), &values[..15], 2, layout).err();
    assert_eq!(short, Some(RowError::ShortBatch { rows: 2, stride: 8, values: 15 }));
    let one_row = HostLogits::new(Isa::best(), &values, 1, layout).unwrap();
    assert_eq!(one_row.row(1).err(), Some(RowError::NoSuchRow { row: 1, rows: 1 }));
}

#[test]
fn records_that_do_not_match_the_tokens_are_refused() {
    let sample = || recorded(sampler(&SamplingParams::default(), 0, &[]), &LOGITS, spec(LogprobMode::Raw, 1));
    let token = sample().0;
    let take = |tokens: &[u32]| sample().1.take(tokens);
    assert!(take(&[token]).is_ok());
    assert!(take(&[]).is_err() && take(&[token; 2]).is_err() && take(&[token + 1]).is_err());
}
