//! Caches the routed experts of each position, so that a prompt with a prefix cache hit can report them too.

use std::ops::Range;

use crate::model::Routing;

/// Holds, for each slot of the cache, little-endian ids as `[layer][choice]`. A layer without experts has zeros.
pub struct RoutedExpertsCache {
    routing: Routing,
    ids: Vec<u8>,
}

impl RoutedExpertsCache {
    /// Allocates zeroed room for `slots`, which takes no physical memory until it is written.
    pub fn new(routing: Routing, slots: usize) -> Self {
        Self { ids: vec![0; slots * routing.position_bytes()], routing }
    }

    /// Stores the routed experts of a forward pass whose rows are in `slots`. The layout of `chosen` is `[layer with
    /// experts][row][choice]`.
    pub fn remember(&mut self, slots: &[usize], chosen: &[u32]) {
        let Routing { has_experts, per_row, .. } = &self.routing;
        let id_bytes = self.routing.id_bytes();
        let mut rows = chosen.chunks_exact(*per_row);
        for layer in (0..has_experts.len()).filter(|&layer| has_experts[layer]) {
            for slot in slots {
                let start = (slot * has_experts.len() + layer) * per_row * id_bytes;
                let entries = self.ids[start..].chunks_exact_mut(id_bytes);
                let experts = rows.next().expect("each layer with experts routes every row");
                for (entry, id) in entries.zip(experts) {
                    entry.copy_from_slice(&id.to_le_bytes()[..id_bytes]);
                }
            }
        }
    }

    pub fn copy(&mut self, slots: Range<usize>, to: usize) {
        let bytes = self.routing.position_bytes();
        self.ids.copy_within(slots.start * bytes..slots.end * bytes, to * bytes);
    }

    pub fn recall(&self, slot: usize) -> &[u8] {
        let bytes = self.routing.position_bytes();
        &self.ids[slot * bytes..][..bytes]
    }
}
