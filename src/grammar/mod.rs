//! Structured output: grammars are compiled by llguidance, and say before each token which ones may come.

mod compiler;
mod constraint;
mod expansion;
mod gbnf;
mod source;
mod vocabulary;

pub use compiler::Grammars;
pub use constraint::{Constraint, Grammar};
pub use source::{JsonSpacing, Source, literal};
