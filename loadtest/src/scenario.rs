//! Scenario files.

use std::num::NonZeroUsize;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

const FORMAT_VERSION: u32 = 1;
const MAX_STREAMS: usize = 4096;
const MAX_REQUESTS: usize = 1_000_000;
const MAX_WORDS: usize = 1_000_000;
pub const WORDS_MARK: &str = "{words}";

pub const BUILT_IN: &[(&str, &str)] = &[
    ("one-stream", include_str!("../scenarios/one-stream.toml")),
    ("sixteen-streams", include_str!("../scenarios/sixteen-streams.toml")),
    ("prefill", include_str!("../scenarios/prefill.toml")),
    ("top-logprobs", include_str!("../scenarios/top-logprobs.toml")),
    ("rollouts", include_str!("../scenarios/rollouts.toml")),
    ("rollouts-head", include_str!("../scenarios/rollouts-head.toml")),
    ("score-one", include_str!("../scenarios/score-one.toml")),
    ("score-four", include_str!("../scenarios/score-four.toml")),
];

pub fn built_in(name: &str) -> Result<&'static str, String> {
    let found = BUILT_IN.iter().find(|(known, _)| *known == name);
    let names = || BUILT_IN.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
    found.map(|(_, text)| *text).ok_or_else(|| format!("{name} is none of the built-in scenarios ({})", names()))
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Route {
    #[default]
    Chat,
    Completions,
    /// `/inference/v1/generate`, not streamed.
    Generate,
}

/// What counts toward the throughput.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Measure {
    #[default]
    Generated,
    /// Prompt tokens that weren't cached.
    Prompt,
    Requests,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Prompt {
    pub text: String,
    /// How many random words replace [`WORDS_MARK`].
    #[serde(default)]
    pub words: usize,
    /// If any, the request has a prompt for each: the text and that ending.
    #[serde(default)]
    pub endings: Vec<String>,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scenario {
    version: Option<u32>,
    #[serde(default)]
    pub description: String,
    /// Requests in flight at once.
    pub streams: NonZeroUsize,
    /// In each round.
    pub requests: NonZeroUsize,
    /// A round that takes longer fails its remaining requests.
    #[serde(default = "default_max_seconds")]
    pub max_seconds: u32,
    #[serde(default)]
    pub route: Route,
    #[serde(default)]
    pub measure: Measure,
    /// The size of the head that each row of a rollout must yield.
    pub head: Option<usize>,
    pub prompt: Prompt,
    /// Further fields of each request's body.
    #[serde(default)]
    pub request: Map<String, Value>,
}

fn default_max_seconds() -> u32 {
    600
}

impl Scenario {
    /// `name` is a built-in scenario, or else a file.
    pub fn load(name: &str) -> Result<Self, String> {
        let text = match built_in(name) {
            Ok(text) => text.to_owned(),
            Err(unknown) => {
                std::fs::read_to_string(name).map_err(|error| format!("{unknown}, nor a UTF-8 file: {error}"))?
            }
        };
        Self::parse(&text).map_err(|cause| format!("{name}: {cause}"))
    }

    fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let scenario: Self = toml::from_str(&text).map_err(|error| {
            let line = error.span().map_or(0, |span| text[..span.start].matches('\n').count()) + 1;
            format!("line {line}: {}", error.message())
        })?;
        let limits = [
            ("version", scenario.version.unwrap_or(FORMAT_VERSION) as usize, FORMAT_VERSION as usize),
            ("streams", scenario.streams.get(), MAX_STREAMS),
            ("requests", scenario.requests.get(), MAX_REQUESTS),
            ("prompt.words", scenario.prompt.words, MAX_WORDS),
        ];
        if let Some((key, value, limit)) = limits.into_iter().find(|(_, value, limit)| value > limit) {
            return Err(format!("`{key}` must be at most {limit}; got {value}"));
        }
        if (scenario.prompt.words > 0) != scenario.prompt.text.contains(WORDS_MARK) {
            return Err(format!("`prompt.words` and {WORDS_MARK} in `prompt.text` go together"));
        }
        if !scenario.prompt.endings.is_empty() && scenario.route != Route::Completions {
            return Err("`prompt.endings` needs the route \"completions\"".to_owned());
        }
        if scenario.head.is_some() && scenario.route != Route::Generate {
            return Err("`head` needs the route \"generate\"".to_owned());
        }
        Ok(scenario)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn built_in_scenarios_read_the_same_when_saved_on_windows() {
        for (_, text) in BUILT_IN {
            let saved = format!("\u{feff}\r\n{}", text.replace('\n', "\r\n"));
            assert_eq!(Scenario::parse(&saved).unwrap(), Scenario::parse(text).unwrap());
        }
    }

    #[test]
    fn mistakes_are_named() {
        let error = |from, to| Scenario::parse(&BUILT_IN[0].1.replace(from, to)).unwrap_err();
        assert!(error("streams", "straems").starts_with("line 3: unknown field `straems`"));
        assert_eq!(error("version = 1", "version = 2"), "`version` must be at most 1; got 2");
        assert!(error("{words}", "").contains("go together"));
    }
}
