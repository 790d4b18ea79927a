//! Typed questions about one input, in TypeSafe's format and in OpenAI's. Each question becomes a chat whose answer is
//! a label, and the labels are scored as candidates.

mod input;
pub mod openai;
mod outcome;
mod plan;
mod question;
pub mod systemone;
pub mod systemone_error;
mod wording;
