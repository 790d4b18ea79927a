//! Holds the logits of the drafters that read states to those of their authors' packages.

use std::fs;
use std::path::Path;

use serde_json::json;

use super::*;
use crate::engine::load::{Loaded, load};
use crate::engine::step::ModelExecutor;

const DRAFTERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/drafters");
const TOLERANCE: f32 = 1e-3;

#[derive(Deserialize)]
struct Expected {
    prompt_tokens: usize,
    allowed_ids: Vec<u32>,
    columns: Vec<usize>,
    cases: std::collections::BTreeMap<String, Case>,
}

#[derive(Deserialize)]
struct Case {
    target: String,
    token_ids: Vec<u32>,
    /// There is a round for each token of the reply, as the newest one.
    rounds: Vec<Round>,
}

#[derive(Deserialize)]
struct Round {
    drafts: Vec<u32>,
    logits: Vec<Vec<Option<f32>>>,
}

fn expected() -> Expected {
    serde_json::from_slice(&fs::read(format!("{DRAFTERS}/expected.json")).unwrap()).unwrap()
}

fn copy_files(from: &str, to: &Path, rename: impl Fn(&str) -> &str) {
    for file in fs::read_dir(from).unwrap().flatten() {
        fs::copy(file.path(), to.join(rename(file.file_name().to_str().unwrap()))).unwrap();
    }
}

/// `change` edits the drafter's config.
fn load_pair(name: &str, case: &Case, change: impl Fn(&mut Value)) -> Loaded<CpuBackend> {
    let folder = tempfile::tempdir().unwrap();
    let mut target = format!("{FIXTURES}/{}", case.target);
    let path = folder.path().to_str().unwrap().to_owned();
    let config = folder.path().join("config.json");
    copy_files(&format!("{DRAFTERS}/{name}"), folder.path(), |file| file);
    let source = if config.exists() {
        let mut json = serde_json::from_slice(&fs::read(&config).unwrap()).unwrap();
        change(&mut json);
        fs::write(config, json.to_string()).unwrap();
        DraftSource::Named(path)
    } else {
        copy_files(&target, folder.path(), |file| if file == "model.safetensors" { "text.safetensors" } else { file });
        target = path;
        DraftSource::OwnHead
    };
    let options = LoadOptions { draft: Some(DraftSpec { source, quantization: None }), ..LoadOptions::default() };
    load(&target, cpu(), options).unwrap()
}

/// The halves of an engine, with the executor's own methods in reach, so that a test can look in between them.
struct OpenEngine {
    info: ModelInfo,
    core: EngineCore,
    executor: ModelExecutor<CpuBackend>,
}

#[derive(Debug, Default)]
struct Findings {
    distance: f32,
    rows: usize,
    kept: usize,
    refused: usize,
    cached_tokens: usize,
}

impl Findings {
    /// Generates the case's reply, and compares the last row that the drafter picks from in each step.
    fn add_reply(&mut self, engine: &mut OpenEngine, id: SequenceId, expected: &Expected, case: &Case, length: usize) {
        let sampling = SamplingParams {
            temperature: 0.0,
            allowed_ids: Some(expected.allowed_ids.clone()),
            ..SamplingParams::default()
        };
        let (prompt, reply) = case.token_ids.split_at(expected.prompt_tokens);
        let request =
            Request { sampling: Arc::new(sampling), ..Request::new(prompt.to_vec(), tokens_only(reply.len())) };
        engine.core.submit(id, &Arc::new(ValidRequest::new(request, &engine.info).unwrap())).unwrap();
        let mut tokens = Vec::new();
        while engine.core.schedule() {
            let last_request = std::iter::from_fn(|| engine.core.next_executor_request()).last();
            let Some(ExecutorRequest::Step(input)) = last_request else { panic!("a step was scheduled") };
            input.started.into_iter().for_each(|started| engine.executor.add_sequence(started, &input.version));
            let room = input.plan.work[0].draft_room.min(length);
            let prepared = engine.executor.prepare(input.plan);
            let round = tokens.len().checked_sub(1).filter(|_| room > 0).map(|round| &case.rounds[round]);
            if let Some(round) = round {
                let mut bytes = Vec::new();
                engine.executor.host_logits().unwrap().export_row(0, &mut bytes).unwrap();
                let logit = |column: usize| f32::from_le_bytes(bytes.as_chunks().0[column]);
                for (&column, wanted) in expected.columns.iter().zip(&round.logits[room.min(round.logits.len()) - 1]) {
                    let found = logit(column) - logit(expected.columns[0]);
                    let wanted = wanted.unwrap_or(f32::NEG_INFINITY);
                    self.distance =
                        self.distance.max(if found == wanted { 0.0 } else { (found - wanted).abs().min(f32::MAX) });
                }
                self.rows += 1;
            }
            let launched = engine.executor.launch(prepared);
            let output = engine.executor.collect(launched, &input.version).unwrap();
            engine.core.handle_reply(ExecutorReply::Step(StepOutcome::Ran { output, times: StepTimes::default() }));
            let Some(Event::Sequence(event)) = engine.core.next_event() else { panic!("the step has a sequence") };
            let progress = event.result.unwrap();
            let (drafted, kept) = progress.draft.map_or((0, 0), |draft| (draft.tokens, draft.accepted));
            if let Some(round) = round.filter(|_| self.distance < TOLERANCE) {
                let drafts = &round.drafts[..room.min(round.drafts.len())];
                let right = drafts.iter().zip(&reply[tokens.len()..]).take_while(|(draft, token)| draft == token);
                assert_eq!((drafted, kept), (drafts.len(), right.count()));
            }
            (self.kept, self.refused) = (self.kept + kept, self.refused + drafted - kept);
            self.cached_tokens = self.cached_tokens.max(progress.usage.cached_tokens);
            tokens.extend(progress.emitted.iter().map(|token| token.id));
        }
        assert_eq!(tokens, reply);
    }
}

