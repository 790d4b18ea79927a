//! The encoder cache, which lets sequences share the features of a tile, and keeps them for later requests.
//!
//! The scheduler only counts the work that it has planned for each tile. The features themselves are written and read
//! by the executor alone, through the [`EncoderEntry`] that a plan hands it.

use std::any::Any;
use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use indexmap::IndexMap;
use parking_lot::Mutex;

use super::prefix::{CacheScope, PageDigest};
use crate::engine::ids::TenantId;
use crate::images::Tile;

/// One tile's features, within one scope of one tenant and for one set of weights.
#[derive(Debug)]
pub struct EncoderEntry {
    key: PageDigest,
    tenant: TenantId,
    feature_bytes: usize,
    /// The part of the tile's cost, in rows, that no plan has paid yet.
    unplanned_rows: AtomicUsize,
    /// The encoding that is under way. Its type depends on the back end.
    pub progress: Mutex<Option<Box<dyn Any + Send>>>,
    pub features: OnceLock<Vec<f32>>,
}

impl EncoderEntry {
    pub fn unplanned_rows(&self) -> usize {
        self.unplanned_rows.load(Ordering::Relaxed)
    }

    /// Spends up to `rows` on the tile, and returns how many it took.
    pub fn plan(&self, rows: usize) -> usize {
        let taken = rows.min(self.unplanned_rows());
        self.unplanned_rows.fetch_sub(taken, Ordering::Relaxed);
        taken
    }
}

pub struct EncoderCache {
    /// The entries that sequences hold, with their counts. Their memory is charged to those sequences' requests.
    held: HashMap<PageDigest, (Arc<EncoderEntry>, usize)>,
    /// The finished entries that no sequence holds, from the least recently used on.
    unheld: IndexMap<PageDigest, Arc<EncoderEntry>>,
    unheld_bytes: usize,
    capacity_bytes: usize,
}

impl EncoderCache {
    pub fn new(capacity_bytes: usize) -> Self {
        Self { held: HashMap::new(), unheld: IndexMap::new(), unheld_bytes: 0, capacity_bytes }
    }

    pub fn hold(&mut self, tenant: TenantId, scope: CacheScope, tile: &Tile) -> Arc<EncoderEntry> {
        let key = scope.key_of_tile(tenant, &tile.digest);
        let (entry, holders) = self.held.entry(key).or_insert_with(|| {
            let cached = self.unheld.shift_remove(&key).inspect(|entry| self.unheld_bytes -= entry.feature_bytes);
            let new = || {
                Arc::new(EncoderEntry {
                    key,
                    tenant,
                    feature_bytes: tile.cost.feature_bytes,
                    unplanned_rows: AtomicUsize::new(tile.cost.rows),
                    progress: Mutex::default(),
                    features: OnceLock::new(),
                })
            };
            (cached.unwrap_or_else(new), 0)
        });
        *holders += 1;
        Arc::clone(entry)
    }

    pub fn release(&mut self, entry: Arc<EncoderEntry>) {
        // An entry from before the cache was emptied is not the one under its key.
        let Some((_, holders)) = self.held.get_mut(&entry.key).filter(|(held, _)| Arc::ptr_eq(held, &entry)) else {
            return;
        };
        *holders -= 1;
        if *holders > 0 {
            return;
        }
        self.held.remove(&entry.key);
        if entry.features.get().is_none() || entry.feature_bytes > self.capacity_bytes {
            return;
        }
        self.unheld_bytes += entry.feature_bytes;
        self.unheld.insert(entry.key, entry);
        while self.unheld_bytes > self.capacity_bytes {
            let (_, oldest) = self.unheld.shift_remove_index(0).expect("the bytes are those of some entries");
            self.unheld_bytes -= oldest.feature_bytes;
        }
    }

    /// Empties the cache. Sequences keep the entries that they hold, but no later one shares them.
    pub fn clear(&mut self) {
        *self = Self::new(self.capacity_bytes);
    }

    pub fn forget_tenant(&mut self, tenant: TenantId) {
        self.unheld.retain(|_, entry| entry.tenant != tenant);
        self.unheld_bytes = self.unheld.values().map(|entry| entry.feature_bytes).sum();
    }
}
