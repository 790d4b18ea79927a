//! The synchronous core: requests in, tokens and logprobs out. It knows no sockets, actors, accounts or metrics.
//!
//! An [`Engine`] is a [`Dispatcher`], which plans steps, and an [`Executor`], which runs them. Offline commands and
//! tests call [`Engine::step`]; the server takes the two apart and drives each from a thread of its own.

mod adapter;
mod cache;
mod dispatcher;
mod draft;
mod driver;
mod dump;
mod ids;
mod info;
mod load;
mod output;
mod request;
mod runner;
mod scheduler;
mod step;
#[cfg(test)]
mod tests;
mod version;

pub use adapter::Adapter;
pub use cache::{CacheScope, CapacityRequest};
pub use dispatcher::Dispatcher;
pub use draft::{DraftSizing, DrafterPass, remembered_reply_bytes};
pub use driver::{Engine, EngineOptions};
pub use dump::LogitDump;
pub use ids::{SequenceId, TenantId};
pub use info::ModelInfo;
pub use load::{AdapterLimits, DraftSource, DraftSpec, LoadOptions, Loaded, NewWeights, WeightLoader, load};
pub use output::{
    Channel, ChoiceUsage, Delta, Failure, Finish, Piece, Progress, PromptReport, ReplyBuilder, SizedDelta,
    VerifiedDraft,
};
pub use request::{GenerationRequest, InvalidRequest, OutputRules, Prompt, ValidRequest};
pub use scheduler::{Load, StepCost, TenantLimits};
pub use step::{Executor, StepInput, StepOutput, StepTimes, run_step};
pub use version::WeightVersion;