fn compare(expected: &Expected, name: &str, change: impl Fn(&mut Value)) -> Findings {
    let case = &expected.cases[name];
    let mut findings = Findings::default();
    for length in 1..=4 {
        let draft_sizing = Some(DraftSizing::Fixed(length));
        let options = EngineOptions { draft_sizing, ..EngineOptions::with_token_budget(24) };
        let Loaded { info, model, .. } = load_pair(name, case, &change);
        let core = EngineCore::new(&info, &options);
        let executor = ModelExecutor::new(model, &info, &options);
        let mut engine = OpenEngine { info, core, executor };
        // The second reply finds its prompt in the cache.
        (0..2).for_each(|id| findings.add_reply(&mut engine, SequenceId(id), expected, case, length));
    }
    findings
}

#[test]
fn each_drafter_has_the_logits_of_its_package() {
    let expected = expected();
    let all = Vec::from_iter(expected.cases.keys().map(|name| (name, compare(&expected, name, |_| {}))));
    all.iter().for_each(|(name, findings)| println!("{name}: {findings:?}"));
    for (name, Findings { distance, rows, kept, refused, cached_tokens }) in all {
        assert!(distance < TOLERANCE && rows > 30 && kept > 0 && refused > 0 && cached_tokens >= 32, "{name}");
    }
}

#[test]
fn a_tap_that_is_off_by_one_or_a_setting_that_is_missed_moves_the_logits() {
    let expected = expected();
    for (name, pointer, value) in [
        ("dflash", "/dflash_config/target_layer_ids", json!([0, 2])),
        ("dflash", "/dflash_config/target_layer_ids", json!([-1, 0])),
        ("dflash2", "/is_causal", Value::Null),
        ("dflash-sliding", "/sliding_window", json!(7)),
        ("dflash-speculators", "/sliding_window_non_causal", json!(true)),
        ("dspark", "/aux_hidden_state_layer_ids", json!([1, 3])),
        ("eagle3", "/eagle_aux_hidden_state_layer_ids", json!([0, 1, 3])),
        ("eagle3", "/norm_before_residual", json!(false)),
        ("eagle3-qwen3", "/norm_output", json!(false)),
        ("dflash-modelopt", "/dflash_config/use_swa", json!(false)),
        ("dflash-modelopt", "/dflash_config/causal", json!(true)),
        ("eagle3-sliding", "/transformer_layer_config/sliding_window", json!(7)),
        ("eagle3-early", "/eagle_aux_hidden_state_layer_ids", json!([0, 1, 2])),
    ] {
        let findings = compare(&expected, name, |config| *config.pointer_mut(pointer).unwrap() = value.clone());
        assert!(findings.distance > 30.0 * TOLERANCE, "{name} {pointer}: {findings:?}");
    }
}

#[test]
fn other_forms_of_the_same_taps_give_the_same_logits() {
    const IDS: &str = "eagle_aux_hidden_state_layer_ids";
    let expected = expected();
    let unnamed_target = json!({"verifier": {"architectures": []}});
    let converted = |version: &str| {
        json!({
            "architectures": ["Eagle3Speculator"],
            "speculators_version": version,
            "speculators_config": unnamed_target,
            IDS: null,
        })
    };
    for (name, changes) in [
        // Model Optimizer may list its layers in any order.
        ("eagle3-specforge", json!({"eagle_config": {IDS: [2, 0, 1]}})),
        // There is no layer 3 to have an output, so these are inputs.
        ("eagle3-specforge", json!({"eagle_config": {IDS: [1, 2, 3]}})),
        // A copy of the trainer's numbers at the top doesn't change what they mean.
        ("eagle3-specforge", json!({IDS: [0, 1, 2]})),
        ("eagle3-early", json!({"speculators_version": "0.4.0.dev32", "speculators_config": unnamed_target})),
        ("eagle3-early", converted("0.1.0")),
        // This one's taps are the usual default.
        ("eagle3", json!({IDS: null})),
        ("eagle3", converted("0.9.0")),
        // A conversion of the authors' own drafter doesn't norm the residual, and keeps their taps.
        ("eagle3-flat", json!({"speculators_version": "0.3.0", "architectures": ["Eagle3Speculator"]})),
    ] {
        let change = |config: &mut Value| config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let findings = compare(&expected, name, change);
        assert!(findings.distance < TOLERANCE && findings.rows > 30, "{name} {changes}: {findings:?}");
    }
}
