//! The run of one record of a judging route through the engine.

use std::sync::Arc;

use super::record::Record;
use super::verdict::Verdict;
use crate::api::judging::{Judging, JudgingReader};
use crate::api::{Service, replay_judging, written};
use crate::engine::{Delta, Engine, Failure, Progress, ReplyBuilder, SequenceId};

pub struct ScoreCheck {
    record: Record,
    service: Arc<Service>,
    judging: Judging,
    builder: ReplyBuilder,
    first: SequenceId,
    choices: Vec<Delta>,
}

impl ScoreCheck {
    pub fn start(
        engine: &mut Engine,
        service: &Arc<Service>,
        record: Record,
        read: JudgingReader,
    ) -> Result<Self, Verdict> {
        let judging = replay_judging(service, read, &record.request, record.time())
            .map_err(|error| Verdict::Unknown(format!("the request is refused: {error}")))?;
        let request = &judging.request;
        record.check_fingerprint(&engine.version().fingerprint_for(request))?;
        Ok(Self {
            record,
            service: Arc::clone(service),
            builder: ReplyBuilder::new(Arc::clone(request), Arc::clone(service.info.tokenizer.bytes())),
            first: engine.submit(Arc::clone(request)).expect("an audit never pauses"),
            choices: (0..request.choices()).map(|_| Delta::default()).collect(),
            judging,
        })
    }

    pub fn has(&self, id: SequenceId) -> bool {
        (self.first..self.first.of_choice(self.choices.len())).contains(&id)
    }

    /// Processes one prompt's result from an engine step. Returns the verdict, as `Err`, as soon as there is one.
    pub fn advance(
        mut self,
        engine: &mut Engine,
        id: SequenceId,
        step: Result<Progress, Failure>,
    ) -> Result<Self, Verdict> {
        let index = (id.0 - self.first.0) as usize;
        match step.and_then(|progress| self.builder.push(index, progress)) {
            Ok(None) => {}
            Ok(Some(sized)) => self.choices[index].append(sized.delta),
            Err(failure) => {
                engine.cancel_choices(self.first, self.choices.len());
                return Err(Verdict::Unknown(failure.to_string()));
            }
        }
        if !self.builder.is_finished() {
            return Ok(self);
        }
        let scored = self.judging.gather(&self.service, self.choices).ok().flatten();
        let scored = scored.expect("an audit neither aborts a request nor changes its weights");
        let own = written(|output| self.judging.write(&scored, output));
        let own = serde_json::from_slice(&own).expect("a reply is JSON");
        let tokens = scored.reports.iter().map(|report| report.scores.len()).sum();
        Err(self.record.judge(own).unwrap_or(Verdict::Holds { tokens, is_aborted: false }))
    }
}
