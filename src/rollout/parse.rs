//! Parses a choice's JSON into rows of entries, whose values are not yet checked.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::{Candidate, DecodeError, Format, Problem};

type Result<T> = std::result::Result<T, DecodeError>;

pub struct RawRow {
    pub sampled_id: u32,
    /// The entries as the server listed them, in any order and with any repeats and fillers.
    pub entries: Vec<Candidate>,
    pub mask: Option<Vec<u32>>,
}

fn malformed(what: &str, wanted: &str) -> DecodeError {
    DecodeError::new(Problem::Malformed, format!("{what} must be {wanted}"))
}

fn list<'a>(value: &'a Value, what: &str) -> Result<&'a [Value]> {
    value.as_array().map(Vec::as_slice).ok_or_else(|| malformed(what, "a list"))
}

fn as_u32(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}

fn integers(value: &Value, what: &str) -> Result<Vec<u32>> {
    list(value, what)?.iter().map(as_u32).collect::<Option<_>>().ok_or_else(|| malformed(what, "unsigned integers"))
}

fn words(container: &Value, what: &str) -> Result<Vec<u32>> {
    let bytes = container["data"].as_str().and_then(|data| BASE64_STANDARD.decode(data).ok());
    match bytes.as_deref().map(<[u8]>::as_chunks) {
        Some((words, [])) => Ok(words.iter().map(|&word| u32::from_le_bytes(word)).collect()),
        _ => Err(malformed(what, "base64 of 32-bit values")),
    }
}

fn one_for_each<T>(rows: Vec<T>, tokens: &[u32], what: &str) -> Result<Vec<T>> {
    if rows.len() != tokens.len() {
        return Err(DecodeError::new(
            Problem::Rows,
            format!("{what} has {} rows for {} tokens", rows.len(), tokens.len()),
        ));
    }
    Ok(rows)
}

fn split<T: Clone>(items: &[T], offsets: &[usize], what: &str) -> Result<Vec<Vec<T>>> {
    if offsets.first() != Some(&0) || offsets.last() != Some(&items.len()) || !offsets.is_sorted_by(|a, b| a < b) {
        let message = format!("{what} must divide the {} entries into rows, none empty", items.len());
        return Err(DecodeError::new(Problem::Rows, message));
    }
    Ok(offsets.windows(2).map(|bounds| items[bounds[0]..bounds[1]].to_vec()).collect())
}

pub fn rows(choice: &Value) -> Result<Vec<RawRow>> {
    let tokens = integers(&choice["token_ids"], "token_ids")?;
    let entries = match Format::detect(choice)? {
        Format::Native => native(&choice["logprobs"]["content"], &tokens)?,
        Format::Compact => one_for_each(compact(&choice["compact_logprobs"])?, &tokens, "compact_logprobs")?,
    };
    let mut masks = match &choice["sampling_mask"] {
        Value::Null => Vec::new(),
        mask => one_for_each(masks(mask)?, &tokens, "sampling_mask")?,
    }
    .into_iter();
    Ok(tokens
        .into_iter()
        .zip(entries)
        .map(|(sampled_id, entries)| RawRow { sampled_id, entries, mask: masks.next() })
        .collect())
}

/// Parses one entry. Its id comes from `token_id` or from a `token` of the form `token_id:N`, which must agree.
fn entry(entry: &Value) -> Result<Candidate> {
    let spelled = entry["token"].as_str().and_then(|token| token.strip_prefix("token_id:")?.parse().ok());
    let id = match (as_u32(&entry["token_id"]), spelled) {
        (Some(id), Some(other)) if id != other => return Err(malformed("an entry's token and token_id", "the same")),
        (id, spelled) => id.or(spelled).ok_or_else(|| malformed("an entry's token", "an id"))?,
    };
    let missing = || DecodeError::new(Problem::Missing, format!("id {id} has no logprob"));
    Ok(Candidate { id, logprob: entry["logprob"].as_f64().ok_or_else(missing)? as f32 })
}

fn native(content: &Value, tokens: &[u32]) -> Result<Vec<Vec<Candidate>>> {
    let row = |(row, &token): (&Value, &u32)| {
        let sampled = entry(row)?;
        if sampled.id != token {
            return Err(DecodeError::new(
                Problem::SampledToken,
                format!("the entry of {token} is that of {}", sampled.id),
            ));
        }
        let others = if row["top_logprobs"].is_null() { &[] } else { list(&row["top_logprobs"], "top_logprobs")? };
        std::iter::once(Ok(sampled)).chain(others.iter().map(entry)).collect()
    };
    let rows = one_for_each(list(content, "logprobs.content")?.iter().collect(), tokens, "logprobs.content")?;
    rows.into_iter().zip(tokens).map(row).collect()
}

fn compact(compact: &Value) -> Result<Vec<Vec<Candidate>>> {
    let words = words(compact, "compact_logprobs.data")?;
    let (ids, values) = words.split_at(words.len() / 2);
    if ids.len() != values.len() {
        return Err(malformed("compact_logprobs.data", "as many values as ids"));
    }
    let entries: Vec<_> =
        ids.iter().zip(values).map(|(&id, &bits)| Candidate { id, logprob: f32::from_bits(bits) }).collect();
    let offsets: Vec<_> = integers(&compact["offsets"], "offsets")?.into_iter().map(|offset| offset as usize).collect();
    split(&entries, &offsets, "offsets")
}

fn masks(mask: &Value) -> Result<Vec<Vec<u32>>> {
    if let Value::Array(rows) = mask {
        return rows.iter().map(|row| integers(row, "a row of sampling_mask")).collect();
    }
    let array = |name: &str| {
        let array = &mask[name];
        let what = format!("sampling_mask.{name}");
        let values = words(array, &what)?;
        let described = array["dtype"] == "int32" && array["shape"] == serde_json::json!([values.len()]);
        if !described || values.iter().any(|&value| value > i32::MAX as u32) {
            return Err(malformed(&what, "int32 of its stated shape, none negative"));
        }
        Ok(values)
    };
    let mut offsets = vec![0_usize];
    for count in array("counts")? {
        offsets.push(offsets[offsets.len() - 1].saturating_add(count as usize));
    }
    split(&array("ids")?, &offsets, "sampling_mask.counts")
}
