//! The experts that cached positions were sent to, so that a prompt from the cache can report them too.

use crate::model::Routing;

/// Holds, for each slot of the cache, little-endian ids as `[layer][choice]`. A layer without experts has zeros.
pub struct RoutedExpertsCache {
    routing: Routing,
    ids: Vec<u8>,
}

impl RoutedExpertsCache {
    /// The room for `slots` takes memory only as it is used.
    pub fn new(routing: Routing, slots: usize) -> Self {
        Self { ids: vec![0; slots * routing.position_bytes()], routing }
    }

    /// `chosen` is `[layer with experts][row][choice]`, for a pass whose rows have `slots`.
    pub fn remember(&mut self, slots: &[usize], chosen: &[u32]) {
        let Routing { has_experts, per_row, .. } = &self.routing;
        let id_bytes = self.routing.id_bytes();
        let mut rows = chosen.chunks_exact(*per_row);
        for layer in (0..has_experts.len()).filter(|&layer| has_experts[layer]) {
            for slot in slots {
                let kept =
                    self.ids[(slot * has_experts.len() + layer) * per_row * id_bytes..].chunks_exact_mut(id_bytes);
                let experts = rows.next().expect("each layer with experts routes every row");
                kept.zip(experts).for_each(|(kept, id)| kept.copy_from_slice(&id.to_le_bytes()[..id_bytes]));
            }
        }
    }

    pub fn recall(&self, slot: usize) -> &[u8] {
        let bytes = self.routing.position_bytes();
        &self.ids[slot * bytes..][..bytes]
    }
}
