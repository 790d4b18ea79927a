//! Errors from the Hub and the cache, and which of them are worth retrying.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use backon::{BlockingRetryable, ExponentialBuilder};

const TRIES: usize = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum HubError {
    #[error("the Hub refused it; check the name, and set HF_TOKEN if the model is private or gated")]
    Refused,
    #[error("the Hub has no such revision")]
    NoRevision,
    #[error("the download failed: the Hub answered {status}")]
    Status { status: u16, retry_after: Option<Duration> },
    /// The connection failed or timed out, or the bytes don't match the announced size or hash.
    #[error("the download failed: {0}")]
    Transfer(String),
    #[error("the download failed: the Hub's answer has no valid {0}")]
    Malformed(&'static str),
    #[error("the Hugging Face cache can't be written: {0}")]
    Cache(#[from] std::io::Error),
}

impl HubError {
    pub fn transfer(cause: impl ToString) -> Self {
        Self::Transfer(cause.to_string())
    }

    pub fn is_overload(&self) -> bool {
        matches!(self, Self::Status { status: 408 | 429 | 500.., .. })
    }

    pub fn is_passing(&self) -> bool {
        self.is_overload() || matches!(self, Self::Transfer(_))
    }
}

/// Runs `attempt` up to `TRIES` times with exponential backoff, as long as `is_worth_retrying` accepts the error.
pub fn retrying<T>(
    subject: &str,
    is_worth_retrying: fn(&HubError) -> bool,
    attempt: impl FnMut() -> Result<T, HubError>,
) -> Result<T, HubError> {
    let pause = Rc::new(Cell::new(Duration::ZERO));
    let chosen = Rc::clone(&pause);
    let sleep = move |_| std::thread::sleep(chosen.get());
    // The Hub's `Retry-After` header overrides the backoff delay.
    let choose_pause = |error: &HubError, backoff: Duration| {
        let asked = if let HubError::Status { retry_after, .. } = error { *retry_after } else { None };
        pause.set(asked.unwrap_or(backoff).min(LONGEST_PAUSE));
        tracing::warn!("{subject}: {error}; trying again in {:.2} s", pause.get().as_secs_f64());
    };
    let backoff = ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_max_times(TRIES - 1);
    attempt.retry(backoff).when(is_worth_retrying).notify(choose_pause).sleep(sleep).call()
}
