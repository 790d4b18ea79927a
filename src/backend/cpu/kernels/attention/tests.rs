//! Tests attention on every instruction set that this CPU has, against f64.

use super::super::tests::{bits, random};
use super::*;
use crate::tensor::{CacheNeeds, HeadShape, PageFormat};

const HEADS: HeadShape = HeadShape { query_heads: 4, kv_heads: 2, head_dim: 24 };
const PAGES: usize = 23;

fn attention_in_chunks(isa: Isa, dtype: KvDtype, qkv: &[f32], window: usize, chunk: usize) -> Vec<f32> {
    let pool = &mut Pool::new(2).unwrap();
    let scratch = &mut AttentionScratch::default();
    let needs = CacheNeeds { hidden: 5, attention: vec![(HEADS, None); 2], ..CacheNeeds::default() };
    let mut store = PageStore::new(&PageFormat::new(&needs, dtype, 0), PAGES).unwrap();
    // What a page held before must not matter, even if it was NaN.
    let mut everywhere = Batch::default();
    let shuffled = Vec::from_iter((0..PAGES).map(|page| ((page * 7 + 4) % PAGES) as u32));
    everywhere.push([0; PAGES * 16], 0, &shuffled, 0);
    store.write(isa, pool, 1, &everywhere, &vec![f32::NAN; PAGES * 16 * HEADS.qkv_width()]);
    let attention_params = AttentionParams {
        layer: 1,
        attention_mask: AttentionMask::causal(window),
        score_divisor: 24_f32.sqrt(),
        sinks: None,
    };
    let mut outputs = Vec::new();
    for (index, rows) in qkv.chunks(chunk * HEADS.qkv_width()).enumerate() {
        let mut batch = Batch::default();
        let count = rows.len() / HEADS.qkv_width();
        batch.push(vec![0; count], index * chunk, &shuffled, 0);
        store.write(isa, pool, 1, &batch, rows);
        let mut output = vec![0.0; count * HEADS.query_width()];
        attend(isa, pool, scratch, &store, attention_params, &batch, rows, &mut output);
        outputs.extend(output);
    }
    outputs
}

fn attention_in_f64(qkv: &[f32], window: usize) -> Vec<f64> {
    let head = |row: usize, head: usize| qkv[row * HEADS.qkv_width() + head * 24..][..24].iter().map(|&x| f64::from(x));
    let mut outputs = Vec::new();
    for (row, query) in (0..qkv.len() / HEADS.qkv_width()).flat_map(|row| (0..4).map(move |query| (row, query))) {
        let seen = (row + 1).saturating_sub(window)..row + 1;
        let score = |other| head(row, query).zip(head(other, 4 + query / 2)).map(|(q, k)| q * k).sum::<f64>();
        let weights: Vec<f64> = seen.clone().map(|other| (score(other) / 24_f64.sqrt()).exp()).collect();
        for dimension in 0..24 {
            let values = seen.clone().map(|other| head(other, 6 + query / 2).nth(dimension).unwrap());
            outputs.push(values.zip(&weights).map(|(v, w)| v * w).sum::<f64>() / weights.iter().sum::<f64>());
        }
    }
    outputs
}

#[test]
fn attention_matches_f64_and_has_the_same_bits_in_any_chunks() {
    let qkv = random(6, 83 * HEADS.qkv_width(), 1.5);
    let is_cached = |index: usize| index % HEADS.qkv_width() >= HEADS.query_width();
    let rounded =
        qkv.iter().enumerate().map(|(index, &x)| if is_cached(index) { half::f16::from_f32(x).into() } else { x });
    let rounded: Vec<f32> = rounded.collect();
    for (dtype, seen, other) in [(KvDtype::F32, &qkv, &rounded), (KvDtype::F16, &rounded, &qkv)] {
        for window in [usize::MAX, 21, 2] {
            let first = attention_in_chunks(Isa::best(), dtype, &qkv, window, 1);
            let distance = |qkv| {
                let pairs = first.iter().zip(attention_in_f64(qkv, window));
                pairs.map(|(got, wanted)| (f64::from(*got) - wanted).abs()).max_by(f64::total_cmp).unwrap()
            };
            assert!(distance(seen) < 2e-6 && distance(other) > 1e-4, "{dtype:?}, window {window}");
            for (isa, chunk) in Isa::available().flat_map(|isa| [1, 2, 7, 83].map(|chunk| (isa, chunk))) {
                let chunked = attention_in_chunks(isa, dtype, &qkv, window, chunk);
                assert_eq!(bits(&chunked), bits(&first), "{isa:?}, {dtype:?}, chunks of {chunk}");
            }
        }
    }
}

#[test]
fn a_value_beyond_f16_saturates() {
    let mut qkv = vec![0.0; HEADS.qkv_width()];
    qkv[HEADS.qkv_width() - 1] = -1e6;
    assert_eq!(attention_in_chunks(Isa::best(), KvDtype::F16, &qkv, 9, 1).last(), Some(&-65504.0));
}

#[test]
fn a_nan_in_a_later_row_of_the_tile_leaves_earlier_rows_alone() {
    let clean = random(7, 3 * HEADS.qkv_width(), 1.0);
    let mut poisoned = clean.clone();
    poisoned[2 * HEADS.qkv_width()..].fill(f32::NAN);
    for dtype in [KvDtype::F32, KvDtype::I16] {
        let [clean, poisoned] =
            [&clean, &poisoned].map(|qkv| attention_in_chunks(Isa::best(), dtype, qkv, usize::MAX, 3));
        assert_eq!(clean[..2 * HEADS.query_width()], poisoned[..2 * HEADS.query_width()]);
    }
}

