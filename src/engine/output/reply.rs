//! Turns the steps' progress for one request into deltas of text.

use std::sync::Arc;

use super::call_splitter::CallSplitter;
use super::events::Delta;
use super::failure::Failure;
use super::progress::Progress;
use super::transcript::Transcript;
use crate::engine::request::ValidRequest;
use crate::sampling::TokenLogprobs;
use crate::text::TokenBytes;

/// A token takes about `TOKEN_BYTES` of memory until it is written, and a logprob about `CELL_BYTES`.
const TOKEN_BYTES: usize = 200;
const CELL_BYTES: usize = 12;

#[derive(Default)]
struct Choice {
    transcript: Transcript,
    splitter: CallSplitter,
    /// The prompt's logprobs are held here until the first delta is sent.
    prompt_logprobs: Vec<TokenLogprobs>,
    has_begun: bool,
    has_sent: bool,
}

pub struct ReplyBuilder {
    request: Arc<ValidRequest>,
    token_bytes: Arc<TokenBytes>,
    choices: Vec<Choice>,
    /// Counts the logprobs that have come so far.
    cells: usize,
    unfinished: usize,
}

impl ReplyBuilder {
    pub fn new(request: Arc<ValidRequest>, token_bytes: Arc<TokenBytes>) -> Self {
        let choices = (0..request.choices()).map(|_| Choice::default()).collect();
        Self { unfinished: request.choices(), request, token_bytes, choices, cells: 0 }
    }

    pub fn is_finished(&self) -> bool {
        self.unfinished == 0
    }

    /// Returns about how much memory [`Self::push`] would add for `progress`.
    pub fn bytes_for(&self, index: usize, progress: &Progress) -> Result<usize, Failure> {
        let cells = self.checked_cells(progress)?;
        let echoes = self.request.output.echo && !self.choices[index].has_begun && progress.is_past_prompt();
        let echoed = if echoes { self.request.prompt_of(index).len() } else { 0 };
        Ok((progress.emitted.len() + progress.prompt_logprobs.len() + echoed) * TOKEN_BYTES + cells * CELL_BYTES)
    }

    /// Counts the logprobs in `progress`, and fails if they would take the reply past its limit.
    fn checked_cells(&self, progress: &Progress) -> Result<usize, Failure> {
        let (cells, limit) = (progress.cells(), self.request.max_logprob_cells);
        if self.cells + cells <= limit { Ok(cells) } else { Err(Failure::TooManyCells(limit)) }
    }

    /// Returns the next delta of the choice at `index`, or `None` while it has nothing final to send.
    pub fn push(&mut self, index: usize, mut progress: Progress) -> Result<Option<Delta>, Failure> {
        self.cells += self.checked_cells(&progress)?;
        let (request, choice) = (&self.request, &mut self.choices[index]);
        choice.prompt_logprobs.append(&mut progress.prompt_logprobs);
        if !progress.is_past_prompt() {
            return Ok(None);
        }
        if !std::mem::replace(&mut choice.has_begun, true) {
            let prompt = &request.prompts[index / request.choices_per_prompt];
            if request.prompt_logprobs.is_some() && choice.prompt_logprobs.len() != prompt.tokens.len() - 1 {
                return Err(Failure::PromptRecords);
            }
            if request.output.echo {
                choice.transcript.echo(prompt, &choice.prompt_logprobs, &self.token_bytes);
            }
        }
        let (mut pieces, mut calls) = (choice.transcript.push(&mut progress, &self.token_bytes), Vec::new());
        if let Some(reader) = &request.output.calls {
            (pieces, calls) = choice.splitter.push(reader, pieces, progress.finish.is_some(), &self.token_bytes);
        }
        self.unfinished -= usize::from(progress.finish.is_some());
        Ok((!pieces.is_empty() || !calls.is_empty() || progress.finish.is_some()).then(|| Delta {
            choice: index,
            is_first: !std::mem::replace(&mut choice.has_sent, true),
            prompt_logprobs: std::mem::take(&mut choice.prompt_logprobs),
            pieces,
            calls,
            call_count: choice.splitter.call_count,
            finish: progress.finish,
            usage: progress.usage,
        }))
    }
}
