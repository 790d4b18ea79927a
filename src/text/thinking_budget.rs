//! Forces a model to end its reasoning once the thinking token budget is used up.

use std::sync::Arc;

use super::thinking::{Next, Thinking, ThinkingMarkers};
use super::token_bytes::TokenBytes;

pub enum BudgetDemand {
    Only(u32),
    AnyBut(u32),
}

#[derive(Clone)]
pub struct ThinkingBudget {
    markers: ThinkingMarkers,
    tokens: Arc<TokenBytes>,
    /// The tokens that end the reasoning. `closed` counts how many of them have been generated.
    closing: Arc<[u32]>,
    closed: usize,
    left: usize,
    thinking: Thinking,
}

impl ThinkingBudget {
    pub fn new(most: usize, markers: ThinkingMarkers, closing: Arc<[u32]>, tokens: Arc<TokenBytes>) -> Self {
        Self { markers, closing, closed: 0, left: most, thinking: Thinking::after(&[], None, false, &tokens), tokens }
    }

    /// Returns the budget of a sequence that begins with `prompt`.
    pub fn after(&self, prompt: &[u32]) -> Self {
        Self { thinking: Thinking::after(prompt, Some(self.markers), true, &self.tokens), ..self.clone() }
    }

    pub fn demand(&self) -> Option<BudgetDemand> {
        match self.markers {
            _ if self.left > 0 => None,
            _ if self.closed > 0 || self.thinking.next() == Next::Reasoning => {
                Some(BudgetDemand::Only(self.closing[self.closed]))
            }
            ThinkingMarkers::Headers(ids) if matches!(self.thinking.next(), Next::OneOf(_)) => {
                Some(BudgetDemand::AnyBut(ids.analysis))
            }
            _ => None,
        }
    }

    pub fn advance(&mut self, token: u32) {
        if matches!(self.demand(), Some(BudgetDemand::Only(_))) {
            self.closed = (self.closed + 1) % self.closing.len();
        } else if self.thinking.next() == Next::Reasoning {
            self.left -= 1;
        }
        self.thinking.place(token, false, &self.tokens);
    }
}
