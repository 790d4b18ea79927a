//! Simulates the scheduler under seeded arrivals from three tenants, cancellations, preemption and rejected drafts,
//! with and without async scheduling.
//!
//! The fake model keeps a real paged cache: each position stores a hash of its token and of all that it read. A page
//! that is lost, shared wrongly or left holding a rejected draft changes the tokens that follow. Windows and
//! recurrent states store the same hashes, and are checked as they are read.

use std::collections::HashSet;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::engine::request::ImageSpan;
use crate::images::{Pixels, Size, Tile, TileCost};
use crate::tensor::{PAGE_TOKENS, PageGroups, PageId, cache_slot};

const TILE_ROWS: usize = 20;

/// Returns one of a few tiles, so that requests often share them.
fn tile(number: u8) -> Arc<Tile> {
    Arc::new(Tile {
        pixels: Pixels { size: Size::square(0), rgb: Vec::new() },
        digest: [number; 32],
        grid: Size { height: 1, width: TILE_ROWS },
        is_bidirectional: number.is_multiple_of(2),
        cost: TileCost { rows: 1 + 30 * usize::from(number), working_bytes: 0, feature_bytes: 1 },
    })
}

fn mix(state: u64, value: u64) -> u64 {
    (state ^ value).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}

/// Returns what a position stores, given all the earlier ones.
fn entry(salt: u64, earlier: impl Iterator<Item = u64>, token: u32) -> u64 {
    mix(earlier.fold(salt, mix), token.into())
}

/// LongRoPE's long factors change what every position stores.
fn rope_salt(salt: u64, is_long: bool) -> u64 {
    if is_long { !salt } else { salt }
}

/// Returns the fake model's next token. There are only two tokens, so that sequences often share prefixes.
fn token_after(entry: u64) -> u32 {
    u32::from(entry.is_multiple_of(5))
}

struct Request {
    prompt: Prompt,
    /// The tokens so far, with a value for its tile in the place of each placeholder.
    tokens: Vec<u32>,
    /// The prompt, followed by the reply that the request would get if it ran alone.
    alone: Vec<u32>,
    salt: u64,
    /// The value that each position stores when the request runs alone.
    entries: Vec<u64>,
    unscored: Range<usize>,
}

impl Request {
    fn new(given: Prompt, max_tokens: usize, salt: u64, scores_prompt: bool, short_rope_tokens: usize) -> Self {
        let prompt = given.distinct_ids().to_vec();
        let mut alone = prompt.clone();
        let mut entries = Vec::new();
        let mut by_rope = [Vec::new(), Vec::new()];
        while alone.len() < prompt.len() + max_tokens {
            let position = entries.len();
            for (chain, is_long) in by_rope.iter_mut().zip([false, true]) {
                chain.push(entry(rope_salt(salt, is_long), chain.iter().copied(), alone[position]));
            }
            entries.push(by_rope[usize::from(position >= short_rope_tokens)][position]);
            if entries.len() == alone.len() {
                alone.push(token_after(entries[entries.len() - 1]));
            }
        }
        Self {
            unscored: 0..if scores_prompt { prompt.len() - 1 } else { 0 },
            prompt: given,
            tokens: prompt,
            alone,
            salt,
            entries,
        }
    }

    /// Checks that a step computes an image's rows only once they are encoded, and never splits bidirectional ones.
    fn encode(&self, work: &ScheduledSequence) {
        for image in work.images.iter().filter(|image| image.rows_left == 0) {
            image.entry.features.get_or_init(|| vec![self.salt as f32]);
        }
        for index in self.prompt.images_in(&work.positions) {
            let span = &self.prompt.images()[index];
            let scheduled = work.images.iter().find(|image| image.span == index).expect("the span is in the plan");
            assert_eq!(scheduled.entry.features.get(), Some(&vec![self.salt as f32]), "features crossed scopes");
            assert!(!span.tile.is_bidirectional || span.positions().end <= work.positions.end);
        }
    }

