//! The formats of tool calls, with one file for each family of them.

mod deepseek;
mod dialect;
mod functionary;
mod gemma;
mod harmony;
mod hermes;
mod lists;
mod llama;
mod minicpm;
mod mistral;
mod olmo;
mod qwen;

pub(super) use dialect::Dialect;
pub(super) use hermes::DIALECT as TAGGED;

/// A template may have the signs of several formats, so the more specific ones come first.
pub(super) const DIALECTS: [&Dialect; 17] = [
    &gemma::DIALECT,
    &lists::GRANITE,
    &harmony::DIALECT,
    &olmo::DIALECT,
    &qwen::DIALECT,
    &minicpm::DIALECT,
    &deepseek::FENCED,
    &deepseek::PLAIN,
    &functionary::TAGGED,
    &functionary::ADDRESSED,
    &mistral::WITH_IDS,
    &mistral::WITHOUT_IDS,
    &lists::MISTRAL,
    &lists::NEMOTRON,
    &llama::DIALECT,
    &hermes::DIALECT,
    &lists::APRIEL,
];
