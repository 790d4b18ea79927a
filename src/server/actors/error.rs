//! The reasons why a valid request can end without a complete reply.

use crate::budget::Shortage;
use crate::engine::Failure;
use crate::server::tenant::Refusal;

#[derive(Clone, Debug, thiserror::Error)]
pub enum RequestError {
    #[error(transparent)]
    Failed(#[from] Failure),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Shortage(#[from] Shortage),
    #[error("the server is shutting down")]
    ShuttingDown,
    #[error("the server is paused")]
    Paused,
    #[error("the engine has stopped")]
    EngineStopped,
    #[error("the request ended before its reply was whole")]
    Unfinished,
}

impl RequestError {
    pub fn is_server_fault(&self) -> bool {
        !matches!(
            self,
            Self::Failed(Failure::Impossible(_) | Failure::OtherFingerprint { .. })
                | Self::Refused(_)
                | Self::Shortage(_)
                | Self::ShuttingDown
                | Self::Paused
        )
    }
}
