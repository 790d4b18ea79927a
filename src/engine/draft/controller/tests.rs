//! Tests the controller on simulated machines. Their costs differ in shape from the curve that it fits: they have a
//! hard knee, steps at whole tiles, noise and a drifting speed.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

#[derive(Clone, Copy)]
struct Machine {
    knee_rows: f64,
    /// The time of a draft model's pass, as a share of the target's.
    draft_share: f64,
}

const CPU: Machine = Machine { knee_rows: 6.0, draft_share: 0.06 };
const GPU: Machine = Machine { knee_rows: 150.0, draft_share: 0.1 };

impl Machine {
    fn seconds(self, rows: usize) -> f64 {
        let tiles = rows as f64 / self.knee_rows;
        0.1 * (1.0 + 0.2 * tiles).max(0.2 + 0.8 * tiles + 0.15 * tiles.ceil())
    }
}

const LOOKUP: usize = 0;
const MODEL: usize = 1;
const RIGHT: u32 = 1;

struct World {
    machine: Machine,
    controller: Controller,
    random: ChaCha8Rng,
    /// The chance that each drafter's token is right, or `None` if the simulation lacks that drafter.
    rates: [Option<f64>; 2],
    /// The number of tokens that the draft model proposes in one pass.
    block: usize,
    allowances: Vec<usize>,
    backlogs: Vec<usize>,
    speed: f64,
    /// The time of a lookup, as a share of the target's pass.
    search_share: f64,
}

#[derive(Debug, Default)]
struct Outcome {
    speedup: f64,
    /// Draft rows are counted by drafter in `rows`, and by allowance in `by_allowance`.
    rows: [usize; 2],
    by_allowance: [usize; 2],
    longest: usize,
    longest_pass: usize,
    passes: usize,
}

impl World {
    fn new(machine: Machine, streams: usize, rates: [Option<f64>; 2]) -> Self {
        Self::sized(DraftSizing::Adaptive, machine, streams, rates)
    }

    fn sized(sizing: DraftSizing, machine: Machine, streams: usize, rates: [Option<f64>; 2]) -> Self {
        let controller = Controller::new(sizing, 2, false);
        let random = ChaCha8Rng::seed_from_u64(3);
        let allowances = vec![1024];
        let backlogs = vec![40; streams];
        Self { machine, controller, random, rates, block: 1, allowances, backlogs, speed: 1.0, search_share: 0.0 }
    }

    fn run(&mut self, steps: usize) -> Outcome {
        let mut outcome = Outcome::default();
        let mut tokens = 0;
        let mut seconds = 0.0;
        let streams = self.backlogs.len();
        for step in 0..steps {
            self.speed = (self.speed * self.random.random_range(0.98..1.02)).clamp(0.7, 1.4);
            if step % 100 == 0 {
                // Now and then a step runs another request's prompt.
                self.controller.record_step(200, self.machine.seconds(200) * self.speed);
            }
            if step % 300 == 299 {
                // New requests take the places of the old.
                self.backlogs.fill(40);
                (0..streams).for_each(|index| self.controller.forget(SequenceId(index as u64)));
            }
            let (emitted, took) = self.step(&mut outcome);
            tokens += emitted;
            seconds += took;
        }
        Outcome { speedup: tokens as f64 / seconds / (streams as f64 / self.machine.seconds(streams)), ..outcome }
    }

