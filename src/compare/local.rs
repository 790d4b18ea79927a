//! A model in this process, whose engine is fed one text at a time.

use std::sync::Arc;

use super::Error;
use crate::backend::{Backend, HostLogits};
use crate::engine::{Engine, EngineOptions, GenerationRequest, Loaded, ValidRequest};

pub struct LocalModel<B: Backend>(pub Engine<B>);

impl<B: Backend> LocalModel<B> {
    /// Starts an engine in which each step but a text's last feeds `step_rows` positions, so that two models can go
    /// through a text together.
    pub fn new(loaded: Loaded<B>, step_rows: usize) -> Self {
        // The prefix cache is off, because a cached position would get no row of logits.
        let options = EngineOptions {
            token_budget: step_rows,
            shared_token_budget: step_rows,
            prefix_cache: false,
            draft_sizing: None,
            looks_up: false,
        };
        Self(Engine::new(loaded, options))
    }

    pub fn submit(&mut self, tokens: &[u32]) -> Result<(), Error> {
        let request = GenerationRequest { exposes_prompt_logits: true, ..GenerationRequest::new(tokens.to_vec(), 0) };
        self.0.submit(Arc::new(ValidRequest::new(request, &self.0.info)?));
        Ok(())
    }

    /// Runs a step, and returns how many positions it fed and their logits, or `None` at the end of the text.
    pub fn next_rows(&mut self) -> Result<Option<(usize, HostLogits<'_>)>, Error> {
        let Some(output) = self.0.step()? else { return Ok(None) };
        Ok(Some((output.rows(), self.0.executor.host_logits()?)))
    }
}
