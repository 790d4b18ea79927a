//! The classes that transformers has for each family. They differ only in what follows the final norm.

use serde_json::Value;

use super::family::Family;

#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    Causal,
    /// The model without any head.
    Bare,
    SequenceClassifier,
    TokenClassifier,
}

impl Family {
    /// Returns the class that a config's first architecture names, or `None` if it isn't one of this family's.
    pub fn class_of(&self, architecture: &Value) -> Option<Class> {
        let mut causal_names = [self.names].into_iter().chain(self.multimodal_names).map(|[_, class]| class);
        if architecture.is_null() || causal_names.any(|class| architecture == class) {
            return Some(Class::Causal);
        }
        let stem = ["ForCausalLM", "LMHeadModel"].into_iter().find_map(|ending| self.names[1].strip_suffix(ending))?;
        let ending = architecture.as_str()?.strip_prefix(stem)?;
        // A family with a multimodal model has further classes for the text model alone.
        match ending.strip_prefix("Text").unwrap_or(ending) {
            "Model" => Some(Class::Bare),
            "ForSequenceClassification" => Some(Class::SequenceClassifier),
            "ForTokenClassification" => Some(Class::TokenClassifier),
            _ => None,
        }
    }
}
