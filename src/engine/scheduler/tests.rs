//! Tests which tenants and sequences get rows and pages, with time counted in steps.

use super::*;
use crate::tensor::PageGroups;

const BUDGET: usize = 256;
const SHORT: usize = 32;
/// A test fails after this many steps, which is far more than any needs.
const MAX_STEPS: u64 = 20_000;
const FLOOD: TenantId = TenantId(0);
const OTHER: TenantId = TenantId(1);

struct Bench {
    scheduler: Scheduler,
    /// Each live sequence's tenant, and the tokens that it has yet to get.
    live: HashMap<SequenceId, (TenantId, usize)>,
    limits: [TenantLimits; 2],
    generated: [usize; 2],
    added: u64,
    schedules_async: bool,
    ahead: Option<Plan>,
}

impl Bench {
    fn new(pages: usize) -> Self {
        let config = SchedulerConfig {
            encoder_cache_bytes: 2,
            token_budget: BUDGET,
            shared_token_budget: SHORT,
            doubling_position: usize::MAX,
            short_rope_tokens: usize::MAX,
            max_draft_tokens: 0,
        };
        let scheduler = Scheduler::new(config, Cache::new(pages, PageGroups::default(), true));
        let (live, limits, generated, added, schedules_async, ahead) = Default::default();
        Self { scheduler, live, limits, generated, added, schedules_async, ahead }
    }

    fn add_prompt(&mut self, tenant: TenantId, priority: i64, prompt: Vec<u32>, max_tokens: usize) -> SequenceId {
        self.added += 1;
        let id = SequenceId(self.added);
        let prompt = prompt.into();
        let scope = CacheScope::new("");
        self.scheduler.add(NewSequence {
            id,
            tenant,
            priority,
            prompt,
            resumed: Arc::default(),
            max_tokens,
            scope,
            scored: 0..0,
            scores_prefixes: true,
            branch_points: Arc::default(),
        });
        self.scheduler.set_limits(tenant, self.limits[tenant.0 as usize]);
        self.live.insert(id, (tenant, max_tokens));
        id
    }

    /// Adds a sequence whose prompt shares no prefix with any other.
    fn add(&mut self, tenant: TenantId, prompt_tokens: usize, max_tokens: usize) -> SequenceId {
        self.add_prompt(tenant, 0, vec![self.added as u32; prompt_tokens], max_tokens)
    }

    fn top_up(&mut self, tenant: TenantId, count: usize, prompt_tokens: usize, max_tokens: usize) {
        for _ in self.live.values().filter(|(owner, _)| *owner == tenant).count()..count {
            self.add(tenant, prompt_tokens, max_tokens + self.added as usize % 7);
        }
    }

    fn begin_step(&mut self) -> Plan {
        assert!(self.scheduler.steps < MAX_STEPS, "gave up waiting for the sequences to get their rows");
        let plan = self.ahead.take().or_else(|| self.scheduler.plan()).expect("work is waiting");
        self.ahead = self.schedules_async.then(|| self.scheduler.plan_ahead()).flatten();
        plan
    }

    fn step(&mut self) -> Plan {
        let plan = self.begin_step();
        self.apply(&plan);
        plan
    }

    fn apply(&mut self, plan: &Plan) {
        for work in &plan.work {
            self.scheduler.advance(work.id, if work.samples { &[7] } else { &[] });
            let (tenant, left) = self.live.get_mut(&work.id).unwrap();
            self.generated[tenant.0 as usize] += usize::from(work.samples);
            *left -= usize::from(work.samples);
            if *left == 0 {
                self.live.remove(&work.id);
                self.scheduler.remove(work.id);
            }
        }
    }
}

fn rows(plan: &Plan) -> usize {
    plan.work.iter().map(|work| work.positions.len()).sum()
}

fn positions(plan: &Plan) -> Vec<Range<usize>> {
    plan.work.iter().map(|work| work.positions.clone()).collect()
}

fn samples(plan: &Plan, id: SequenceId) -> bool {
    plan.work.iter().any(|work| work.id == id && work.samples)
}

#[test]
fn common_pages_are_computed_once_for_each_tenant() {
    let mut bench = Bench::new(40);
    for tenant in [FLOOD, FLOOD, FLOOD, OTHER] {
        bench.add_prompt(tenant, 0, vec![7; 70], 4);
    }
    assert_eq!(positions(&bench.step()), [0..70, 0..70]);
    assert_eq!(positions(&bench.step()), [70..71, 64..70, 64..70, 70..71]);
}

