//! The interface between a generation route and the HTTP layer: a request for the engine, and a writer for its reply.

use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use serde::Serialize;

use super::error::ApiError;
use crate::engine::{Delta, ValidRequest, WeightVersion};

/// A delta with more tokens and logprobs than this is too much to write on an async thread, or into one buffer.
pub(super) const LARGE_DELTA_ITEMS: usize = 128;

/// The destination of a reply. serde writes a few bytes at a time, so the buffer is a concrete type, and only its
/// flushes go through dynamic dispatch.
pub type Output<'a> = BufWriter<&'a mut dyn Write>;

pub struct Accepted {
    pub request: Arc<ValidRequest>,
    pub is_streamed: bool,
    pub writer: Box<dyn ReplyWriter>,
}

pub trait ReplyWriter: Send {
    /// Writes the JSON of a non-streamed reply. `choices` has one delta per choice, which joins all of its deltas.
    fn whole(&mut self, choices: Vec<Delta>, output: &mut Output) -> io::Result<()>;

    /// Returns true if the writer keeps every delta of a stream in memory until the stream ends.
    fn keeps_deltas(&self) -> bool {
        false
    }

    /// Writes the events that open a stream, before any token. `served` is the weight version at that time.
    fn opening(&mut self, _served: Arc<WeightVersion>, _: &mut Output) -> io::Result<()> {
        Ok(())
    }

    /// Returns true if the delta takes too long to write on an async thread.
    fn is_large(&self, delta: &Delta) -> bool;

    /// Returns the echoed text that a choice's content begins with. No token of the reply corresponds to it.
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
    if let Some(name) = name {
        writeln!(output, "event: {name}")?;
    }
    output.write_all(b"data: ")?;
    serde_json::to_writer(&mut *output, data)?;
    output.write_all(b"\n\n")
}
