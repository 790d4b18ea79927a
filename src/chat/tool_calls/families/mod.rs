//! The call formats that belong to one family of models, each in a file of its own.

mod dialect;
mod gemma;
mod granite;
mod harmony;
mod olmo;
mod qwen;

pub(super) const DIALECTS: [dialect::Dialect; 5] =
    [gemma::DIALECT, granite::DIALECT, harmony::DIALECT, olmo::DIALECT, qwen::DIALECT];
