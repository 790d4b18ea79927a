//! Scenario files.

use std::collections::HashSet;
use std::num::NonZeroUsize;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::built_in;
use crate::figure_names::{ALL, SERVER, check_name};

const FORMAT_VERSION: u32 = 1;
const MAX_STREAMS: f64 = 4096.0;
const MAX_TURNS: f64 = 1000.0;
const MAX_COUNT: f64 = 1e6;
pub const WORDS_MARK: &str = "{words}";

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Route {
    #[default]
    Chat,
    Completions,
    /// Requests go to `/inference/v1/generate`, and are not streamed.
    Generate,
}

/// What counts toward the throughput.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Measure {
    #[default]
    Generated,
    /// Only prompt tokens that weren't cached count.
    Prompt,
    Requests,
}

/// A kind of request.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Kind {
    #[serde(default)]
    pub name: String,
    #[serde(default = "one")]
    pub weight: f64,
    #[serde(default)]
    pub route: Route,
    pub prompt: String,
    /// The number of random words that replace [`WORDS_MARK`].
    #[serde(default)]
    pub words: usize,
    /// An alternative to `words`, which gives their number as a share of the server's context.
    pub fill: Option<f64>,
    /// This many requests in a row have the same prompt, each with its own seed, as the rollouts of a group do.
    pub group: Option<NonZeroUsize>,
    /// The chat goes on for this many more turns, each of which is a request.
    #[serde(default)]
    pub further_turns: usize,
    /// The number of random words that each further turn adds to the chat.
    #[serde(default)]
    pub turn_words: usize,
    /// If there are endings, the request has one prompt for each, made of the text and that ending.
    #[serde(default)]
    pub endings: Vec<String>,
    /// The number of top logprobs that each row of a rollout must provide, as checked by `Selection::Head`.
    pub head: Option<usize>,
    /// The client hangs up at a random moment within this many seconds.
    pub leave_within: Option<f64>,
    /// If this is true, each request has its own `cache_salt`, so that nothing that the server has cached helps it.
    #[serde(default)]
    pub cold: bool,
    /// The request exceeds a limit on purpose, so a 400 or a 413 counts as a refusal.
    #[serde(default)]
    pub oversized: bool,
    /// Further fields of the body, or of its `sampling_params`.
    #[serde(default)]
    pub request: Map<String, Value>,
}

/// One tenant's traffic.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tenant {
    #[serde(default = "default_name")]
    pub name: String,
    /// The maximum number of requests in flight. Without a rate, exactly this many are kept in flight.
    pub streams: NonZeroUsize,
    /// The most requests in a round.
    pub requests: NonZeroUsize,
    /// The rate of Poisson arrivals, in requests per second.
    pub rate: Option<f64>,
    /// An alternative to `rate`, which gives it as a multiple of the rate at which the server was measured to answer.
    pub times_capacity: Option<f64>,
    #[serde(default)]
    pub start_after: f64,
    /// A bystander stops sending once the other tenants are done.
    #[serde(default)]
    pub bystander: bool,
    /// The names of the kinds of request that the tenant sends. `None` means all kinds.
    pub kinds: Option<Vec<String>>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Threshold {
    pub figure: String,
    pub at_least: Option<f64>,
    pub at_most: Option<f64>,
    /// If this names another figure, the bounds are multiples of that figure.
    pub times: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scenario {
    version: Option<u32>,
    #[serde(default)]
    pub description: String,
    pub rounds: Option<NonZeroUsize>,
    /// No request is sent later than this many seconds into a round.
    pub seconds: Option<f64>,
    /// A round that takes longer than this fails its remaining requests.
    #[serde(default = "default_max_seconds")]
    pub max_seconds: f64,
    #[serde(default)]
    pub measure: Measure,
    /// This many of a round's requests are sent again alone, and must give the same bits.
    #[serde(default)]
    pub replay: usize,
    /// The scenario runs once for each of these factors, which multiplies every tenant's streams and requests.
    #[serde(default)]
    pub sweep: Vec<NonZeroUsize>,
    /// If this is true, a refusal doesn't count as a failure.
    #[serde(default)]
    pub allow_refusals: bool,
    #[serde(rename = "tenant")]
    pub tenants: Vec<Tenant>,
    #[serde(rename = "kind")]
    pub kinds: Vec<Kind>,
    #[serde(default, rename = "threshold")]
    pub thresholds: Vec<Threshold>,
}

fn one() -> f64 {
    1.0
}

fn default_name() -> String {
    "default".to_owned()
}

fn default_max_seconds() -> f64 {
    900.0
}

fn within(key: &str, value: impl Into<Option<f64>>, least: f64, most: f64) -> Result<(), String> {
    let outside = value.into().filter(|value| !(least..=most).contains(value));
    outside.map_or(Ok(()), |value| Err(format!("`{key}` must be from {least} to {most}; got {value}")))
}

fn ensure(holds: bool, rule: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(rule.to_owned()) }
}

