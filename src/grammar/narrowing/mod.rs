//! Narrows a JSON schema that llguidance can't compile into a simpler one. Every value that is valid under the result
//! is valid under the original, but some valid values may be lost.
//!
//! Each subschema (a `part`) is read into a list of `Rule`s. The rules that apply to one value are then expanded into
//! `Case`s, much like a disjunctive normal form: each case has one JSON type, and no choices or negations. Finally, the
//! cases are written out with the few keywords that llguidance enforces.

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
