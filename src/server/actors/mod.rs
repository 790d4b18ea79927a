//! Drives the engine for a server, with an actor for each request, one for the scheduler, and the executor on its own
//! thread.

mod accounting;
mod controls;
mod error;
mod executor_thread;
mod handle;
mod request_actor;
mod scheduler_actor;

pub use controls::EngineControls;
pub use error::RequestError;
pub use handle::EngineHandle;
pub use request_actor::{HeldDelta, Reply};
