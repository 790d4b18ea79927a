//! Deals out one step's rows: always to the tenant with the least service so far, and there to its first sequence.

use std::collections::HashSet;
use std::ops::Bound;

use super::pages::PageDigest;
use super::share::{Rank, Share, TenantId};
use super::{Plan, Scheduler, SequenceId, Work};
use crate::tensor::PAGE_TOKENS;

/// The most rows in one turn of a tenant that isn't alone.
const TURN_ROWS: usize = 4;
/// Bounds the cost of a plan when thousands of choices wait for one prompt's pages.
const MAX_PASSED_SEQUENCES: usize = 64;

struct Grant {
    id: SequenceId,
    rows: usize,
    wanted: usize,
}

/// A tenant's part in the plan.
#[derive(Default)]
struct Hand {
    tenant: TenantId,
    /// Running sequences that have no grant yet, the next one last.
    unserved: Vec<Rank>,
    grants: Vec<Grant>,
    /// Waiting sequences that were passed because their next page is being computed.
    passed: Vec<Rank>,
    admits: bool,
    lacks_pages: bool,
    /// It can use no more rows.
    is_full: bool,
}

pub struct Planner<'a> {
    scheduler: &'a mut Scheduler,
    hands: Vec<Hand>,
    budget: usize,
    /// Pages that granted sequences are about to compute.
    filling: HashSet<PageDigest>,
    plan: Plan,
}

impl<'a> Planner<'a> {
    pub fn new(scheduler: &'a mut Scheduler) -> Self {
        let losers = scheduler.secure_pages();
        let Scheduler { shares, sequences, config, .. } = &*scheduler;
        // Once others have had as many rows as a shut-out tenant asks for, they start nothing until it fits.
        let is_overdue = |share: &Share| {
            share.waiting.first().is_some_and(|first| share.passed_over >= sequences[&first.id].known_tokens())
        };
        let overdue = shares.iter().filter(|(_, share)| is_overdue(share)).max_by_key(|(_, share)| share.passed_over);
        let hand = |(&tenant, share): (&TenantId, &Share)| {
            let mut unserved: Vec<_> = share.running.iter().copied().collect();
            unserved.sort_by_cached_key(|rank| std::cmp::Reverse(sequences[&rank.id].turn_order()));
            let admits = !losers.contains(&tenant) && overdue.is_none_or(|(&first, _)| first == tenant);
            Hand { tenant, unserved, admits, ..Hand::default() }
        };
        let hands: Vec<_> = shares.iter().map(hand).collect();
        let decodes = hands.iter().flat_map(|hand| &hand.unserved).any(|rank| sequences[&rank.id].wanted_rows() == 1);
        let short = config.shared_token_budget.min(config.token_budget);
        let budget = if hands.len() > 1 && decodes { short } else { config.token_budget };
        Self {
            scheduler,
            hands,
            budget,
            filling: HashSet::new(),
            plan: Plan { preempted: losers.len(), ..Plan::default() },
        }
    }

    pub fn plan(mut self) -> Plan {
        let turn_rows = if self.hands.len() > 1 { TURN_ROWS } else { self.budget };
        while let Some(hand) = self.least_served().filter(|_| self.budget > 0) {
            if self.hands[hand].grants.last().is_none_or(|grant| grant.rows == grant.wanted) && !self.grant_next(hand) {
                self.hands[hand].is_full = true;
                continue;
            }
            let grant = self.hands[hand].grants.last_mut().expect("there is an open grant");
            let rows = turn_rows.min(grant.wanted - grant.rows).min(self.budget);
            grant.rows += rows;
            self.budget -= rows;
            let share = self.share(hand);
            share.service += rows as f64 / share.terms.weight;
        }
        self.plan.draft_allowances = self.deal_draft_rows();
        self.settle_accounts();
        self.into_work()
    }

    fn share(&mut self, hand: usize) -> &mut Share {
        self.scheduler.shares.get_mut(&self.hands[hand].tenant).expect("a hand's tenant has a share")
    }

    fn service(&self, hand: usize) -> f64 {
        self.scheduler.shares[&self.hands[hand].tenant].service
    }

