//! Drives an engine on the calling thread, and joins each request's results.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::request::{Finished, ParsedRequest};
use crate::api::{ApiError, Service};
use crate::engine::{Delta, Engine, EngineDead, ReplyBuilder, SequenceEvent, SequenceId, ValidRequest};

struct OpenRequest<Tag> {
    tag: Tag,
    parsed: ParsedRequest,
    builder: ReplyBuilder,
    choices: Vec<Delta>,
}

/// A request that has ended, with the tag that it was submitted with.
pub struct Outcome<Tag> {
    pub tag: Tag,
    pub result: Result<Finished, ApiError>,
}

/// Submit requests, and call [`Self::step`] until none is open.
pub struct Runner<Tag> {
    /// Change its weights or adapters only while no request is open, and never pause it.
    pub engine: Engine,
    pub service: Arc<Service>,
    /// The key is the id of a request's first choice.
    open: BTreeMap<SequenceId, OpenRequest<Tag>>,
}

impl<Tag> Runner<Tag> {
    pub fn new(engine: Engine, service: Arc<Service>) -> Self {
        Self { engine, service, open: BTreeMap::new() }
    }

    pub fn submit(&mut self, tag: Tag, parsed: ParsedRequest) {
        let request = parsed.request();
        let first = self.engine.submit(Arc::clone(request)).expect("a runner's engine is never paused");
        let builder = ReplyBuilder::new(Arc::clone(request), Arc::clone(self.service.info.tokenizer.bytes()));
        let choices = (0..request.choices()).map(|_| Delta::default()).collect();
        self.open.insert(first, OpenRequest { tag, parsed, builder, choices });
    }

    pub fn open_requests(&self) -> usize {
        self.open.len()
    }

    /// Runs one step, and returns the requests that it ended.
    pub fn step(&mut self) -> Result<Vec<Outcome<Tag>>, EngineDead> {
        let events = self.engine.step()?.map(|report| report.sequences).unwrap_or_default();
        Ok(events.into_iter().filter_map(|event| self.absorb(event)).collect())
    }

    /// Yields each open request with its choices' output so far, from which the caller may take what it has reported.
    pub fn open_choices(&mut self) -> impl Iterator<Item = (&Tag, &ValidRequest, &mut [Delta])> {
        self.open.values_mut().map(|open| (&open.tag, &**open.parsed.request(), &mut open.choices[..]))
    }

    /// Drops the open requests whose tags `is_unwanted` picks.
    pub fn cancel(&mut self, is_unwanted: impl Fn(&Tag) -> bool) {
        let unwanted = self.open.iter().filter(|(_, open)| is_unwanted(&open.tag));
        for first in Vec::from_iter(unwanted.map(|(&first, _)| first)) {
            self.close(first);
        }
    }

    /// Drops every open request, and leaves the engine ready for new ones.
    pub fn cancel_all(&mut self) {
        self.cancel(|_| true);
    }

    fn absorb(&mut self, SequenceEvent { id, result }: SequenceEvent) -> Option<Outcome<Tag>> {
        let (&first, open) = self.open.range_mut(..=id).next_back()?;
        let index = (id.0 - first.0) as usize;
        // An earlier event of the same step may have failed the sequence's request.
        let choice = open.choices.get_mut(index)?;
        let pushed = result.and_then(|progress| open.builder.push(index, progress));
        let failure = match pushed {
            Ok(sized) => {
                choice.append(sized?.delta);
                None
            }
            Err(failure) => Some(failure),
        };
        if failure.is_none() && !open.builder.is_finished() {
            return None;
        }
        let OpenRequest { tag, parsed, choices, .. } = self.close(first);
        let result = match failure {
            Some(failure) => Err(failure.into()),
            None => parsed.finish(&self.service, choices),
        };
        Some(Outcome { tag, result })
    }

    fn close(&mut self, first: SequenceId) -> OpenRequest<Tag> {
        let open = self.open.remove(&first).expect("the request is open");
        self.engine.cancel_choices(first, open.choices.len());
        open
    }
}
