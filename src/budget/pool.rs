//! Divides the memory for requests among the tenants.
//!
//! A quarter of the memory is split evenly into per-tenant reserves, so that no tenant can starve another. The rest is
//! shared, first come, first served.
//!
//! An admitted request must be able to finish. Reserving every request's peak memory would admit far too few requests,
//! because few replies reach their `max_tokens`. Instead, each tenant reserves *headroom*: enough memory for the
//! largest peak among its requests. Only the tenant's oldest request may use the headroom, so that request can always
//! finish, and the next one then takes its place. The other requests grow while there is spare memory, and otherwise
//! wait.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use metrics::{Counter, Gauge};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::engine::{TenantId, remembered_reply_bytes};

const RESERVED_DIVISOR: usize = 4;
const MAX_STORED_RESPONSE_BYTES: usize = 256 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// Request bodies and waiting requests. They count toward the tenant's limit.
    Queue,
    /// Parsing, tokenizing, grammars and stored responses.
    Work,
    /// The state of running sequences, and replies that have not been read yet. They count toward the tenant's limit.
    Sequences,
    /// The most memory that a request can need. Only the tenant's largest such charge is reserved, minus what its
    /// sequences have already taken from it.
    Headroom,
}

/// How much memory a sequence must leave free, so that running sequences can grow and new requests can be admitted. The
/// tenant's sequence memory is divided by the variant's value to get the margin.
#[derive(Clone, Copy)]
pub enum Margin {
    /// A starting sequence must leave as much free as its tenant's sequences hold, because they will still grow.
    Starting = 1,
    /// A running sequence must leave a seventh of that amount free.
    Growing = 7,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Shortage {
    #[error("its requests and unread replies take more than {} MiB (the server's --tenant-memory-mib)", limit >> 20)]
    Queue { limit: usize },
    #[error("its requests take its whole share of the server's memory for requests ({} MiB in all)", total >> 20)]
    Share { total: usize },
    #[error(
        "it may need {} MiB of memory, and the server's memory limit leaves one request {} MiB beside the \
         weights and the KV cache",
        needed.div_ceil(1 << 20), limit >> 20
    )]
    TooLarge { needed: usize, limit: usize },
    #[error("the state of its grammar has grown past the memory that is left")]
    Grammar,
    #[error("its client has left")]
    Abandoned,
}

#[derive(Default)]
struct Usage {
    queue: usize,
    work: usize,
    sequences: usize,
    /// The part of `sequences` that was taken from the headroom.
    from_headroom: usize,
    /// Counts the charges for [`Purpose::Headroom`] by their size.
    request_peaks: BTreeMap<usize, usize>,
    peak: usize,
}

impl Usage {
    fn charged(&self) -> usize {
        self.queue + self.work + self.sequences
    }

    fn unused_headroom(&self) -> usize {
        let headroom = self.request_peaks.last_key_value().map_or(0, |(&bytes, _)| bytes);
        headroom.saturating_sub(self.from_headroom)
    }

    fn total(&self) -> usize {
        self.charged() + self.unused_headroom()
    }

    /// Returns what counts toward the tenant's limit.
    fn limited(&self) -> usize {
        self.queue + self.sequences
    }

    fn resize(&mut self, purpose: Purpose, old: usize, new: usize) {
        match purpose {
            Purpose::Queue => self.queue = self.queue - old + new,
            Purpose::Work => self.work = self.work - old + new,
            Purpose::Sequences => self.sequences = self.sequences - old + new,
            Purpose::Headroom => {
                self.request_peaks.entry(old).and_modify(|count| *count -= 1);
                *self.request_peaks.entry(new).or_default() += 1;
                self.request_peaks.retain(|&bytes, &mut count| bytes > 0 && count > 0);
            }
        }
    }
}

#[derive(Default)]
struct Ledger {
    /// The memory that is reserved for each tenant.
    reserve: usize,
    common: usize,
    /// The sum of what the tenants hold beyond their reserves.
    common_in_use: usize,
    tenant_limit: usize,
    tenants: HashMap<TenantId, Usage>,
    /// A sequence was denied memory, and none has been freed since.
    is_awaited: bool,
}

impl Ledger {
    fn change(&mut self, tenant: TenantId, change: impl FnOnce(&mut Usage)) {
        let usage = self.tenants.entry(tenant).or_default();
        self.common_in_use -= usage.total().saturating_sub(self.reserve);
        change(usage);
        self.common_in_use += usage.total().saturating_sub(self.reserve);
    }

    fn usage(&mut self, tenant: TenantId) -> &Usage {
        self.tenants.entry(tenant).or_default()
    }

    /// Returns how much more the tenant could be charged, not counting its headroom.
    fn spare(&mut self, tenant: TenantId) -> usize {
        let total = self.usage(tenant).total();
        let limited = self.usage(tenant).limited();
        let of_pool = self.reserve.saturating_sub(total) + self.common.saturating_sub(self.common_in_use);
        of_pool.min(self.tenant_limit.saturating_sub(limited))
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
    tenant_limit: Option<usize>,
    ledger: Mutex<Ledger>,
    freed: Notify,
}

impl MemoryPool {
    /// `tenant_limit` bounds the memory for one tenant's queue, sequences and unread replies. If it is `None`, a single
    /// tenant may use the whole pool, and each of several tenants may use half of it.
    pub fn new(bytes: usize, tenant_limit: Option<usize>) -> Arc<Self> {
        let pool = Self { bytes, tenant_limit, ledger: Mutex::default(), freed: Notify::new() };
        pool.divide_among(1);
        Arc::new(pool)
    }

