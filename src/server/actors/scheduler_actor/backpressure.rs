//! Charges each sequence for the host memory of its next steps before they are scheduled. A sequence that can't get the
//! memory is held back from the scheduler.
//!
//! A tenant's oldest request may use the tenant's [headroom](crate::budget::Purpose::Headroom), which is large enough
//! for that request's reply and one running choice. The first unfinished choice of that request therefore waits only
//! for clients to read their replies, which prevents deadlock.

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
    /// The sequence was held back after it had started. It already holds memory, so it is released before sequences
    /// that have not started.
    Held,
    Unstarted,
}

/// What a sequence may use its tenant's headroom for.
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
    /// The charge for the sequence's state, and for the output that its next steps may add to the reply.
    charge: Charge,
    generated: usize,
    grammar_bytes: usize,
}

impl SequenceMemory {
    /// Raises the charge to cover `tokens` more. Returns false if the sequence must wait.
    fn reserve(&mut self, tokens: usize, headroom: HeadroomUse) -> bool {
        let request = &self.request;
        let tokens = tokens.min(request.max_new_tokens_of(self.choice) - self.generated);
        // A weight update makes the engine score the prompt again, so the whole prompt stays charged until the first
        // token is generated.
        let prompt = if self.generated == 0 { request.prompt_bytes(self.choice) } else { 0 };
        let state = request.state_bytes(self.choice, self.generated + tokens) + self.grammar_bytes + prompt;
        let needed = state + tokens * request.token_bytes();
        let missing = needed.saturating_sub(self.charge.bytes());
        let headroom_bytes = match headroom {
            HeadroomUse::Nothing => 0,
            HeadroomUse::Reply => {
                let missing_for_state = state.saturating_sub(self.charge.spare_bytes());
                missing.saturating_sub(missing_for_state)
            }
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
    /// The sequences of the one request that may use the headroom. That request keeps the headroom until it ends, even
    /// if an older request reaches the scheduler later. Otherwise two requests could each take half of the headroom and
    /// then wait for each other.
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
    /// The most tokens that a sequence can gain from all the steps that are in flight at one time.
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

    /// Adds a request that was just submitted. Its sequences are held back until [`Self::release`] finds memory for
    /// them.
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

    /// Returns the charge for the output that a step adds to the reply, and charges the sequence for its next steps.
    pub fn advance(&mut self, id: SequenceId, progress: &Progress) -> Charge {
        let sequence = self.sequences.get_mut(&id).expect("a sequence in a step was submitted");
        let begins_reply = sequence.generated == 0 && progress.is_past_prompt();
        let SequenceMemory { request, choice, .. } = &*sequence;
        let opening = if begins_reply { request.echo_bytes(*choice) + request.resumed_bytes(*choice) } else { 0 };
        let sent = opening + progress.reply_bytes(&self.token_bytes);
        // Tied logits can leave more than `top_k` tokens in the sampling support, so the output can exceed the charge.
        // The step has already allocated that memory, so the charge grows regardless of the limits.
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

    /// Holds back the sequences that lack the memory for another step, and returns their number. Call it only when no
    /// step is in flight.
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
    /// Returns the sequences that must fail. The size of a grammar's state can't be bounded in advance, so a tenant's
    /// first sequence may outgrow the headroom. Such a sequence could otherwise wait forever.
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
            while let Some(&(.., id)) = self.tenants[&tenant].waiting.first() {
                if !self.try_release(id, core) {
                    break;
                }
            }
        }
        outgrown
    }

    fn try_release(&mut self, id: SequenceId, core: &mut EngineCore) -> bool {
        let sequence = &self.sequences[&id];
        // A held sequence may have to recompute its context, so it waits until there is memory to double the length of
        // its reply. Freed memory then lets a few sequences run for long, instead of giving every sequence a few
        // tokens.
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
