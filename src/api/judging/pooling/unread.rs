//! Refuses the fields of other servers' pooling routes that would change the result, and that we don't read.

use crate::api::reading::{Field, Result};

/// vLLM once had these names for `use_activation`. Both true and false ask for something, so both are refused.
const OLD_ACTIVATION_NAMES: [&str; 3] = ["activation", "normalize", "softmax"];
/// A route refuses each of these unless it declares it.
const CHANGING: [&str; 15] = [
    "dimensions",
    "input_type",
    "instruction",
    "label_token_ids",
    "late_chunking",
    "late_chunking_params",
    "max_chunks_per_doc",
    "max_tokens_per_doc",
    "max_tokens_per_query",
    "media_io_kwargs",
    "mm_processor_kwargs",
    "padding",
    "prompt_name",
    "rank_fields",
    "task",
];

pub fn refuse(body: &Field, declares: fn(&str) -> bool) -> Result<()> {
    if let Some(member) = OLD_ACTIVATION_NAMES.into_iter().find_map(|name| body.get(name)) {
        return Err(member.unsupported().with_advice("Use `use_activation`."));
    }
    let undeclared = CHANGING.into_iter().filter(|name| !declares(name));
    for member in undeclared.filter_map(|name| body.get(name)) {
        let is_default = member.is_off() || *member.value == 0 || *member.value == "do_not_pad";
        if !is_default {
            return Err(member.unread());
        }
    }
    crate::api::unread::refuse(body, declares)
}