    pub fn divide_among(&self, tenants: usize) {
        let bytes = self.bytes - remembered_reply_bytes(tenants).min(self.bytes / 2);
        let reserved = bytes / RESERVED_DIVISOR;
        let ledger = &mut *self.ledger.lock();
        ledger.reserve = reserved / tenants.max(1);
        ledger.common = bytes - reserved;
        ledger.tenant_limit = self.tenant_limit.unwrap_or(if tenants > 1 { bytes / 2 } else { usize::MAX });
        ledger.common_in_use = ledger.tenants.values().map(|usage| usage.total().saturating_sub(ledger.reserve)).sum();
        self.wake_waiter(ledger);
    }

    /// Completes when memory has been freed since a sequence was last denied some.
    pub async fn freed(&self) {
        self.freed.notified().await;
    }

    fn wake_waiter(&self, ledger: &mut Ledger) {
        if std::mem::take(&mut ledger.is_awaited) {
            self.freed.notify_one();
        }
    }
}

/// Where a tenant's use of memory is reported.
#[derive(Clone)]
pub struct MemoryMetrics {
    pub bytes: Gauge,
    pub peak_bytes: Gauge,
    pub refusals: Counter,
}

impl MemoryMetrics {
    pub fn unrecorded() -> Self {
        Self { bytes: Gauge::noop(), peak_bytes: Gauge::noop(), refusals: Counter::noop() }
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

    pub(super) fn check_fits(&self, needed: usize) -> Result<(), Shortage> {
        let limit = self.pool.ledger.lock().request_limit();
        if needed <= limit {
            return Ok(());
        }
        self.metrics.refusals.increment(1);
        Err(Shortage::TooLarge { needed, limit })
    }

    /// Raises a charge from `old` to `new` bytes. `own_queue` is what the same request already holds for
    /// [`Purpose::Queue`]. It identifies a tenant's only request, which may exceed the tenant's limit, though not the
    /// pool's.
    pub(super) fn grow(&self, purpose: Purpose, old: usize, new: usize, own_queue: usize) -> Result<(), Shortage> {
        let mut ledger = self.pool.ledger.lock();
        let limited = ledger.usage(self.id).limited();
        if purpose == Purpose::Queue && limited + new - old > ledger.tenant_limit && limited > own_queue {
            return Err(Shortage::Queue { limit: ledger.tenant_limit });
        }
        let in_use = ledger.common_in_use;
        ledger.change(self.id, |usage| usage.resize(purpose, old, new));
        if ledger.common_in_use > ledger.common.max(in_use) {
            ledger.change(self.id, |usage| usage.resize(purpose, new, old));
            return Err(Shortage::Share { total: self.pool.bytes });
        }
        self.publish(&mut ledger);
        Ok(())
    }

    /// Charges `bytes` for the tenant's sequences, of which up to `headroom_bytes` may come from its headroom. Returns
    /// the number of bytes taken from the headroom, or `None` if the sequence must wait.
    pub(super) fn grow_sequence(&self, bytes: usize, headroom_bytes: usize, margin: Margin) -> Option<usize> {
        let mut ledger = self.pool.ledger.lock();
        let usage = ledger.usage(self.id);
        let from_headroom = headroom_bytes.min(usage.unused_headroom());
        let from_spare = bytes - from_headroom;
        let held = usage.sequences - usage.from_headroom + from_spare;
        let needed = from_spare + held / margin as usize;
        if from_spare > 0 && needed > ledger.spare(self.id) {
            ledger.is_awaited = true;
            return None;
        }
        ledger.change(self.id, |usage| {
            usage.sequences += bytes;
            usage.from_headroom += from_headroom;
        });
        self.publish(&mut ledger);
        Some(from_headroom)
    }

    /// Changes a charge regardless of the limits. A shrinking charge returns `to_headroom` bytes to the headroom.
    pub(super) fn resize(&self, purpose: Purpose, old: usize, new: usize, to_headroom: usize) {
        let mut ledger = self.pool.ledger.lock();
        ledger.change(self.id, |usage| {
            usage.resize(purpose, old, new);
            usage.from_headroom -= to_headroom;
        });
        self.publish(&mut ledger);
        if new < old {
            self.pool.wake_waiter(&mut ledger);
        }
    }

    pub(super) fn count_refusal(&self) {
        self.metrics.refusals.increment(1);
    }

    fn publish(&self, ledger: &mut Ledger) {
        let usage = ledger.tenants.entry(self.id).or_default();
        usage.peak = usage.peak.max(usage.charged());
        self.metrics.bytes.set(usage.charged() as f64);
        self.metrics.peak_bytes.set(usage.peak as f64);
    }
}

/// Every charge holds a reference to its `TenantMemory`, so the tenant has no charges left when this runs.
impl Drop for TenantMemory {
    fn drop(&mut self) {
        self.pool.ledger.lock().tenants.remove(&self.id);
    }
}
