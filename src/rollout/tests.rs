//! Tests the decoder against the encoder, and on damaged payloads.

use base64::prelude::{BASE64_STANDARD, Engine};
use proptest::prelude::*;
use serde_json::json;

use super::encode::{Layout, MaskForm};
use super::*;
use crate::sampling::{Alternative, Softmax, Support, TokenLogprobs};

/// A whole distribution, best token first, and the index of its sampled token.
#[derive(Clone, Debug)]
struct Position {
    ranked: Vec<Candidate>,
    sampled: usize,
}

/// Weights are small integers, so that ties are common.
fn positions() -> impl Strategy<Value = Vec<Position>> {
    let position = (prop::collection::btree_map(0..200_u32, 1..6_u32, 1..25), any::<prop::sample::Index>());
    let position = position.prop_map(|(weights, sampled)| {
        let total = f64::from(weights.values().sum::<u32>());
        let candidate = |(id, weight)| Candidate { id, logprob: (f64::from(weight) / total).ln() as f32 };
        let mut ranked: Vec<_> = weights.into_iter().map(candidate).collect();
        ranked.sort_by(|a, b| b.logprob.total_cmp(&a.logprob));
        Position { sampled: sampled.index(ranked.len()), ranked }
    });
    prop::collection::vec(position, 1..5)
}

fn masks() -> impl Strategy<Value = Option<MaskForm>> {
    prop::sample::select(vec![None, Some(MaskForm::Lists), Some(MaskForm::Packed)])
}

/// Encodes a choice and parses it back from text, as a client would get it.
fn encoded(positions: &[Position], layout: Layout) -> Value {
    let record = |position: &Position| {
        let all =
            position.ranked.iter().zip(1..).map(|(&Candidate { id, logprob }, rank)| Alternative { id, logprob, rank });
        let mut top: Vec<_> = all.collect();
        let chosen = top[position.sampled];
        // Under this softmax, each logit is its own logprob.
        let logits = top.iter().map(|token| (token.id, token.logprob)).collect();
        let support = Support::new(logits, Softmax::new(0.0, 1.0, 1.0), layout.lists_support_logprobs());
        top.truncate(layout.top.filter(|_| layout.mask.is_none()).unwrap_or(0));
        TokenLogprobs { chosen, top, named: Vec::new(), support: layout.mask.map(|_| Box::new(support)), entropy: None }
    };
    let records: Vec<_> = positions.iter().map(record).collect();
    let mut choice: Value =
        serde_json::from_str(&serde_json::to_string(&layout.encode(records.clone())).unwrap()).unwrap();
    choice["token_ids"] = records.iter().map(|record| record.chosen.id).collect();
    choice
}

fn edit_words(container: &mut Value, edit: impl FnOnce(&mut Vec<[u8; 4]>)) {
    let mut words = BASE64_STANDARD.decode(container["data"].as_str().unwrap()).unwrap().as_chunks().0.to_vec();
    edit(&mut words);
    container["data"] = BASE64_STANDARD.encode(words.as_flattened()).into();
}

