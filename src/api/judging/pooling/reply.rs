//! The envelope of a reply that has one entry for each input.

use schemars::JsonSchema;
use serde::Serialize;

use crate::api::judging::Scored;
use crate::api::reply_writer::Output;
use crate::api::usage::Usage;
use crate::streamed::StreamedList;

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
pub struct DataList<'a, T> {
    id: &'a str,
    object: &'static str,
    created: i64,
    model: &'a str,
    system_fingerprint: &'a str,
    data: StreamedList<'a, T>,
    usage: &'a Usage,
}

/// Writes a reply of `count` entries, each of which `entry` makes from its index as it is written.
pub fn write_list<T: Serialize>(
    scored: &Scored,
    output: &mut Output,
    count: usize,
    entry: impl Fn(usize) -> T,
) -> serde_json::Result<()> {
    let reply = DataList {
        id: &scored.request.id,
        object: "list",
        created: scored.created,
        model: &scored.model,
        system_fingerprint: &scored.fingerprint,
        data: StreamedList::new((0..count).map(entry)),
        usage: &scored.usage,
    };
    serde_json::to_writer(output, &reply)
}
