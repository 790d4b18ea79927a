//! A tenant, and one request's claim on its account.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::account::{Account, Policy, Refusal};
use crate::engine::{TenantId, TenantLimits};
use crate::server::telemetry::TenantMetrics;

/// Parsing or writing more bytes than this takes long, so such jobs have threads of their own.
const LARGE_JOB_BYTES: usize = 64 << 10;
/// A tenant gets about one thread for parsing and writing for every so many cores.
const CORES_PER_THREAD: usize = 4;

pub struct Tenant {
    pub id: TenantId,
    pub name: String,
    pub metrics: TenantMetrics,
    account: Mutex<Account>,
    memory_limit: usize,
    /// The first semaphore limits the tenant's small jobs, and the second its large ones.
    threads: [Arc<Semaphore>; 2],
    large_jobs: LargeJobs,
}

fn threads_per_tenant() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).div_ceil(CORES_PER_THREAD)
}

/// Limits the large jobs of all tenants together, since one takes many times the memory that its tenant is charged for.
#[derive(Clone)]
pub(super) struct LargeJobs(Arc<Semaphore>);

impl Default for LargeJobs {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(2 * threads_per_tenant())))
    }
}

impl Tenant {
    pub(super) fn new(
        id: TenantId,
        name: &str,
        metrics: TenantMetrics,
        memory_limit: usize,
        large_jobs: LargeJobs,
    ) -> Self {
        let account = Mutex::new(Account::new(Policy::default(), Instant::now()));
        let threads = [1, 0].map(|extra| Arc::new(Semaphore::new(threads_per_tenant() + extra)));
        Self { id, name: name.to_owned(), metrics, account, memory_limit, threads, large_jobs }
    }

    pub(super) fn set_policy(&self, policy: Policy) {
        self.metrics.weight.set(policy.weight);
        self.account.lock().policy = policy;
    }

    pub fn limits(&self) -> TenantLimits {
        let Policy { weight, max_concurrent, .. } = self.account.lock().policy;
        TenantLimits { weight, max_running: max_concurrent.unwrap_or(usize::MAX) }
    }

    /// Waits for permits to do blocking work on so many bytes, so that one tenant's flood can't take every thread.
    pub async fn thread_for(&self, bytes: usize) -> Vec<OwnedSemaphorePermit> {
        let [small, large] = &self.threads;
        let queues: &[_] = if bytes > LARGE_JOB_BYTES { &[large, &self.large_jobs.0] } else { &[small] };
        let mut permits = Vec::new();
        for queue in queues {
            permits.push(Arc::clone(queue).acquire_owned().await.expect("the semaphore is never closed"));
        }
        permits
    }
}

#[derive(Clone, Copy, Default)]
enum RequestStage {
    #[default]
    Outside,
    Queued(Instant),
    Running,
}

#[derive(Default)]
struct Claim {
    place: RequestStage,
    held_bytes: usize,
    prompt_tokens: usize,
    generated_tokens: usize,
}

/// One request's claim on its tenant's memory, queue and token rate. Dropping it gives back whatever it still holds.
pub struct Ticket {
    pub tenant: Arc<Tenant>,
    /// The request's id in the logs.
    pub request_id: String,
    claim: Mutex<Claim>,
}

impl Ticket {
    pub fn new(tenant: Arc<Tenant>, request_id: String) -> Self {
        Self { tenant, request_id, claim: Mutex::default() }
    }

    fn settle<T>(&self, change: impl FnOnce(&mut Claim, &mut Account) -> T) -> T {
        change(&mut self.claim.lock(), &mut self.tenant.account.lock())
    }

    fn ask(&self, ask: impl FnOnce(&mut Claim, &mut Account) -> Result<(), Refusal>) -> Result<(), Refusal> {
        self.settle(ask).inspect_err(|refusal| self.tenant.metrics.refused(refusal.reason()))
    }

    /// Charges `bytes` of memory to the tenant, or refuses them. A request that is alone always passes, since the
    /// limits on a body and on a reply bound it.
    pub fn hold(&self, bytes: usize) -> Result<(), Refusal> {
        let limit = self.tenant.memory_limit;
        self.ask(|claim, account| {
            if account.held_bytes + bytes > limit && account.held_bytes > claim.held_bytes {
                return Err(Refusal::Memory { limit, retry: account.retry() });
            }
            claim.held_bytes += bytes;
            account.held_bytes += bytes;
            Ok(())
        })
    }

    pub fn release(&self, bytes: usize) {
        self.settle(|claim, account| {
            let bytes = bytes.min(claim.held_bytes);
            claim.held_bytes -= bytes;
            account.held_bytes -= bytes;
        });
    }

    pub fn enqueue(&self) -> Result<(), Refusal> {
        let now = Instant::now();
        self.ask(|claim, account| account.enqueue(now).map(|()| claim.place = RequestStage::Queued(now)))
    }

    /// Charges the prompt's tokens to the tenant. The rate is checked again, since a whole burst may have been queued
    /// before any of it was counted.
    pub fn pay_for_prompt(&self, tokens: usize) -> Result<(), Refusal> {
        let now = Instant::now();
        self.ask(|claim, account| {
            account.check_rate(now)?;
            account.spend(tokens, now);
            claim.prompt_tokens = tokens;
            Ok(())
        })
    }

    pub fn pay_for_generated(&self, tokens: usize, now: Instant) {
        self.settle(|claim, account| {
            account.spend(tokens, now);
            claim.generated_tokens += tokens;
        });
    }

    /// Returns the request's counts of prompt tokens and of generated tokens.
    pub fn tokens(&self) -> (usize, usize) {
        self.settle(|claim, _| (claim.prompt_tokens, claim.generated_tokens))
    }

    /// Moves the request from queued to running, when the first of its sequences enters a step.
    pub fn start(&self, now: Instant) {
        self.settle(|claim, account| {
            if let RequestStage::Queued(since) = claim.place {
                (account.queued, account.running) = (account.queued - 1, account.running + 1);
                (account.last_wait, claim.place) = (now.saturating_duration_since(since), RequestStage::Running);
            }
        });
    }

    /// Takes the request out of its tenant's count of queued or running requests.
    pub fn leave(&self) {
        self.settle(|claim, account| match std::mem::take(&mut claim.place) {
            RequestStage::Outside => {}
            RequestStage::Queued(_) => account.queued -= 1,
            RequestStage::Running => account.running -= 1,
        });
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.leave();
        self.release(usize::MAX);
    }
}
