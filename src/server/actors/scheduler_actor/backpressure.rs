//! Charges each sequence for its next steps before they are planned, and holds it back while there is no memory for them.
//!
//! A tenant's oldest request may use the [headroom](crate::budget::Purpose::Headroom), which has room for its
//! reply and for one running choice. So its first unfinished choice waits only for replies to be read, and nothing
//! deadlocks.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use super::AcceptedRequest;
use crate::budget::{Charge, Margin, Purpose};
use crate::engine::{EngineCore, Progress, SequenceId, TenantId, ValidRequest};
use crate::text::TokenBytes;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    /// The sequence is in the scheduler's queues.
    Runnable,
    /// It was held back after it had started. It holds memory, so it comes before those that hold none.
    Held,
    Unstarted,
}

/// What a sequence may take of its tenant's headroom.
#[derive(Clone, Copy, PartialEq)]
enum HeadroomUse {
    Nothing,
    Reply,
    ReplyAndState,
}

struct SequenceMemory {
    request: Arc<ValidRequest>,
    choice: usize,
    is_kept_whole: bool,
    stage: Stage,
    /// Pays for the sequence's state, and for what its next steps may send to the reply.
    charge: Charge,
    generated: usize,
    grammar_bytes: usize,
}

impl SequenceMemory {
    /// Raises the charge to cover `tokens` more. Returns false if the sequence must wait.
    fn reserve(&mut self, tokens: usize, headroom: HeadroomUse) -> bool {
        let request = &self.request;
        let tokens = tokens.min(request.max_tokens_of(self.choice) - self.generated);
        // The prompt is scored anew if the weights change, so all of it stays covered until the first token.
        let prompt = if self.generated == 0 { request.prompt_bytes(self.choice) } else { 0 };
        let state = request.state_bytes(self.choice, self.generated + tokens) + self.grammar_bytes + prompt;
        let needed = state + tokens * request.token_bytes();
        let missing = needed.saturating_sub(self.charge.bytes());
        let headroom_bytes = match headroom {
            HeadroomUse::Nothing => 0,
            HeadroomUse::Reply => missing.saturating_sub(state.saturating_sub(self.charge.spare_bytes())),
            HeadroomUse::ReplyAndState => missing,
        };
        let margin = if self.stage == Stage::Unstarted { Margin::Starting } else { Margin::Growing };
        missing == 0 || self.charge.grow_sequence(missing, headroom_bytes, margin)
    }

    fn has_outgrown_its_peak(&self) -> bool {
        self.grammar_bytes > self.request.grammar_growth_bytes()
    }

    fn wait_key(&self, id: SequenceId) -> WaitKey {
        (self.stage, self.request.priority, id)
    }

    fn ids_of_request(&self, id: SequenceId) -> Range<SequenceId> {
        let first = SequenceId(id.0 - self.choice as u64);
        first..first.of_choice(self.request.choices())
    }
}

type WaitKey = (Stage, i64, SequenceId);

struct TenantSequences {
    live: BTreeSet<SequenceId>,
    /// The sequences of the request that may use the headroom. It keeps that right until it ends, even if an older one
    /// reaches the scheduler later, since two requests could each take half and then wait for each other.
    oldest_request: Range<SequenceId>,
    /// The sequences that wait for memory, in the order in which they get it.
    waiting: BTreeSet<WaitKey>,
}

impl TenantSequences {
    fn first(&self) -> Option<SequenceId> {
        self.live.range(self.oldest_request.clone()).next().copied()
    }

    fn headroom_use(&self, id: SequenceId, sequence: &SequenceMemory) -> HeadroomUse {
        if !self.oldest_request.contains(&id) {
            HeadroomUse::Nothing
        } else if self.first() == Some(id) {
            HeadroomUse::ReplyAndState
        } else if sequence.is_kept_whole {
            HeadroomUse::Reply
        } else {
            HeadroomUse::Nothing
        }
    }
}

pub struct Backpressure {
    /// The most tokens that a sequence can gain in the steps that are planned at one time.
    tokens_ahead: usize,
    token_bytes: Arc<TokenBytes>,
    sequences: HashMap<SequenceId, SequenceMemory>,
    tenants: HashMap<TenantId, TenantSequences>,
    /// These runnable sequences lack the memory for another step.
    short: BTreeSet<SequenceId>,
}

impl Backpressure {
    pub fn new(tokens_ahead: usize, token_bytes: Arc<TokenBytes>) -> Self {
        Self { tokens_ahead, token_bytes, sequences: HashMap::new(), tenants: HashMap::new(), short: BTreeSet::new() }
    }

