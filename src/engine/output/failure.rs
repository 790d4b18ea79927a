//! Why a sequence ended without a whole reply.

use std::io;
use std::sync::Arc;

use crate::backend::BackendError;
use crate::sampling::{RecordMismatch, RowError};

#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    /// The request's own constraints leave no way to go on.
    #[error(transparent)]
    Impossible(RowError),
    #[error("it is not the fingerprint that is served, which is {served}")]
    OtherFingerprint { served: String },
    #[error(transparent)]
    Row(RowError),
    #[error(transparent)]
    Records(#[from] RecordMismatch),
    #[error("the prompt's logprob records don't match its tokens")]
    PromptRecords,
    /// The whole step failed, for every sequence in it.
    #[error(transparent)]
    Backend(Arc<BackendError>),
    #[error("a step of the model panicked")]
    Panic,
    #[error("could not write the logit dump: {0}")]
    Dump(Arc<io::Error>),
}

impl From<RowError> for Failure {
    fn from(error: RowError) -> Self {
        match error {
            RowError::NothingAllowed | RowError::Grammar(_) => Self::Impossible(error),
            _ => Self::Row(error),
        }
    }
}
