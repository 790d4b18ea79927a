//! Divides the memory for requests among the tenants.
//!
//! A quarter of it is split evenly into reserves, so that no tenant can shut another out. The rest goes to whoever
//! asks first.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::engine::{TenantId, remembered_reply_bytes};
use crate::server::telemetry::MemoryMetrics;

const RESERVED_DIVISOR: usize = 4;
const MAX_STORED_RESPONSE_BYTES: usize = 256 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// Bodies, waiting requests and unread replies, which `--tenant-memory-mib` limits too.
    Queue,
    /// Parsing, tokenizing, grammars, and what a sequence's state gains as it runs.
    Work,
    /// The state that one of a request's sequences needs to start. Only the tenant's largest counts, and only while
    /// its running sequences take less: that lets one always start, and makes the others wait instead of failing.
    NextSequence,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Shortage {
    #[error("its requests and unread replies take more than {} MiB (the server's --tenant-memory-mib)", limit >> 20)]
    Queue { limit: usize },
    #[error("its requests take its whole share of the server's memory for requests ({} MiB in all)", total >> 20)]
    Share { total: usize },
    #[error(
        "it needs at least {} MiB of memory, and the server's memory limit leaves one request {} MiB beside the \
         weights and the KV cache",
        needed.div_ceil(1 << 20), limit >> 20
    )]
    TooLarge { needed: usize, limit: usize },
    #[error("its client has left")]
    Abandoned,
}

#[derive(Default)]
struct Usage {
    queue: usize,
    work: usize,
    running_sequences: usize,
    /// Counts the charges for [`Purpose::NextSequence`] by their size.
    next_sequences: BTreeMap<usize, usize>,
    peak: usize,
}

impl Usage {
    fn sequences(&self) -> usize {
        self.running_sequences.max(self.next_sequences.last_key_value().map_or(0, |(&bytes, _)| bytes))
    }

    fn total(&self) -> usize {
        self.queue + self.work + self.sequences()
    }

    fn resize(&mut self, purpose: Purpose, old: usize, new: usize) {
        match purpose {
            Purpose::Queue => self.queue = self.queue - old + new,
            Purpose::Work => self.work = self.work - old + new,
            Purpose::NextSequence => {
                self.next_sequences.entry(old).and_modify(|count| *count -= 1);
                *self.next_sequences.entry(new).or_default() += 1;
                self.next_sequences.retain(|&bytes, &mut count| bytes > 0 && count > 0);
            }
        }
    }
}

#[derive(Default)]
struct Ledger {
    /// Each tenant has this much to itself.
    reserve: usize,
    common: usize,
    /// The sum of what the tenants hold beyond their reserves.
    common_in_use: usize,
    tenants: HashMap<TenantId, Usage>,
}

impl Ledger {
    fn change(&mut self, tenant: TenantId, change: impl FnOnce(&mut Usage)) {
        let usage = self.tenants.entry(tenant).or_default();
        self.common_in_use -= usage.total().saturating_sub(self.reserve);
        change(usage);
        self.common_in_use += usage.total().saturating_sub(self.reserve);
    }

    fn grammar_cache_limit(&self) -> usize {
        self.reserve / RESERVED_DIVISOR
    }

    fn response_store_limit(&self) -> usize {
        (self.reserve / RESERVED_DIVISOR).min(MAX_STORED_RESPONSE_BYTES)
    }

    /// Returns the most that a request can get when nothing else is running.
    fn request_limit(&self) -> usize {
        self.reserve + self.common - self.grammar_cache_limit() - self.response_store_limit()
    }
}

pub struct MemoryPool {
    bytes: usize,
    queue_limit: usize,
    ledger: Mutex<Ledger>,
}

impl MemoryPool {
    /// `queue_limit` is the most that one tenant may hold for [`Purpose::Queue`].
    pub fn new(bytes: usize, queue_limit: usize) -> Arc<Self> {
        let pool = Self { bytes, queue_limit, ledger: Mutex::default() };
        pool.divide_among(1);
        Arc::new(pool)
    }