    fn step(&mut self, outcome: &mut Outcome) -> (usize, f64) {
        let Self { machine, controller, random, rates, block, allowances, backlogs, speed, search_share } = self;
        let streams = backlogs.len();
        let room = controller.sizing.max_tokens();
        let sequence = |(index, &backlog): (usize, &usize)| DraftableSequence {
            id: SequenceId(index as u64),
            allowance: index % allowances.len(),
            room,
            generated: 50,
            remaining: 1000,
            backlogs: vec![rates[LOOKUP].map(|_| 0), rates[MODEL].map(|_| backlog)],
        };
        let sequences: Vec<_> = backlogs.iter().enumerate().map(sequence).collect();
        let mut drafts = vec![vec![Draft::default(); streams]; 2];
        let mut seconds = 0.0;
        let run = |drafter: usize, pass_work: &[PassWork], drafts: &mut [Draft]| {
            for &PassWork { index, rows } in pass_work {
                let lags = drafter == MODEL && drafts[index].tokens.is_empty() && rows < backlogs[index];
                backlogs[index] = backlogs[index].saturating_sub(rows);
                let count = if drafter == LOOKUP { room } else { usize::from(!lags) * *block };
                // The confidences are constant, so the controller has to learn the acceptance rates from the outcomes.
                (0..count).for_each(|_| drafts[index].push(random.random_bool(rates[drafter].unwrap()).into(), 0.6));
                drafts[index].is_closed = count != 1;
            }
            let rows = pass_work.iter().map(|work| work.rows).sum();
            let took = if rows == 0 {
                *search_share * machine.seconds(streams)
            } else {
                machine.draft_share * machine.seconds(rows)
            };
            seconds += took;
            outcome.longest_pass = outcome.longest_pass.max(rows);
            outcome.passes += 1;
            TimedPass { rows, seconds: took * *speed * random.random_range(0.85..1.15) }
        };
        let step = DraftingStep { known_rows: streams, allowances, sequences: &sequences };
        let choices = if controller.could_pay(streams) {
            controller.choose(&step, &mut drafts, run)
        } else {
            vec![DraftChoice { drafter: 0, length: 0 }; streams]
        };

        let mut tokens = 0;
        let mut used = [0; 2];
        for (index, &DraftChoice { drafter, length }) in choices.iter().enumerate() {
            let accepted = drafts[drafter][index].tokens[..length].iter().take_while(|&&token| token == RIGHT).count();
            for (drafter, drafts) in drafts.iter().enumerate() {
                controller.record_outcome(sequences[index].id, drafter, &drafts[index], &vec![RIGHT; accepted + 1]);
            }
            backlogs[index] += if drafter == MODEL && length > 0 { 1 } else { accepted + 1 };
            tokens = tokens + accepted + 1;
            outcome.longest = outcome.longest.max(length);
            outcome.rows[drafter] += length;
            outcome.by_allowance[sequences[index].allowance] += length;
            used[sequences[index].allowance] += length;
        }
        assert!(used.iter().zip(&*allowances).all(|(used, allowed)| used <= allowed));
        let rows = streams + used.iter().sum::<usize>();
        controller.record_step(rows, machine.seconds(rows) * *speed * random.random_range(0.85..1.15));
        (tokens, seconds + machine.seconds(rows))
    }
}

/// Returns the speed-up of the best fixed draft length, in closed form.
fn best_fixed(machine: Machine, streams: usize, rate: f64, draft_share: f64) -> f64 {
    let speedup = |length: usize| {
        let tokens: f64 = (0..=length).map(|accepted| rate.powi(accepted as i32)).sum();
        let drafting = length as f64 * draft_share * machine.seconds(streams);
        tokens * machine.seconds(streams) / (machine.seconds(streams * (length + 1)) + drafting)
    };
    (0..=MAX_ADAPTIVE_TOKENS).map(speedup).fold(0.0, f64::max)
}

#[test]
fn it_comes_close_to_the_best_fixed_length_and_never_loses_much() {
    let slow_drafter = Machine { draft_share: 0.4, ..CPU };
    for machine in [CPU, slow_drafter, GPU] {
        for streams in [1, 2, 4, 16, 64] {
            for (rate, drafter) in [0.02, 0.4, 0.75, 0.95].into_iter().flat_map(|rate| [(rate, LOOKUP), (rate, MODEL)])
            {
                let mut rates = [None; 2];
                rates[drafter] = Some(rate);
                let speedup = World::new(machine, streams, rates).run(2000 / streams.min(10)).speedup;
                let best = best_fixed(machine, streams, rate, machine.draft_share * drafter as f64);
                let case = (machine.knee_rows, machine.draft_share, streams, rate, drafter);
                assert!(speedup >= (0.9 * best).max(0.98), "{case:?}: {speedup} for {best}");
            }
        }
    }
}

#[test]
fn a_fixed_length_loses_where_the_controller_does_not() {
    let fixed = World::sized(DraftSizing::Fixed(4), CPU, 16, [None, Some(0.4)]).run(200);
    assert!(fixed.speedup < 0.5 && fixed.longest == 4, "{fixed:?}");
    assert_eq!(World::new(CPU, 16, [None, Some(0.4)]).run(200).rows, [0, 0]);
}