    /// Feeds the planned tokens and `drafts` through `cache`, and returns the emitted tokens.
    fn run(&mut self, work: &ScheduledSequence, drafts: &[u32], shape: &PageGroups, cache: &mut [u64]) -> Vec<u32> {
        self.encode(work);
        let slot = |position: usize| {
            work.page_table.pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS
        };
        for (position, &token) in (work.positions.start..).zip(self.tokens[work.positions.clone()].iter().chain(drafts))
        {
            let salt = rope_salt(self.salt, work.page_table.uses_long_rope);
            cache[slot(position)] = entry(salt, (0..position).map(|earlier| cache[slot(earlier)]), token);
        }
        if !work.positions.is_empty() {
            check_other_groups(work, drafts.len(), shape, cache);
        }
        for position in work.scoring.clone() {
            assert_eq!((self.unscored.next(), cache[slot(position)]), (Some(position), self.entries[position]));
        }
        assert!(!work.samples || self.unscored.is_empty());
        let pick = |row: usize| token_after(cache[slot(work.positions.end - 1 + row)]);
        let accepted = (0..drafts.len()).take_while(|&row| pick(row) == drafts[row]).count();
        (0..if work.samples { accepted + 1 } else { 0 }).map(pick).collect()
    }
}

/// Reads and writes the windows and the state as a pass does. They must hold what the main table does.
fn check_other_groups(
    ScheduledSequence { positions, page_table, .. }: &ScheduledSequence,
    drafts: usize,
    shape: &PageGroups,
    cache: &mut [u64],
) {
    let entries: Vec<_> =
        (0..positions.end + drafts).map(|position| cache[cache_slot(&page_table.pages, position)]).collect();
    for (pages, window) in page_table.windows.iter().zip(&shape.windows) {
        assert!(
            ((positions.start + 1).saturating_sub(*window)..positions.start)
                .all(|seen| cache[cache_slot(pages, seen)] == entries[seen])
        );
        (positions.start..entries.len()).for_each(|position| cache[cache_slot(pages, position)] = entries[position]);
    }
    if shape.state_pages == 0 {
        return;
    }
    let state = &page_table.state;
    let first_slots = |pages: &[PageId]| Vec::from_iter(pages.iter().map(|&page| page as usize * PAGE_TOKENS));
    let source = first_slots(if state.source.is_empty() { &state.pages } else { &state.source });
    assert!(state.position == 0 || source.iter().all(|&slot| cache[slot] == entries[state.position - 1]));
    assert!(
        (state.position..positions.start)
            .all(|logged| cache[cache_slot(&state.log, logged - state.position)] == entries[logged])
    );
    assert_eq!(state.committed, positions.end);
    for (position, pages) in state.snapshots.iter().chain([&(state.committed, state.pages.clone())]) {
        assert!(*position > state.position && pages.len() == shape.state_pages);
        first_slots(pages).into_iter().for_each(|slot| cache[slot] = entries[position - 1]);
    }
    (0..drafts).for_each(|draft| cache[cache_slot(&state.log, draft)] = entries[positions.end + draft]);
}

#[derive(Debug, Default)]
struct Tally {
    finished: usize,
    cancelled: usize,
    preempted: usize,
    held: usize,
    encoding_steps: usize,
    cached_tokens: usize,
    copied_pages: usize,
    accepted_drafts: usize,
    rejected_drafts: usize,
    planned_ahead: usize,
    /// Count the snapshots that lay among the previous step's drafts, by whether the accepted drafts reached them.
    reached_snapshots: usize,
    missed_snapshots: usize,
}

struct World<'a> {
    random: ChaCha8Rng,
    scheduler: Scheduler,
    limits: Vec<TenantLimits>,
    shape: PageGroups,
    cache: Vec<u64>,
    live: BTreeMap<SequenceId, Request>,
    /// The executor may hear of a cancellation only after the steps that were planned before it.
    cancelled: HashMap<SequenceId, Request>,
    started: HashSet<SequenceId>,
    held: Vec<SequenceId>,
    longest_reply: usize,
    schedules_async: bool,
    has_images: bool,
    ahead: Option<Plan>,
    tally: &'a mut Tally,
}