#[test]
fn a_nan_that_a_row_sees_reaches_its_output() {
    for (dtype, head) in [KvDtype::F32, KvDtype::I16].into_iter().flat_map(|dtype| [0, 4, 6].map(|head| (dtype, head)))
    {
        let mut qkv = random(7, 140 * HEADS.qkv_width(), 1.0);
        qkv[if head == 0 { 139 * HEADS.qkv_width() } else { head * 24 }] = f32::NAN;
        let outputs = attention_in_chunks(Isa::best(), dtype, &qkv, usize::MAX, 70);
        assert!(outputs[139 * HEADS.query_width()].is_nan(), "{dtype:?}, head {head}");
    }
}

#[test]
fn integers_stay_near_f64_over_several_blocks_and_have_the_same_bits_in_any_chunks() {
    const ROWS: usize = 300;
    let flat = random(6, ROWS * HEADS.qkv_width(), 1.5);
    let peaked = random(6, ROWS * HEADS.qkv_width(), 4.0);
    // Equal scores and values make the largest sums.
    let equal = vec![-1.5; flat.len()];
    let zeros = vec![0.0; flat.len()];
    for (qkv, tolerance) in [(flat, 4e-4), (peaked, 4e-3), (equal, 4e-3), (zeros, 0.0)] {
        for window in [usize::MAX, 150, 2] {
            let first = attention_in_chunks(Isa::best(), KvDtype::I16, &qkv, window, 1);
            let distance = |window| {
                let pairs = first.iter().zip(attention_in_f64(&qkv, window));
                pairs.map(|(got, wanted)| (f64::from(*got) - wanted).abs()).max_by(f64::total_cmp).unwrap()
            };
            assert!(distance(window) <= tolerance, "window {window}: {}", distance(window));
            // The tolerance is tight enough to notice a window that is too short.
            assert!(qkv[0] == qkv[1] || distance(window.min(200) - 1) > 10.0 * tolerance, "window {window}");
            for (isa, chunk) in Isa::available().flat_map(|isa| [2, 7, ROWS].map(|chunk| (isa, chunk))) {
                let chunked = attention_in_chunks(isa, KvDtype::I16, &qkv, window, chunk);
                assert_eq!(bits(&chunked), bits(&first), "{isa:?}, window {window}, chunks of {chunk}");
            }
        }
    }
}

/// Each sequence is its pages, with the lengths of its context and of its new rows. They share prefixes at two levels,
/// which end inside blocks, and they are not in the order of their pages.
fn family_of_sequences() -> Vec<(Vec<u32>, usize, usize)> {
    let mut next_page = 30..;
    let mut sequence = |shared: &[std::ops::Range<u32>], own_positions: usize, rows: usize| {
        let mut pages = Vec::from_iter(shared.iter().cloned().flatten());
        let length = 16 * pages.len() + own_positions;
        pages.extend(next_page.by_ref().take(own_positions.div_ceil(16)));
        (pages, length - rows, rows)
    };
    let [root, left, right] = [0..10, 10..19, 19..30];
    let mut sequences = Vec::new();
    for index in 0..9 {
        let branch = if index % 3 == 0 { left.clone() } else { right.clone() };
        sequences.push(sequence(&[root.clone(), branch], 4 + 17 * index, 1 + index % 4));
    }
    sequences.extend([sequence(&[], 150, 1), sequence(&[root], 40, 40)]);
    sequences
}

#[test]
fn sequences_that_share_pages_have_the_bits_that_they_have_alone() {
    let sequences = family_of_sequences();
    let all_pages = Vec::from_iter(0..=*sequences.iter().flat_map(|(pages, ..)| pages).max().unwrap());
    let pool = &mut Pool::new(1).unwrap();
    let scratch = &mut AttentionScratch::default();
    let needs = CacheNeeds { hidden: 5, attention: vec![(HEADS, None)], ..CacheNeeds::default() };
    let qkv = random(8, 16 * all_pages.len() * HEADS.qkv_width(), 1.5);
    let sinks = [0.5, -1.0, 2.0, 0.0];
    for dtype in [KvDtype::F32, KvDtype::F16, KvDtype::I16] {
        let mut store = PageStore::new(&PageFormat::new(&needs, dtype, 0), all_pages.len()).unwrap();
        let mut everywhere = Batch::default();
        everywhere.push(vec![0; 16 * all_pages.len()], 0, &all_pages, 0);
        store.write(Isa::best(), pool, 0, &everywhere, &qkv);
        for (isa, window) in Isa::available().flat_map(|isa| [usize::MAX, 200].map(|window| (isa, window))) {
            let attention_mask = AttentionMask::causal(window);
            let params = AttentionParams { layer: 0, attention_mask, score_divisor: 4.0, sinks: Some(&sinks) };
            let mut attend_to = |sequences: &[(Vec<u32>, usize, usize)], first_row: usize| {
                let mut batch = Batch::default();
                sequences.iter().for_each(|(pages, context, rows)| _ = batch.push(vec![0; *rows], *context, pages, 0));
                let rows = &qkv[first_row * HEADS.qkv_width()..][..batch.tokens().len() * HEADS.qkv_width()];
                let mut output = vec![0.0; batch.tokens().len() * HEADS.query_width()];
                attend(isa, pool, scratch, &store, params, &batch, rows, &mut output);
                (output, scratch.tasks.queries.len())
            };
            let (together, tasks) = attend_to(&sequences, 0);
            assert!(tasks < sequences.len(), "{tasks} tasks show that no pages were read together");
            let mut alone = Vec::new();
            for sequence in sequences.chunks(1) {
                alone.extend(attend_to(sequence, alone.len() / HEADS.query_width()).0);
            }
            assert_eq!(bits(&together), bits(&alone), "{isa:?}, {dtype:?}, window {window}");
        }
    }
}
