//! The synchronous engine: requests in, tokens and logprobs out. It knows no sockets, actors, JSON or metrics.
//!
//! [`EngineBuilder`] loads a model and makes an [`Engine`], whose methods submit, step, cancel, pause and update on the
//! calling thread. An engine has two halves that exchange messages. The [`EngineCore`] schedules steps and carries out
//! commands, and holds no tensors. The [`Executor`] runs the model. The server gives each half a thread of its own, and
//! passes the same messages between them.

mod adapter;
mod adapter_registry;
mod builder;
mod cache;
mod control;
mod draft;
mod ids;
mod info;
mod load;
mod options;
mod output;
mod request;
mod runner;
mod scheduler;
mod step;
mod sync_engine;
#[cfg(test)]
mod tests;
mod version;

pub use adapter::Adapter;
pub use adapter_registry::ListedAdapter;
pub use builder::EngineBuilder;
pub use cache::{CacheEvent, CacheScope, CapacityRequest};
pub use control::{
    Command, CommandId, CommandOutcome, EngineCore, Event, Pause, SequenceEvent, UpdateError, Updater, WeightUpdate,
};
pub use draft::{DraftSizing, DrafterPass, remembered_reply_bytes};
pub use ids::{SequenceId, TenantId};
pub use info::{ImageInput, ModelInfo};
pub use load::{AdapterLimits, DraftSource, DraftSpec, LoadOptions};
pub use options::EngineOptions;
pub use output::{
    Channel, ChoiceUsage, Delta, Failure, Finish, OutputToken, Progress, PromptReport, ReplyBuilder, SizedDelta,
    VerifiedDraft,
};
pub use request::{
    CandidatePrompts, ImageSpan, InvalidRequest, OutputRules, Outputs, Prompt, PromptScores, Request, SampledTokens,
    ScoreKind, ScorePlace, ScoredRows, ValidRequest, common_length,
};
pub use scheduler::{Load, TenantLimits};
pub use step::{EngineDead, Executor, ExecutorReply, ExecutorRequest, StepInput, StepOutcome, StepOutput, StepTimes};
pub use sync_engine::{Engine, EngineParts};
pub use version::WeightVersion;
