//! Structured output. llguidance compiles each grammar, which then gives a mask of the allowed tokens at each step.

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
