//! The records that are in the engine together. They leave in the order in which they came.

use std::collections::VecDeque;
use std::sync::Arc;

use super::check::Check;
use super::mixed::{MixedCheck, Outcome, ReplayedSpans};
use super::record::Record;
use super::scores::ScoreCheck;
use crate::api::Service;
use crate::api::judging::judging_route;
use crate::engine::{Engine, EngineDead, SequenceEvent, SequenceId};

/// This many records are checked concurrently, to keep the batches full.
const OPEN_RECORDS: usize = 64;

/// A record that is running through the engine.
pub enum Running {
    Generated(Box<Check>),
    Mixed(Box<MixedCheck>),
    Scored(Box<ScoreCheck>),
}

impl Running {
    /// Starts a record that must have come from the loaded weights alone.
    pub fn start(engine: &mut Engine, service: &Arc<Service>, record: Record) -> Result<Self, Outcome> {
        Ok(match judging_route(&record.path) {
            Some(read) => Self::Scored(Box::new(ScoreCheck::start(engine, service, record, read)?)),
            None => Self::Generated(Box::new(Check::start(engine, service, record)?)),
        })
    }

    /// Starts the part of a record that came from the loaded weights.
    pub fn start_part(
        engine: &mut Engine,
        service: &Arc<Service>,
        record: Record,
        replayed: ReplayedSpans,
    ) -> Result<Self, Outcome> {
        if !record.is_mixed() {
            return Self::start(engine, service, record);
        }
        Ok(Self::Mixed(Box::new(MixedCheck::start(engine, service, record, replayed)?)))
    }

    fn has(&self, id: SequenceId) -> bool {
        match self {
            Self::Generated(check) => check.has(id),
            Self::Mixed(check) => check.has(id),
            Self::Scored(check) => check.has(id),
        }
    }

    /// Returns the outcome, as `Err`, as soon as there is one.
    fn advance(self, engine: &mut Engine, SequenceEvent { id, result }: SequenceEvent) -> Result<Self, Outcome> {
        Ok(match self {
            Self::Generated(check) => Self::Generated(Box::new(check.advance(engine, id, result)?)),
            Self::Mixed(check) => Self::Mixed(Box::new(check.advance(engine, id, result)?)),
            Self::Scored(check) => Self::Scored(Box::new(check.advance(engine, id, result)?)),
        })
    }
}

pub struct Window<Tag> {
    open: VecDeque<(Tag, Result<Running, Outcome>)>,
}

impl<Tag> Window<Tag> {
    pub fn new() -> Self {
        Self { open: VecDeque::new() }
    }

    /// Returns how many more records may be pushed.
    pub fn room(&self) -> usize {
        OPEN_RECORDS - self.open.len()
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn push(&mut self, tag: Tag, state: Result<Running, Outcome>) {
        self.open.push_back((tag, state));
    }

    /// Runs one step, and returns the oldest records for as long as they have an outcome.
    pub fn step(&mut self, engine: &mut Engine) -> Result<Vec<(Tag, Outcome)>, EngineDead> {
        let events = engine.step()?.map(|report| report.sequences).unwrap_or_default();
        for event in events {
            let id = event.id;
            let place = self.open.iter().position(|(_, state)| state.as_ref().is_ok_and(|running| running.has(id)));
            // An earlier event of the same step may have settled the sequence's record.
            let Some(place) = place else { continue };
            let (tag, state) = self.open.remove(place).expect("the record was just found");
            self.open.insert(place, (tag, state.and_then(|running| running.advance(engine, event))));
        }
        let settled = self.open.iter().take_while(|(_, state)| state.is_err()).count();
        Ok(self.open.drain(..settled).filter_map(|(tag, state)| Some((tag, state.err()?))).collect())
    }
}
