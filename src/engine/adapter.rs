//! A loaded LoRA adapter, and the assignment of a batch's rows to adapters.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use crate::backend::{AdaptedRows, Backend};
use crate::model::Head;

/// Each request holds a reference to its adapter, so loading or unloading adapters doesn't affect requests in flight.
pub struct Adapter {
    /// The name by which requests select the adapter.
    pub name: String,
    /// The Hub id or path that it was loaded from.
    pub source: String,
    /// Distinguishes this load of the adapter in a reply's weight versions. An adapter that is served as the model
    /// itself has no label.
    pub label: Option<String>,
    /// The hash of its content.
    pub digest: u128,
    pub bytes: usize,
    /// An adapter with a head of its own is a classifier, whatever the model is.
    pub head: Option<Arc<Head>>,
    /// An adapter with updates for the vision tower can serve only text, because we don't apply those.
    pub adapts_vision: bool,
    /// The adapter's weights on the back end. Their type is erased, because requests are not generic over the back end.
    pub(super) weights: Box<dyn Any + Send + Sync>,
}

impl Adapter {
    /// Returns the adapter's own label, or else one made from the number of its load. Numbers begin anew when a server
    /// restarts, so that label also has the end of the content's hash.
    pub fn label_as_load(&self, number: u64) -> String {
        self.label.clone().unwrap_or_else(|| format!("{}@{number}.{:08x}", self.name, self.digest as u32))
    }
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
