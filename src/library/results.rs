//! Turns a finished request into the data that the Python package builds its outputs from.

use super::data::Data;
use super::error::Error;
use super::raw_text::raw_text;
use crate::api::judging::likelihoods::PlacedCandidates;
use crate::api::judging::pooling::Readout;
use crate::api::judging::{ScoreReader, Scored};
use crate::api::written;
use crate::engine::{CacheEvent, Delta, Finish, ModelInfo, PromptReport, ValidRequest};
use crate::model::Routing;
use crate::offline::Finished;
use crate::sampling::{LogprobSpec, TokenLogprobs};

#[derive(Clone, Copy, PartialEq)]
pub enum ResultForm {
    /// The bytes of the route's own reply.
    Json,
    /// A record with arrays. The request must have one prompt, or one context with its candidates.
    Arrays,
    /// Like `Arrays`, but each step gives a result with its new tokens. The request must generate.
    Stream,
}

pub(super) fn result_of(finished: Finished, form: ResultForm, info: &ModelInfo) -> Result<Data, Error> {
    if form == ResultForm::Json {
        return Ok(Data::Bytes(written(|output| finished.write(output))));
    }
    match finished {
        Finished::Generated { accepted, mut choices } if form == ResultForm::Stream => {
            Ok(take_chunk(&accepted.request, &mut choices, true, info).expect("the last step has ended a choice"))
        }
        Finished::Generated { accepted, choices } => Ok(generated(&accepted.request, &choices, info)),
        Finished::Scored { judging, scored } => match &judging.reader {
            Some(ScoreReader::Likelihoods(candidates)) => Ok(likelihoods(candidates, &scored)),
            Some(ScoreReader::Pooled(readout)) => Ok(pooled(*readout, &scored)),
            None => Err(Error::fault("This route's reply is available only as JSON.")),
        },
    }
}

/// Takes the tokens and endings that are new in `choices`. Returns `None` if there are none.
pub(super) fn take_chunk(
    request: &ValidRequest,
    choices: &mut [Delta],
    is_last: bool,
    info: &ModelInfo,
) -> Option<Data> {
    let mut outputs = Vec::new();
    for choice in choices.iter_mut().filter(|choice| !choice.output_tokens.is_empty() || choice.finish.is_some()) {
        let version = choice.version.as_ref().expect("a choice with output has a version");
        outputs.push(Data::Record(vec![
            ("index", Data::Integer(choice.choice as u64)),
            ("is_finished", Data::Integer(choice.finish.is_some().into())),
            ("num_cached_tokens", Data::Integer(choice.usage.cached_tokens as u64)),
            ("system_fingerprint", Data::Text(version.fingerprint_for(request))),
            ("completion", completion(request, choice, info)),
        ]));
        choice.output_tokens.clear();
        choice.finish = None;
    }
    let is_empty = outputs.is_empty();
    (!is_empty)
        .then(|| Data::Record(vec![("is_last", Data::Integer(is_last.into())), ("outputs", Data::List(outputs))]))
}

/// Returns an event as a record whose `type` is `stored`, `removed` or `cleared`.
pub(super) fn cache_event(event: CacheEvent) -> Data {
    let kind = |name: &str| ("type", Data::Text(name.to_owned()));
    let list = |hashes: Vec<u64>| ("hashes", Data::List(hashes.into_iter().map(Data::Integer).collect()));
    Data::Record(match event {
        CacheEvent::Stored { hashes, parent, tokens, adapter } => vec![
            kind("stored"),
            list(hashes),
            ("parent", parent.map_or(Data::None, Data::Integer)),
            ("token_ids", Data::token_ids(&tokens)),
            ("adapter", adapter.map_or(Data::None, Data::Text)),
        ],
        CacheEvent::Removed { hashes } => vec![kind("removed"), list(hashes)],
        CacheEvent::Cleared => vec![kind("cleared")],
    })
}

fn generated(request: &ValidRequest, choices: &[Delta], info: &ModelInfo) -> Data {
    let first = &choices[0];
    let version = first.version.as_ref().expect("a finished choice has a version");
    let report = first.prompt.as_deref();
    let prompt_logprobs = match (request.outputs.prompt_logprobs(), report) {
        (Some(spec), Some(report)) => {
            let records = Vec::from_iter(report.scores.iter().filter_map(|score| score.logprobs.as_ref()));
            logprob_arrays(spec, &records, report.first_scored + 1)
        }
        _ => Data::None,
    };
    Data::Record(vec![
        ("system_fingerprint", Data::Text(version.fingerprint_for(request))),
        ("prompt_token_ids", Data::token_ids(request.prompt_of(0))),
        ("num_cached_tokens", Data::Integer(first.usage.cached_tokens as u64)),
        ("prompt_logprobs", prompt_logprobs),
        ("prompt_token_id_logprobs", report.map_or(Data::None, values_of_rows)),
        ("outputs", Data::List(choices.iter().map(|choice| completion(request, choice, info)).collect())),
    ])
}