#[test]
fn with_a_fixed_length_no_choice_depends_on_the_machines_times() {
    for (streams, rates) in [(1, [0.9, 0.6]), (8, [0.9, 0.6]), (2, [0.3, 0.8])] {
        let [first, second] = [CPU, Machine { draft_share: 0.01, ..GPU }].map(|machine| {
            let world = World::sized(DraftSizing::Fixed(4), machine, streams, rates.map(Some));
            let outcome = World { backlogs: vec![500; streams], ..world }.run(600);
            (outcome.rows, outcome.longest_pass, outcome.passes)
        });
        assert_eq!(first, second, "{streams} streams");
    }
}

#[test]
fn a_new_draft_model_is_tried_at_once_for_one_stream_and_not_while_rows_are_costly() {
    for (has_experts, prompt_seconds) in [(false, 1e-6), (false, 10.0), (true, 1e-6), (true, 10.0)] {
        let tried_rows = |streams| {
            let mut world = World::new(CPU, streams, [None, Some(0.02)]);
            world.controller = Controller::new(DraftSizing::Adaptive, 2, has_experts);
            world.controller.record_step(2, prompt_seconds);
            let mut outcome = Outcome::default();
            world.step(&mut outcome);
            outcome.longest_pass
        };
        assert!(tried_rows(1) > 0 && tried_rows(16) == 0, "{has_experts} {prompt_seconds}");
    }
}

#[test]
fn it_follows_the_better_drafter_as_the_text_changes() {
    let mut world = World::new(Machine { draft_share: 0.2, ..CPU }, 1, [None; 2]);
    for (rates, better) in [([0.1, 0.8], MODEL), ([0.97, 0.8], LOOKUP), ([0.1, 0.05], LOOKUP), ([0.1, 0.8], MODEL)] {
        world.rates = rates.map(Some);
        world.run(if better == MODEL { 1000 } else { 200 });
        let outcome = world.run(200);
        assert!(outcome.rows[better] >= 5 * outcome.rows[1 - better], "{rates:?}: {outcome:?}");
    }
}

#[test]
fn drafts_grow_long_while_they_are_kept_and_rows_are_cheap() {
    assert!(World::new(GPU, 1, [Some(0.99), None]).run(100).longest >= 24);
    assert!(World::new(GPU, 1, [Some(0.3), None]).run(100).longest < 8);
}

#[test]
fn a_drafter_that_proposes_a_block_in_one_costly_pass_is_used() {
    let machine = Machine { draft_share: 1.0, ..CPU };
    assert!(World::new(machine, 1, [None, Some(0.9)]).run(500).speedup < 1.02);
    assert!(World { block: 5, ..World::new(machine, 1, [None, Some(0.9)]) }.run(500).speedup > 1.8);
}

#[test]
fn a_tenant_gets_no_more_than_its_allowance_however_good_its_drafts() {
    let outcome = World { allowances: vec![1, 20], ..World::new(GPU, 2, [Some(0.95), None]) }.run(100);
    assert!(outcome.by_allowance[0] == 100 && outcome.by_allowance[1] > 1500, "{outcome:?}");
}

#[test]
fn a_long_backlog_is_spread_over_steps() {
    let mut world = World { backlogs: vec![1000], ..World::new(CPU, 1, [None, Some(0.8)]) };
    let outcome = world.run(100);
    assert!(CPU.draft_share * CPU.seconds(outcome.longest_pass) < 2.0 * CPU.seconds(1), "{outcome:?}");
    assert!(world.backlogs[0] < 10 && outcome.speedup > 1.5, "{outcome:?}");
}

#[test]
fn a_costly_search_goes_on_only_while_it_pays() {
    let speedup = |rate| World { search_share: 0.5, ..World::new(GPU, 4, [Some(rate), None]) }.run(2000).speedup;
    // Searching in every step would leave two thirds of the speed.
    assert!(speedup(0.02) > 0.95 && speedup(0.9) > 3.0, "{} and {}", speedup(0.02), speedup(0.9));
}
