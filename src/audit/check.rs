//! The run through the engine of a generated reply that has one version of the weights.

use std::sync::Arc;

use super::assembly::Assembly;
use super::record::Record;
use super::verdict::Verdict;
use crate::api::Service;
use crate::engine::{Engine, Failure, Progress, SequenceId};

pub struct Check {
    assembly: Assembly,
    first: SequenceId,
}

impl Check {
    /// Returns the verdict, as `Err`, if it takes no step to reach one.
    pub fn start(engine: &mut Engine, service: &Arc<Service>, record: Record) -> Result<Self, Verdict> {
        let assembly = Assembly::new(service, record)?;
        let request = Arc::clone(assembly.request());
        assembly.record.check_fingerprint(&engine.version().fingerprint_for(&request))?;
        assembly.check_outline()?;
        let choices = request.choices();
        let mut check = Self { assembly, first: engine.submit(request).expect("an audit never pauses") };
        for index in 0..choices {
            if check.assembly.choices[index].aborted_after == Some(0) {
                let id = check.first.of_choice(index);
                let abort = Progress::aborted(engine.version());
                check = check.advance(engine, id, Ok(abort))?;
            }
        }
        Ok(check)
    }

    pub fn has(&self, id: SequenceId) -> bool {
        (self.first..self.first.of_choice(self.assembly.choices.len())).contains(&id)
    }

    /// Processes one choice's result from an engine step. Returns the verdict, as `Err`, as soon as there is one.
    pub fn advance(
        mut self,
        engine: &mut Engine,
        id: SequenceId,
        step: Result<Progress, Failure>,
    ) -> Result<Self, Verdict> {
        let index = (id.0 - self.first.0) as usize;
        let progress = step.map_err(|failure| Verdict::of_failure(index, failure));
        if let Err(verdict) = progress.and_then(|progress| self.assembly.push(index, progress)) {
            engine.cancel_choices(self.first, self.assembly.choices.len());
            return Err(verdict);
        }
        if self.assembly.has_ended(index) {
            // The engine would go on with a choice that the record says was aborted.
            engine.cancel(id);
        }
        if self.assembly.is_finished() { Err(self.assembly.into_verdict()) } else { Ok(self) }
    }
}
