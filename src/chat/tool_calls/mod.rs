//! Tool calls: how each family of models writes them, how they are enforced, and how they are read back.

mod call;
mod cursor;
mod families;
mod parameters;
mod reader;
mod rules;
mod style;
#[cfg(test)]
mod tests;
mod unquoted;
mod values;

pub use call::{Tool, ToolCall, short_id};
pub use cursor::{Place, TextEnd};
pub use reader::{CallReader, Reading, Stretch};
pub use style::{Answer, SampleCall, ToolStyle};
