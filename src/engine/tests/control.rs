//! Pauses, updates, aborts and faults, through the engine's own methods.

use super::*;
use crate::backend::faulty::{CORRUPT, ERROR, Faulty, PANIC};

/// None of these ids is a cue for the faulty back end.
const PROMPT: [u32; 20] = [70; 20];

fn faulty_engine(async_scheduling: bool) -> Engine {
    let backend = AnyBackend::Faulty(Box::new(Faulty::new(cpu())));
    let options = LoadOptions { takes_updates: true, ..LoadOptions::default() };
    let builder = EngineBuilder::load(&format!("{FIXTURES}/{FAMILY}"), backend, options).unwrap();
    builder.build(&EngineOptions { async_scheduling, ..EngineOptions::with_token_budget(24) })
}

fn request(prompt: &[u32]) -> Request {
    let sampling = SamplingParams { seed: 3, allowed_ids: Some((70..90).collect()), ..SamplingParams::default() };
    Request { id: "rollout".to_owned(), ..with_logprobs(prompt, 12, sampling) }
}

fn submit(engine: &mut Engine, prompt: &[u32]) -> Result<SequenceId, impl std::fmt::Debug + use<>> {
    engine.submit(Arc::new(ValidRequest::new(request(prompt), engine.info()).unwrap()))
}

/// Steps until there is nothing to do, and returns the last event of the last step.
fn last_event(engine: &mut Engine) -> Result<Progress, Failure> {
    let steps = std::iter::from_fn(|| engine.step().unwrap()).take(MAX_STEPS);
    steps.flat_map(|step| step.sequences).last().unwrap().result
}

fn logprobs(choice: &Delta) -> Vec<f32> {
    records(choice).iter().map(|record| record.chosen.logprob).collect()
}

#[test]
fn a_reply_goes_through_a_pause_and_an_update_and_the_engine_through_a_fault() {
    let (_folder, update) = retrained();
    for async_scheduling in [false, true] {
        let mut engine = faulty_engine(async_scheduling);
        let reply = generate_with(&mut engine, request(&PROMPT), |engine, step| {
            if step == 4 {
                engine.pause(Pause::All).unwrap();
                engine.update_weights(&update, Some("step_1".to_owned())).unwrap();
                engine.resume().unwrap();
            }
        })
        .remove(0);
        let [(old, of_old), (new, _)] = &reply.versions.0[..] else { panic!("{:?}", reply.versions) };
        assert_eq!([&old.label, &new.label], ["default", "step_1"]);

        for cue in [PANIC, ERROR] {
            submit(&mut engine, &[&PROMPT[..], &[cue.into()]].concat()).unwrap();
            assert!(matches!(last_event(&mut engine), Err(Failure::Panic | Failure::Backend(_))));
        }

        // Each version's tokens have the logprobs that scoring gives them with those weights, after the faults too.
        let whole = [&PROMPT[..], &reply.generated_ids()].concat();
        let score = |engine: &mut Engine| logprobs(&generate(engine, request(&whole))[0])[..whole.len() - 1].to_vec();
        let by_old = score(&mut faulty_engine(false));
        let by_new = score(&mut engine);
        let boundary = PROMPT.len() - 1 + of_old.end;
        assert_eq!(logprobs(&reply), [&by_old[..boundary], &by_new[boundary..]].concat());
        assert_ne!(by_old[boundary..], by_new[boundary..]);
    }
}

