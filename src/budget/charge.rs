//! One request's charges on its tenant's memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::pool::{Margin, MemoryMetrics, MemoryPool, Purpose, Shortage, TenantMemory};
use crate::engine::TenantId;

struct Account {
    memory: Arc<TenantMemory>,
    bytes: AtomicUsize,
    queue_bytes: AtomicUsize,
    is_abandoned: AtomicBool,
}

/// A handle to one request's account.
#[derive(Clone)]
pub struct Budget(Arc<Account>);

impl Budget {
    pub fn new(memory: Arc<TenantMemory>) -> Self {
        Self(Arc::new(Account {
            memory,
            bytes: AtomicUsize::new(0),
            queue_bytes: AtomicUsize::new(0),
            is_abandoned: AtomicBool::new(false),
        }))
    }

    /// Creates a budget for a request that runs outside a server. The request has a pool of `bytes` to itself.
    pub fn alone(bytes: usize) -> Self {
        Self::new(TenantMemory::new(MemoryPool::new(bytes, None), TenantId::default(), MemoryMetrics::unrecorded()))
    }

    pub fn tenant(&self) -> TenantId {
        self.0.memory.id
    }

    pub fn grammar_cache_limit(&self) -> usize {
        self.0.memory.grammar_cache_limit()
    }

    pub fn response_store_limit(&self) -> usize {
        self.0.memory.response_store_limit()
    }

    /// Returns a new budget of the same tenant, for memory that outlives this request.
    pub fn of_same_tenant(&self) -> Self {
        Self::new(Arc::clone(&self.0.memory))
    }

    pub fn empty_charge(&self, purpose: Purpose) -> Charge {
        Charge { budget: self.clone(), purpose, bytes: 0, from_headroom: 0 }
    }

    pub fn charge(&self, purpose: Purpose, bytes: usize) -> Result<Charge, Shortage> {
        let mut charge = self.empty_charge(purpose);
        charge.grow(bytes)?;
        Ok(charge)
    }

    /// Fails if the request's current charges plus `bytes` could never fit, even on an idle server.
    pub fn check_fits(&self, bytes: usize) -> Result<(), Shortage> {
        self.0.memory.check_fits(self.0.bytes.load(Relaxed).saturating_add(bytes))
    }

    /// Makes every later [`Charge::grow`] fail. Memory is charged before the work that needs it, so this stops the work
    /// of a request whose client has left.
    pub fn abandon(&self) {
        self.0.is_abandoned.store(true, Relaxed);
    }
}

/// An amount of memory that stays charged to a tenant until this value is dropped. Store it next to the data that it
/// accounts for.
pub struct Charge {
    budget: Budget,
    purpose: Purpose,
    bytes: usize,
    /// The part of `bytes` that came from the tenant's headroom. It is split off or freed before the rest.
    from_headroom: usize,
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Returns the part that was not taken from the headroom.
    pub fn spare_bytes(&self) -> usize {
        self.bytes - self.from_headroom
    }

    pub fn grow(&mut self, bytes: usize) -> Result<(), Shortage> {
        if self.budget.0.is_abandoned.load(Relaxed) {
            return Err(Shortage::Abandoned);
        }
        if bytes > 0 {
            self.budget.check_fits(bytes)?;
            self.try_grow(bytes).inspect_err(|_| self.budget.0.memory.count_refusal())?;
        }
        Ok(())
    }

    /// Grows the charge for memory that the request can do without. A failure is not counted in the refusal metric.
    pub fn try_grow(&mut self, bytes: usize) -> Result<(), Shortage> {
        let account = &self.budget.0;
        account.memory.grow(self.purpose, self.bytes, self.bytes + bytes, account.queue_bytes.load(Relaxed))?;
        self.add(bytes);
        Ok(())
    }

    /// Asks for `bytes` more for a sequence, of which up to `headroom_bytes` may come from the headroom. Returns false
    /// if the sequence must wait.
    pub fn grow_sequence(&mut self, bytes: usize, headroom_bytes: usize, margin: Margin) -> bool {
        assert!(self.purpose == Purpose::Sequences);
        let Some(from_headroom) = self.budget.0.memory.grow_sequence(bytes, headroom_bytes, margin) else {
            return false;
        };
        self.from_headroom += from_headroom;
        self.add(bytes);
        true
    }

    /// Sets the charge to `bytes` regardless of the limits. Use it for memory that is already allocated, or that is
    /// bounded in some other way.
    pub fn force_to(&mut self, bytes: usize) {
        if bytes > self.bytes {
            self.budget.0.memory.resize(self.purpose, self.bytes, bytes, 0);
            self.add(bytes - self.bytes);
        } else {
            self.shrink(self.bytes - bytes);
        }
    }

    fn add(&mut self, bytes: usize) {
        for counter in self.counters() {
            counter.fetch_add(bytes, Relaxed);
        }
        self.bytes += bytes;
    }

    fn take_headroom(&mut self, most: usize) -> usize {
        let taken = self.from_headroom.min(most);
        self.from_headroom -= taken;
        taken
    }

    pub fn shrink(&mut self, bytes: usize) {
        if bytes > 0 {
            let to_headroom = self.take_headroom(bytes);
            self.budget.0.memory.resize(self.purpose, self.bytes, self.bytes - bytes, to_headroom);
            for counter in self.counters() {
                counter.fetch_sub(bytes, Relaxed);
            }
            self.bytes -= bytes;
        }
    }

