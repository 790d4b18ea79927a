//! Checks recorded replies against a model.
//!
//! A request is run again with its recorded tokens as the draft. A true reply is kept whole, so its rows go through the
//! model as a prompt's do, and the server's own code says where it ends and how it is written.

mod check;
mod chunks;
mod difference;
mod events;
mod numbers;
mod record;
mod verdict;

use std::collections::VecDeque;
use std::io::Write;
use std::sync::Arc;

use check::Check;
pub use verdict::Tally;
use verdict::Verdict;

use crate::api::Service;
use crate::engine::{DraftSizing, Engine, EngineOptions};
use crate::lines::LineFile;
use crate::progress::Progress;

/// Each step checks up to this many tokens of one choice.
const DRAFT_TOKENS: usize = 63;
/// This many records are checked at once, which fills the steps.
const OPEN_RECORDS: usize = 64;

pub fn engine_options(token_budget: usize) -> EngineOptions {
    let draft_sizing = Some(DraftSizing::Fixed(DRAFT_TOKENS));
    EngineOptions { draft_sizing, ..EngineOptions::with_token_budget(token_budget) }
}

struct OpenRecord {
    line: usize,
    bytes: usize,
    state: Result<Check, Verdict>,
}

/// Writes a line to `findings` for each record that doesn't hold, in the file's order.
pub fn run(
    engine: &mut Engine,
    service: &Arc<Service>,
    file: &LineFile,
    findings: &mut impl Write,
) -> Result<Tally, Box<dyn std::error::Error>> {
    let progress = Progress::of_bytes("auditing", file.0.metadata().map_err(|error| file.error(error))?.len());
    let mut lines = file.lines()?;
    let mut open = VecDeque::new();
    let mut tally = Tally::default();
    let mut done_bytes = 0;
    loop {
        for line in lines.by_ref().take(OPEN_RECORDS - open.len()) {
            let (line, text) = line?;
            open.push_back(OpenRecord { line, bytes: text.len() + 1, state: Check::start(engine, service, &text) });
        }
        if open.is_empty() {
            return Ok(tally);
        }
        for sequence in engine.step()?.into_iter().flat_map(|step| step.sequences) {
            let has = |record: &&mut OpenRecord| record.state.as_ref().is_ok_and(|check| check.has(sequence.id));
            let Some(OpenRecord { state, .. }) = open.iter_mut().find(has) else { continue };
            let check = std::mem::replace(state, Err(Verdict::Holds { tokens: 0 }));
            *state = check.and_then(|check| check.advance(engine, sequence.id, sequence.result));
        }
        while let Some(OpenRecord { line, bytes, state: Err(verdict) }) = open.front() {
            tally.add(verdict);
            progress.suspend(|| verdict.report(*line, findings))?;
            done_bytes += *bytes as u64;
            progress.advance_to(done_bytes);
            open.pop_front();
        }
    }
}
