//! Conversations, and how a model's chat template turns one into a prompt.

mod abilities;
mod completeness;
mod conversation;
mod effort;
mod fitting;
mod images;
mod jinja;
mod model;
mod template;
mod template_input;
pub mod tool_calls;
mod tools;

pub use conversation::{Conversation, EarlierCall, Ending, Message, Messages, REASONING_KEYS, Role};
pub use fitting::INVALID_JSON;
pub use images::{ImageSource, Part};
pub use model::ChatModel;
pub use template::{ChatTemplate, TemplateOptions};
pub use template_input::TemplateInput;
pub use tools::{ToolChoice, ToolDefinition, Tools, ToolsError};
