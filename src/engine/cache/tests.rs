//! Runs sequences through the cache alone, and looks at their hits.

use std::sync::Arc;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::engine::ids::{SequenceId, TenantId};
use crate::tensor::{PAGE_TOKENS, PageGroups};

const STEP_ROWS: usize = 256;

fn run(cache: &mut Cache, tokens: &[u32], kept: usize) -> (usize, usize) {
    run_with_reply(cache, tokens, &[], kept)
}

/// Runs a sequence over the first `kept` of `tokens` and then over `reply`, and removes it. Returns the length of its
/// cache hit, and the peak number of pages that it held.
fn run_with_reply(cache: &mut Cache, tokens: &[u32], reply: &[u32], kept: usize) -> (usize, usize) {
    let id = SequenceId(0);
    let mut most_pages = 0;
    cache.add(id, TenantId(0), CacheScope::new(""), tokens.to_vec().into(), Arc::default());
    let resumable = cache.resumable(id, tokens);
    cache.resume(id, &resumable);
    for start in (resumable.tokens..kept).step_by(STEP_ROWS) {
        let end = kept.min(start + STEP_ROWS);
        assert!(cache.reserve(id, start..tokens.len()));
        most_pages = most_pages.max(cache.pool().held_by(TenantId(0)));
        cache.begin_step(id, &BegunStep { committed: start, positions: start..end, known: tokens.len() });
        cache.keep(id, tokens, &EndedStep { committed: end, computed: end, reach: tokens.len() });
    }
    let whole = [tokens, reply].concat();
    for known in tokens.len() + 1..whole.len() {
        assert!(cache.reserve(id, known - 1..known));
        cache.begin_step(id, &BegunStep { committed: known - 1, positions: known - 1..known, known });
        cache.keep(id, &whole[..=known], &EndedStep { committed: known, computed: known, reach: known });
    }
    cache.remove(id);
    assert_eq!(cache.pool().in_use(), 0);
    (resumable.tokens, most_pages)
}

#[test]
fn only_pages_that_were_kept_whole_can_be_resumed() {
    let cache = &mut Cache::new(20, PageGroups::default(), true);
    let tokens = Vec::from_iter(0..100);
    assert_eq!(run(cache, &tokens, 47).0, 0);
    assert_eq!(run(cache, &tokens, 99).0, 32);
    assert_eq!(run(cache, &tokens, 99).0, 96);
    assert_eq!(run(cache, &tokens[..96], 95).0, 80, "the last token's row is needed");
}

/// With async scheduling, the sequence may end before its next step runs.
#[test]
fn a_snapshot_among_kept_drafts_is_offered_only_after_the_step_that_writes_it() {
    let shape = PageGroups { state_pages: 3, log_pages: 1, ..PageGroups::default() };
    let cache = &mut Cache::new(400, shape, true);
    let tokens = Vec::from_iter(0..260);
    let [writer, reader] = [0, 1].map(SequenceId);
    for id in [writer, reader] {
        cache.add(id, TenantId(0), CacheScope::new(""), vec![0].into(), Arc::default());
    }
    let resumable = cache.resumable(writer, &tokens[..250]);
    cache.resume(writer, &resumable);
    assert!(cache.reserve(writer, 0..263));
    cache.begin_step(writer, &BegunStep { committed: 0, positions: 0..250, known: 250 });
    let ahead = cache.begin_step(writer, &BegunStep { committed: 250, positions: 262..263, known: 263 });
    assert!(ahead.state.snapshots.iter().map(|(position, _)| position).eq(&[256]));
    for (committed, computed, resumed) in [(250, 258, 240), (259, 259, 256)] {
        cache.keep(writer, &tokens[..=computed], &EndedStep { committed, computed, reach: 260 });
        assert_eq!(cache.resumable(reader, &tokens).tokens, resumed);
    }
}

#[test]
fn a_window_holds_only_itself_and_a_step() {
    let shape = PageGroups { windows: vec![33; 5], ..PageGroups::default() };
    let cache = &mut Cache::new(shape.pages_for(3200), shape, true);
    let tokens = Vec::from_iter(0..3200);
    assert_eq!(run(cache, &tokens, 3199), (0, 200 + 5 * (2 + 16)));
    assert_eq!(run(cache, &tokens, 3199).0, 3184);
    assert_eq!(run(cache, &tokens[..1600], 1599).0, 0, "the windows there were evicted");
}

