//! The scenarios that are built into the binary.

macro_rules! scenarios {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../scenarios/", $name, ".toml")))),*]
    };
}

pub const SCENARIOS: &[(&str, &str)] = scenarios![
    "mixed",
    "logprob-overhead",
    "noisy-neighbour",
    "long-prompt",
    "flood-echo",
    "flood-logprobs",
    "flood-scoring",
    "flood-grammar",
    "flood-compile",
    "flood-parsing",
    "flood-context",
    "weights",
    "rl-rollouts",
    "overload",
    "disconnects",
    "soak",
    "one-stream",
    "sixteen-streams",
    "prefill",
    "prefill-long",
    "long-context",
    "top-logprobs",
    "rollouts",
    "rollouts-head",
    "rollout-group",
    "rollout-choices",
    "agents",
    "scoring",
    "score-one",
    "score-four",
    "schema",
    "schema-free",
    "speculation-chat",
    "speculation-code",
    "speculation-noise"
];

pub fn text(name: &str) -> Result<&'static str, String> {
    let found = SCENARIOS.iter().find(|(known, _)| *known == name);
    let names = || SCENARIOS.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
    found.map(|(_, text)| *text).ok_or_else(|| format!("{name} is none of the built-in scenarios ({})", names()))
}
