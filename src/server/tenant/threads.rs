//! A tenant's threads for work outside the model: parsing, tokenizing, compiling grammars and writing replies.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::host;

/// For each kind of job, a tenant gets about one thread per this many cores.
const CORES_PER_THREAD: usize = 4;

/// Each kind has its own threads, so that a quick job never waits behind a long one.
#[derive(Clone, Copy)]
pub enum Job {
    SmallBody,
    LargeBody,
    Reply,
}

/// Each tenant has its own thread limits, so a slow job delays only the tenant that it belongs to.
pub struct TenantThreads {
    permits: [Arc<Semaphore>; 3],
    cores: u32,
    unbilled_nanoseconds: AtomicU64,
}

impl Default for TenantThreads {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let permits = [1, 0, 0].map(|extra| Arc::new(Semaphore::new(cores.div_ceil(CORES_PER_THREAD) + extra)));
        Self { permits, cores: cores as u32, unbilled_nanoseconds: AtomicU64::new(0) }
    }
}

impl TenantThreads {
    pub async fn permit(&self, job: Job) -> OwnedSemaphorePermit {
        Arc::clone(&self.permits[job as usize]).acquire_owned().await.expect("the semaphore is never closed")
    }

    /// Runs `work` on the calling thread, and bills its CPU time to the tenant. The thread's priority is lowered
    /// permanently, so that it yields to the model's threads.
    pub fn run<T>(&self, work: impl FnOnce() -> T) -> T {
        host::lower_thread_priority();
        let start = host::thread_time();
        let result = work();
        self.add_time(host::thread_time().saturating_sub(start));
        result
    }

    /// Bills the tenant for CPU time that one thread used.
    pub fn add_time(&self, time: Duration) {
        self.unbilled_nanoseconds.fetch_add(time.as_nanos() as u64, Ordering::Relaxed);
    }

    pub fn forget_time_beyond(&self, most: Duration) {
        self.unbilled_nanoseconds.fetch_min(most.as_nanos() as u64, Ordering::Relaxed);
    }

    /// Returns the CPU time billed since the last call, divided by the number of cores. That makes it comparable to the
    /// time of a step, which uses every core.
    pub fn take_machine_time(&self) -> Duration {
        Duration::from_nanos(self.unbilled_nanoseconds.swap(0, Ordering::Relaxed)) / self.cores
    }
}
