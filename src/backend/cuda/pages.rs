//! The memory of the cache's pages.

use super::driver::{Allocation, DeviceAddress};
use super::launch::Arguments;
use super::rows::CudaRows;
use super::stream::Stream;
use crate::backend::{CACHE_MEMORY, Result};
use crate::tensor::{PAGE_TOKENS, PageFormat, PageId, RecurrentPlace};

pub struct CudaPages {
    memory: Allocation,
    pub format: PageFormat,
    /// For each recurrent layer, the page offsets of its state matrices, then of its history, then of its log.
    page_offsets: Vec<Allocation>,
}

impl CudaPages {
    pub fn new(stream: &Stream, format: &PageFormat, count: usize) -> Result<Self> {
        let list_page_offsets = |RecurrentPlace { matrices, history, log, .. }: &RecurrentPlace| {
            let places = matrices.iter().chain(history).chain(log);
            let words = Vec::from_iter(places.flat_map(|place| [place.page as u32, place.offset as u32]));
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

    /// Copies one page's keys and values. `table` is the index of a sliding-window table, or `None` for the main table,
    /// whose final hidden states are copied too. A table's contents begin at the page's start and are contiguous, so
    /// one copy is enough.
    pub fn copy_page(&self, table: Option<usize>, from: PageId, to: PageId) -> Result<()> {
        let PageFormat { dtype, words, hidden, ref kv, .. } = self.format;
        let places = kv.iter().filter(|place| place.table == table);
        let ends = places.map(|place| place.offset + place.heads.kv_heads * PageFormat::head_words(place.heads, dtype));
        let end = ends.max().unwrap_or(PAGE_TOKENS * hidden);
        self.memory.copy_within(from as usize * words, to as usize * words, end)
    }

    /// If `stores` is set, copies `rows` to the final hidden states in their cache `slots`. Otherwise it copies the
    /// other way.
    pub fn move_states(&self, stream: &mut Stream, rows: &CudaRows, slots: DeviceAddress, stores: bool) {
        let counts = [rows.width, self.format.words, stores.into()];
        let launch = rows.each_row("move_states", (rows.width / 4).next_power_of_two().clamp(32, 1024), 8);
        stream.launch(launch, Arguments::new(&[rows.address(), self.address(), slots], &counts));
    }
}
