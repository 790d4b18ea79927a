//! When a tenant's clients last took in part of any reply.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

/// A client may send many requests and read the replies in order. It has not left while it gets on with any of them.
#[derive(Clone, Default)]
pub struct Activity(Arc<Mutex<Option<Instant>>>);

impl Activity {
    pub fn note(&self) {
        *self.0.lock() = Some(Instant::now());
    }

    pub fn latest(&self) -> Option<Instant> {
        *self.0.lock()
    }
}
