//! Compiles a JSON schema into a grammar that accepts exactly its valid values, or says which keyword prevents that.
//!
//! `reading` turns each subschema into rules. For one JSON type, `solver` combines the rules of a value into a Boolean
//! formula. For a string or a number, that formula becomes one regular language. For an array or an object, it becomes
//! an automaton over the members, in `containers`. `writing` drops what no value can complete, and writes the rest as
//! grammar rules.

mod ambiguity;
mod containers;
mod formats;
mod formula;
mod graph;
mod intersection;
mod numbers;
mod patterns;
mod reading;
mod scalars;
mod solver;
mod spelling;
mod writing;

pub use writing::{Entry, JsonSpacing, Written, write};

/// An error is a message that says which part of the schema can't be enforced.
type Result<T> = std::result::Result<T, String>;
