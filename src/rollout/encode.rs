//! Writes a choice's logprobs and sampling masks.

use std::collections::HashSet;
use std::rc::Rc;

use schemars::JsonSchema;
use serde::{Serialize, Serializer};

use super::COMPACT_FORMAT;
use crate::sampling::{Alternative, IMPOSSIBLE, Support, TokenLogprobs};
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
    /// If this is set, each record must include its support: the tokens that could have been sampled.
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
    /// The entropy of the whole distribution in nats, if `return_entropy` is set.
    #[serde(skip_serializing_if = "Option::is_none")]
    entropy: Option<f64>,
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
    /// The entropy at each token in nats, if `return_entropy` is set.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(default)]
    entropies: Vec<f64>,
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

/// Lazily maps each record with `make`. A row's wire form is many times larger than its record, so we build one at a
/// time.
fn each<T, F: Fn(&TokenLogprobs) -> T>(records: &Records, make: F) -> impl Iterator<Item = T> + use<T, F> {
    let records = Rc::clone(records);
    (0..records.len()).map(move |index| make(&records[index]))
}

fn support(record: &TokenLogprobs) -> &Support {
    record.support.as_deref().expect("a request for a mask gets each row's support")
}

impl Layout {
    /// Returns whether the reply gives the logprob of each token in a mask.
    pub fn lists_support_logprobs(self) -> bool {
        self.compact || self.top.is_some_and(|top| top > 0)
    }

    pub fn encode(self, records: Vec<TokenLogprobs>) -> Fields {
        let records = &Rc::new(records);
        let native = |top| {
            let row = move |record: &TokenLogprobs| NativeRow {
                sampled: record.chosen.into(),
                entropy: record.entropy.map(f64::from),
                top_logprobs: StreamedList::new(self.ranked_row(record, top).into_iter().map(Entry::from)),
            };
            Native { content: StreamedList::new(each(records, row)) }
        };
        let mask = |form| {
            let rows = each(records, |record| support(record).ids());
            match form {
                MaskForm::Lists => Mask::Lists(StreamedList::new(rows)),
                MaskForm::Packed => {
                    let counts: Vec<_> = records.iter().map(|record| support(record).count()).collect();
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
            return record.chosen_first(&support(record).ranked()).filter(|token| token.logprob > IMPOSSIBLE).collect();
        }
        let mut row: Vec<_> = record.chosen_first(record.alternatives(top)).collect();
        if row.len() < top && record.named.is_empty() {
            // Clients count a row's distinct ids, so a row with too few tokens is padded with zero-probability ones.
            let listed: HashSet<u32> = row.iter().map(|token| token.id).collect();
            let fillers = (0..).filter(|id| !listed.contains(id)).zip(row.len() as u32 + 1..=top as u32);
            row.extend(fillers.map(|(id, rank)| Alternative { id, logprob: IMPOSSIBLE, rank }));
        }
        row
    }

    /// Returns a row's ids and logprobs, in the order of the compact form.
    fn compact_row(self, record: &TokenLogprobs, top: usize) -> Vec<(u32, f32)> {
        if self.mask.is_some() {
            return support(record).ids().into_iter().zip(support(record).logprobs()).collect();
        }
        self.ranked_row(record, top).into_iter().map(|token| (token.id, token.logprob)).collect()
    }

    fn compact(self, records: &Records, top: usize) -> Compact {
        let row = move |record: &_| self.compact_row(record, top);
        let mut offsets = vec![0];
        let mut widest = 0;
        for record in records.iter() {
            let width = if self.mask.is_some() { support(record).count() } else { row(record).len() };
            offsets.push(offsets[offsets.len() - 1] + width);
            widest = widest.max(width);
        }
        let ids = each(records, row).flatten().map(|(id, _)| id);
        let values = each(records, row).flatten().map(|(_, logprob)| logprob.max(IMPOSSIBLE).to_bits());
        let num_top_logprobs = if self.mask.is_some() { widest } else { top };
        let entropies = records.iter().filter_map(|record| record.entropy).map(f64::from).collect();
        let data = Base64Words::new(ids.chain(values));
        Compact { data, format: COMPACT_FORMAT, offsets, num_top_logprobs, entropies }
    }
}
