//! The run through the engine of a reply that several versions of the weights generated.
//!
//! Each span is replayed while its weights are loaded, resuming after the tokens before it. Its steps are kept until
//! every span has run, and then they build the reply as if one run had made them. If the record has token ids, the
//! spans may run in any order. Otherwise, a span's earlier tokens are known only once the spans before it have run.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::assembly::Assembly;
use super::record::Record;
use super::spans::{Span, read_spans};
use super::verdict::Verdict;
use crate::api::Service;
use crate::engine::{Engine, Failure, Progress, SequenceId};

/// The steps of each span that has run. The key is the choice's index, and the span's index within that choice.
pub type ReplayedSpans = BTreeMap<(usize, usize), Vec<Progress>>;

/// How a record leaves the engine.
pub enum Outcome {
    Judged(Verdict),
    /// The record has spans of other weights. Those with the fingerprints in `ready` can run next.
    Unfinished {
        replayed: ReplayedSpans,
        ready: Vec<String>,
    },
}

impl From<Verdict> for Outcome {
    fn from(verdict: Verdict) -> Self {
        Self::Judged(verdict)
    }
}

struct RunningSpan {
    index: usize,
    steps: Vec<Progress>,
}

pub struct MixedCheck {
    service: Arc<Service>,
    assembly: Assembly,
    spans: Vec<Vec<Span>>,
    replayed: ReplayedSpans,
    first: SequenceId,
    /// Each choice has an entry, which is `None` unless one of its spans is in the engine.
    running: Vec<Option<RunningSpan>>,
}

impl MixedCheck {
    /// Starts the spans of the loaded weights that aren't yet in `replayed`.
    pub fn start(
        engine: &mut Engine,
        service: &Arc<Service>,
        record: Record,
        replayed: ReplayedSpans,
    ) -> Result<Self, Outcome> {
        let mut spans = read_spans(&record)?;
        let assembly = Assembly::new(service, record)?;
        assembly.check_outline()?;
        for (index, (spans, choice)) in spans.iter_mut().zip(&assembly.choices).enumerate() {
            let last = spans.last_mut().expect("a choice has a span");
            last.end = last.end.or(choice.aborted_after);
            let tokens = choice.claim.token_ids().map(<[u32]>::len);
            if let Some((end, tokens)) = last.end.zip(tokens).filter(|(end, tokens)| end != tokens) {
                let cause = format!("choice {index} has {tokens} tokens, and its `weight_versions` have {end}");
                return Err(Verdict::Fails(cause).into());
            }
        }
        let service = Arc::clone(service);
        Self { service, assembly, spans, replayed, first: SequenceId(0), running: Vec::new() }.start_spans(engine)
    }

    pub fn has(&self, id: SequenceId) -> bool {
        (self.first..self.first.of_choice(self.running.len())).contains(&id)
    }

    /// Processes one choice's result from an engine step. Returns the outcome, as `Err`, as soon as there is one.
    pub fn advance(
        mut self,
        engine: &mut Engine,
        id: SequenceId,
        step: Result<Progress, Failure>,
    ) -> Result<Self, Outcome> {
        let choice = (id.0 - self.first.0) as usize;
        let progress = step.map_err(|failure| Verdict::of_failure(choice, failure));
        if let Err(verdict) = progress.and_then(|progress| self.take_step(choice, progress)) {
            engine.cancel_choices(self.first, self.running.len());
            return Err(verdict.into());
        }
        if self.running[choice].is_none() {
            engine.cancel(id);
        }
        if self.running.iter().any(Option::is_some) { Ok(self) } else { self.start_spans(engine) }
    }

    /// Yields the indices of the choice's spans that haven't run, and whose earlier tokens are known.
    fn ready_spans(&self, choice: usize) -> impl Iterator<Item = usize> {
        let has_ids = self.assembly.choices[choice].claim.token_ids().is_some();
        let waiting = (0..self.spans[choice].len()).filter(move |&index| !self.replayed.contains_key(&(choice, index)));
        waiting.take(if has_ids { usize::MAX } else { 1 })
    }

    /// Returns the tokens before a span that is ready.
    fn tokens_before(&self, choice: usize, index: usize) -> Arc<[u32]> {
        if let Some(ids) = self.assembly.choices[choice].claim.token_ids() {
            return ids[..self.spans[choice][index].start].into();
        }
        let steps = self.replayed.range((choice, 0)..(choice, index)).flat_map(|(_, steps)| steps);
        steps.flat_map(|step| &step.emitted).map(|token| token.id).collect()
    }

