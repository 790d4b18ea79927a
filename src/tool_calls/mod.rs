//! Tool calls: how each family of models writes them, how they are enforced, and how they are read back.

mod call;
mod cursor;
mod families;
mod format;
mod history;
mod parameters;
mod reader;
mod rules;

pub use call::{Tool, ToolCall};
pub use format::ToolStyle;
pub use reader::{CallReader, Place, Reading};