#[test]
fn a_state_resumes_at_an_interval_near_a_prompts_end_or_at_a_branch() {
    let shape = PageGroups { state_pages: 3, log_pages: 1, ..PageGroups::default() };
    let cache = &mut Cache::new(400, shape, true);
    let tokens = Vec::from_iter(0..1000);
    let mut resumed = |shared: usize, ending: u32| {
        run(
            cache,
            &[&tokens[..shared], &[ending; 50][..1000_usize.saturating_sub(shared).min(50)]].concat(),
            1000.min(shared + 50) - 1,
        )
        .0
    };
    assert_eq!([resumed(1000, 0), resumed(1000, 0), resumed(980, 1)], [0, 992, 976]);
    assert_eq!([resumed(700, 2), resumed(700, 3)], [512, 688]);
}

/// Returns the shapes of Qwen3.5-0.8B with an f32 and with a 16-bit KV cache, of a model like Gemma 3, and of one with
/// both kinds of layer. Each comes with the pages that a conversation needs beside its main table.
fn shapes() -> [(PageGroups, usize); 4] {
    let recurrent = PageGroups { state_pages: 46, log_pages: 15, ..PageGroups::default() };
    let with_small_pages = PageGroups { state_pages: 81, log_pages: 29, ..PageGroups::default() };
    let windowed = PageGroups { windows: vec![512; 5], ..PageGroups::default() };
    let both = PageGroups { windows: vec![128], state_pages: 9, ..PageGroups::default() };
    [(recurrent, 46), (with_small_pages, 81), (windowed, 5 * 38), (both, 9 + 14)]
}

struct Conversations {
    cache: Cache,
    /// Each conversation's text so far, and the length of its last prompt.
    texts: Vec<(Vec<u32>, usize)>,
    random: ChaCha8Rng,
}

impl Conversations {
    const TURN_TOKENS: usize = 100;

    fn new(shape: &PageGroups, pages: usize, count: usize, length: usize) -> Self {
        let texts = (0..count).map(|index| (vec![index as u32; length - index % 19], 0)).collect();
        Self { cache: Cache::new(pages, shape.clone(), true), texts, random: ChaCha8Rng::seed_from_u64(0) }
    }

    /// Runs a turn. Returns true if it computed at most two pages of the last turn's prompt again.
    fn turn(&mut self, index: usize) -> bool {
        let (text, last_prompt) = &mut self.texts[index];
        let mut words = |count| Vec::from_iter((0..count).map(|_| self.random.random::<u32>()));
        text.extend(words(Self::TURN_TOKENS / 2));
        // As in Qwen3.5's template, the prompt may end with an empty thought that later turns leave out.
        let prompt = [&text[..], &words(4 * (index % 2))].concat();
        let reply = words(Self::TURN_TOKENS / 2);
        let (hit, _) = run_with_reply(&mut self.cache, &prompt, &reply, prompt.len());
        text.extend(reply);
        hit + 2 * PAGE_TOKENS >= std::mem::replace(last_prompt, prompt.len())
    }

    /// Gives each conversation a turn, and returns the share of them that were hits.
    fn round(&mut self) -> f64 {
        (0..self.texts.len()).filter(|&index| self.turn(index)).count() as f64 / self.texts.len() as f64
    }
}

#[test]
fn three_conversations_that_nearly_fill_the_cache_keep_their_hits() {
    let mut conversations = Conversations::new(&shapes()[0].0, 16_384 / PAGE_TOKENS, 3, 3750);
    assert_eq!([(); 4].map(|()| conversations.round()), [1.0; 4]);
}

#[test]
fn conversations_that_fit_keep_their_hits_in_any_order() {
    const ROUNDS: usize = 4;
    for (shape, own_pages) in shapes() {
        for (count, length) in [(2, 9000), (5, 700), (12, 2500), (40, 300)] {
            // A reply that the next turn doesn't begin with stays cached too.
            let tokens = length + ROUNDS * (Conversations::TURN_TOKENS * 3 / 2 + 2 * PAGE_TOKENS);
            let running = shape.pages_for(usize::MAX / 2) - (usize::MAX / 2).div_ceil(PAGE_TOKENS);
            let pages = count * (tokens / PAGE_TOKENS + own_pages) + running;
            let mut conversations = Conversations::new(&shape, pages, count, length);
            let mut order = Vec::from_iter((0..ROUNDS * count).map(|turn| turn % count));
            rand::seq::SliceRandom::shuffle(&mut order[..], &mut conversations.random);
            let misses = order.into_iter().filter(|&index| !conversations.turn(index)).count();
            assert_eq!(misses, 0, "{shape:?}, {count} of {length}");
        }
    }
}

