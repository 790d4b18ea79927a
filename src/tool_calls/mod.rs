//! Tool calls: how each family of models writes them, how they are enforced, and how they are read back.

mod format;
mod history;
mod reader;

pub use format::{Tool, ToolStyle};
pub use reader::{CallReader, Place, Reading, ToolCall};
