//! The memory of the cache's pages.

use super::driver::{Allocation, DeviceAddress};
use super::launch::Arguments;
use super::rows::CudaRows;
use super::stream::Stream;
use crate::backend::{CACHE_MEMORY, Result};
use crate::tensor::{PageFormat, PageId, RecurrentPlace};

pub struct CudaPages {
    memory: Allocation,
    pub format: PageFormat,
    /// For each recurrent layer, the spots of its matrices, of its history and of its log.
    page_offsets: Vec<Allocation>,
}

impl CudaPages {
    pub fn new(stream: &Stream, format: &PageFormat, count: usize) -> Result<Self> {
        let list_page_offsets = |RecurrentPlace { matrices, history, log, .. }: &RecurrentPlace| {
            let page_offsets = matrices.iter().chain(history).chain(log);
            let words = Vec::from_iter(
                page_offsets.flat_map(|page_offset| [page_offset.page as u32, page_offset.offset as u32]),
            );
            let list = stream.gpu.allocate(words.len(), CACHE_MEMORY)?;
            list.write(0, &words).map(|()| list)
        };
        Ok(Self {
            memory: stream.gpu.allocate(format.words.saturating_mul(count), CACHE_MEMORY)?,
            format: format.clone(),
            page_offsets: format.recurrent.iter().map(list_page_offsets).collect::<Result<_>>()?,
        })
    }

    pub fn address(&self) -> DeviceAddress {
        self.memory.address
    }

    pub fn page_offsets(&self, layer: usize) -> DeviceAddress {
        self.page_offsets[layer].address
    }

    /// Copies the keys and values in a page of a window's table, or of the main one. They lie side by side.
    pub fn copy_page(&self, table: Option<usize>, from: PageId, to: PageId) -> Result<()> {
        let PageFormat { dtype, words, ref kv, .. } = self.format;
        let mut places = kv.iter().filter(|place| place.table == table);
        let Some(first) = places.next() else { return Ok(()) };
        let last = places.next_back().unwrap_or(first);
        let end = last.offset + last.heads.kv_heads * PageFormat::head_words(last.heads, dtype);
        let [from, to] = [from, to].map(|page| page as usize * words + first.offset);
        self.memory.copy_within(from, to, end - first.offset)
    }

    /// Copies `rows` to the final states in their `slots`, or else from there.
    pub fn move_states(&self, stream: &mut Stream, rows: &CudaRows, slots: DeviceAddress, stores: bool) {
        let counts = [rows.width, self.format.words, stores.into()];
        let launch = rows.each_row("move_states", (rows.width / 4).next_power_of_two().clamp(32, 1024), 8);
        stream.launch(launch, Arguments::new(&[rows.address(), self.address(), slots], &counts));
    }
}