impl World<'_> {
    fn arrive(&mut self, id: SequenceId) {
        let random = &mut self.random;
        let prompt: Vec<u32> = (0..random.random_range(1..70)).map(|_| u32::from(random.random_ratio(1, 30))).collect();
        let max_tokens = random.random_range(1..self.longest_reply);
        let salt = random.random_range(0..2);
        let scores_prompt = random.random_ratio(1, 3);
        let tenant = random.random_range(0..self.limits.len());
        let priority = random.random_range(0..3);
        // Most prompts begin alike, so sequences often meet at these points.
        let has_branches = random.random_ratio(1, 2);
        let points = [3, 21, 32, 37, 40, 57].into_iter().filter(|&point| has_branches && point <= prompt.len());
        let branch_points = Vec::from_iter(points);
        let starts = [0, 23, 43].into_iter().filter(|start| self.has_images && start + TILE_ROWS <= prompt.len());
        let mut images = Vec::new();
        for start in starts {
            if let number @ 0..4 = random.random_range(0..6) {
                images.push(ImageSpan { start, tile: tile(number), rows: 0..TILE_ROWS });
            }
        }
        let prompt = Prompt::new(prompt, images.into());
        // A page that crossed tenants would change the tokens too.
        self.live.insert(
            id,
            Request::new(
                prompt.clone(),
                max_tokens,
                salt + 2 * tenant as u64,
                scores_prompt,
                self.scheduler.config.short_rope_tokens,
            ),
        );
        let limits = self.limits[tenant];
        let tenant = TenantId(tenant as u32);
        let scope = CacheScope::new(&salt.to_string());
        self.scheduler.add(NewSequence {
            id,
            tenant,
            priority,
            prompt,
            resumed: Arc::default(),
            max_tokens,
            scope,
            scored: self.live[&id].unscored.clone(),
            scores_prefixes: true,
            branch_points: branch_points.into(),
        });
        self.scheduler.set_limits(tenant, limits);
    }

    fn end(&mut self, id: SequenceId) -> Request {
        self.scheduler.remove(id);
        self.held.retain(|&held| held != id);
        self.live.remove(&id).expect("a request ends once")
    }

    fn plan(&mut self, is_ahead: bool) -> Option<Plan> {
        let plan = if is_ahead { self.scheduler.plan_ahead() } else { self.scheduler.plan() }?;
        self.audit();
        assert!(plan.work.iter().all(|work| self.live.contains_key(&work.id)), "a sequence that has ended got rows");
        assert!(plan.work.iter().all(|work| !self.held.contains(&work.id)), "a held sequence got rows");
        let cached_scores =
            |work: &ScheduledSequence| (work.scoring.start..work.scoring.end.min(work.positions.start)).len();
        let known: usize = plan.work.iter().map(|work| work.positions.len() + cached_scores(work).div_ceil(8)).sum();
        let SchedulerConfig { token_budget, shared_token_budget, max_draft_tokens, .. } = self.scheduler.config;
        let allotted = known + plan.draft_allowances.iter().sum::<usize>();
        let sampling = plan.work.iter().filter(|work| work.samples).count();
        let budgets = [token_budget, shared_token_budget.min(token_budget)];
        // A step may pass its budget to finish a bidirectional image, and spends rows on encoding too.
        assert!(allotted <= token_budget + if self.has_images { plan.work.len() * TILE_ROWS } else { 0 });
        self.tally.encoding_steps +=
            plan.work.iter().flat_map(|work| &work.images).filter(|image| image.rows_left > 0).count();
        assert!(
            self.has_images || budgets.contains(&allotted) || allotted - known == sampling * max_draft_tokens,
            "rows were left unused"
        );
        self.tally.preempted += plan.preempted;
        for &(id, cached_tokens) in &plan.started {
            assert!(self.started.insert(id));
            self.tally.cached_tokens += cached_tokens;
        }
        self.tally.planned_ahead += usize::from(is_ahead);
        Some(plan)
    }

    fn run(&mut self, Plan { work, mut draft_allowances, .. }: Plan) -> Vec<(SequenceId, Vec<u32>)> {
        let mut outcomes = Vec::new();
        for &PageCopy { from, to, .. } in work.iter().flat_map(|work| &work.copies) {
            let [from, to] = [from, to].map(|page| page as usize * PAGE_TOKENS);
            self.cache.copy_within(from..from + PAGE_TOKENS, to);
            self.tally.copied_pages += 1;
        }
        for mut work in work {
            let Some(request) = self.live.get_mut(&work.id).or(self.cancelled.get_mut(&work.id)) else { continue };
            let snapshots = work.page_table.state.snapshots.len();
            let remaining = request.alone.len() - request.tokens.len();
            if remaining == 0 {
                continue;
            }
            let was_unsampled = work.positions.end > request.tokens.len();
            work.follow(request.tokens.len(), remaining);
            self.tally.reached_snapshots += usize::from(was_unsampled) * work.page_table.state.snapshots.len();
            self.tally.missed_snapshots += snapshots - work.page_table.state.snapshots.len();

            let length = self.random.random_range(0..=work.draft_room.min(draft_allowances[work.allowance]));
            draft_allowances[work.allowance] -= length;
            self.scheduler.charge_drafts(work.id, length);
            let drafts: Vec<u32> = (0..length).map(|_| u32::from(self.random.random_ratio(1, 8))).collect();
            let emitted = request.run(&work, &drafts, &self.shape, &mut self.cache);
            request.tokens.extend(&emitted);
            assert!(request.alone.starts_with(&request.tokens));
            self.tally.accepted_drafts += emitted.len().saturating_sub(1);
            self.tally.rejected_drafts += length - emitted.len().saturating_sub(1);
            outcomes.push((work.id, emitted));
        }
        outcomes
    }

    /// Now and then holds a sequence back, or releases one, as a server that is short of memory does.
    fn hold_or_release(&mut self) {
        if self.ahead.is_none() && !self.live.is_empty() && self.random.random_ratio(1, 40) {
            let id = *self.live.keys().nth(self.random.random_range(0..self.live.len())).unwrap();
            if !self.held.contains(&id) {
                self.scheduler.hold(id);
                self.held.push(id);
                self.tally.held += 1;
            }
        }
        if let Some(id) = self.held.pop_if(|_| self.random.random_ratio(1, 10)) {
            self.scheduler.release(id);
            let tenant = self.scheduler.sequences[&id].tenant;
            self.scheduler.set_limits(tenant, self.limits[tenant.0 as usize]);
        }
    }

    fn step(&mut self) {
        self.hold_or_release();
        let Some(plan) = self.ahead.take().or_else(|| self.plan(false)) else {
            return assert_eq!(self.live.len(), self.held.len(), "idle while requests wait");
        };
        if self.schedules_async && self.random.random_ratio(9, 10) {
            self.ahead = self.plan(true);
        }
        let outcomes = self.run(plan);
        // A client leaves while the step runs.
        if !self.live.is_empty() && self.random.random_ratio(1, self.longest_reply as u32 * 4 / 5) {
            let id = *self.live.keys().nth(self.random.random_range(0..self.live.len())).unwrap();
            let request = self.end(id);
            self.cancelled.insert(id, request);
            self.tally.cancelled += 1;
        }
        for (id, emitted) in outcomes {
            self.scheduler.advance(id, &emitted);
            if self.live.get(&id).is_some_and(|request| request.tokens.len() == request.alone.len()) {
                self.end(id);
                self.tally.finished += 1;
            }
        }
        self.audit();
    }

    fn audit(&self) {
        let Scheduler { cache, sequences, queues, .. } = &self.scheduler;
        let pool = cache.pool();
        let pages_of = |&id| cache.held(id);
        let mut holders: HashMap<PageId, usize> = HashMap::new();
        sequences.keys().flat_map(pages_of).for_each(|page| *holders.entry(page).or_default() += 1);
        assert!(holders.iter().all(|(&page, &count)| pool.holders(page) == count && (page as usize) < pool.capacity()));
        assert_eq!(pool.in_use(), holders.len());
        assert_eq!(
            queues.values().map(|queue| queue.running.len() + queue.waiting.len()).sum::<usize>(),
            self.live.len() - self.held.len()
        );
        for (&tenant, queue) in queues {
            let held: HashSet<_> = queue.running.iter().flat_map(|key| pages_of(&key.id)).collect();
            assert!(pool.held_by(tenant) == held.len() && queue.running.len() <= queue.limits.max_running);
        }
    }
}