/// Replaces one of the values anywhere in `value`.
fn damage(value: &mut Value, path: &mut impl Iterator<Item = usize>, junk: Value) {
    let child = path.next().and_then(|step| match value {
        Value::Array(items) if !items.is_empty() => Some(json!(step % items.len())),
        Value::Object(fields) => fields.keys().nth(step % fields.len().max(1)).map(|key| json!(key)),
        _ => None,
    });
    match child {
        Some(Value::String(key)) => damage(&mut value[key], path, junk),
        Some(index) => damage(&mut value[index.as_u64().unwrap() as usize], path, junk),
        None => *value = junk,
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        failure_persistence: None,
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_layout_gives_the_true_head_and_support(positions in positions(), k in 0..12_usize, compact: bool, mask in masks()) {
        let choice = encoded(&positions, Layout { top: Some(k + 2), compact, mask });
        prop_assert_eq!(Format::detect(&choice)?, if compact { Format::Compact } else { Format::Native });
        let heads = decode(&choice, Selection::Head(k))?;
        prop_assert_eq!(heads.len(), positions.len());
        for (row, Position { ranked, sampled }) in heads.iter().zip(&positions) {
            // A token is selected if at most k tokens are at least as likely, whichever token was sampled.
            let as_good = |token: &Candidate| ranked.iter().filter(|other| other.logprob >= token.logprob).count();
            prop_assert_eq!(&row.candidates, &ranked.iter().copied().filter(|token| as_good(token) <= k).collect::<Vec<_>>());
            prop_assert_eq!(row.sampled, ranked[*sampled]);
        }
        match decode(&choice, Selection::Support) {
            Ok(rows) => prop_assert!(mask.is_some() && rows.iter().map(|row| &row.candidates).eq(positions.iter().map(|row| &row.ranked))),
            Err(error) => prop_assert!(mask.is_none() && error.problem() == Problem::Missing),
        }
    }

    #[test]
    fn a_changed_word_of_a_support_is_noticed(positions in positions(), place: prop::sample::Index, buffer in 0..3_usize) {
        let mut choice = encoded(&positions, Layout { top: Some(1), compact: true, mask: Some(MaskForm::Packed) });
        let container = choice.pointer_mut(["/compact_logprobs", "/sampling_mask/ids", "/sampling_mask/counts"][buffer]).unwrap();
        // The flipped bit is the top bit of an f32's exponent, or 2^30 in an id or a count.
        edit_words(container, |words| place.get_mut(words)[3] ^= 0x40);
        prop_assert!(decode(&choice, Selection::Support).is_err());
    }

    #[test]
    fn any_damage_is_an_error_or_leaves_a_distribution(
        positions in positions(),
        compact: bool,
        mask in masks(),
        path in prop::collection::vec(0..1000_usize, 1..7),
        junk in prop::sample::select(vec![json!(null), json!(-1), json!(3), json!(1e300), json!(u64::MAX), json!("AAAA"), json!([]), json!({})]),
    ) {
        let mut choice = encoded(&positions, Layout { top: Some(5), compact, mask });
        damage(&mut choice, &mut path.into_iter(), junk);
        for selection in [Selection::Sampled, Selection::Head(3), Selection::Support] {
            for row in decode(&choice, selection).unwrap_or_default() {
                let mass: f32 = row.candidates.iter().map(|token| token.logprob.exp()).sum();
                prop_assert!(row.sampled.logprob <= 1e-6 && mass < 1.001 && (selection != Selection::Support || mass > 0.999));
            }
        }
    }
}

fn halves() -> Vec<Position> {
    vec![Position { ranked: [4, 9].map(|id| Candidate { id, logprob: 0.5_f32.ln() }).into(), sampled: 1 }]
}

#[test]
fn the_packed_bytes_are_those_that_clients_expect() {
    let choice = encoded(&halves(), Layout { top: Some(1), compact: true, mask: Some(MaskForm::Packed) });
    let wanted = concat!(
        r#"{"logprobs":null,"compact_logprobs":{"data":"BAAAAAkAAAAYcjG/GHIxvw==","format":"u32-f32-le-v1","#,
        r#""offsets":[0,2],"num_top_logprobs":2},"sampling_mask":{"ids":{"data":"BAAAAAkAAAA=","shape":[2],"#,
        r#""dtype":"int32"},"counts":{"data":"AgAAAA==","shape":[1],"dtype":"int32"}},"token_ids":[9]}"#,
    );
    assert_eq!(choice.to_string(), wanted);
}

#[test]
fn each_kind_of_damage_is_told_apart() {
    let compact = [
        ("/compact_logprobs/format", json!("u16"), Problem::Malformed),
        ("/compact_logprobs/data", json!("BAAAAAkAAAAYcjG/"), Problem::Malformed),
        ("/compact_logprobs/data", json!("not base64"), Problem::Malformed),
        ("/compact_logprobs/offsets", json!([0, 1]), Problem::Rows),
        ("/compact_logprobs/offsets", json!([0, 0, 2]), Problem::Rows),
        ("/compact_logprobs/offsets", json!([0, 1, 2]), Problem::Rows),
        ("/sampling_mask/counts/data", json!("AwAAAA=="), Problem::Rows),
        ("/sampling_mask/ids/shape", json!([3]), Problem::Malformed),
        ("/token_ids/0", json!(5), Problem::Missing),
    ];
    let other = "/logprobs/content/0/top_logprobs/1/logprob";
    let native = [
        ("/token_ids/0", json!(4), Problem::SampledToken),
        ("/sampling_mask", json!([[4]]), Problem::SampledToken),
        ("/sampling_mask", json!([[4, 9, 9]]), Problem::Repeated),
        ("/sampling_mask", json!([[4, 9, 11]]), Problem::Missing),
        ("/sampling_mask", json!([[9]]), Problem::Mass),
        ("/logprobs/content/0/logprob", json!(-0.7), Problem::Repeated),
        ("/logprobs/content/0/token", json!("token_id:4"), Problem::Malformed),
        (other, json!(-0.1), Problem::Mass),
        (other, json!(-2.0), Problem::Mass),
        (other, json!(0.5), Problem::Mass),
        (other, json!(null), Problem::Missing),
        (other, json!(-9999), Problem::Missing),
        ("/logprobs", json!(null), Problem::Missing),
    ];
    for (is_compact, (pointer, value, problem)) in
        compact.map(|case| (true, case)).into_iter().chain(native.map(|case| (false, case)))
    {
        let mut choice = encoded(&halves(), Layout { top: Some(2), compact: is_compact, mask: Some(MaskForm::Packed) });
        assert!(decode(&choice, Selection::Support).is_ok());
        *choice.pointer_mut(pointer).unwrap() = value;
        assert_eq!(decode(&choice, Selection::Support).map_err(|error| error.problem()), Err(problem), "{choice}");
    }
}

#[test]
fn experts_are_read_and_written_as_numpy_does() {
    use super::routes::{RouteForm, WireRoutedExperts};
    // `numpy.save` wrote this for [[[1, 300]], [[0, 511]]] as uint16.
    const FILE: &str = "k05VTVBZAQB2AHsnZGVzY3InOiAnPHUyJywgJ2ZvcnRyYW5fb3JkZXInOiBGYWxzZSwgJ3NoYXBlJzogKDIsIDEsIDIp\
        LCB9ICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgIAoBACwBAAD/AQ==";
    let ids = [1_u16, 300, 0, 511];
    let written =
        |form| json!({"routed_experts": WireRoutedExperts::new(form, bytemuck::cast_slice(&ids), [2, 1, 2], 2, 7)});
    assert_eq!(written(RouteForm::Vllm)["routed_experts"], FILE);
    for (form, start) in [(RouteForm::Vllm, None), (RouteForm::PrimeRl, Some(7))] {
        assert_eq!(routed_experts(&written(form)), Ok(RoutedExperts { shape: [2, 1, 2], ids: ids.into(), start }));
    }
    let packed = written(RouteForm::PrimeRl)["routed_experts"].take();
    let changed = |field: &str, value| {
        let mut packed = packed.clone();
        packed[field] = value;
        packed
    };
    for damaged in [
        json!(FILE[..FILE.len() - 4]),
        json!(3),
        changed("shape", json!([u64::MAX, 2, 2])),
        changed("dtype", json!("int32")),
    ] {
        assert_eq!(routed_experts(&json!({"routed_experts": damaged})).unwrap_err().problem(), Problem::Malformed);
    }
    assert_eq!(routed_experts(&json!({})).unwrap_err().problem(), Problem::Missing);
}

#[test]
fn versions_must_cover_the_tokens() {
    let read = |bounds: &[[usize; 2]]| {
        let spans =
            Vec::from_iter(bounds.iter().map(|[start, end]| json!({"version": "v", "start": start, "end": end})));
        weight_versions(&json!({"token_ids": [4, 5, 6], "weight_versions": spans}))
    };
    assert_eq!(read(&[[0, 1], [1, 3]]).unwrap()[1], VersionSpan { version: "v".to_owned(), tokens: 1..3 });
    for bounds in [&[][..], &[[0, 2]], &[[1, 3]], &[[0, 1], [2, 3]], &[[0, 4], [4, 3]]] {
        assert_eq!(read(bounds).unwrap_err().problem(), Problem::Rows);
    }
}
