//! Restates a schema that llguidance can't take as a simpler one. Every value that fits the result fits the original.
//!
//! A schema is read into rules, and the rules for one value are split into cases, each of one kind and without any choice
//! or negation. The cases are then written out with the few keywords that llguidance enforces.

mod arrays;
mod automaton;
mod cases;
mod endless;
mod language;
mod negation;
mod objects;
mod reading;
mod references;
mod rules;
mod scalars;
mod validation;
mod writing;

pub use endless::may_dead_end;
pub use writing::{Narrowed, narrow};
