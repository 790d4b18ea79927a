//! Builds the reply that the server would give from the engine's steps, and compares it with the recorded one.

use std::sync::Arc;

use super::difference::quoted;
use super::record::{Claim, Record};
use super::spans::check_coverage;
use super::verdict::{Verdict, unknown};
use crate::api::{ApiError, RecordedRequest, Replay, Service};
use crate::engine::{Channel, Delta, OutputToken, Progress, ReplyBuilder, ValidRequest, WeightVersion};

pub struct Choice {
    pub claim: Claim,
    /// The number of tokens after which the record says that the choice was aborted.
    pub aborted_after: Option<usize>,
    own: Delta,
    /// The number of tokens that the request resumes after. The claim has only the later ones.
    first_position: usize,
    /// The number of bytes of the claimed reasoning and content that are verified so far. An echoed prompt counts as
    /// verified from the start, since it is checked with the whole reply at the end.
    checked_bytes: [usize; 2],
}

pub struct Assembly {
    pub record: Record,
    pub choices: Vec<Choice>,
    replay: Replay,
    builder: ReplyBuilder,
}

/// Parses the record's request, with the choices' claims as their drafts.
fn parse_request(
    service: &Arc<Service>,
    record: &Record,
    choices: &[Choice],
    resumed_tokens: Vec<Arc<[u32]>>,
    breakpoints: Vec<Option<usize>>,
) -> Result<Replay, ApiError> {
    let recorded = RecordedRequest {
        path: &record.path,
        body: &record.request,
        time: record.time(),
        predictions: choices.iter().map(|choice| choice.claim.likely_tokens(service).into()).collect(),
        seeds: record.chosen_seeds(),
        resumed_tokens,
        breakpoints,
    };
    Replay::new(service, recorded)
}

impl Assembly {
    pub fn new(service: &Arc<Service>, record: Record) -> Result<Self, Verdict> {
        let mut choices = Vec::new();
        for (index, claim) in record.claims().into_iter().enumerate() {
            let aborted_after = record.aborted_after(index, &claim)?;
            choices.push(Choice {
                claim,
                aborted_after,
                own: Delta::default(),
                first_position: 0,
                checked_bytes: [0, 0],
            });
        }
        let breakpoints = choices.iter().map(|choice| choice.aborted_after).collect();
        let replay = parse_request(service, &record, &choices, Vec::new(), breakpoints)
            .map_err(|error| Verdict::Unknown(format!("the request is refused: {error}")))?;
        for (index, (choice, &echoed)) in choices.iter_mut().zip(&replay.echoed_bytes).enumerate() {
            choice.first_position = replay.request.resumed_tokens_of(index).len();
            choice.checked_bytes = [0, echoed];
        }
        let builder = ReplyBuilder::new(Arc::clone(&replay.request), Arc::clone(service.info.tokenizer.bytes()));
        Ok(Self { record, choices, replay, builder })
    }

    /// Returns the request that generates the whole reply. It has a breakpoint wherever a choice was aborted.
    pub fn request(&self) -> &Arc<ValidRequest> {
        &self.replay.request
    }

    /// Returns a request that generates each choice from the end of its `resumed_tokens` on.
    pub fn resumed_request(
        &self,
        service: &Arc<Service>,
        resumed_tokens: Vec<Arc<[u32]>>,
        breakpoints: Vec<Option<usize>>,
    ) -> Result<Arc<ValidRequest>, Verdict> {
        // The request was accepted without these tokens, so only they can be at fault.
        match parse_request(service, &self.record, &self.choices, resumed_tokens, breakpoints) {
            Ok(replay) => Ok(replay.request),
            Err(error) => Err(Verdict::Fails(format!("the request can't have generated the reply's tokens: {error}"))),
        }
    }

    /// Checks that the reply has the request's seed and its number of choices. Call it before [`Self::push`].
    pub fn check_outline(&self) -> Result<(), Verdict> {
        let request = self.request();
        let found = &self.record.reply["seed"];
        let asked = request.sampling.seed;
        if found.as_u64().is_some_and(|seed| seed != asked) {
            return Err(Verdict::Fails(format!("the reply has the seed {found}, and the request {asked}")));
        }
        match (self.choices.len(), request.choices()) {
            (0, _) => unknown("the reply lacks `choices`"),
            (found, asked) if found != asked => {
                Err(Verdict::Fails(format!("the reply has {found} choices, and should have {asked}")))
            }
            _ => Ok(()),
        }
    }

    /// Adds a step of the choice at `index`, and aborts the choice if the record says that it was aborted there.
    pub fn push(&mut self, index: usize, progress: Progress) -> Result<(), Verdict> {
        let generated = progress.usage.generated_tokens;
        let is_aborted = progress.finish.is_none() && self.choices[index].aborted_after == Some(generated);
        let abort = is_aborted.then(|| Progress::aborted(&progress.version));
        for progress in std::iter::once(progress).chain(abort) {
            let sized = self.builder.push(index, progress).map_err(|failure| Verdict::of_failure(index, failure))?;
            if let Some(sized) = sized {
                let taken = self.choices[index].take(sized.delta);
                taken.map_err(|cause| Verdict::Fails(format!("choice {index}, {cause}")))?;
            }
        }
        Ok(())
    }

    pub fn has_ended(&self, index: usize) -> bool {
        self.choices[index].own.finish.is_some()
    }

    pub fn is_finished(&self) -> bool {
        self.builder.is_finished()
    }

    /// Compares the finished reply with the record.
    pub fn into_verdict(self) -> Verdict {
        let Self { record, choices, replay, .. } = self;
        let tokens = choices.iter().map(|choice| choice.own.usage.generated_tokens).sum();
        let is_aborted = choices.iter().any(|choice| choice.aborted_after.is_some());
        let coverage = record.choices().iter().zip(&choices).enumerate().try_for_each(|(index, (recorded, choice))| {
            check_coverage(index, recorded, choice.own.usage.generated_tokens)
        });
        // The engine numbers versions in the order in which the audit loaded them, so it can't tell which was the
        // server's latest. The record's fingerprints were already checked against the weights that replayed it.
        let latest = match record.fingerprint() {
            Ok(fingerprint) => WeightVersion::split_fingerprint(fingerprint).0.to_owned(),
            Err(verdict) => return verdict,
        };
        let latest = Arc::new(WeightVersion::first(latest, None));
        let as_latest =
            |choice: Choice| Delta { version: Some(Arc::clone(&latest)), versions: Default::default(), ..choice.own };
        let own = (replay.write)(choices.into_iter().map(as_latest).collect());
        match (record.judge(own), coverage) {
            // A difference in the reply is the more telling cause, and any failure outweighs a doubt.
            (Some(verdict @ Verdict::Fails(_)), _) | (_, Err(verdict)) | (Some(verdict), Ok(())) => verdict,
            (None, Ok(())) => Verdict::Holds { tokens, is_aborted },
        }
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
            (Claim::Tokens(ids), _) => match position.map(|position| ids.get(position - self.first_position)) {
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
