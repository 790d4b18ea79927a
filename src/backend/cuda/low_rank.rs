//! Adapters on the device, and the launches of `low_rank.cu`.

use super::driver::{Allocation, DeviceAddress};
use super::launch::{Arguments, Launch, WARP};
use super::lists::Lists;
use super::rows::CudaRows;
use super::stream::{Buffer, Stream};
use crate::backend::{Adaptation, Result};
use crate::tensor::{LOW_RANK_BLOCK, LowRank, LowRankPart};

const UP_THREADS: usize = 256;

pub struct CudaAdapter {
    memory: Allocation,
    /// Each product's padded rank, which is 0 without an update.
    ranks: Vec<usize>,
}

impl CudaAdapter {
    pub fn new(stream: &Stream, updates: &[Option<LowRank>]) -> Result<Self> {
        let mut words = vec![0; updates.len()];
        for (product, update) in updates.iter().enumerate() {
            let Some(update) = update else { continue };
            let mut push = |values: &[f32]| {
                let place = words.len().next_multiple_of(LOW_RANK_BLOCK);
                words.resize(place, 0);
                words.extend(bytemuck::cast_slice::<_, u32>(values));
                place
            };
            let mut header = vec![update.padded_rank(), push(&update.down), update.parts.len()];
            for LowRankPart { ranks, outputs, up } in &update.parts {
                header.extend([ranks.start, ranks.len(), outputs.start, outputs.len(), push(up)]);
            }
            words[product] = words.len() as u32;
            words.extend(header.into_iter().map(|word| word as u32));
        }
        let memory = stream.gpu.allocate(words.len(), "an adapter")?;
        let ranks = updates.iter().map(|update| update.as_ref().map_or(0, LowRank::padded_rank)).collect();
        memory.write(0, &words).map(|()| Self { memory, ranks })
    }
}

impl Adaptation<'_, CudaAdapter> {
    pub(super) fn highest_rank(&self) -> usize {
        self.groups.iter().map(|group| group.adapter.ranks[self.product]).max().unwrap_or(0)
    }
}

#[derive(Default)]
pub struct LowRankPass {
    /// Each row's adapter. The list is empty until the pass's first update.
    adapters: Lists,
    narrow: Buffer,
    addends: Buffer,
}

impl LowRankPass {
    pub fn begin(&mut self) {
        self.adapters.words.clear();
    }

    /// Adds the updates to `out`. Without one, they go to a buffer of their own, whose address is returned.
    pub fn apply(
        &mut self,
        stream: &mut Stream,
        adaptation: &Adaptation<CudaAdapter>,
        input: &CudaRows,
        width: usize,
        out: Option<DeviceAddress>,
    ) -> Result<DeviceAddress> {
        let rows = input.padded_rows();
        let rank = adaptation.highest_rank();
        if self.adapters.words.is_empty() {
            self.adapters.words.resize(2 * rows, 0);
            let addresses = self.adapters.words.as_chunks_mut().0;
            for group in adaptation.groups {
                group.rows.iter().for_each(|&row| addresses[row] = group.adapter.memory.address.words());
            }
            self.adapters.send(stream)?;
        }
        let output = out.map_or_else(|| stream.reserve(&mut self.addends, rows * width), Ok)?;
        let pointers = [self.adapters.address, input.address(), stream.reserve(&mut self.narrow, rows * rank)?, output];
        let arguments =
            Arguments::new(&pointers, &[adaptation.product, input.width, rank, width, out.is_some().into()]);
        // Sums depend on the size of a block, so it depends only on the width.
        let threads = input.width.next_power_of_two().clamp(WARP, 1024);
        stream.launch(Launch::new("project_down", [rows, rank / LOW_RANK_BLOCK, 1], threads), arguments);
        let threads = width.next_power_of_two().clamp(WARP, UP_THREADS);
        stream.launch(Launch::new("project_up", [rows, width.div_ceil(threads), 1], threads), arguments);
        Ok(output)
    }
}