    pub fn divide_among(&self, tenants: usize) {
        let bytes = self.bytes - remembered_reply_bytes(tenants).min(self.bytes / 2);
        let (ledger, reserved) = (&mut *self.ledger.lock(), bytes / RESERVED_DIVISOR);
        (ledger.reserve, ledger.common) = (reserved / tenants.max(1), bytes - reserved);
        ledger.common_in_use = ledger.tenants.values().map(|usage| usage.total().saturating_sub(ledger.reserve)).sum();
    }
}

/// One tenant's part of the pool.
pub struct TenantMemory {
    pool: Arc<MemoryPool>,
    pub(super) id: TenantId,
    metrics: MemoryMetrics,
}

impl TenantMemory {
    pub fn new(pool: Arc<MemoryPool>, id: TenantId, metrics: MemoryMetrics) -> Arc<Self> {
        Arc::new(Self { pool, id, metrics })
    }

    /// Returns the most that the tenant's cached grammars may take.
    pub fn grammar_cache_limit(&self) -> usize {
        self.pool.ledger.lock().grammar_cache_limit()
    }

    pub fn response_store_limit(&self) -> usize {
        self.pool.ledger.lock().response_store_limit()
    }

    /// Returns the most that the tenant's running sequences may take when they start. Half of what is free stays for
    /// their growth, and for new requests.
    pub fn sequence_limit(&self) -> usize {
        let ledger = self.pool.ledger.lock();
        let (total, sequences) =
            ledger.tenants.get(&self.id).map_or((0, 0), |usage| (usage.total(), usage.sequences()));
        (sequences + ledger.reserve.saturating_sub(total) + ledger.common.saturating_sub(ledger.common_in_use)) / 2
    }

    pub fn set_running_sequences(&self, bytes: usize) {
        let mut ledger = self.pool.ledger.lock();
        ledger.change(self.id, |usage| usage.running_sequences = bytes);
        self.publish(&mut ledger);
    }

    pub(super) fn check_fits(&self, needed: usize) -> Result<(), Shortage> {
        let limit = self.pool.ledger.lock().request_limit();
        if needed <= limit {
            return Ok(());
        }
        self.metrics.refusals.increment(1);
        Err(Shortage::TooLarge { needed, limit })
    }

    /// Raises a charge. `own_queue` is what its request already holds for the queue: a tenant's only request may pass
    /// that limit, though not the pool's.
    pub(super) fn grow(&self, purpose: Purpose, old: usize, new: usize, own_queue: usize) -> Result<(), Shortage> {
        let mut ledger = self.pool.ledger.lock();
        let (queue, in_use) = (ledger.tenants.get(&self.id).map_or(0, |usage| usage.queue), ledger.common_in_use);
        if purpose == Purpose::Queue && queue + new - old > self.pool.queue_limit && queue > own_queue {
            return Err(Shortage::Queue { limit: self.pool.queue_limit });
        }
        ledger.change(self.id, |usage| usage.resize(purpose, old, new));
        if ledger.common_in_use > ledger.common.max(in_use) {
            ledger.change(self.id, |usage| usage.resize(purpose, new, old));
            return Err(Shortage::Share { total: self.pool.bytes });
        }
        self.publish(&mut ledger);
        Ok(())
    }

    pub(super) fn count_refusal(&self) {
        self.metrics.refusals.increment(1);
    }

    pub(super) fn shrink(&self, purpose: Purpose, old: usize, new: usize) {
        let mut ledger = self.pool.ledger.lock();
        ledger.change(self.id, |usage| usage.resize(purpose, old, new));
        self.publish(&mut ledger);
    }

    fn publish(&self, ledger: &mut Ledger) {
        let usage = ledger.tenants.entry(self.id).or_default();
        usage.peak = usage.peak.max(usage.total());
        self.metrics.bytes.set(usage.total() as f64);
        self.metrics.peak_bytes.set(usage.peak as f64);
    }
}
