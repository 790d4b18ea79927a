//! A program that was written against `verirow::rollout` at c0d3765. It must compile, and read the recorded replies.

use std::error::Error;
use std::fmt::{Debug, Display};
use std::panic::{RefUnwindSafe, UnwindSafe};

use serde_json::{Value, json};
use verirow::rollout::{Candidate, DecodeError, Format, Problem, Row, Selection, decode};

fn recorded(case: &str) -> Value {
    let replies: Value = serde_json::from_str(include_str!("c0d3765/replies.json")).unwrap();
    replies[case]["body"]["choices"][0].clone()
}

fn bits(candidate: &Candidate) -> (u64, u32) {
    (u64::from(candidate.id), candidate.logprob.to_bits())
}

fn bits_of_entry(entry: &Value) -> (u64, u32) {
    (entry["token_id"].as_u64().unwrap(), (entry["logprob"].as_f64().unwrap() as f32).to_bits())
}

#[test]
fn types_keep_their_traits() {
    fn is_data<T: Clone + Debug + PartialEq + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + 'static>() {}
    fn is_copied<T: Copy>() {}
    fn is_plain_enum<T: Copy + Eq>() {}
    fn is_error<T: Error + Display>() {}

    is_data::<Format>();
    is_data::<Selection>();
    is_data::<Problem>();
    is_data::<Candidate>();
    is_data::<Row>();
    is_data::<DecodeError>();
    is_plain_enum::<Format>();
    is_plain_enum::<Selection>();
    is_plain_enum::<Problem>();
    is_copied::<Candidate>();
    is_error::<DecodeError>();
}

#[test]
fn functions_and_fields_keep_their_types() {
    type Decoded = Result<Vec<Row>, DecodeError>;
    let _: fn(&Value, Selection) -> Decoded = decode;
    let _: fn(&Value) -> Result<Format, DecodeError> = Format::detect;
    let _: fn(&DecodeError) -> Problem = DecodeError::problem;
    let _: fn(usize) -> Selection = Selection::Head;
    let _: fn(Row) -> (Candidate, Vec<Candidate>) = |Row { sampled, candidates, .. }| (sampled, candidates);
    // Programs can build a candidate, so it can't gain a field.
    let _: fn(u32, f32) -> Candidate = |id, logprob| Candidate { id, logprob };
}

#[test]
fn a_head_is_read_alike_from_both_formats() {
    let native = recorded("generate native");
    let compact = recorded("generate compact");
    assert_eq!(Format::detect(&native), Ok(Format::Native));
    assert_eq!(Format::detect(&compact), Ok(Format::Compact));
    let rows = decode(&native, Selection::Head(2)).unwrap();
    assert_eq!(decode(&compact, Selection::Head(2)).unwrap(), rows);
    assert_eq!(rows.len(), 3);
    for (row, entry) in rows.iter().zip(native["logprobs"]["content"].as_array().unwrap()) {
        let listed = entry["top_logprobs"].as_array().unwrap();
        let ranked = |rank: u64| bits_of_entry(listed.iter().find(|other| other["rank"] == rank).unwrap());
        assert_eq!(bits(&row.sampled), bits_of_entry(entry));
        assert_eq!(row.candidates.iter().map(bits).collect::<Vec<_>>(), [ranked(1), ranked(2)]);
    }
    for (alone, row) in decode(&compact, Selection::Sampled).unwrap().iter().zip(&rows) {
        assert!(alone.sampled == row.sampled && alone.candidates.is_empty());
    }
}

#[test]
fn a_support_is_read_from_every_kind_of_mask() {
    let rows = decode(&recorded("generate replay"), Selection::Support).unwrap();
    assert_eq!(rows.iter().map(|row| row.candidates.len()).collect::<Vec<_>>(), [4, 4, 4]);
    assert_eq!(decode(&recorded("generate compact replay"), Selection::Support).unwrap(), rows);
    let listed = decode(&recorded("generate streamed replay"), Selection::Support).unwrap();
    assert_eq!(listed.iter().map(|row| row.candidates.len()).collect::<Vec<_>>(), [3, 3, 3]);
}

#[test]
fn each_damage_keeps_its_problem() {
    let problem = |pointer: &str, value: Value| {
        let mut choice = recorded("generate streamed replay");
        *choice.pointer_mut(pointer).unwrap() = value;
        let error = decode(&choice, Selection::Support).unwrap_err();
        assert!(!error.to_string().is_empty());
        error.problem()
    };
    assert_eq!(problem("/token_ids", json!("ids")), Problem::Malformed);
    assert_eq!(problem("/token_ids", json!([1])), Problem::Rows);
    assert_eq!(problem("/logprobs/content/0/logprob", json!(1.0)), Problem::Mass);
    assert_eq!(problem("/sampling_mask", Value::Null), Problem::Missing);
    assert_eq!(problem("/token_ids/0", json!(9999)), Problem::SampledToken);
    assert_eq!(problem("/sampling_mask/0", json!([5, 5])), Problem::Repeated);
}
