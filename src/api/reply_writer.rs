//! What a generating route gives the HTTP layer: a request for the engine, and the writer of its reply.

use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use serde::Serialize;

use super::error::ApiError;
use crate::engine::{Delta, ValidRequest, WeightVersion};

/// A delta with more tokens and logprobs than this is too much to write on an async thread, or into one buffer.
pub(super) const LARGE_DELTA_ITEMS: usize = 128;

/// serde writes a few bytes at a time, so only the buffer's far side is behind a trait object.
pub type Output<'a> = BufWriter<&'a mut dyn Write>;

pub struct Accepted {
    pub request: Arc<ValidRequest>,
    pub is_streamed: bool,
    pub writer: Box<dyn ReplyWriter>,
}

pub trait ReplyWriter: Send {
    /// Writes the JSON of a whole reply. `choices` has all of each choice's deltas, joined.
    fn whole(&mut self, choices: Vec<Delta>, output: &mut Output) -> io::Result<()>;

    /// Returns true if it keeps each delta of a stream until the end.
    fn keeps_deltas(&self) -> bool {
        false
    }

    /// Writes the events that a stream begins with, before any token. `served` are the weights at that time.
    fn opening(&mut self, _served: Arc<WeightVersion>, _: &mut Output) -> io::Result<()> {
        Ok(())
    }

    /// Returns true if the delta takes too long to write on an async thread.
    fn is_large(&self, delta: &Delta) -> bool;

    /// Returns any text that a choice's content begins with, and that no token of the reply stands for.
    fn echoed_text(&self, _choice: usize) -> &str {
        ""
    }

    fn events(&mut self, delta: Delta, output: &mut Output) -> io::Result<()>;

    /// Writes the events that end a stream whose choices have all finished.
    fn closing(&mut self, _: &mut Output) -> io::Result<()> {
        Ok(())
    }

    /// Writes the events that end a stream which failed.
    fn failure(&mut self, error: &ApiError, output: &mut Output) -> io::Result<()>;
}

/// Returns what `write` writes.
pub fn written(write: impl FnOnce(&mut Output) -> io::Result<()>) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut output: Output = BufWriter::with_capacity(512, &mut bytes);
    write(&mut output).and_then(|()| output.flush()).expect("a reply's keys are strings or numbers");
    drop(output);
    bytes
}

/// Writes one server-sent event.
pub(super) fn write_event(name: Option<&str>, data: &impl Serialize, output: &mut Output) -> io::Result<()> {
    name.map_or(Ok(()), |name| writeln!(output, "event: {name}"))?;
    output.write_all(b"data: ")?;
    serde_json::to_writer(&mut *output, data)?;
    output.write_all(b"\n\n")
}
