//! Chooses which sequence to preempt when pages run out: the last sequence of the tenant that holds the most pages for
//! its weight.

use std::collections::BTreeMap;

use super::Scheduler;
use super::queue::QueueKey;
use crate::engine::ids::{SequenceId, TenantId};

/// A tenant loses its only remaining sequence only if it holds over this many times the pages that another tenant
/// needs, both divided by their weights. Sequences of similar size would keep displacing each other and recomputing.
const DISPLACING_RATIO: f64 = 2.0;

impl Scheduler {
    pub(super) fn preempt(&mut self, id: SequenceId) -> TenantId {
        let sequence = self.sequences.get_mut(&id).expect("running sequences exist");
        sequence.preempt(&mut self.cache);
        let queue = self.queues.get_mut(&sequence.tenant).expect("a sequence's tenant has a queue");
        queue.running.remove(&sequence.key);
        queue.waiting.insert(sequence.key);
        sequence.tenant
    }

    /// Gives each running sequence pages for its known tokens. Returns the tenant of each sequence that was preempted.
    pub(super) fn secure_pages(&mut self) -> Vec<TenantId> {
        let running: Vec<QueueKey> = self.queues.values().flat_map(|queue| &queue.running).copied().collect();
        let mut preempted_tenants = Vec::new();
        for QueueKey { id, .. } in running {
            loop {
                let sequence = self.sequences.get_mut(&id).expect("running sequences exist");
                if !sequence.is_running() || sequence.reserve_known_tokens(&mut self.cache) {
                    break;
                }
                let victim = self.first_to_yield();
                preempted_tenants.push(self.preempt(victim));
            }
        }
        preempted_tenants
    }

    /// Counts the pages that running sequences hold for drafts.
    pub(super) fn draft_pages(&self) -> usize {
        let running = self.queues.values().flat_map(|queue| &queue.running);
        running.map(|key| self.cache.pages_beyond(key.id, self.sequences[&key.id].known_tokens())).sum()
    }

    /// Returns the sequence to preempt next. Tenants with only one running sequence are preempted last, the newest
    /// sequence first, so that the oldest always finishes.
    fn first_to_yield(&self) -> SequenceId {
        let candidates = self.queues.iter().filter_map(|(&tenant, queue)| {
            let weighted_pages =
                if queue.running.len() > 1 { queue.weighted_pages(self.cache.pool().held_by(tenant)) } else { 0.0 };
            Some((weighted_pages, queue.running.last()?.id))
        });
        candidates.max_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1))).expect("a sequence is running").1
    }

    /// Returns other tenants' sequences whose preemption would let `tenant` take `needed` more pages, or `None` if they
    /// can't be spared. A preempted tenant must keep at least as many pages for its weight as `tenant` will have, or it
    /// would take the pages straight back.
    pub(super) fn victims_for(&self, tenant: TenantId, needed: usize) -> Option<Vec<SequenceId>> {
        let claim = self.queues[&tenant].weighted_pages(self.cache.pool().held_by(tenant) + needed);
        let others = self.queues.iter().filter(|(other, _)| **other != tenant);
        let mut holders: BTreeMap<_, _> = others
            .map(|(&other, queue)| {
                (other, (queue, self.cache.pool().held_by(other), queue.running.iter().skip(1).rev()))
            })
            .collect();
        let mut victims = Vec::new();
        let mut available = self.cache.pool().available();
        while available < needed {
            let weighted = holders.iter().map(|(&other, (queue, held, _))| (queue.weighted_pages(*held), other));
            let (_, largest_holder) = weighted.max_by(|a, b| a.0.total_cmp(&b.0))?;
            let (queue, held, spare) = holders.get_mut(&largest_holder)?;
            let next = spare.next().map(|key| (key.id, self.cache.unshared_pages(key.id)));
            match next.filter(|(_, freed)| queue.weighted_pages(*held - freed) >= claim) {
                Some((id, freed)) => {
                    *held -= freed;
                    available += freed;
                    victims.push(id);
                }
                None => drop(holders.remove(&largest_holder)),
            }
        }
        Some(victims)
    }

    /// Returns all the running sequences of another tenant, to be preempted for `tenant`, which holds no pages and has
    /// waited long for `needed` of them. The victim is the tenant with the most pages for its weight, provided that it
    /// exceeds `DISPLACING_RATIO` and has no protected rows left. Its full pages stay cached, so it recomputes little
    /// more than what `tenant` overwrites.
    pub(super) fn displaced_for(&self, tenant: TenantId, needed: usize) -> Option<Vec<SequenceId>> {
        let pool = self.cache.pool();
        let claim = self.queues[&tenant].weighted_pages(needed);
        let holders =
            self.queues.iter().map(|(&other, queue)| (queue.weighted_pages(pool.held_by(other)), other, queue));
        let (weighted_pages, holder, queue) = holders.max_by(|a, b| a.0.total_cmp(&b.0))?;
        let yields = weighted_pages > DISPLACING_RATIO * claim && queue.protected_rows == 0;
        let is_enough = pool.held_by(tenant) == 0 && pool.available() + pool.held_by(holder) >= needed;
        (yields && is_enough).then(|| queue.running.iter().rev().map(|key| key.id).collect())
    }
}
