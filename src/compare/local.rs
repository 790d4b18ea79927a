//! A model in this process, whose engine is fed one text at a time.

use std::sync::Arc;

use super::Error;
use crate::backend::HostLogits;
use crate::engine::{Engine, EngineBuilder, EngineOptions, Outputs, Request, ValidRequest};

pub struct LocalModel(pub Engine);

impl LocalModel {
    /// Starts an engine that prefills a text in chunks of `step_rows` tokens, so that two models can advance through it
    /// in lockstep.
    pub fn new(model: EngineBuilder, step_rows: usize) -> Self {
        // The prefix cache is off, because a cached position would get no row of logits.
        Self(model.build(&EngineOptions { prefix_cache: false, ..EngineOptions::with_token_budget(step_rows) }))
    }

    pub fn submit(&mut self, tokens: &[u32]) -> Result<(), Error> {
        let outputs = Outputs { has_prompt_logits: true, ..Outputs::default() };
        let request = ValidRequest::new(Request::new(tokens.to_vec(), outputs), self.0.info())?;
        self.0.submit(Arc::new(request))?;
        Ok(())
    }

    /// Runs a step, and returns how many positions it fed and their logits, or `None` at the end of the text.
    pub fn next_rows(&mut self) -> Result<Option<(usize, HostLogits<'_>)>, Error> {
        let Some(step) = self.0.step()? else { return Ok(None) };
        for event in step.sequences {
            event.result?;
        }
        Ok(Some((step.rows, self.0.host_logits()?)))
    }
}
