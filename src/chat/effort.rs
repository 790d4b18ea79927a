//! Maps a reasoning effort to the nearest one that a chat template knows.

use serde_json::{Map, json};

use super::template::ChatTemplate;
use super::template_input::TemplateInput;

const OFF: &str = "none";
/// The efforts that clients send, from the least to the most.
const SCALE: [&str; 7] = [OFF, "minimal", "low", "medium", "high", "xhigh", "max"];

/// The efforts that a template knows. The list is empty if it takes any.
#[derive(Default)]
pub struct Efforts(Vec<&'static str>);

impl Efforts {
    pub fn of(template: &ChatTemplate) -> Self {
        let takes = |effort: &str| {
            let variables = [("reasoning_effort", json!(effort)), ("enable_thinking", json!(effort != OFF))];
            let variables = Map::from_iter(variables.map(|(name, value)| (name.to_owned(), value)));
            let messages = vec![json!({"role": "user", "content": "."})];
            template
                .render(TemplateInput { messages, variables, add_generation_prompt: true, ..TemplateInput::default() })
                .is_ok()
        };
        if !template.source().contains("reasoning_effort") || takes("an effort that no template knows") {
            return Self::default();
        }
        Self(SCALE.into_iter().filter(|effort| takes(effort)).collect())
    }

    /// Returns the effort to give the template. Of two that are equally near, the higher is taken. No effort is mapped
    /// to or from `none`, which would switch the reasoning off or on. An error lists the efforts that are known.
    pub fn nearest<'a>(&self, wanted: &'a str) -> Result<&'a str, String> {
        let rank = |effort: &str| SCALE.iter().position(|other| *other == effort);
        // A template may know efforts of its own, and it refuses any other by itself.
        let Some(wanted_rank) = rank(wanted).filter(|_| !self.0.is_empty()) else { return Ok(wanted) };
        let candidates = self.0.iter().rev().filter(|known| (**known == OFF) == (wanted == OFF));
        let nearest = candidates.min_by_key(|known| rank(known).map(|rank| rank.abs_diff(wanted_rank)));
        nearest.copied().ok_or_else(|| self.0.join(", "))
    }
}