    /// Among equals, the one with less to do, so that a light tenant never waits behind a flood.
    fn least_served(&self) -> Option<usize> {
        let hungry = self.hands.iter().zip(self.scheduler.shares.values()).enumerate();
        let keys = hungry
            .filter(|(_, (hand, _))| !hand.is_full)
            .map(|(index, (_, share))| (share.service, share.running.len() + share.waiting.len(), index));
        keys.min_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1))).map(|(.., index)| index)
    }

    /// Opens a grant for the tenant's next sequence, if it has one that can run.
    fn grant_next(&mut self, hand: usize) -> bool {
        let sequences = &self.scheduler.sequences;
        let unserved = &mut self.hands[hand].unserved;
        while unserved.pop_if(|rank| !sequences[&rank.id].is_running()).is_some() {}
        let to_beat = unserved.last().map(|rank| rank.priority);
        let Some(Rank { id, .. }) = self.admit(hand, to_beat).or_else(|| self.hands[hand].unserved.pop()) else {
            return false;
        };
        let sequence = &self.scheduler.sequences[&id];
        if sequence.wanted_rows() > 1 {
            self.budget = self.budget.min(self.scheduler.config.budget_at(sequence.computed()));
        }
        self.filling.extend(sequence.uncomputed_digests());
        self.hands[hand].grants.push(Grant { id, rows: 0, wanted: sequence.wanted_rows() });
        true
    }

    /// Starts the tenant's first waiting sequence, if its priority comes before `to_beat` and there are pages for it.
    fn admit(&mut self, hand: usize, to_beat: Option<i64>) -> Option<Rank> {
        while self.hands[hand].admits && self.hands[hand].passed.len() < MAX_PASSED_SEQUENCES {
            let after = self.hands[hand].passed.last().copied().map_or(Bound::Unbounded, Bound::Excluded);
            let share = self.share(hand);
            let rank = *share.waiting.range((after, Bound::Unbounded)).next()?;
            if share.running.len() >= share.terms.max_running || to_beat.is_some_and(|other| other <= rank.priority) {
                return None;
            }
            let Scheduler { sequences, pool, .. } = &mut *self.scheduler;
            let sequence = sequences.get_mut(&rank.id).expect("waiting sequences exist");
            let cached = sequence.cached_prefix(pool);
            // This very step computes its next page for someone else: a step later, it is a cache hit.
            if sequence.reusable_digests().get(cached.len()).is_some_and(|next| self.filling.contains(next)) {
                self.hands[hand].passed.push(rank);
                continue;
            }
            let needed = sequence.pages_to_start(&cached, pool);
            if !self.make_room(hand, needed) {
                (self.hands[hand].admits, self.hands[hand].lacks_pages) = (false, true);
                return None;
            }
            let sequence = self.scheduler.sequences.get_mut(&rank.id).expect("waiting sequences exist");
            if !sequence.has_run() {
                self.plan.started.push((rank.id, cached.len() * PAGE_TOKENS));
            }
            sequence.start(cached, &mut self.scheduler.pool);
            let share = self.share(hand);
            share.waiting.remove(&rank);
            share.running.insert(rank);
            share.passed_over = 0;
            return Some(rank);
        }
        None
    }

    fn make_room(&mut self, hand: usize, needed: usize) -> bool {
        if needed <= self.scheduler.pool.available() {
            return true;
        }
        let Some(victims) = self.scheduler.victims_for(self.hands[hand].tenant, needed) else { return false };
        self.plan.preempted += victims.len();
        for id in victims {
            let tenant = self.scheduler.preempt(id);
            let loser = self.hands.iter().position(|hand| hand.tenant == tenant).expect("every tenant has a hand");
            let returned: usize =
                self.hands[loser].grants.extract_if(.., |grant| grant.id == id).map(|grant| grant.rows).sum();
            self.hands[loser].admits = false;
            self.budget += returned;
            let share = self.share(loser);
            share.service -= returned as f64 / share.terms.weight;
        }
        true
    }

    /// Goes on dealing in the same order, to those that decide a token. Only rows that get used are charged, later.
    fn deal_draft_rows(&self) -> Vec<usize> {
        let deciding = |hand: &Hand| hand.grants.iter().filter(|grant| grant.rows == grant.wanted).count();
        let most: Vec<_> =
            self.hands.iter().map(|hand| deciding(hand) * self.scheduler.config.max_draft_tokens).collect();
        if let [most] = most[..] {
            return vec![most.min(self.budget)];
        }
        let shares: Vec<_> = self.scheduler.shares.values().collect();
        let mut dealt = vec![0; shares.len()];
        for _ in 0..self.budget {
            let service = |hand: usize| shares[hand].service + dealt[hand] as f64 / shares[hand].terms.weight;
            let hungry = (0..shares.len()).filter(|&hand| dealt[hand] < most[hand]);
            let Some(hand) = hungry.min_by(|&a, &b| service(a).total_cmp(&service(b))) else { break };
            dealt[hand] += 1;
        }
        dealt
    }

    /// Rows that a tenant couldn't use aren't owed to it later: its counter is raised to that of those still hungry.
    fn settle_accounts(&mut self) {
        let highest = || (0..self.hands.len()).map(|hand| self.service(hand)).fold(0.0, f64::max);
        let level = self.least_served().map_or_else(highest, |hand| self.service(hand));
        let dealt: usize = self.hands.iter().flat_map(|hand| &hand.grants).map(|grant| grant.rows).sum();
        for (hand, share) in self.hands.iter().zip(self.scheduler.shares.values_mut()) {
            // Counters are kept relative to the level, which is where a newcomer starts.
            share.service = (share.service - level).max(0.0);
            if hand.lacks_pages && share.running.is_empty() {
                share.passed_over += dealt;
            }
        }
    }

    fn into_work(self) -> Plan {
        let Self { scheduler: Scheduler { sequences, pool, config, steps, .. }, hands, mut plan, .. } = self;
        *steps += 1;
        for (allowance, hand) in hands.into_iter().enumerate() {
            for Grant { id, rows, .. } in hand.grants {
                let sequence = sequences.get_mut(&id).expect("planned sequences exist");
                let mut work = Work { allowance, ..sequence.take_work(rows, *steps) };
                if work.decides {
                    let wanted = config.max_draft_tokens.min(plan.draft_allowances[allowance]);
                    work.draft_room = sequence.reserve_drafts(wanted, pool);
                }
                work.pages.extend(sequence.pages());
                plan.work.push(work);
            }
        }
        plan
    }
}
