//! A tenant, and the admission permit that counts one request against the tenant's limits.

use std::sync::Arc;
use std::time::Instant;

use crossbeam_channel::Sender;
use parking_lot::Mutex;
use tokio::sync::mpsc::UnboundedSender;

use super::account::{Account, Policy, Refusal};
use super::activity::Activity;
use super::threads::TenantThreads;
use crate::budget::{Budget, MemoryPool, TenantMemory};
use crate::engine::{Load, TenantId, TenantLimits};
use crate::server::telemetry::TenantMetrics;

pub struct Tenant {
    pub id: TenantId,
    pub name: String,
    pub metrics: TenantMetrics,
    pub memory: Arc<TenantMemory>,
    pub threads: TenantThreads,
    pub activity: Activity,
    pub(in crate::server) account: Mutex<Account>,
    /// A message here makes a replica with a shared store report its tenants' use at once.
    load_changes: Sender<()>,
    removals: UnboundedSender<TenantId>,
}

/// Announces the tenant's removal. The roster and every request hold a reference to their tenant, so once it is
/// dropped, nothing more can be cached or stored for it.
impl Drop for Tenant {
    fn drop(&mut self) {
        self.removals.send(self.id).ok();
    }
}

impl Tenant {
    pub(super) fn new(
        id: TenantId,
        name: &str,
        metrics: TenantMetrics,
        pool: Arc<MemoryPool>,
        removals: UnboundedSender<TenantId>,
        load_changes: Sender<()>,
    ) -> Self {
        let account = Mutex::new(Account::new(Policy::default(), Instant::now()));
        let memory = TenantMemory::new(pool, id, metrics.memory.clone());
        Self {
            id,
            name: name.to_owned(),
            metrics,
            memory,
            threads: TenantThreads::default(),
            activity: Activity::default(),
            account,
            load_changes,
            removals,
        }
    }

    pub(super) fn set_policy(&self, policy: Policy) {
        self.metrics.weight.set(policy.weight);
        self.account.lock().policy = policy;
    }

    pub fn limits(&self) -> TenantLimits {
        let account = self.account.lock();
        TenantLimits { weight: account.policy.weight, max_running: account.max_running() }
    }

    pub fn set_load(&self, load: Load) {
        self.metrics.set_load(load);
        let mut account = self.account.lock();
        let earlier = std::mem::replace(&mut account.load, load);
        if account.policy.max_concurrent.is_some() && earlier.running + earlier.waiting != load.running + load.waiting {
            self.load_changes.try_send(()).ok();
        }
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
    prompt_tokens: usize,
    generated_tokens: usize,
}

/// Counts one request against its tenant's queue and token rate limits. Dropping the permit takes the request out of
/// the tenant's counts.
pub struct AdmissionPermit {
    pub tenant: Arc<Tenant>,
    /// The request's id in the logs.
    pub request_id: String,
    pub budget: Budget,
    claim: Mutex<Claim>,
}

impl AdmissionPermit {
    pub fn new(tenant: Arc<Tenant>, request_id: String) -> Self {
        Self { budget: Budget::new(Arc::clone(&tenant.memory)), tenant, request_id, claim: Mutex::default() }
    }

    fn settle<T>(&self, change: impl FnOnce(&mut Claim, &mut Account) -> T) -> T {
        change(&mut self.claim.lock(), &mut self.tenant.account.lock())
    }

    fn ask(&self, ask: impl FnOnce(&mut Claim, &mut Account) -> Result<(), Refusal>) -> Result<(), Refusal> {
        self.settle(ask).inspect_err(|refusal| self.tenant.metrics.refused(refusal.reason()))
    }

    pub fn enqueue(&self) -> Result<(), Refusal> {
        let now = Instant::now();
        self.ask(|claim, account| {
            account.enqueue(now)?;
            claim.place = RequestStage::Queued(now);
            Ok(())
        })
    }

    /// Charges the prompt's tokens to the tenant. The rate is checked again, since a whole burst may have been queued
    /// before any of it was counted. A request that the server runs again has already paid.
    pub fn pay_for_prompt(&self, tokens: usize) -> Result<(), Refusal> {
        let now = Instant::now();
        self.ask(|claim, account| {
            if claim.prompt_tokens > 0 {
                return Ok(());
            }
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
                account.queued -= 1;
                account.running += 1;
                account.last_wait = now.saturating_duration_since(since);
                claim.place = RequestStage::Running;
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

impl Drop for AdmissionPermit {
    fn drop(&mut self) {
        self.leave();
    }
}
