//! Structured output: grammars are compiled by llguidance, and say before each token which ones may come.

mod compiler;
mod constraint;
mod distinct;
mod expansion;
mod gbnf;
mod literal;
mod narrowing;
mod patterns;
mod schema;
mod size;
mod source;
mod subschemas;
#[cfg(test)]
mod tests;
mod vocabulary;

pub use compiler::{CompileError, Grammars};
pub use constraint::{Constraint, Grammar, GrammarError};
pub use literal::literal;
pub use source::{Json, JsonRule, JsonSpacing, Source};