#[test]
fn tokens_follow_the_weights_whether_rows_or_pages_are_scarce() {
    let cases = [(10_000, 2.0), (60, 2.0), (10_000, 1.0), (10_000, 0.2)];
    for (schedules_async, (pages, weight)) in cases.into_iter().flat_map(|case| [(false, case), (true, case)]) {
        let mut bench = Bench { schedules_async, ..Bench::new(pages) };
        bench.limits[1].weight = weight;
        for _ in 0..3000 {
            // Submitting more requests doesn't increase a tenant's share.
            bench.top_up(FLOOD, 300, 20, 40);
            bench.top_up(OTHER, 50, 20, 40);
            let plan = bench.step();
            assert!(pages == 60 || rows(&plan) >= SHORT, "rows were left idle");
        }
        let ratio = bench.generated[1] as f64 / bench.generated[0] as f64;
        assert!((ratio / weight - 1.0).abs() < 0.05, "{pages} pages, weight {weight}, {schedules_async}: {ratio}");
    }
}

#[test]
fn a_light_tenant_starts_at_once_and_decodes_in_every_short_step() {
    // The floods are many requests, one full context, and requests that hold every page.
    for (pages, count, prompt_tokens) in [(10_000, 100, 60), (10_000, 1, 8000), (100, 100, 60)] {
        let mut bench = Bench::new(pages);
        bench.top_up(FLOOD, count, prompt_tokens, 200);
        assert_eq!(rows(&bench.step()), BUDGET, "a tenant that is alone gets the whole budget");
        (0..10).for_each(|_| drop(bench.step()));
        let light = bench.add(OTHER, 40, 16);
        let mut spent = 0;
        while let Some(plan) = Some(bench.step()).filter(|plan| !samples(plan, light)) {
            spent += rows(&plan);
        }
        assert!(spent <= 2 * SHORT);
        while bench.live.contains_key(&light) {
            let plan = bench.step();
            assert!(samples(&plan, light) && rows(&plan) <= SHORT);
        }
    }
}

#[test]
fn steps_shrink_as_a_prompt_deepens_so_that_each_costs_about_the_same() {
    let mut bench = Bench::new(1000);
    bench.scheduler.config.doubling_position = 1000;
    bench.add(FLOOD, 9000, 1);
    while let Some(work) = bench.step().work.pop().filter(|work| !work.samples) {
        let cost = work.positions.len() * (1000 + work.positions.start) / 1000;
        assert!((BUDGET..BUDGET + 9).contains(&cost) || (cost > BUDGET && work.positions.len() == SHORT), "{work:?}");
    }
}

#[test]
fn a_long_quiet_spell_earns_no_credit() {
    let mut bench = Bench::new(10_000);
    bench.add(OTHER, 4, 5000);
    for _ in 0..1000 {
        bench.top_up(FLOOD, 100, 20, 40);
        bench.step();
    }
    bench.add(OTHER, 4000, 1);
    let plan = bench.step();
    let of_flood = plan.work.iter().filter(|work| bench.live.get(&work.id).is_none_or(|(owner, _)| *owner == FLOOD));
    assert!(of_flood.map(|work| work.positions.len()).sum::<usize>() >= SHORT / 2 - 4);
}

#[test]
fn a_prompt_that_needs_the_whole_cache_is_not_starved() {
    let mut bench = Bench::new(64);
    bench.top_up(FLOOD, 20, 20, 40);
    bench.step();
    let large = bench.add(OTHER, 1000, 20);
    for _ in 0..1000 {
        bench.top_up(FLOOD, 20, 20, 40);
        bench.step();
    }
    assert!(!bench.live.contains_key(&large) && bench.generated[0] > 5000);
}

#[test]
fn priority_orders_a_tenants_own_sequences_and_no_others() {
    let mut bench = Bench::new(1000);
    bench.limits[0].max_running = 1;
    let [late, early] = [5, -5].map(|priority| bench.add_prompt(FLOOD, priority, vec![1; 200], 1));
    let other = bench.add_prompt(OTHER, i64::MAX, vec![1; 50], 1);
    let plan = bench.step();
    assert!(samples(&plan, early) && samples(&plan, other) && plan.work.len() == 2);
    assert!(samples(&bench.step(), late));
}

#[test]
fn more_decodes_than_rows_take_turns() {
    let mut bench = Bench::new(10_000);
    let streams: Vec<_> = (0..90).map(|_| bench.add(FLOOD, 2, 100)).collect();
    bench.step();
    bench.add(OTHER, 2, 100);
    let plans: Vec<_> = (0..3).map(|_| bench.step()).collect();
    assert!(streams.iter().all(|&id| plans.iter().any(|plan| samples(plan, id))));
}

