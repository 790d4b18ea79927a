//! Tool calls: how each family of models writes them, how they are enforced, and how they are read back.

mod call;
mod cursor;
mod families;
mod format;
mod history;
mod parameters;
mod reader;
mod rules;
#[cfg(test)]
mod tests;
mod values;

pub use call::{Tool, ToolCall};
pub use cursor::TextEnd;
pub use format::{Answer, ToolStyle};
pub use reader::{CallReader, Place, Reading, Stretch};
