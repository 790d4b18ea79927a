//! What the executor keeps for one sequence.

use std::ops::Range;
use std::sync::Arc;

use super::events::{ChoiceUsage, Failure, Finish};
use super::output::OutputTracker;
use super::request::GenerationRequest;
use super::step::{Joining, Progress};
use crate::draft::{Chosen, DraftRequest, Owner};
use crate::sampling::{LogprobCollector, LogprobSpec, RowError, RowSampler, TokenLogprobs, Verdict, Verification};
use crate::scheduler::Work;
use crate::tenant::Tenant;
use crate::text::TokenBytes;

pub struct Slot {
    request: Arc<GenerationRequest>,
    pub tenant: Arc<Tenant>,
    pub owner: Owner,
    choice: usize,
    /// The prompt, then the reply.
    pub tokens: Vec<u32>,
    sampler: RowSampler,
    collector: Option<LogprobCollector>,
    output: OutputTracker,
    usage: ChoiceUsage,

    /// These belong to the step in progress.
    pub draft: Chosen,
    pub logit_rows: Range<usize>,
    verdict: Verdict,
    pub prompt_logprobs: Vec<Result<TokenLogprobs, RowError>>,
}

impl Slot {
    pub fn new(Joining { request, tenant, choice, cached_tokens, .. }: Joining, token_bytes: Arc<TokenBytes>) -> Self {
        let prompt = request.prompt_of(choice);
        let constraint =
            request.grammar.as_ref().map(|grammar| grammar.start(request.thinking_of(choice, &token_bytes)));
        Self {
            tokens: prompt.to_vec(),
            sampler: RowSampler::new(Arc::clone(&request.sampling), choice % request.choices_per_prompt, prompt)
                .under(constraint),
            collector: request.logprobs.clone().map(LogprobCollector::new),
            output: OutputTracker::new(Arc::clone(&request), choice, token_bytes),
            usage: ChoiceUsage { cached_tokens, ..ChoiceUsage::default() },
            draft: Chosen::default(),
            owner: Owner { tenant: tenant.id, scope: request.cache_scope.short_key(tenant.id) },
            logit_rows: 0..0,
            verdict: Verdict::default(),
            prompt_logprobs: Vec::new(),
            request,
            tenant,
            choice,
        }
    }

    pub fn is_greedy(&self) -> bool {
        self.sampler.is_greedy()
    }

    /// False for a request that only scores its prompt.
    pub fn generates(&self) -> bool {
        self.request.max_tokens_of(self.choice) > 0
    }

    pub fn prompt_spec(&self) -> Option<&Arc<LogprobSpec>> {
        self.request.prompt_logprobs.as_ref()
    }

    pub fn dump_name(&self) -> String {
        format!("{}-{}", self.request.id, self.choice)
    }

    pub fn prompt_and_reply(&self) -> (&[u32], &[u32]) {
        self.tokens.split_at(self.request.prompt_of(self.choice).len())
    }

    pub fn draft_request<'a>(&'a self, work: &'a Work) -> DraftRequest<'a> {
        DraftRequest {
            id: work.id,
            owner: self.owner,
            tokens: &self.tokens,
            generated: self.usage.generated_tokens,
            remaining: self.request.max_tokens_of(self.choice) - self.usage.generated_tokens,
            computed: work.positions.start,
            pages: &work.pages,
            sampler: &self.sampler,
            room: work.draft_room,
            allowance: work.allowance,
        }
    }

    /// None if the step has no rows of logits for this sequence.
    pub fn verification(&mut self) -> Option<Verification<'_>> {
        (!self.logit_rows.is_empty()).then(|| Verification {
            rows: self.logit_rows.clone(),
            drafts: &self.draft.tokens,
            sampler: &mut self.sampler,
            collector: self.collector.as_mut(),
            verdict: &mut self.verdict,
        })
    }

    /// Commits the step's tokens up to the one that ends the reply, and says how many of them were drafts.
    pub fn commit(&mut self, prompt_is_done: bool) -> Result<(Progress, usize), Failure> {
        let Verdict { tokens, kept_drafts, fault, .. } = std::mem::take(&mut self.verdict);
        let records = self.collector.as_mut().map(|collector| collector.take(&tokens));
        let mut records = records.transpose().map_err(Failure::new)?.into_iter().flatten();
        let mut progress = Progress {
            prompt_logprobs: self.prompt_logprobs.drain(..).collect::<Result<_, _>>().map_err(Failure::new)?,
            finish: (prompt_is_done && !self.generates()).then_some(Finish::Length),
            draft_rows: self.draft.tokens.len(),
            ..Progress::default()
        };
        for (index, token) in tokens.into_iter().enumerate() {
            self.output.push(token, index < kept_drafts, records.next(), &mut progress);
            self.tokens.push(token);
            if progress.finish.is_some() {
                break;
            }
        }
        if let (Some(fault), None) = (fault, &progress.finish) {
            return Err(match fault {
                RowError::NothingAllowed | RowError::Grammar(_) => Failure::Impossible(fault.to_string()),
                _ => Failure::new(fault),
            });
        }
        let accepted = kept_drafts.min(progress.emitted.len());
        self.usage.generated_tokens += progress.emitted.len();
        self.usage.accepted_drafts += accepted;
        self.usage.rejected_drafts += self.draft.tokens.len() - accepted;
        progress.usage = self.usage;
        Ok((progress, accepted))
    }
}
