//! Measures, on the device's own clock, how long the device waits for the host between two batches of launches.

use std::sync::Arc;
use std::time::Duration;

use super::driver::{Event, Gpu};
use crate::backend::Result;

pub struct IdleTimer {
    /// The first launches after a wait record this event. It is always the same one, so that a graph can record it.
    resumed: Event,
    /// The end of the device's last work, or `None` if more work has been sent since.
    idle_since: Option<Event>,
    /// The start of the wait that `resumed` ends. Its length is known only once the device has reached `resumed`.
    unmeasured: Option<Event>,
}

impl IdleTimer {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        Ok(Self { resumed: gpu.mark()?, idle_since: None, unmeasured: None })
    }

    /// Notes that launches are about to be sent. If they end a wait, it returns the event that they must record first.
    pub fn resume(&mut self) -> Option<&Event> {
        self.unmeasured = Some(self.idle_since.take()?);
        Some(&self.resumed)
    }

    /// Runs `wait`, which must wait for all the work that has been sent. Returns how long the device was idle before
    /// that work.
    pub fn finish(&mut self, gpu: &Arc<Gpu>, wait: impl FnOnce() -> Result<()>) -> Result<Duration> {
        if self.idle_since.is_none() {
            self.idle_since = Some(gpu.mark()?);
        }
        wait()?;
        self.unmeasured.take().map_or(Ok(Duration::ZERO), |start| self.resumed.since(&start))
    }

    /// Leaves the current wait out of the measurements.
    pub fn skip_wait(&mut self) {
        self.idle_since = None;
    }
}
