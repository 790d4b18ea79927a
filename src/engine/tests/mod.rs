//! Tests the engine alone, on the calling thread and with no runtime, against what transformers computed.

mod control;
mod drafters;

use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::*;
use crate::backend::{AnyBackend, CpuBackend, Isa};
use crate::checkpoint::Checkpoint;
use crate::sampling::{LogprobMode, LogprobSpec, SamplingParams};
use crate::tensor::Quantization;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/families");
const FAMILY: &str = "mistral";
/// Every request here ends in far fewer steps.
const MAX_STEPS: usize = 500;

fn cpu() -> CpuBackend {
    CpuBackend::new(Isa::best(), 2).unwrap()
}

fn builder(options: LoadOptions) -> EngineBuilder {
    EngineBuilder::load(&format!("{FIXTURES}/{FAMILY}"), AnyBackend::Cpu(Box::new(cpu())), options).unwrap()
}

fn engine(draft_sizing: Option<DraftSizing>) -> Engine {
    let draft = draft_sizing.map(|_| DraftSpec { source: DraftSource::Copy, quantization: Some(Quantization::Q4_0) });
    let options = EngineOptions { draft_sizing, looks_up: true, ..EngineOptions::with_token_budget(24) };
    builder(LoadOptions { draft, ..LoadOptions::default() }).build(&options)
}

/// Returns a folder with the model's weights, of which some differ in their last bit.
fn retrained() -> (tempfile::TempDir, Checkpoint) {
    let folder = tempfile::tempdir().unwrap();
    let mut weights = std::fs::read(format!("{FIXTURES}/{FAMILY}/model.safetensors")).unwrap();
    weights.iter_mut().rev().skip(1).step_by(2).take(5000).for_each(|low_byte| *low_byte ^= 1);
    std::fs::write(folder.path().join("model.safetensors"), weights).unwrap();
    let checkpoint = Checkpoint::open(folder.path().to_str().unwrap()).unwrap();
    (folder, checkpoint)
}

fn tokens_only(max_tokens: usize) -> Outputs {
    Outputs { tokens: Some(SampledTokens { max_tokens, logprobs: None }), ..Outputs::default() }
}

/// Returns each choice's deltas, joined.
fn generate(engine: &mut Engine, request: Request) -> Vec<Delta> {
    generate_with(engine, request, |_, _| {})
}

/// Calls `before_step` with each step's number.
fn generate_with(engine: &mut Engine, request: Request, mut before_step: impl FnMut(&mut Engine, usize)) -> Vec<Delta> {
    let request = Arc::new(ValidRequest::new(request, engine.info()).unwrap());
    let mut builder = ReplyBuilder::new(Arc::clone(&request), Arc::clone(engine.info().tokenizer.bytes()));
    let mut choices: Vec<_> = (0..request.choices()).map(|_| Delta::default()).collect();
    let first = engine.submit(request).unwrap();
    for step in 0..MAX_STEPS {
        before_step(engine, step);
        let Some(output) = engine.step().unwrap() else {
            assert_eq!(builder.held_bytes(), 0);
            assert!(builder.is_finished());
            assert_eq!(engine.load(), Load::default());
            return choices;
        };
        for sequence in output.sequences {
            let choice = (sequence.id.0 - first.0) as usize;
            let sized = builder.push(choice, sequence.result.unwrap()).unwrap();
            sized.into_iter().for_each(|sized| choices[choice].append(sized.delta));
        }
    }
    panic!("the request has not ended after {MAX_STEPS} steps");
}

fn with_logprobs(prompt: &[u32], max_tokens: usize, sampling: SamplingParams) -> Request {
    let spec = LogprobSpec::new(LogprobMode::Raw, 3);
    let outputs = Outputs {
        tokens: Some(SampledTokens { max_tokens, logprobs: Some(spec.clone()) }),
        prompt_scores: Some(PromptScores {
            kind: ScoreKind::Logprobs(Some(spec)),
            rows: vec![ScoredRows::new(0..prompt.len() - 1)],
        }),
        has_prompt_logits: false,
    };
    Request { sampling: Arc::new(sampling), ..Request::new(prompt.to_vec(), outputs) }
}

fn records(choice: &Delta) -> Vec<&crate::sampling::TokenLogprobs> {
    choice
        .prompt
        .iter()
        .flat_map(|prompt| prompt.scores.iter().flat_map(|score| &score.logprobs))
        .chain(choice.output_tokens.iter().flat_map(|output_token| &output_token.logprobs))
        .collect()
}