#[test]
fn a_cache_that_is_too_small_loses_hits_gradually() {
    for (shape, own_pages) in shapes() {
        for (count, length) in [(12, 6000), (40, 2500)] {
            for share in [0.9, 0.7, 0.5, 0.3] {
                let pages = share * (count * ((length + 600) / PAGE_TOKENS + own_pages)) as f64;
                let mut conversations = Conversations::new(&shape, pages as usize, count, length);
                let rounds = [(); 5].map(|()| conversations.round());
                let hits = rounds[1..].iter().sum::<f64>() / 4.0;
                // The sequence that runs takes the room of one conversation, and spare pages take some too.
                assert!(
                    hits >= 0.85 * share - 1.5 / count as f64,
                    "{shape:?}, {count} of {length} in {share}: {rounds:?}"
                );
            }
        }
    }
}

#[test]
fn of_a_few_conversations_all_that_fit_beside_a_running_one_keep_their_hits() {
    const ROUNDS: usize = 4;
    for (shape, own_pages) in shapes() {
        for (count, length) in [(3, 3750), (4, 2000), (6, 5000)] {
            let tokens = length + ROUNDS * (Conversations::TURN_TOKENS + 2 * PAGE_TOKENS);
            let running = shape.pages_for(tokens) - shape.state_pages - shape.log_pages;
            for fitting in 1..count {
                let needed = fitting * (tokens / PAGE_TOKENS + own_pages) + running;
                // With windows, a sixteenth of even a small cache is kept for spare pages.
                let pages = if shape.windows.is_empty() { needed } else { needed * 16 / 15 };
                let mut conversations = Conversations::new(&shape, pages, count, length);
                let rounds = [(); ROUNDS].map(|()| conversations.round());
                let wanted = fitting as f64 / count as f64;
                let case = format!("{shape:?}, {fitting} of {count}");
                assert!(rounds[1..].iter().all(|&hits| hits >= wanted), "{case}: {rounds:?}");
                // One that was left out gets its place back once it takes its turns sooner than the others.
                if let Some(left_out) = (0..count).find(|&index| !conversations.turn(index)) {
                    conversations.turn(left_out);
                    assert!(conversations.turn(left_out), "{case}");
                }
            }
        }
    }
}

#[test]
fn rollouts_share_a_prompt_that_returns_after_it_was_evicted() {
    let mut conversations = Conversations::new(&shapes()[1].0, 1024, 6, 3750);
    let prompts = Vec::from_iter(conversations.texts.iter().map(|(text, _)| text.clone()));
    let cache = &mut conversations.cache;
    prompts.iter().for_each(|prompt| _ = run(cache, prompt, prompt.len()));
    let prompt = &prompts[0];
    let [first, second] = [SequenceId(1), SequenceId(2)];
    for id in [first, second] {
        cache.add(id, TenantId(0), CacheScope::new(""), prompt.clone().into(), Arc::default());
    }
    let resumable = cache.resumable(first, prompt);
    assert_eq!(resumable.tokens, 0);
    cache.resume(first, &resumable);
    for start in (0..prompt.len()).step_by(STEP_ROWS) {
        let end = prompt.len().min(start + STEP_ROWS);
        cache.begin_plan();
        assert!(cache.reserve(first, start..prompt.len()));
        cache.expect(first);
        assert!(cache.resumable(second, prompt).grows_this_step);
        cache.begin_step(first, &BegunStep { committed: start, positions: start..end, known: prompt.len() });
        cache.keep(first, prompt, &EndedStep { committed: end, computed: end, reach: prompt.len() });
    }
    assert!(cache.resumable(second, prompt).tokens + 2 * PAGE_TOKENS >= prompt.len());
}

#[test]
fn a_cache_full_of_old_prompts_admits_new_conversations_and_questions_on_a_document() {
    for (shape, _) in shapes() {
        let mut conversations = Conversations::new(&shape, 6000, 64, 3000);
        conversations.round();
        let cache = &mut conversations.cache;
        let question = |token: u32| [vec![99; 2000], vec![token; 100]].concat();
        assert_eq!(run(cache, &question(0), 2100).0, 0);
        assert!(run(cache, &question(1), 2100).0 >= 2000 - STEP_ROWS, "{shape:?}");
        // These were evicted long ago, so they lose one more turn before they count as active again.
        conversations.texts.truncate(4);
        assert_eq!([(); 4].map(|()| conversations.round())[2..], [1.0; 2], "{shape:?}");
    }
}