    /// Submits each choice's next span of the loaded weights. Returns the outcome, as `Err`, if no choice has one.
    fn start_spans(mut self, engine: &mut Engine) -> Result<Self, Outcome> {
        let loaded = engine.version().fingerprint_for(self.assembly.request());
        let choices = self.spans.len();
        let mut resumed_tokens: Vec<Arc<[u32]>> = vec![Arc::default(); choices];
        let mut breakpoints = vec![None; choices];
        let mut running: Vec<Option<RunningSpan>> = (0..choices).map(|_| None).collect();
        for choice in 0..choices {
            let next = self.ready_spans(choice).find(|&index| self.spans[choice][index].fingerprint == loaded);
            let Some(index) = next else { continue };
            if self.assembly.choices[choice].aborted_after == Some(0) {
                self.replayed.insert((choice, index), vec![Progress::aborted(engine.version())]);
                continue;
            }
            resumed_tokens[choice] = self.tokens_before(choice, index);
            let Span { start, end, .. } = self.spans[choice][index];
            breakpoints[choice] = end.map(|end| end - start);
            running[choice] = Some(RunningSpan { index, steps: Vec::new() });
        }
        if running.iter().all(Option::is_none) {
            return Err(self.into_outcome());
        }
        // A choice's noise depends on its index, so the request keeps all its choices, and the idle ones are cancelled.
        let request = self.assembly.resumed_request(&self.service, resumed_tokens, breakpoints)?;
        let first = engine.submit(request).expect("an audit never pauses");
        for (choice, span) in running.iter().enumerate() {
            if span.is_none() {
                engine.cancel(first.of_choice(choice));
            }
        }
        Ok(Self { first, running, ..self })
    }

    fn take_step(&mut self, choice: usize, mut progress: Progress) -> Result<(), Verdict> {
        let mut span = self.running[choice].take().expect("only a running span has steps");
        progress.usage.generated_tokens += self.spans[choice][span.index].start;
        let checked = self.check_step(choice, span.index, &progress);
        let is_last_step = checked.map_err(|cause| Verdict::Fails(format!("choice {choice}, {cause}")))?;
        if span.index > 0 {
            // The prompt's logprobs are those of the first span's weights.
            progress.prompt_scores = Vec::new();
            // The cache may have had the earlier spans too, which the usage doesn't count as given.
            let request = self.assembly.request();
            let given = request.prompt_of(choice).len() + request.resumed_tokens_of(choice).len();
            progress.usage.cached_tokens = progress.usage.cached_tokens.min(given);
        }
        span.steps.push(progress);
        if is_last_step {
            self.replayed.insert((choice, span.index), span.steps);
        } else {
            self.running[choice] = Some(span);
        }
        Ok(())
    }

    /// Checks a step against the claimed token ids and the end of its span. Returns true if it is the span's last step.
    fn check_step(&self, choice: usize, index: usize, progress: &Progress) -> Result<bool, String> {
        let Span { fingerprint, end, .. } = &self.spans[choice][index];
        let claimed_ids = self.assembly.choices[choice].claim.token_ids().unwrap_or_default();
        let generated = progress.usage.generated_tokens;
        for (position, token) in (generated - progress.emitted.len()..).zip(&progress.emitted) {
            let picked = token.id;
            if let Some(claimed) = claimed_ids.get(position).filter(|&&claimed| claimed != picked) {
                let position = position + self.assembly.request().resumed_tokens_of(choice).len();
                return Err(format!(
                    "token {position}: the reply has {claimed}, but the seed picks {picked} with {fingerprint}"
                ));
            }
        }
        let has_finished = progress.finish.is_some();
        let Some(end) = *end else { return Ok(has_finished) };
        let is_last_span = index + 1 == self.spans[choice].len();
        if has_finished && (generated < end || !is_last_span) {
            return Err(format!("token {generated}: the reply goes on, and should have ended"));
        }
        if generated < end || !progress.is_past_prompt() {
            return Ok(false);
        }
        let is_aborted = self.assembly.choices[choice].aborted_after.is_some();
        if generated > end || (is_last_span && !has_finished && !is_aborted) {
            return Err(format!("token {end}: the reply is cut short"));
        }
        Ok(true)
    }

    /// Judges the reply if every span has run.
    fn into_outcome(self) -> Outcome {
        let mut ready = Vec::new();
        for (choice, spans) in self.spans.iter().enumerate() {
            ready.extend(self.ready_spans(choice).map(|index| spans[index].fingerprint.clone()));
        }
        let Self { mut assembly, replayed, .. } = self;
        if !ready.is_empty() {
            return Outcome::Unfinished { replayed, ready };
        }
        for ((choice, _), steps) in replayed {
            if let Err(verdict) = steps.into_iter().try_for_each(|progress| assembly.push(choice, progress)) {
                return verdict.into();
            }
        }
        assembly.into_verdict().into()
    }
}