#[test]
fn it_generates_with_drafts_what_transformers_generates() {
    let expected: Value = serde_json::from_slice(&std::fs::read(format!("{FIXTURES}/expected.json")).unwrap()).unwrap();
    let case = &expected["cases"][FAMILY];
    let new_tokens = usize::deserialize(&expected["new_tokens"]).unwrap();
    let ids = Vec::<u32>::deserialize(&case["token_ids"]).unwrap();
    let logprobs = Vec::<f32>::deserialize(&case["logprobs"]).unwrap();
    let (prompt, reply) = ids.split_at(ids.len() - new_tokens);
    let greedy = SamplingParams { temperature: 0.0, ..SamplingParams::default() };

    let choice =
        generate(&mut engine(Some(DraftSizing::Fixed(3))), with_logprobs(prompt, new_tokens, greedy)).remove(0);
    assert_eq!((choice.generated_ids(), &choice.finish), (reply.to_vec(), &Some(Finish::Length)));
    assert!(choice.usage.accepted_drafts > 0 && choice.usage.rejected_drafts > 0, "{:?}", choice.usage);
    let served: Vec<_> = records(&choice).iter().map(|record| record.chosen.logprob).collect();
    let distance =
        |wanted: &[f32]| served.iter().rev().zip(wanted.iter().rev()).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    assert!(served.len() == logprobs.len() && distance(&logprobs) < 1e-4, "{}", distance(&logprobs));
    // Logprobs that came from the neighbouring rows would be far off.
    assert!(distance(&logprobs[..logprobs.len() - 1]) > 0.1);
}

#[test]
fn sampled_choices_have_the_same_bits_with_drafts_and_a_warm_cache() {
    let request = || {
        let sampling = SamplingParams { seed: 7, top_p: 0.9, ..SamplingParams::default() };
        Request { choices_per_prompt: 3, ..with_logprobs(&Vec::from_iter(10..50), 20, sampling) }
    };
    let plain = generate(&mut engine(None), request());
    let mut drafting = engine(Some(DraftSizing::Fixed(3)));
    for cached_tokens in [0, 32] {
        let choices = generate(&mut drafting, request());
        assert_eq!(choices[0].usage.cached_tokens, cached_tokens);
        assert!(choices.iter().any(|choice| choice.usage.accepted_drafts > 0 && choice.usage.rejected_drafts > 0));
        assert!(choices.iter().map(records).eq(plain.iter().map(records)));
    }
    assert_ne!(plain[0].generated_ids(), plain[1].generated_ids());
}

#[test]
fn a_request_that_would_break_a_step_is_refused() {
    let info = builder(LoadOptions::default()).info;
    let unknown = info.tokenizer.bytes().vocabulary() as u32;
    let max_model_len = info.capacity.max_model_len;
    let new = |prompt, max_tokens| Request::new(prompt, tokens_only(max_tokens));
    let plain = SamplingParams::default;
    let cases = [
        (Request { choices_per_prompt: 0, ..new(vec![1], 1) }, InvalidRequest::NoChoices),
        (new(Vec::new(), 1), InvalidRequest::EmptyPrompt),
        (new(vec![1; max_model_len], 1), InvalidRequest::PromptTooLong { tokens: max_model_len, max_model_len }),
        (new(vec![1, unknown], 1), InvalidRequest::UnknownToken(unknown)),
        (
            with_logprobs(&[1], 1, SamplingParams { logit_bias: vec![(unknown, 1.0)], ..plain() }),
            InvalidRequest::UnknownToken(unknown),
        ),
        (
            with_logprobs(&[1], 1, SamplingParams { temperature: f32::NAN, ..plain() }),
            InvalidRequest::SamplingParameter("temperature"),
        ),
        (Request { max_logprob_cells: 7, ..with_logprobs(&[1], 2, plain()) }, InvalidRequest::TooManyLogprobEntries(7)),
    ];
    for (request, wanted) in cases {
        assert_eq!(ValidRequest::new(request, &info).err(), Some(wanted));
    }
    assert!(ValidRequest::new(new(vec![1; max_model_len], 0), &info).is_ok(), "a full context can still be scored");
}

/// Without the prefix cache the two choices score their prompt one after the other, so that the update meets each of
/// them at every stage.
#[test]
fn a_prompts_scores_are_all_from_the_weights_that_decide_its_first_token() {
    let (_folder, update) = retrained();
    let run = |update_at: usize| {
        let options = EngineOptions { prefix_cache: false, ..EngineOptions::with_token_budget(24) };
        let mut engine = builder(LoadOptions { takes_updates: true, ..LoadOptions::default() }).build(&options);
        let request = with_logprobs(&Vec::from_iter(10..70), 1, SamplingParams::default());
        let request = Request { choices_per_prompt: 2, ..request };
        generate_with(&mut engine, request, |engine, step| {
            if step == update_at {
                engine.update_weights(&update, Some("new".to_owned())).unwrap();
            }
        })
    };
    let new = run(0);
    let old = run(MAX_STEPS);
    assert!(records(&new[0]).iter().zip(records(&old[0])).all(|(new, old)| *new != old));
    for (update_at, wanted) in [(1, [&new, &new]), (2, [&new, &new]), (3, [&old, &new]), (4, [&old, &new])] {
        for (found, wanted) in run(update_at).iter().zip([&wanted[0][0], &wanted[1][1]]) {
            assert_eq!((records(found), &found.version), (records(wanted), &wanted.version), "{update_at}");
        }
    }
}