impl Kind {
    fn check(&self) -> Result<(), String> {
        within("weight", self.weight, 1e-6, MAX_COUNT)?;
        within("words", self.words as f64, 0.0, MAX_COUNT)?;
        within("further_turns", self.further_turns as f64, 0.0, MAX_TURNS)?;
        within("turn_words", self.turn_words as f64, 0.0, MAX_COUNT / self.further_turns.max(1) as f64)?;
        ensure((self.further_turns > 0) == (self.turn_words > 0), "`further_turns` goes with `turn_words`")?;
        ensure(self.further_turns == 0 || self.route == Route::Chat, "`further_turns` needs the route \"chat\"")?;
        within("fill", self.fill, 0.0, 1.0)?;
        within("leave_within", self.leave_within, 0.001, MAX_COUNT)?;
        let counts = usize::from(self.words > 0) + usize::from(self.fill.is_some());
        ensure(
            counts == usize::from(self.prompt.contains(WORDS_MARK)),
            "{words} in `prompt` goes with one of `words` and `fill`",
        )?;
        ensure(
            self.endings.is_empty() || self.route == Route::Completions,
            "`endings` needs the route \"completions\"",
        )?;
        ensure(self.head.is_none() || self.route == Route::Generate, "`head` needs the route \"generate\"")
    }
}

impl Tenant {
    fn check(&self, kinds: &[Kind]) -> Result<(), String> {
        within("streams", self.streams.get() as f64, 1.0, MAX_STREAMS)?;
        within("requests", self.requests.get() as f64, 1.0, MAX_COUNT)?;
        within("rate", self.rate, 0.001, MAX_COUNT)?;
        within("times_capacity", self.times_capacity, 0.001, 1000.0)?;
        within("start_after", self.start_after, 0.0, MAX_COUNT)?;
        ensure(self.rate.is_none() || self.times_capacity.is_none(), "give `rate` or `times_capacity`, not both")?;
        if let Some(name) = self.kinds.iter().flatten().find(|name| kinds.iter().all(|kind| kind.name != **name)) {
            return Err(format!("no kind is named {name:?}"));
        }
        ensure(kinds.iter().any(|kind| self.sends(kind)), "it needs a kind of request")
    }

    pub fn sends(&self, kind: &Kind) -> bool {
        self.kinds.as_ref().is_none_or(|names| names.contains(&kind.name))
    }
}

impl Scenario {
    /// Loads the built-in scenario `name`, or else the file at that path.
    pub fn load(name: &str) -> Result<Self, String> {
        let text = match built_in::text(name) {
            Ok(text) => text.to_owned(),
            Err(unknown) => {
                std::fs::read_to_string(name).map_err(|error| format!("{unknown}, nor a UTF-8 file: {error}"))?
            }
        };
        Self::parse(&text).map_err(|cause| format!("{name}: {cause}"))
    }

