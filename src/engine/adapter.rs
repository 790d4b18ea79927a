//! A loaded adapter, and which rows of a pass use which.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use crate::backend::{AdaptedRows, Backend};

/// Each request holds its adapter, so it finishes on it whatever is loaded or unloaded meanwhile.
pub struct Adapter {
    /// What requests call it.
    pub name: String,
    /// The Hub id or path that it was loaded from.
    pub source: String,
    /// Tells this load of the adapter from others, in a reply's versions. An adapter that is the model itself has none.
    pub label: Option<String>,
    /// The hash of its content.
    pub digest: u128,
    pub bytes: usize,
    /// The back end's form of it. Requests know no back end, so they can't name the type.
    pub(super) weights: Box<dyn Any + Send + Sync>,
}

#[derive(Default)]
pub struct RowAdapters(Vec<(Arc<Adapter>, Vec<usize>)>);

impl RowAdapters {
    pub fn push(&mut self, adapter: Option<&Arc<Adapter>>, rows: Range<usize>) {
        let Some(adapter) = adapter else { return };
        match self.0.iter_mut().find(|(known, _)| known.digest == adapter.digest) {
            Some((_, of_adapter)) => of_adapter.extend(rows),
            None => self.0.push((Arc::clone(adapter), rows.collect())),
        }
    }

    pub fn on<B: Backend>(&self) -> Vec<AdaptedRows<'_, B::Adapter>> {
        let groups = self.0.iter().map(|(adapter, rows)| AdaptedRows {
            adapter: adapter.weights.downcast_ref().expect("an engine's adapters are on its own back end"),
            rows,
        });
        groups.collect()
    }
}
