//! Structured output. Each grammar is compiled for llguidance, which then gives a mask of the allowed tokens at each step.

mod cfg;
mod compiler;
mod constraint;
mod distinct;
mod expansion;
mod frame;
mod gbnf;
mod json;
mod literal;
mod matcher;
mod size;
mod source;
#[cfg(test)]
mod tests;
mod vocabulary;

pub use compiler::{CompileError, Grammars};
pub use constraint::{Constraint, Grammar};
pub use frame::{Frame, FrameRule, Json, RawStrings, RuleId, SchemaId};
pub use json::JsonSpacing;
pub use matcher::GrammarError;
pub use source::Source;
#[cfg(test)]
pub use tests::recognizer::Recognizer;
