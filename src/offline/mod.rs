//! Runs requests on an engine without a server, for `verirow batch` and the Python package. A request goes through its
//! route's own reader and writer, so it gets the server's validation and the server's bits.

mod request;
mod runner;

pub use request::{Finished, ParsedRequest};
pub use runner::{Outcome, Runner};
