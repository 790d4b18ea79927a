//! Stores LoRA adapters on the device, and launches the kernels of `low_rank.cu`.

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
    /// The padded rank of each linear layer's update, or 0 if the layer has none.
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
        memory.write(0, &words)?;
        Ok(Self { memory, ranks })
    }
}

impl Adaptation<'_, CudaAdapter> {
    pub(super) fn highest_rank(&self) -> usize {
        self.groups.iter().map(|group| group.adapter.ranks[self.product]).max().unwrap_or(0)
    }
}

#[derive(Default)]
pub struct LowRankPass {
    /// The address of each row's adapter. The list is empty until the pass applies its first update.
    adapters: Lists,
    narrow: Buffer,
    addends: Buffer,
}

impl LowRankPass {
    pub fn begin(&mut self) {
        self.adapters.words.clear();
    }

    /// Adds the LoRA updates to `out`. If `out` is `None`, it writes them to a scratch buffer instead. Returns the
    /// address that it wrote to.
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
                for &row in group.rows {
                    addresses[row] = group.adapter.memory.address.words();
                }
            }
            self.adapters.send(stream)?;
        }
        let output = match out {
            Some(address) => address,
            None => stream.reserve(&mut self.addends, rows * width)?,
        };
        let narrow = stream.reserve(&mut self.narrow, rows * rank)?;
        let pointers = [self.adapters.address, input.address(), narrow, output];
        let arguments =
            Arguments::new(&pointers, &[adaptation.product, input.width, rank, width, out.is_some().into()]);
        // The summation order depends on the block size, so the block size must depend only on the input's width.
        let threads = input.width.next_power_of_two().clamp(WARP, 1024);
        stream.launch(Launch::new("project_down", [rows, rank / LOW_RANK_BLOCK, 1], threads), arguments);
        let threads = width.next_power_of_two().clamp(WARP, UP_THREADS);
        stream.launch(Launch::new("project_up", [rows, width.div_ceil(threads), 1], threads), arguments);
        Ok(output)
    }
}
