//! A conversation as the JSON that a chat template takes.

use serde_json::{Map, Value};

use crate::text::TooManyMarks;

#[derive(Clone, Default)]
pub struct TemplateInput {
    pub messages: Vec<Value>,
    pub add_generation_prompt: bool,
    /// If this is true, the last message is left open for the model to continue.
    pub continue_final_message: bool,
    /// Further variables for the template.
    pub variables: Map<String, Value>,
    /// The current time that the template sees, in Unix seconds, unless its date is fixed.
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
    #[error(transparent)]
    TooManyMarks(#[from] TooManyMarks),
    #[error("the template leaves out {0}")]
    LeftOut(String),
    #[error(
        "it writes {written} of the placeholder {placeholder} for {images} images; it may take them only from the user"
    )]
    Placeholders { placeholder: String, written: usize, images: usize },
    #[error("a message spells {0}, which --allow-control-tokens would make the placeholder of an image")]
    TypedPlaceholder(String),
    #[error("this model has no chat template")]
    NoTemplate,
}
