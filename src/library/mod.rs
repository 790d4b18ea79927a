//! The engine as the Python package uses it. Nothing here knows Python, so that the extension module in `python/` stays
//! thin and this crate is compiled only once. It is no part of the documented API.

mod data;
mod engine_thread;
mod error;
mod flags;
mod model;
mod raw_text;
mod results;
mod tokenizer;
mod warnings;

pub use data::Data;
pub use error::Error;
pub use flags::flags;
pub use model::{Ended, Model};
pub use results::ResultForm;
pub use tokenizer::Tokenizer;
pub use warnings::take_warnings;

pub use crate::api::judging::reads_field;
pub use crate::checkpoint::MemoryTensor;
