//! Sorts attention layers into groups that can share one store of keys and values.

use crate::tensor::HeadShape;

/// Says where one layer's keys and values are.
#[derive(Clone, Copy)]
pub struct KvPlace {
    pub group: usize,
    pub layer: usize,
}

/// Layers whose heads have the same shape form a group. Each entry holds that shape and a count of layers.
#[derive(Default)]
pub struct KvGroups(Vec<(HeadShape, usize)>);

impl KvGroups {
    pub fn add_layer(&mut self, heads: HeadShape) -> KvPlace {
        let group = self.0.iter().position(|&(known, _)| known == heads).unwrap_or_else(|| {
            self.0.push((heads, 0));
            self.0.len() - 1
        });
        self.0[group].1 += 1;
        KvPlace { group, layer: self.0[group].1 - 1 }
    }

    pub fn into_groups(self) -> impl Iterator<Item = (HeadShape, usize)> {
        self.0.into_iter()
    }
}