#[test]
fn a_resumed_choice_emits_the_rest_of_its_reply_with_the_same_bits() {
    let resumed = |tokens: &[u32]| Request { resumed_tokens: vec![tokens.into()], ..request(&PROMPT) };
    for async_scheduling in [false, true] {
        let mut engine = faulty_engine(async_scheduling);
        let whole = generate(&mut engine, request(&PROMPT)).remove(0);
        let ids = whole.generated_ids();
        let rest = generate(&mut engine, resumed(&ids[..5])).remove(0);
        assert_eq!(rest.generated_ids(), ids[5..]);
        assert_eq!(logprobs(&rest)[PROMPT.len() - 1..], logprobs(&whole)[PROMPT.len() + 4..]);

        let nothing_left = generate(&mut engine, resumed(&ids)).remove(0);
        assert_eq!((nothing_left.generated_ids(), nothing_left.finish), (Vec::new(), whole.finish));

        let refusal = |request| ValidRequest::new(request, engine.info()).err().unwrap();
        assert_eq!(refusal(resumed(&[u32::MAX])), InvalidRequest::UnknownToken(u32::MAX));
        let output_rules = OutputRules { stop_ids: vec![ids[2]], ..OutputRules::default() };
        assert!(refusal(Request { output_rules, ..resumed(&ids[..5]) }).to_string().ends_with("where the reply ends"));
    }
}

#[test]
fn a_pause_stops_steps_or_admissions_and_an_abort_ends_a_request_by_its_id() {
    let mut engine = faulty_engine(true);
    engine.pause(Pause::All).unwrap();
    submit(&mut engine, &PROMPT).unwrap();
    assert!(engine.step().unwrap().is_none());

    engine.pause(Pause::NewRequests).unwrap();
    assert!(submit(&mut engine, &PROMPT).is_err());
    assert_eq!(engine.run_command(Command::AwaitIdle).unwrap().requests, 0);
    assert_eq!(last_event(&mut engine).unwrap().finish, Some(Finish::Length));

    engine.resume().unwrap();
    submit(&mut engine, &PROMPT).unwrap();
    engine.step().unwrap();
    for (name, aborted) in [("another", 0), ("rollout", 1)] {
        assert_eq!(engine.run_command(Command::Abort(vec![name.to_owned()])).unwrap().requests, aborted);
    }
    assert_eq!(last_event(&mut engine).unwrap().finish, Some(Finish::Abort));
    assert_eq!(engine.load(), Load::default());
}

#[test]
fn an_engine_whose_back_end_was_corrupted_runs_nothing_more() {
    let mut engine = faulty_engine(false);
    submit(&mut engine, &[70, CORRUPT.into()]).unwrap();
    assert_eq!(engine.step().err(), Some(EngineDead::Corrupted));
    submit(&mut engine, &PROMPT).unwrap();
    assert_eq!(engine.step().err(), Some(EngineDead::Corrupted));
}

#[test]
fn an_adapter_that_was_loaded_moves_only_the_requests_that_name_it() {
    let folder = tempfile::tempdir().unwrap();
    let config: Value =
        serde_json::from_slice(&std::fs::read(format!("{FIXTURES}/{FAMILY}/config.json")).unwrap()).unwrap();
    let [hidden, intermediate] =
        ["hidden_size", "intermediate_size"].map(|key| usize::deserialize(&config[key]).unwrap());
    let values = vec![0.25_f32; hidden.max(intermediate)];
    let tensors = [("A", [1, intermediate]), ("B", [hidden, 1])].map(|(side, shape)| {
        let bytes = bytemuck::cast_slice(&values[..shape[0] * shape[1]]);
        let view = safetensors::tensor::TensorView::new(safetensors::Dtype::F32, shape.into(), bytes).unwrap();
        (format!("model.layers.0.mlp.down_proj.lora_{side}.weight"), view)
    });
    safetensors::serialize_to_file(tensors, None, &folder.path().join("adapter_model.safetensors")).unwrap();
    std::fs::write(folder.path().join("adapter_config.json"), r#"{"peft_type": "LORA", "r": 1, "lora_alpha": 1}"#)
        .unwrap();

    let mut engine = faulty_engine(false);
    let before = logprobs(&generate(&mut engine, request(&PROMPT))[0]);
    engine.load_adapter("policy", &Checkpoint::open(folder.path().to_str().unwrap()).unwrap()).unwrap();
    let adapter = engine.info().adapters.get("policy").map(|listed| listed.adapter);
    assert_ne!(logprobs(&generate(&mut engine, Request { adapter, ..request(&PROMPT) })[0]), before);
    assert_eq!(logprobs(&generate(&mut engine, request(&PROMPT))[0]), before);
}
