//! Counts the requests in flight, so that a shutdown can wait for them.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

#[derive(Default)]
pub struct Traffic {
    draining: AtomicBool,
    in_flight: Arc<AtomicUsize>,
}

pub struct InFlight(Arc<AtomicUsize>);

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

impl Traffic {
    /// Counts a request as in flight, or returns `None` while the server is draining. The count rises before the check,
    /// so that a drain can't miss a request that got in.
    pub(super) fn enter(&self) -> Option<InFlight> {
        self.in_flight.fetch_add(1, SeqCst);
        let in_flight = InFlight(Arc::clone(&self.in_flight));
        if self.is_draining() { None } else { Some(in_flight) }
    }

    pub fn drain(&self) {
        self.draining.store(true, SeqCst);
    }

    pub fn is_draining(&self) -> bool {
        self.draining.load(SeqCst)
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.load(SeqCst)
    }
}