#[test]
fn drafts_get_only_what_real_work_leaves_and_count_against_their_tenant() {
    let mut bench = Bench::new(1000);
    bench.scheduler.config.max_draft_tokens = SHORT;
    bench.top_up(FLOOD, 10, 1, 100);
    let light = bench.add(OTHER, 1, 100);
    bench.step();
    // The flood has 10 known rows and the other tenant has 1, so these allowances give each half the step.
    assert_eq!(bench.step().draft_allowances, [6, 15]);
    bench.scheduler.charge_drafts(light, 8);
    assert_eq!(bench.step().draft_allowances, [10, 11]);
    bench.add(FLOOD, 100, 1);
    let plan = bench.step();
    assert!(rows(&plan) == SHORT && plan.draft_allowances == [0, 0] && samples(&plan, light));
}

/// Runs a flood whose rows each take `row_cost` base times beside a light stream. Returns how many base times the light
/// stream's tokens took, on average and at most, and the flood's share of the time.
fn slowdown_beside(
    (row_cost, streams, max_tokens): (f64, usize, usize),
    is_charged: bool,
    schedules_async: bool,
) -> (f64, f64, f64) {
    let mut bench = Bench { schedules_async, ..Bench::new(10_000) };
    let base = Duration::from_millis(10);
    let light = bench.add(OTHER, 1, 5000);
    let mut steps = Vec::new();
    for _ in 0..600 {
        bench.top_up(FLOOD, streams, 2, max_tokens);
        let plan = bench.begin_step();
        assert!(samples(&plan, light));
        let added = (rows(&plan) - 1) as f64 * row_cost;
        let tenants = [(OTHER, Duration::ZERO)].into_iter().chain((added > 0.0).then(|| (FLOOD, base.mul_f64(added))));
        if is_charged {
            bench.scheduler.charge_step(&StepCost { base, tenants: tenants.collect() });
        }
        bench.apply(&plan);
        steps.push(1.0 + added);
    }
    let committed = &steps[300..];
    let whole = steps.iter().sum::<f64>();
    (whole / steps.len() as f64, committed.iter().copied().fold(0.0, f64::max), 1.0 - steps.len() as f64 / whole)
}

#[test]
fn costly_rows_are_paid_for_by_their_own_tenant() {
    assert!(slowdown_beside((1.5, 100, 40), false, false).0 > 30.0);
    let floods = [(0.1, 100, 40), (1.5, 100, 40), (5.0, 1, 40), (1.5, 30, 1)];
    for (schedules_async, flood @ (row_cost, ..)) in
        floods.into_iter().flat_map(|flood| [(false, flood), (true, flood)])
    {
        let (mean, longest, share) = slowdown_beside(flood, true, schedules_async);
        assert!(
            mean < 1.6 && longest <= 1.0 + row_cost.max(0.51) && share > 0.3,
            "{row_cost}, {schedules_async}: {mean} {longest} {share}"
        );
    }
}

#[test]
fn costly_rows_make_short_steps_once_another_tenant_has_come() {
    let mut bench = Bench::new(10_000);
    let base = Duration::from_millis(10);
    let flood_step = |bench: &mut Bench| {
        bench.top_up(FLOOD, 100, 2, 40);
        let plan = bench.scheduler.plan().expect("work is waiting");
        let tenants = [(FLOOD, 4 * base * rows(&plan) as u32)].into();
        bench.scheduler.charge_step(&StepCost { base, tenants });
        bench.apply(&plan);
        rows(&plan)
    };
    assert!((0..3).all(|_| flood_step(&mut bench) > SHORT));
    let light = bench.add(OTHER, 1, 1);
    while bench.live.contains_key(&light) {
        bench.step();
    }
    flood_step(&mut bench);
    assert!((0..3).all(|_| (3..=4).contains(&flood_step(&mut bench))));
}

#[test]
fn a_short_request_displaces_a_full_context_which_still_finishes() {
    for (prompt_tokens, steps_before) in [(1590, 2), (1500, 20)] {
        let mut bench = Bench::new(100);
        let long = bench.add(FLOOD, prompt_tokens, 1600 - prompt_tokens);
        (0..steps_before).for_each(|_| drop(bench.step()));
        let short = bench.add(OTHER, 100, 20);
        assert!((0..20).any(|_| samples(&bench.step(), short)) && bench.live.contains_key(&long));
        while bench.live.contains_key(&long) {
            bench.top_up(OTHER, 2, 100, 20);
            bench.step();
        }
        assert!(bench.scheduler.steps < 2000);
    }
}

#[test]
fn a_held_sequence_gives_up_its_pages_and_shortens_nobodys_steps() {
    let mut bench = Bench::new(1000);
    let held = bench.add(FLOOD, 4, 5);
    bench.step();
    bench.scheduler.hold(held);
    assert_eq!(bench.scheduler.load_of(FLOOD), Load { running: 0, waiting: 1, pages_in_use: 0 });
    assert!(bench.scheduler.plan().is_none());

    bench.add(OTHER, 4, 5);
    bench.add(OTHER, 2 * BUDGET, 1);
    assert_eq!([rows(&bench.step()), rows(&bench.step())], [BUDGET; 2]);
    bench.scheduler.release(held);
    while !bench.live.is_empty() {
        bench.step();
    }
    assert_eq!(bench.generated, [5, 6]);
}

