//! Controls an engine: the order of steps, pauses, aborts and weight updates.

mod command;
mod core;
mod updater;

pub use command::{Command, CommandId, CommandOutcome, Pause, WeightUpdate};
pub use updater::{UpdateError, Updater};

pub use self::core::{EngineCore, Event, Paused, SequenceEvent};
