//! Writes a choice's logprobs and sampling masks.

use std::collections::HashSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use schemars::JsonSchema;
use serde::{Serialize, Serializer};

use super::{COMPACT_FORMAT, IMPOSSIBLE};
use crate::sampling::{Alternative, TokenLogprobs};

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
    content: Vec<NativeRow>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "GenerateNativeRow")]
struct NativeRow {
    #[serde(flatten)]
    sampled: Entry,
    top_logprobs: Vec<Entry>,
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
    data: String,
    format: &'static str,
    offsets: Vec<usize>,
    num_top_logprobs: usize,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum Mask {
    Lists(Vec<Vec<u32>>),
    Packed { ids: Int32Array, counts: Int32Array },
}

#[derive(Serialize, JsonSchema)]
struct Int32Array {
    data: String,
    shape: [usize; 1],
    dtype: &'static str,
}

impl FromIterator<u32> for Int32Array {
    fn from_iter<I: IntoIterator<Item = u32>>(values: I) -> Self {
        let bytes: Vec<u8> = values.into_iter().flat_map(u32::to_le_bytes).collect();
        Self { shape: [bytes.len() / 4], data: BASE64_STANDARD.encode(bytes), dtype: "int32" }
    }
}

/// Returns the tokens that could have been drawn, by ascending id. A token at [`IMPOSSIBLE`] or below is left out: it
/// can't be told from an impossible one, and couldn't have been drawn.
fn support(record: &TokenLogprobs) -> Vec<Alternative> {
    let mut support: Vec<_> = record.top.iter().copied().filter(|token| token.logprob > IMPOSSIBLE).collect();
    support.sort_unstable_by_key(|token| token.id);
    support
}

impl Layout {
    pub fn encode(self, records: &[TokenLogprobs]) -> Fields {
        let native = |top| {
            let row = |record: &TokenLogprobs| NativeRow {
                sampled: record.chosen.into(),
                top_logprobs: self.ranked_row(record, top).into_iter().map(Entry::from).collect(),
            };
            Native { content: records.iter().map(row).collect() }
        };
        let mask = |form| {
            let rows: Vec<Vec<u32>> =
                records.iter().map(|record| support(record).iter().map(|token| token.id).collect()).collect();
            match form {
                MaskForm::Lists => Mask::Lists(rows),
                MaskForm::Packed => Mask::Packed {
                    counts: rows.iter().map(|row| row.len() as u32).collect(),
                    ids: rows.into_iter().flatten().collect(),
                },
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

    fn compact(self, records: &[TokenLogprobs], top: usize) -> Compact {
        let (mut ids, mut values, mut offsets, mut widest) = (Vec::new(), Vec::new(), vec![0], 0);
        for record in records {
            let row = if self.mask.is_some() { support(record) } else { self.ranked_row(record, top) };
            ids.extend(row.iter().flat_map(|token| token.id.to_le_bytes()));
            values.extend(row.iter().flat_map(|token| token.logprob.max(IMPOSSIBLE).to_le_bytes()));
            offsets.push(ids.len() / 4);
            widest = row.len().max(widest);
        }
        ids.append(&mut values);
        let num_top_logprobs = if self.mask.is_some() { widest } else { top };
        Compact { data: BASE64_STANDARD.encode(ids), format: COMPACT_FORMAT, offsets, num_top_logprobs }
    }
}
