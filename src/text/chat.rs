//! A conversation as a chat template takes it.

use serde_json::{Map, Value};

#[derive(Clone, Default)]
pub struct Chat {
    pub messages: Vec<Value>,
    pub add_generation_prompt: bool,
    /// If this is true, the last message is left open for the model to continue.
    pub continue_final_message: bool,
    /// Further variables for the template.
    pub variables: Map<String, Value>,
    /// What the template takes for now, in Unix seconds, unless its date is pinned.
    pub time: Option<i64>,
}

/// Says why a chat could not be rendered into a prompt.
#[derive(Debug, thiserror::Error)]
pub enum ChatError {
    #[error("{}", .0.detail().map_or_else(|| .0.to_string(), str::to_owned))]
    Template(#[from] minijinja::Error),
    #[error("the final message has no text to continue")]
    NothingToContinue,
    #[error("the template drops the final message")]
    FinalMessageDropped,
    #[error("more than {0} of their characters could begin a control token")]
    TooManyMarks(usize),
}