#[test]
fn every_request_ends_once_with_the_tokens_it_would_get_alone() {
    const SEEDS: u64 = 800;
    const REQUESTS: u64 = 40;
    let mut tally = Tally::default();
    for seed in 0..SEEDS {
        println!("seed {seed}");
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let windows = if seed % 4 >= 2 { vec![random.random_range(1..40), 20] } else { Vec::new() };
        let shape = PageGroups {
            bidirectional_rows: TILE_ROWS,
            windows,
            state_pages: seed as usize % 2 * 2,
            log_pages: seed as usize % 2,
        };
        // Only a long reply reaches a position where a snapshot is taken during decoding.
        let schedules_async = seed >= SEEDS / 2;
        let longest_reply = if seed % 7 == 0 { 320 } else { 50 };
        let pages = shape.pages_for(70 + longest_reply) + random.random_range(0..22 * longest_reply / 50);
        let config = SchedulerConfig {
            encoder_cache_bytes: 2,
            token_budget: [1, 5, 16, 64][random.random_range(0..4)],
            shared_token_budget: random.random_range(1..32),
            doubling_position: usize::MAX,
            short_rope_tokens: if seed % 3 == 0 { random.random_range(1..90) } else { usize::MAX },
            max_draft_tokens: random.random_range(0..20),
        };
        let scheduler = Scheduler::new(config, Cache::new(pages, shape.clone(), random.random_ratio(4, 5)));
        let cache = vec![0; pages * PAGE_TOKENS];
        let mut limits = vec![
            TenantLimits::default(),
            TenantLimits { weight: 3.0, max_running: 2 },
            TenantLimits { weight: 0.5, max_running: 9 },
        ];
        limits.truncate(random.random_range(1..=3));
        let mut world = World {
            random,
            scheduler,
            limits,
            shape,
            cache,
            live: BTreeMap::new(),
            cancelled: HashMap::new(),
            started: HashSet::new(),
            held: Vec::new(),
            longest_reply,
            schedules_async,
            // No model has both images and LongRoPE.
            has_images: seed % 5 < 2 && config.short_rope_tokens == usize::MAX,
            ahead: None,
            tally: &mut tally,
        };
        for id in 0..REQUESTS {
            world.arrive(SequenceId(id));
            (0..world.random.random_range(0..6)).for_each(|_| world.step());
        }
        (0..20_000).for_each(|_| world.step());
        assert_eq!(world.scheduler.load(), Load { running: 0, waiting: 0, pages_in_use: 0 });
    }
    assert_eq!((tally.finished + tally.cancelled) as u64, SEEDS * REQUESTS);
    let Tally { finished, cancelled, preempted, cached_tokens, accepted_drafts, rejected_drafts, .. } = tally;
    let counts = [
        finished,
        cancelled,
        preempted,
        cached_tokens,
        accepted_drafts,
        rejected_drafts,
        tally.planned_ahead,
        tally.held,
        tally.encoding_steps,
        tally.copied_pages,
    ];
    assert!(counts.iter().all(|&count| count > 200), "{tally:?}");
    assert!(tally.reached_snapshots > 20 && tally.missed_snapshots > 20, "{tally:?}");
}