#[test]
fn a_full_context_that_had_to_wait_still_makes_way_for_each_short_request() {
    let mut bench = Bench::new(500);
    let first = bench.add(OTHER, 30, 10);
    bench.step();
    let long = bench.add(FLOOD, 7990, 10);
    while bench.live.contains_key(&first) {
        bench.step();
    }
    let mut waits = Vec::new();
    while bench.live.contains_key(&long) {
        bench.step();
        let short = bench.add(OTHER, 30, 10);
        let mut waited = 0;
        while bench.live.contains_key(&short) {
            waited += rows(&bench.step());
        }
        waits.push(waited);
    }
    assert!(waits.len() > 5 && waits.iter().all(|&rows| rows < 800), "{waits:?}");
}

#[test]
fn a_plan_made_ahead_has_room_for_any_outcome_and_follows_the_one_that_comes() {
    for emitted in 1..=5 {
        let mut bench = Bench::new(100);
        bench.scheduler.config.max_draft_tokens = 4;
        let [goes_on, _ends] = [7, 1].map(|max_tokens| bench.add(FLOOD, 12, max_tokens));
        assert_eq!(bench.scheduler.plan().unwrap().work[0].draft_room, 4);
        let [mut work] = bench.scheduler.plan_ahead().unwrap().work.try_into().unwrap();
        assert_eq!((work.id, work.page_table.pages.len()), (goes_on, 2));
        work.follow(12 + emitted, 7 - emitted);
        assert_eq!((work.positions, work.draft_room), (11 + emitted..12 + emitted, 4.min(6 - emitted)));
    }
}

#[test]
fn a_plan_made_ahead_waits_for_the_common_pages_that_are_under_way() {
    let mut bench = Bench::new(40);
    bench.add_prompt(FLOOD, 0, vec![7; 20], 4);
    let first = bench.begin_step();
    // This sequence's priority makes the scheduler consider it before the sequence that computes its page.
    let second = bench.add_prompt(FLOOD, -1, vec![7; 20], 4);
    bench.ahead = bench.scheduler.plan_ahead();
    bench.apply(&first);
    assert!(!samples(&bench.step(), second));
    assert_eq!(positions(&bench.step()), [16..20, 21..22]);
}

#[test]
fn no_plan_is_made_ahead_of_a_long_step() {
    for (prompt_tokens, schedules_async) in [(SHORT, true), (2 * SHORT, false)] {
        let mut bench = Bench::new(1000);
        bench.top_up(FLOOD, 100, 1, 10);
        bench.add(FLOOD, prompt_tokens, 10);
        bench.scheduler.plan().unwrap();
        assert_eq!(bench.scheduler.plan_ahead().is_some(), schedules_async);
    }
}

#[test]
fn planning_ahead_stops_for_a_tenant_that_needs_anothers_pages() {
    let mut bench = Bench { schedules_async: true, ..Bench::new(40) };
    (0..20).for_each(|_| _ = bench.add(FLOOD, 17, 15));
    (0..4).for_each(|_| drop(bench.step()));
    assert!(bench.ahead.is_some() && bench.scheduler.load().pages_in_use == 40);
    let light = bench.add(OTHER, 4, 4);
    let plans = [(); 3].map(|()| bench.step());
    assert!(plans[2].preempted == 1 && samples(&plans[2], light));
    assert!(bench.ahead.is_some(), "it goes on afterwards");
}

#[test]
fn a_sequence_that_must_end_hands_its_place_on_at_once() {
    let mut bench = Bench { schedules_async: true, ..Bench::new(100) };
    bench.limits[0].max_running = 1;
    bench.add(OTHER, 1, 100);
    let queued = [(); 5].map(|()| bench.add(FLOOD, 4, 1));
    assert!(queued.into_iter().all(|id| samples(&bench.step(), id)));
}

#[test]
fn the_room_for_drafts_keeps_no_request_out() {
    for (prompt_tokens, fits) in [(120, true), (130, false)] {
        let mut bench = Bench { schedules_async: true, ..Bench::new(10) };
        bench.scheduler.config.max_draft_tokens = 32;
        bench.add(FLOOD, 20, 100);
        bench.step();
        let second = bench.add(FLOOD, prompt_tokens, 1);
        let steps = [(); 3].map(|()| (samples(&bench.step(), second), bench.ahead.is_some()));
        assert_eq!([steps[2].0, steps[1].1], [fits, !fits]);
    }
}