    pub fn parse(text: &str) -> Result<Self, String> {
        let scenario: Self = parse_toml(text)?;
        within("version", scenario.version.map(f64::from), 1.0, FORMAT_VERSION.into())?;
        within("seconds", scenario.seconds, 0.001, MAX_COUNT)?;
        within("max_seconds", scenario.max_seconds, scenario.seconds.unwrap_or(0.001), MAX_COUNT)?;
        for (kind, number) in scenario.kinds.iter().zip(1..) {
            kind.check().map_err(|cause| format!("kind {number}: {cause}"))?;
        }
        let mut names = HashSet::from([ALL, SERVER]);
        for tenant @ Tenant { name, .. } in &scenario.tenants {
            let checked = ensure(names.insert(name), "its name is taken").and_then(|()| tenant.check(&scenario.kinds));
            checked.map_err(|cause| format!("tenant {name:?}: {cause}"))?;
        }
        ensure(scenario.tenants.iter().any(|tenant| !tenant.bystander), "it needs a tenant that is no bystander")?;
        for Threshold { figure, at_least, at_most, times } in &scenario.thresholds {
            ensure(at_least.or(*at_most).is_some(), "a threshold needs `at_least` or `at_most`")?;
            [figure].into_iter().chain(times).try_for_each(|figure| check_name(figure, &names))?;
        }
        Ok(scenario)
    }

    /// Returns one scenario for each point of the sweep.
    pub fn points(&self) -> Result<Vec<Self>, String> {
        let point = |&factor: &NonZeroUsize| {
            let mut point = Self { sweep: vec![factor], ..self.clone() };
            for tenant in &mut point.tenants {
                tenant.streams = tenant.streams.saturating_mul(factor);
                tenant.requests = tenant.requests.saturating_mul(factor);
                tenant.check(&self.kinds).map_err(|cause| format!("at {factor} of the sweep: {cause}"))?;
            }
            Ok(point)
        };
        if self.sweep.is_empty() { Ok(vec![self.clone()]) } else { self.sweep.iter().map(point).collect() }
    }

    pub fn streams(&self) -> usize {
        self.tenants.iter().map(|tenant| tenant.streams.get()).sum()
    }

    pub fn needs(&self, figure: &str) -> bool {
        self.thresholds.iter().any(|threshold| threshold.figure == figure || threshold.times.as_deref() == Some(figure))
    }
}

pub fn parse_toml<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, String> {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    toml::from_str(&text).map_err(|error| {
        let before = text.bytes().take(error.span().map_or(0, |span| span.start));
        format!("line {}: {}", before.filter(|&byte| byte == b'\n').count() + 1, error.message())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn built_in_scenarios_read_the_same_when_saved_on_windows() {
        for (_, text) in built_in::SCENARIOS {
            let saved = format!("\u{feff}\r\n{}", text.replace('\n', "\r\n"));
            assert_eq!(Scenario::parse(&saved).unwrap(), Scenario::parse(text).unwrap());
        }
    }

    #[test]
    fn a_sweep_multiplies_streams_and_requests() {
        let text = "sweep = [1, 8]\ntenant = [{ streams = 2, requests = 3 }]\nkind = [{ prompt = 'a' }]";
        let points = Scenario::parse(text).unwrap().points().unwrap();
        assert!(points.iter().map(|point| (point.streams(), point.tenants[0].requests.get())).eq([(2, 3), (16, 24)]));
        let error = Scenario::parse(&text.replace('8', "9999")).unwrap().points().unwrap_err();
        assert!(error.contains("at 9999 of the sweep: `streams` must be"), "{error}");
    }

    #[test]
    fn mistakes_are_named() {
        let mistakes = [
            ("streams", "straems", "unknown field `straems`"),
            ("version = 1", "version = 2", "`version` must be from 1 to 1; got 2"),
            ("{words}", "", "kind 1: {words} in `prompt` goes with"),
            ("[[kind]]", "[[kind]]\nfurther_turns = 2", "kind 1: `further_turns` goes with `turn_words`"),
            ("rate = 0.5", "rate = nan", "tenant \"light\": `rate` must be from"),
            ("[\"short\"]", "[\"shrot\"]", "no kind is named \"shrot\""),
            ("light.request_p95", "light.p95", "there is no figure \"light.p95\""),
            ("flood.seconds", "flod.seconds", "there is no figure \"flod.seconds\""),
        ];
        for (from, to, wanted) in mistakes {
            let error = Scenario::parse(&built_in::text("noisy-neighbour").unwrap().replace(from, to)).unwrap_err();
            assert!(error.contains(wanted), "{error}");
        }
    }
}