    /// Takes in a request that was just submitted. Its sequences are held until [`Self::release`] finds memory for them.
    pub fn add(&mut self, accepted: &AcceptedRequest, core: &mut EngineCore) {
        let &AcceptedRequest { ref request, ref permit, first_sequence, is_kept_whole, .. } = accepted;
        let tenant = self.tenants.entry(request.tenant).or_insert_with(|| TenantSequences {
            live: BTreeSet::new(),
            oldest_request: first_sequence..first_sequence.of_choice(request.choices()),
            waiting: BTreeSet::new(),
        });
        for (choice, id) in accepted.sequences().enumerate() {
            let sequence = SequenceMemory {
                request: Arc::clone(request),
                choice,
                is_kept_whole,
                stage: Stage::Unstarted,
                charge: permit.budget.empty_charge(Purpose::Sequences),
                generated: 0,
                grammar_bytes: 0,
            };
            core.scheduler.hold(id);
            tenant.live.insert(id);
            tenant.waiting.insert(sequence.wait_key(id));
            self.sequences.insert(id, sequence);
        }
    }

    /// Returns the charge for what a step sends to the reply, and charges the sequence for its next steps.
    pub fn advance(&mut self, id: SequenceId, progress: &Progress) -> Charge {
        let sequence = self.sequences.get_mut(&id).expect("a sequence in a step was submitted");
        let begins_reply = sequence.generated == 0 && progress.is_past_prompt();
        let echo = if begins_reply { sequence.request.echo_bytes(sequence.choice) } else { 0 };
        let sent = echo + progress.reply_bytes(&self.token_bytes);
        // Ties can make a support wider than its `top_k`, and the step has taken that memory already.
        sequence.charge.force_to(sequence.charge.bytes().max(sent));
        let for_reply = sequence.charge.split(sent);
        sequence.generated += progress.emitted.len();
        sequence.grammar_bytes += progress.added_grammar_bytes;
        if progress.finish.is_none() && !self.reserve(id, self.tokens_ahead) {
            self.short.insert(id);
        }
        for_reply
    }

    pub fn remove(&mut self, id: SequenceId) {
        let Some(sequence) = self.sequences.remove(&id) else { return };
        self.short.remove(&id);
        let tenant = self.tenants.get_mut(&sequence.request.tenant).expect("a sequence's tenant is known");
        tenant.live.remove(&id);
        tenant.waiting.remove(&sequence.wait_key(id));
        match tenant.live.first() {
            None => drop(self.tenants.remove(&sequence.request.tenant)),
            Some(&next) if tenant.first().is_none() => {
                tenant.oldest_request = self.sequences[&next].ids_of_request(next)
            }
            Some(_) => {}
        }
    }

    /// Returns whether every runnable sequence has the memory for another step.
    pub fn covers_next_step(&self) -> bool {
        self.short.is_empty()
    }

    /// Holds back the sequences that lack the memory for another step, and counts them. No step may be under way.
    pub fn hold(&mut self, core: &mut EngineCore) -> usize {
        let mut held = 0;
        for id in std::mem::take(&mut self.short) {
            if !self.reserve(id, self.tokens_ahead) {
                self.set_stage(id, Stage::Held);
                core.scheduler.hold(id);
                held += 1;
            }
        }
        held
    }

    /// Releases the waiting sequences for which there is memory now.
    ///
    /// Returns those that must fail: a grammar has no bound that is known beforehand, so a tenant's first sequence may
    /// outgrow the headroom, and then nothing says that its wait would end.
    pub fn release(&mut self, core: &mut EngineCore) -> Vec<SequenceId> {
        let waiting_tenants = self.tenants.iter().filter(|(_, tenant)| !tenant.waiting.is_empty());
        let waiting_tenants: Vec<TenantId> = waiting_tenants.map(|(&tenant, _)| tenant).collect();
        let mut outgrown = Vec::new();
        for tenant in waiting_tenants {
            let first = self.tenants[&tenant].first().expect("a tenant with sequences has a first");
            let is_stuck = self.sequences[&first].stage != Stage::Runnable && !self.try_release(first, core);
            if is_stuck && self.sequences[&first].has_outgrown_its_peak() {
                outgrown.push(first);
            }
            while let Some(&(.., id)) = self.tenants[&tenant].waiting.first()
                && self.try_release(id, core)
            {}
        }
        outgrown
    }

    fn try_release(&mut self, id: SequenceId, core: &mut EngineCore) -> bool {
        let sequence = &self.sequences[&id];
        // A held sequence may have to compute its context again. It waits until it can double its reply, so that the freed
        // memory lets a few sequences get far, and not all of them a few tokens.
        let tokens = self.tokens_ahead + sequence.generated;
        let is_released = self.reserve(id, tokens);
        if is_released {
            self.set_stage(id, Stage::Runnable);
            core.scheduler.release(id);
        }
        is_released
    }

    fn reserve(&mut self, id: SequenceId, tokens: usize) -> bool {
        let sequence = self.sequences.get_mut(&id).expect("the sequence was submitted");
        let headroom = self.tenants[&sequence.request.tenant].headroom_use(id, sequence);
        sequence.reserve(tokens, headroom)
    }

    fn set_stage(&mut self, id: SequenceId, stage: Stage) {
        let sequence = self.sequences.get_mut(&id).expect("the sequence was submitted");
        let tenant = self.tenants.get_mut(&sequence.request.tenant).expect("a sequence's tenant is known");
        tenant.waiting.remove(&sequence.wait_key(id));
        sequence.stage = stage;
        if stage != Stage::Runnable {
            tenant.waiting.insert(sequence.wait_key(id));
        }
    }
}
