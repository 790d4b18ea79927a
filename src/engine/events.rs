//! What a request gets back, for a wire format to translate.

use crate::sampling::TokenLogprobs;

/// Which text a generated token belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Content,
    /// In no text: the end of the sequence, a marker, the stop string.
    Other,
}

/// One generated token.
#[derive(Debug)]
pub struct Piece {
    pub id: u32,
    /// Among the generated tokens.
    pub position: usize,
    pub lane: Lane,
    /// Its raw bytes, less any that are cut from its lane's text.
    pub bytes: Vec<u8>,
    /// The text that it completes, which may be empty. In [`Lane::Other`], its label.
    pub text: String,
    pub logprobs: Option<TokenLogprobs>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Finish {
    Length,
    EndOfSequence,
    StopId(u32),
    StopString(String),
}

impl Finish {
    pub fn reason(&self) -> &'static str {
        if *self == Self::Length { "length" } else { "stop" }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ChoiceUsage {
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    pub accepted_drafts: usize,
    pub rejected_drafts: usize,
}

/// A stretch of one choice that ends between characters, and that no stop string can still take back.
#[derive(Debug, Default)]
pub struct Delta {
    pub choice: usize,
    pub pieces: Vec<Piece>,
    pub finish: Option<Finish>,
    /// Of the choice so far.
    pub usage: ChoiceUsage,
}

impl Delta {
    pub fn text(&self, lane: Lane) -> String {
        self.pieces.iter().filter(|piece| piece.lane == lane).map(|piece| piece.text.as_str()).collect()
    }

    pub fn append(&mut self, later: Self) {
        self.pieces.extend(later.pieces);
        (self.choice, self.finish, self.usage) = (later.choice, later.finish, later.usage);
    }
}

/// The server's fault, never the client's.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Failure(String);

impl Failure {
    pub(super) fn new(cause: impl ToString) -> Self {
        Self(cause.to_string())
    }
}
