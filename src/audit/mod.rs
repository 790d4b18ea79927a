//! Checks recorded replies against a model.
//!
//! Each request is replayed with its recorded tokens as draft tokens. For a genuine reply, every draft token is
//! accepted, so the check runs in large chunks like a prefill. The server's own code decides where the reply ends and
//! how it is formatted.

mod check;
mod chunks;
mod difference;
mod events;
mod numbers;
mod record;
mod scores;
mod verdict;

use std::collections::VecDeque;
use std::io::Write;
use std::sync::Arc;

use check::Check;
use record::{Record, judging_route};
use scores::ScoreCheck;
pub use verdict::Tally;
use verdict::Verdict;

use crate::api::Service;
use crate::engine::{DraftSizing, Engine, EngineOptions, SequenceEvent, SequenceId};
use crate::lines::LineFile;
use crate::progress::Progress;

/// Each step checks up to this many tokens of one choice.
const DRAFT_TOKENS: usize = 63;
/// This many records are checked concurrently, to keep the batches full.
const OPEN_RECORDS: usize = 64;

pub fn engine_options(token_budget: usize) -> EngineOptions {
    let draft_sizing = Some(DraftSizing::Fixed(DRAFT_TOKENS));
    EngineOptions { draft_sizing, ..EngineOptions::with_token_budget(token_budget) }
}

/// A record that is running through the engine.
enum Running {
    Generated(Box<Check>),
    Scored(Box<ScoreCheck>),
}

impl Running {
    fn start(engine: &mut Engine, service: &Arc<Service>, line: &str) -> Result<Self, Verdict> {
        let record = Record::read(line, service)?;
        Ok(match judging_route(&record.path) {
            Some(read) => Self::Scored(Box::new(ScoreCheck::start(engine, service, record, read)?)),
            None => Self::Generated(Box::new(Check::start(engine, service, record)?)),
        })
    }

    fn has(&self, id: SequenceId) -> bool {
        match self {
            Self::Generated(check) => check.has(id),
            Self::Scored(check) => check.has(id),
        }
    }

    /// Returns the verdict, as `Err`, as soon as there is one.
    fn advance(self, engine: &mut Engine, SequenceEvent { id, result }: SequenceEvent) -> Result<Self, Verdict> {
        Ok(match self {
            Self::Generated(check) => Self::Generated(Box::new(check.advance(engine, id, result)?)),
            Self::Scored(check) => Self::Scored(Box::new(check.advance(engine, id, result)?)),
        })
    }
}

struct OpenRecord {
    line: usize,
    bytes: usize,
    state: Result<Running, Verdict>,
}

/// Audits the file, and writes a line to `findings` for each record that fails or can't be checked, in file order.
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
            open.push_back(OpenRecord { line, bytes: text.len() + 1, state: Running::start(engine, service, &text) });
        }
        if open.is_empty() {
            return Ok(tally);
        }
        for sequence in engine.step()?.into_iter().flat_map(|step| step.sequences) {
            let has = |record: &&mut OpenRecord| record.state.as_ref().is_ok_and(|check| check.has(sequence.id));
            let Some(OpenRecord { state, .. }) = open.iter_mut().find(has) else { continue };
            let check = std::mem::replace(state, Err(Verdict::Holds { tokens: 0 }));
            *state = check.and_then(|check| check.advance(engine, sequence));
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
