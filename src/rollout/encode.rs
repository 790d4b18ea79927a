//! Writes a choice's logprobs and sampling masks.

use std::collections::HashSet;
use std::rc::Rc;

use schemars::JsonSchema;
use serde::{Serialize, Serializer};

use super::{COMPACT_FORMAT, IMPOSSIBLE};
use crate::sampling::{Alternative, TokenLogprobs};
use crate::streamed::{Base64Words, StreamedList};

/// Returns a logprob as it is written to JSON. Widening lets a client that parses doubles read exactly the f32.
pub fn wire_logprob(logprob: f32) -> f64 {
    f64::from(logprob.max(IMPOSSIBLE))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MaskForm {
    Lists,
    Packed,
}

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// The number of alternatives that were asked for, at most the vocabulary. `None` asks for no logprobs at all.
    pub top: Option<usize>,
    pub compact: bool,
    /// With a mask, each record's `top` is its whole support.
    pub mask: Option<MaskForm>,
}

#[derive(Serialize, JsonSchema)]
pub struct Fields {
    logprobs: Option<Native>,
    #[serde(skip_serializing_if = "Option::is_none")]
    compact_logprobs: Option<Compact>,
    sampling_mask: Option<Mask>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "GenerateNative")]
struct Native {
    content: StreamedList<'static, NativeRow>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "GenerateNativeRow")]
struct NativeRow {
    #[serde(flatten)]
    sampled: Entry,
    top_logprobs: StreamedList<'static, Entry>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "GenerateEntry")]
struct Entry {
    #[serde(serialize_with = "id_as_token")]
    #[schemars(with = "String")]
    token: u32,
    token_id: u32,
    logprob: f64,
    rank: u32,
}

fn id_as_token<S: Serializer>(id: &u32, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("token_id:{id}"))
}

impl From<Alternative> for Entry {
    fn from(Alternative { id, logprob, rank }: Alternative) -> Self {
        Self { token: id, token_id: id, logprob: wire_logprob(logprob), rank }
    }
}

/// `data` comes first: clients cut it out of the body by the bytes before it.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "GenerateCompact")]
struct Compact {
    #[schemars(with = "String")]
    data: Base64Words,
    format: &'static str,
    offsets: Vec<usize>,
    num_top_logprobs: usize,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum Mask {
    Lists(StreamedList<'static, Vec<u32>>),
    Packed { ids: Int32Array, counts: Int32Array },
}

#[derive(Serialize, JsonSchema)]
struct Int32Array {
    #[schemars(with = "String")]
    data: Base64Words,
    shape: [usize; 1],
    dtype: &'static str,
}

impl Int32Array {
    fn new(length: usize, values: impl Iterator<Item = u32> + 'static) -> Self {
        Self { shape: [length], data: Base64Words::new(values), dtype: "int32" }
    }
}

type Records = Rc<Vec<TokenLogprobs>>;

/// Yields what `make` gives for each record. A row's wire form is many times its record, so only one is made at a time.
fn each<T, F: Fn(&TokenLogprobs) -> T>(records: &Records, make: F) -> impl Iterator<Item = T> + use<T, F> {
    let records = Rc::clone(records);
    (0..records.len()).map(move |index| make(&records[index]))
}

/// Yields the tokens that could have been drawn. A token at [`IMPOSSIBLE`] or below is left out: it can't be told from
/// an impossible one, and couldn't have been drawn.
fn possible(record: &TokenLogprobs) -> impl Iterator<Item = Alternative> {
    record.top.iter().copied().filter(|token| token.logprob > IMPOSSIBLE)
}

/// Returns the possible tokens by ascending id.
fn support(record: &TokenLogprobs) -> Vec<Alternative> {
    let mut support: Vec<_> = possible(record).collect();
    support.sort_unstable_by_key(|token| token.id);
    support
}

impl Layout {
    pub fn encode(self, records: Vec<TokenLogprobs>) -> Fields {
        let records = &Rc::new(records);
        let native = |top| {
            let row = move |record: &TokenLogprobs| NativeRow {
                sampled: record.chosen.into(),
                top_logprobs: StreamedList::new(self.ranked_row(record, top).into_iter().map(Entry::from)),
            };
            Native { content: StreamedList::new(each(records, row)) }
        };
        let mask = |form| {
            let rows = each(records, |record| support(record).iter().map(|token| token.id).collect::<Vec<_>>());
            match form {
                MaskForm::Lists => Mask::Lists(StreamedList::new(rows)),
                MaskForm::Packed => {
                    let counts: Vec<_> = records.iter().map(|record| possible(record).count()).collect();
                    Mask::Packed {
                        ids: Int32Array::new(counts.iter().sum(), rows.flatten()),
                        counts: Int32Array::new(counts.len(), counts.into_iter().map(|count| count as u32)),
                    }
                }
            }
        };
        Fields {
            logprobs: self.top.filter(|_| !self.compact).map(native),
            compact_logprobs: self.top.filter(|_| self.compact).map(|top| self.compact(records, top)),
            sampling_mask: self.mask.map(mask),
        }
    }

    /// Returns the sampled token, and then the others by rank.
    fn ranked_row(self, record: &TokenLogprobs, top: usize) -> Vec<Alternative> {
        if self.mask.is_some() && top > 0 {
            return record.chosen_first(&record.top).filter(|token| token.logprob > IMPOSSIBLE).collect();
        }
        let mut row: Vec<_> = record.chosen_first(record.alternatives(top)).collect();
        if row.len() < top && record.named.is_empty() {
            // Clients count a row's distinct ids, so a small support is filled up with impossible tokens.
            let listed: HashSet<u32> = row.iter().map(|token| token.id).collect();
            let fillers = (0..).filter(|id| !listed.contains(id)).zip(row.len() as u32 + 1..=top as u32);
            row.extend(fillers.map(|(id, rank)| Alternative { id, logprob: IMPOSSIBLE, rank }));
        }
        row
    }

    fn compact(self, records: &Records, top: usize) -> Compact {
        let row = move |record: &_| if self.mask.is_some() { support(record) } else { self.ranked_row(record, top) };
        let (mut offsets, mut widest) = (vec![0], 0);
        for record in records.iter() {
            let width = if self.mask.is_some() { possible(record).count() } else { row(record).len() };
            offsets.push(offsets[offsets.len() - 1] + width);
            widest = widest.max(width);
        }
        let ids = each(records, row).flatten().map(|token| token.id);
        let values = each(records, row).flatten().map(|token| token.logprob.max(IMPOSSIBLE).to_bits());
        let num_top_logprobs = if self.mask.is_some() { widest } else { top };
        Compact { data: Base64Words::new(ids.chain(values)), format: COMPACT_FORMAT, offsets, num_top_logprobs }
    }
}
