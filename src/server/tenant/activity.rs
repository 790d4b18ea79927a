//! The last time that any of a tenant's clients read part of a reply.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

/// A client may send many requests and read the replies one after another. While it reads any one of them, its other
/// connections must not time out.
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
