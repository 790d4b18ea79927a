//! The run of one generated reply through the engine.

use std::sync::Arc;

use super::difference::quoted;
use super::record::{Claim, Record};
use super::verdict::Verdict;
use crate::api::{RecordedRequest, Replay, Service};
use crate::engine::{Channel, Delta, Engine, Failure, OutputToken, Progress, ReplyBuilder, SequenceId};

struct Choice {
    claim: Claim,
    own: Delta,
    /// The number of bytes of the claimed reasoning and content that are verified so far. An echoed prompt counts as
    /// verified from the start, since it is checked with the whole reply at the end.
    checked_bytes: [usize; 2],
}

pub struct Check {
    record: Record,
    replay: Replay,
    builder: ReplyBuilder,
    first: SequenceId,
    choices: Vec<Choice>,
}

impl Check {
    pub fn start(engine: &mut Engine, service: &Arc<Service>, record: Record) -> Result<Self, Verdict> {
        let claims = record.claims();
        let predictions = claims.iter().map(|claim| claim.likely_tokens(service).into()).collect();
        let time = record.time();
        let seeds = record.chosen_seeds();
        let replay = Replay::new(
            service,
            RecordedRequest { path: &record.path, body: &record.request, time, predictions, seeds },
        )
        .map_err(|error| Verdict::Unknown(format!("the request is refused: {error}")))?;
        let request = &replay.request;
        record.check_fingerprint(&service.info.first_version.fingerprint_with(request.applied_adapter()))?;
        if record.reply["seed"].as_u64().is_some_and(|seed| seed != request.sampling.seed) {
            let found = &record.reply["seed"];
            let asked = request.sampling.seed;
            return Err(Verdict::Fails(format!("the reply has the seed {found}, and the request {asked}")));
        }
        match (claims.len(), request.choices()) {
            (0, _) => return Err(Verdict::Unknown("the reply lacks `choices`".to_owned())),
            (found, asked) if found != asked => {
                return Err(Verdict::Fails(format!("the reply has {found} choices, and should have {asked}")));
            }
            _ => {}
        }
        Ok(Self {
            record,
            builder: ReplyBuilder::new(Arc::clone(request), Arc::clone(service.info.tokenizer.bytes())),
            first: engine.submit(Arc::clone(request)).expect("an audit never pauses"),
            choices: claims
                .into_iter()
                .zip(&replay.echoed_bytes)
                .map(|(claim, &echoed)| Choice { claim, own: Delta::default(), checked_bytes: [0, echoed] })
                .collect(),
            replay,
        })
    }

    pub fn has(&self, id: SequenceId) -> bool {
        (self.first.0..self.first.of_choice(self.choices.len()).0).contains(&id.0)
    }

    /// Processes one choice's result from an engine step. Returns the verdict, as `Err`, as soon as there is one.
    pub fn advance(
        mut self,
        engine: &mut Engine,
        id: SequenceId,
        step: Result<Progress, Failure>,
    ) -> Result<Self, Verdict> {
        let index = (id.0 - self.first.0) as usize;
        let taken = match step.and_then(|progress| self.builder.push(index, progress)) {
            Ok(None) => Ok(()),
            Ok(Some(sized)) => self.choices[index]
                .take(sized.delta)
                .map_err(|cause| Verdict::Fails(format!("choice {index}, {cause}"))),
            Err(failure @ Failure::Impossible(_)) => {
                Err(Verdict::Fails(format!("choice {index} can't be finished: {failure}")))
            }
            Err(failure) => Err(Verdict::Unknown(failure.to_string())),
        };
        if let Err(verdict) = taken {
            for choice in 0..self.choices.len() {
                engine.cancel(self.first.of_choice(choice));
            }
            return Err(verdict);
        }
        if !self.builder.is_finished() {
            return Ok(self);
        }
        let tokens = self.choices.iter().map(|choice| choice.own.usage.generated_tokens).sum();
        let own = (self.replay.write)(self.choices.into_iter().map(|choice| choice.own).collect());
        Err(self.record.judge(own).unwrap_or(Verdict::Holds { tokens }))
    }
}

impl Choice {
    /// Checks each new token against the record, so that the replay of a false reply stops at the first mismatch.
    fn take(&mut self, delta: Delta) -> Result<(), String> {
        delta.all_output_tokens().try_for_each(|output_token| self.check(output_token))?;
        self.own.append(delta);
        let tokens = self.own.usage.generated_tokens;
        match &self.claim {
            Claim::Tokens(ids) if self.own.finish.is_some() && ids.len() > tokens => {
                Err(format!("token {tokens}: the reply goes on, and should have ended"))
            }
            _ => Ok(()),
        }
    }

    fn check(&mut self, &OutputToken { id, position, channel, ref text, .. }: &OutputToken) -> Result<(), String> {
        let picked = || format!("the seed picks {id} ({})", quoted(&text.as_str().into()));
        let claimed = match (&self.claim, channel) {
            (Claim::Tokens(ids), _) => match position.map(|position| ids.get(position)) {
                Some(Some(&claimed)) if claimed != id => Some(claimed.to_string()),
                Some(None) => None,
                _ => return Ok(()),
            },
            (Claim::Text { .. }, Channel::Other) => return Ok(()),
            (Claim::Text { reasoning, content }, _) => {
                let side = usize::from(channel == Channel::Content);
                let rest = [reasoning, content][side].get(self.checked_bytes[side]..).unwrap_or_default();
                if rest.starts_with(text) {
                    self.checked_bytes[side] += text.len();
                    return Ok(());
                }
                (!rest.is_empty()).then(|| quoted(&rest.into()))
            }
        };
        let Some(position) = position else { return Err("its echo differs from the prompt".to_owned()) };
        Err(match claimed {
            Some(claimed) => format!("token {position}: the reply has {claimed}, but {}", picked()),
            None => format!("token {position}: the reply is cut short, where {}", picked()),
        })
    }
}