fn completion(request: &ValidRequest, choice: &Delta, info: &ModelInfo) -> Data {
    let records = Vec::from_iter(choice.output_tokens.iter().filter_map(|token| token.logprobs.as_ref()));
    let start = request.resumed_tokens_of(choice.choice).len();
    let logprobs = request.outputs.logprobs().map_or(Data::None, |spec| logprob_arrays(spec, &records, start));
    let finish_reason = match choice.finish {
        Some(Finish::Length) => "length",
        Some(Finish::Abort) => "abort",
        _ => "stop",
    };
    let stop_reason = match &choice.finish {
        Some(Finish::StopId(id)) => Data::Integer(u64::from(*id)),
        Some(Finish::StopString(text)) => Data::Text(text.clone()),
        _ => Data::None,
    };
    Data::Record(vec![
        ("seed", Data::Integer(request.seed_of(choice.choice))),
        ("text", Data::Text(raw_text(&request.output_rules, choice, info.tokenizer.bytes()))),
        ("token_ids", Data::token_ids(&choice.generated_ids())),
        ("logprobs", logprobs),
        ("finish_reason", Data::Text(finish_reason.to_owned())),
        ("stop_reason", stop_reason),
        ("routed_experts", info.routing.as_ref().map_or(Data::None, |routing| routed_experts(routing, choice))),
    ])
}

/// `start` is the position of the first record's token. A row with fewer possible tokens than `spec.top` is padded.
fn logprob_arrays(spec: &LogprobSpec, records: &[&TokenLogprobs], start: usize) -> Data {
    let rows = records.len();
    let named_count = spec.named_ids.len();
    let top = |row: usize, column: usize| records[row].top.get(column).copied();
    let top_id = |row: usize, column: usize| top(row, column).map_or(-1_i32, |token| token.id as i32);
    let top_logprob = |row: usize, column: usize| top(row, column).map_or(f32::NEG_INFINITY, |token| token.logprob);
    let entropies = records.iter().filter_map(|record| record.entropy);
    Data::Record(vec![
        ("start", Data::Integer(start as u64)),
        ("token_ids", Data::vector(records.iter().map(|record| record.chosen.id as i32))),
        ("logprobs", Data::vector(records.iter().map(|record| record.chosen.logprob))),
        ("ranks", Data::vector(records.iter().map(|record| record.chosen.rank as i32))),
        ("top_token_ids", Data::matrix(rows, spec.top, top_id)),
        ("top_logprobs", Data::matrix(rows, spec.top, top_logprob)),
        ("named_token_ids", Data::token_ids(&spec.named_ids)),
        ("named_logprobs", Data::matrix(rows, named_count, |row, column| records[row].named[column].logprob)),
        ("named_ranks", Data::matrix(rows, named_count, |row, column| records[row].named[column].rank as i32)),
        ("entropies", if spec.with_entropy { Data::vector(entropies) } else { Data::None }),
    ])
}

fn values_of_rows(report: &PromptReport) -> Data {
    let width = report.scores.first().map_or(0, |score| score.values.len());
    Data::matrix(report.scores.len(), width, |row, column| report.scores[row].values[column])
}

fn routed_experts(routing: &Routing, choice: &Delta) -> Data {
    let positions = choice.routed_experts.len() / routing.position_bytes();
    Data::Array {
        dtype: if routing.id_bytes() == 1 { "uint8" } else { "<u2" },
        shape: vec![positions, routing.has_experts.len(), routing.per_row],
        bytes: choice.routed_experts.clone(),
    }
}

fn likelihoods(candidates: &PlacedCandidates, scored: &Scored) -> Data {
    let entries = Vec::from_iter(candidates.likelihoods(scored));
    // Each of these was widened from an f32, so narrowing it is exact.
    let narrowed = |logprobs: &[f64]| Data::vector(logprobs.iter().map(|&logprob| logprob as f32));
    Data::Record(vec![
        ("logprobs", Data::vector(entries.iter().map(|entry| entry.logprob))),
        ("probabilities", Data::vector(entries.iter().map(|entry| entry.probability))),
        ("is_greedy", Data::vector(entries.iter().map(|entry| entry.is_greedy))),
        ("token_ids", Data::List(entries.iter().map(|entry| Data::token_ids(&entry.token_ids)).collect())),
        ("token_logprobs", Data::List(entries.iter().map(|entry| narrowed(&entry.token_logprobs[..])).collect())),
        ("total_probability", Data::Float(candidates.total_probability(scored))),
        ("prompt_token_ids", Data::token_ids(candidates.context())),
        ("system_fingerprint", Data::Text(scored.fingerprint.clone())),
    ])
}

fn pooled(readout: Readout, scored: &Scored) -> Data {
    Data::Record(vec![
        ("values", Data::vector(readout.apply(&scored.reports[0].scores[0].values))),
        ("prompt_token_ids", Data::token_ids(scored.request.prompt_of(0))),
        ("num_cached_tokens", Data::Integer(scored.usage.cached_tokens() as u64)),
        ("system_fingerprint", Data::Text(scored.fingerprint.clone())),
    ])
}