    /// Moves `bytes` of this charge into a new one.
    pub fn split(&mut self, bytes: usize) -> Self {
        assert!(self.purpose != Purpose::Headroom, "such charges count by their size");
        self.bytes -= bytes;
        let from_headroom = self.take_headroom(bytes);
        Self { budget: self.budget.clone(), purpose: self.purpose, bytes, from_headroom }
    }

    pub fn merge(&mut self, mut other: Self) {
        assert!(self.purpose == other.purpose && self.purpose != Purpose::Headroom);
        self.bytes += std::mem::take(&mut other.bytes);
        self.from_headroom += std::mem::take(&mut other.from_headroom);
    }

    fn counters(&self) -> impl Iterator<Item = &AtomicUsize> {
        let account = &self.budget.0;
        [&account.bytes].into_iter().chain((self.purpose == Purpose::Queue).then_some(&account.queue_bytes))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.shrink(self.bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::remembered_reply_bytes;

    const MIB: usize = 1 << 20;

    /// Each of the two tenants has a reserve of 50 MiB, and 300 MiB are common.
    fn tenants(queue_limit: usize) -> [Arc<TenantMemory>; 2] {
        let pool = MemoryPool::new(400 * MIB + remembered_reply_bytes(2), Some(queue_limit));
        pool.divide_among(2);
        [0, 1].map(|id| TenantMemory::new(Arc::clone(&pool), TenantId(id), MemoryMetrics::unrecorded()))
    }

    fn charge(tenant: &Arc<TenantMemory>, purpose: Purpose, mib: usize) -> Result<Charge, Shortage> {
        Budget::new(Arc::clone(tenant)).charge(purpose, mib * MIB)
    }

    #[test]
    fn tenants_together_fit_the_pool_and_none_can_take_anothers_reserve() {
        let [flood, other] = tenants(usize::MAX);
        assert!(matches!(charge(&flood, Purpose::Work, 351), Err(Shortage::TooLarge { .. })));
        let held = [300, 50].map(|mib| charge(&flood, Purpose::Work, mib).unwrap());
        assert!(matches!(charge(&flood, Purpose::Queue, 1), Err(Shortage::Share { .. })));
        let _reserve = charge(&other, Purpose::Work, 50).unwrap();
        assert!(charge(&other, Purpose::Work, 1).is_err());
        drop(held);
        assert!(charge(&other, Purpose::Work, 300).is_ok());
    }

    #[test]
    fn only_a_lone_request_passes_the_queue_limit_and_work_is_outside_it() {
        let [tenant, _] = tenants(10 * MIB);
        let lone = charge(&tenant, Purpose::Queue, 20).unwrap();
        assert!(matches!(charge(&tenant, Purpose::Queue, 1), Err(Shortage::Queue { .. })));
        assert!(charge(&tenant, Purpose::Work, 100).is_ok());
        drop(lone);
        assert!(charge(&tenant, Purpose::Queue, 1).is_ok());
    }

    #[test]
    fn a_tenant_keeps_headroom_for_its_largest_request_only() {
        let [tenant, _] = tenants(usize::MAX);
        let mut peaks: Vec<_> = [100, 100, 200].map(|mib| charge(&tenant, Purpose::Headroom, mib).unwrap()).into();
        assert!(charge(&tenant, Purpose::Work, 151).is_err() && charge(&tenant, Purpose::Work, 150).is_ok());
        peaks.truncate(1);
        assert!(charge(&tenant, Purpose::Work, 251).is_err() && charge(&tenant, Purpose::Work, 250).is_ok());
    }

    #[test]
    fn the_headroom_is_there_when_all_else_is_taken_and_comes_back_when_a_reply_is_read() {
        let [tenant, other] = tenants(usize::MAX);
        let sequence = || Budget::new(Arc::clone(&tenant)).empty_charge(Purpose::Sequences);
        let _peak = charge(&tenant, Purpose::Headroom, 110).unwrap();
        // 240 MiB are spare. A starting sequence must leave half of that free, and a growing one an eighth.
        let mut later = sequence();
        assert!(
            !later.grow_sequence(121 * MIB, 0, Margin::Starting) && later.grow_sequence(120 * MIB, 0, Margin::Starting)
        );
        assert!(
            !later.grow_sequence(91 * MIB, 0, Margin::Growing) && later.grow_sequence(90 * MIB, 0, Margin::Growing)
        );
        let _rest = charge(&other, Purpose::Work, 80).unwrap();
        assert!(charge(&other, Purpose::Work, 1).is_err());

        let mut oldest = sequence();
        assert!(oldest.grow_sequence(110 * MIB, 110 * MIB, Margin::Growing));
        let unread = oldest.split(60 * MIB);
        drop(oldest);
        assert!(!sequence().grow_sequence(51 * MIB, 51 * MIB, Margin::Growing));
        drop(unread);
        assert!(charge(&other, Purpose::Work, 1).is_err());
        assert!(sequence().grow_sequence(110 * MIB, 110 * MIB, Margin::Growing));
    }

    #[test]
    fn by_default_a_lone_tenant_may_use_the_whole_pool_and_one_of_several_half() {
        for (count, fits) in [(1, true), (2, false)] {
            let pool = MemoryPool::new(4000 * MIB, None);
            pool.divide_among(count);
            let tenant = TenantMemory::new(pool, TenantId(0), MemoryMetrics::unrecorded());
            let _first = charge(&tenant, Purpose::Queue, 1900).unwrap();
            assert_eq!(charge(&tenant, Purpose::Queue, 1500).is_ok(), fits);
        }
    }
}
