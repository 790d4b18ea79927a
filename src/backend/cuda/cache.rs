//! The paged KV cache, and the launches of `attention.cu`.

use super::driver::{Allocation, DeviceAddress};
use super::stream::{Arguments, Buffer, Stream};
use crate::backend::staging::Staging;
use crate::backend::{AttentionOp, BackendError, CACHE_MEMORY, Result};
use crate::tensor::{Batch, HeadShape, KvDtype, PAGE_TOKENS, PageFormat, PageId};

/// `SPLITS` and `MAX_HEAD_DIM` must match the constants in `attention.cu`.
const SPLITS: usize = 16;
const MAX_HEAD_DIM: usize = 256;
const THREADS: usize = 128;
const WARPS: usize = THREADS / 32;

/// The device buffers that all layers of a forward pass share.
#[derive(Default)]
pub struct Pass {
    staging: Staging<Stream>,
    words: Vec<u32>,
    /// The device addresses of four lists: the rows' positions, their slots, their table starts, and the page tables.
    lists: [DeviceAddress; 4],
    frequencies: DeviceAddress,
    partials: Buffer,
}

impl Pass {
    pub fn begin(&mut self, stream: &mut Stream, batch: &Batch, frequencies: DeviceAddress) -> Result<()> {
        let (words, rows, mut start) = (&mut self.words, batch.tokens().len(), 0);
        words.clear();
        words.extend(batch.positions().iter().chain(batch.cache_slots()).map(|&place| place as u32));
        for segment in batch.segments() {
            words.extend(segment.rows.clone().map(|_| start));
            start += batch.pages(segment).len() as u32;
        }
        words.extend(batch.segments().iter().flat_map(|segment| batch.pages(segment)));
        let first = self.staging.on_device(stream, words)?.address;
        (self.lists, self.frequencies) = (std::array::from_fn(|list| first.after_words(list * rows)), frequencies);
        Ok(())
    }

    pub fn slots(&self) -> DeviceAddress {
        self.lists[1]
    }
}

/// The pages of a model whose layers all have the same heads.
pub struct CudaPages {
    keys_and_values: Allocation,
    pub final_states: Allocation,
    pub hidden: usize,
    pub heads: HeadShape,
    layers: usize,
    dtype: KvDtype,
    /// The size of a page's keys and values.
    page_words: usize,
}

impl CudaPages {
    pub fn new(stream: &Stream, format: &PageFormat, count: usize) -> Result<Self> {
        let (&PageFormat { dtype, hidden, .. }, heads, layers) = (format, format.kv[0].heads, format.kv.len());
        assert!(format.groups.is_plain() && format.kv.iter().all(|layer| layer.heads == heads));
        let size = heads.head_dim;
        if !size.is_multiple_of(4) || size > MAX_HEAD_DIM {
            let wanted = format!("only for multiples of 4 up to {MAX_HEAD_DIM}");
            return Err(BackendError::Device(format!(
                "--device cuda has no kernels for a head_dim of {size}, {wanted}"
            )));
        }
        let page_words = layers * 2 * heads.kv_width() * PAGE_TOKENS * dtype.bytes() / 4;
        let allocate = |words: usize| stream.gpu.allocate(words.saturating_mul(count), CACHE_MEMORY);
        let (keys_and_values, final_states) = (allocate(page_words)?, allocate(hidden * PAGE_TOKENS)?);
        Ok(Self { keys_and_values, final_states, hidden, heads, layers, dtype, page_words })
    }

    pub fn copy_page(&self, from: PageId, to: PageId) -> Result<()> {
        let words = self.page_words;
        self.keys_and_values.copy_within(from as usize * words, to as usize * words, words)
    }

    pub fn attend(
        &self,
        stream: &mut Stream,
        pass: &mut Pass,
        spec: AttentionOp<Allocation>,
        rows: usize,
        [qkv, output]: [DeviceAddress; 2],
    ) -> Result<()> {
        let Self { heads, layers, dtype, .. } = *self;
        let partials = stream.reserve(&mut pass.partials, rows * heads.query_heads * SPLITS * (heads.head_dim + 4))?;
        let frequencies = if spec.rope.is_some() { pass.frequencies } else { DeviceAddress::NULL };
        let [query_norm, key_norm] =
            spec.head_norms.map_or([DeviceAddress::NULL; 2], |norms| norms.each_ref().map(|norm| norm.address));
        let [positions, slots, starts, tables] = pass.lists;
        let arguments = Arguments::new(
            &[
                qkv,
                self.keys_and_values.address,
                positions,
                slots,
                starts,
                tables,
                frequencies,
                query_norm,
                key_norm,
                partials,
                output,
            ],
            &[spec.layer, layers, heads.query_heads, heads.kv_heads, heads.head_dim, spec.window],
        )
        .float(spec.epsilon);
        let [store, attend] = match dtype {
            KvDtype::F16 => ["store_heads_f16", "attend_split_f16"],
            KvDtype::F32 => ["store_heads_f32", "attend_split_f32"],
        };
        stream.launch(store, [rows, (heads.query_heads + 2 * heads.kv_heads).div_ceil(WARPS), 1], THREADS, &arguments);
        stream.launch(attend, [rows, heads.query_heads.div_ceil(WARPS), SPLITS], THREADS, &arguments);
        stream.launch("join_splits", [rows, heads.query_width().div_ceil(THREADS), 1], THREADS, &arguments);
        Ok(())
    }
}
