//! Launches the kernels of `heads.cu` and `attention.cu`.

use std::collections::HashMap;

use super::attention_plan::{CHUNK, Plan, PlanKey};
use super::driver::{Allocation, DeviceAddress};
use super::launch::{Arguments, Launch, WARP, padded};
use super::lists::Lists;
use super::pages::CudaPages;
use super::rows::CudaRows;
use super::stream::{Buffer, Stream};
use super::unbuilt::unbuilt;
use crate::backend::{AttentionOp, Result, RopeTable};
use crate::tensor::{AttentionMask, Batch, KvDtype, KvPlace, PageFormat};

/// These must match the constants in `attention.cu`.
const SLICE: usize = 128;
const WARP_QUERIES: usize = 16;

const THREADS: usize = 128;
const BLOCKS_PER_MULTIPROCESSOR: usize = 2;
const MAX_PARTIAL_WORDS: usize = 32 << 20;

/// The size of an attention kernel's thread block.
#[derive(Clone, Copy)]
pub struct BlockShape {
    warps: usize,
    shared_bytes: usize,
}

impl BlockShape {
    /// Returns the largest block whose queries fit in shared memory beside one chunk of keys and values.
    pub fn fitting(stream: &Stream, head_dim: usize, dtype: KvDtype) -> Result<Self> {
        let dims = head_dim.next_multiple_of(16);
        let [line, value_line] = [dims, dims.min(SLICE)].map(|dims| 2 * dims + 16);
        let chunk = planes(dtype) * CHUNK * (line + value_line);
        let of_warp = stream.target.parts * WARP_QUERIES * line;
        let shapes = [4, 2, 1].map(|warps| Self { warps, shared_bytes: chunk + warps * of_warp });
        let cause = match shapes.into_iter().find(|shape| shape.shared_bytes <= stream.gpu.shared_bytes) {
            _ if !head_dim.is_multiple_of(4) => "which is no multiple of 4",
            Some(shape) => return Ok(shape),
            None if dtype == KvDtype::F32 => {
                "which takes more shared memory than this GPU has; try --kv-cache-dtype f16"
            }
            None => "which takes more shared memory than this GPU has",
        };
        Err(unbuilt(&format!("a head_dim of {head_dim}, {cause}")))
    }
}

fn planes(dtype: KvDtype) -> usize {
    dtype.bytes() / 2
}

/// This bit of a position is set if the row uses LongRoPE's long factors. It must match `heads.cu`.
const LONG_ROPE: u32 = 1 << 31;

/// The state that all attention layers of a pass share.
#[derive(Default)]
pub struct AttentionPass {
    positions: Lists,
    /// For each RoPE table, the rows' cosines and sines, and the number of rotated pairs.
    rotations: Vec<(Buffer, usize)>,
    /// Each plan, and whether it was written for the current pass.
    plans: HashMap<PlanKey, (Plan, bool)>,
    partials: Buffer,
}

impl AttentionPass {
    pub fn begin(&mut self, stream: &mut Stream, batch: &Batch, ropes: &[RopeTable<Allocation>]) -> Result<()> {
        for (_, is_current) in self.plans.values_mut() {
            *is_current = false;
        }
        let rows = batch.positions().iter().zip(batch.uses_long_rope());
        let marked = rows.map(|(&position, &is_long)| position as u32 | if is_long { LONG_ROPE } else { 0 });
        let positions = self.positions.send_for_rows(stream, marked, 0)?;
        self.rotations.resize_with(ropes.len().max(self.rotations.len()), Default::default);
        for ((table, pairs), rope) in self.rotations.iter_mut().zip(ropes) {
            let rows = padded(batch.tokens().len());
            *pairs = rope.frequencies.words;
            let pointers = [
                positions,
                rope.frequencies.address,
                rope.long_or_usual().address,
                stream.reserve(table, 2 * rows * *pairs)?,
            ];
            let launch = Launch::new("find_rotations", [rows, 1, 1], pairs.next_power_of_two().clamp(WARP, 64));
            stream.launch(launch, Arguments::new(&pointers, &[*pairs]).floats(&[rope.magnitude]));
        }
        Ok(())
    }

    pub fn attend(
        &mut self,
        stream: &mut Stream,
        op: AttentionOp<Allocation>,
        batch: &Batch,
        qkv: &mut CudaRows,
        pages: &CudaPages,
        out: &mut CudaRows,
    ) -> Result<()> {
        let KvPlace { heads, table, offset } = pages.format.kv[op.layer];
        let dtype = pages.format.dtype;
        let block = BlockShape::fitting(stream, heads.head_dim, dtype)?;
        let rows = qkv.padded_rows();
        let task_blocks = heads.kv_heads * heads.head_dim.div_ceil(SLICE);
        let partial_words = heads.query_heads * (heads.head_dim + 4);
        let key = PlanKey {
            table,
            attention_mask: op.attention_mask.unwrap_or(AttentionMask::causal(1)),
            group: heads.query_heads / heads.kv_heads,
            tile_queries: block.warps * WARP_QUERIES,
            wanted_tasks: (BLOCKS_PER_MULTIPROCESSOR * stream.gpu.multiprocessors).div_ceil(task_blocks),
            max_partials: MAX_PARTIAL_WORDS / partial_words,
        };
        let (plan, is_current) = self.plans.entry(key).or_default();
        if !*is_current {
            plan.write(key, batch);
            plan.lists.send(stream)?;
            *is_current = true;
        }
        let partials = stream.reserve(&mut self.partials, plan.partials * partial_words)?;
        let output = out.reshape(stream, qkv.rows, heads.query_width())?;
        let lists = plan.lists.address;
        let layer = Arguments::new(
            &[qkv.address_mut(), pages.address().after_words(offset), lists],
            &[2 * pages.format.words, 2 * PageFormat::head_words(heads, dtype), qkv.width],
        )
        .and(&[], &[heads.query_heads, heads.kv_heads, heads.head_dim]);

        let (rotations, pairs) = match op.rope {
            Some(rope) => (self.rotations[rope].0.address(), self.rotations[rope].1),
            None => (DeviceAddress::NULL, 0),
        };
        let [query_norm, key_norm] = match op.head_norms {
            Some([query_norm, key_norm]) => [query_norm.address, key_norm.address],
            None => [DeviceAddress::NULL; 2],
        };
        let stored_heads = if op.stores_keys { heads.kv_heads } else { 0 };
        let store =
            Launch::new("store_heads", [rows, (heads.query_heads + stored_heads).div_ceil(THREADS / WARP), 1], THREADS);
        stream.launch(
            store.moving(rows * (8 * heads.query_width() + 2 * (4 + dtype.bytes()) * heads.kv_width())),
            layer.and(&[rotations, query_norm, key_norm], &[pairs, stored_heads, planes(dtype)]).floats(&[op.epsilon]),
        );
        if op.attention_mask.is_none() {
            return Ok(());
        }

        let tasks = lists.after_words(plan.first_task_word);
        let tables = lists.after_words(plan.first_table_word());
        let sinks = op.sinks.map_or(DeviceAddress::NULL, |sinks| sinks.address);
        let arguments = layer
            .and(&[tasks, tables, sinks, partials, output], &[])
            .floats(&[std::f32::consts::LOG2_E / op.score_divisor]);
        let kernel = if dtype == KvDtype::F16 { "attend_f16" } else { "attend_f32" };
        let operations = 4 * plan.scores * heads.query_width();
        let attend = Launch::new(kernel, [plan.tasks * task_blocks, 1, 1], block.warps * WARP)
            .sharing(block.shared_bytes)
            .moving(2 * plan.keys_read * heads.kv_width() * dtype.bytes() + 8 * rows * heads.query_width())
            .computing(operations, operations * (stream.target.parts + planes(dtype) - 1));
        stream.launch(attend, arguments);
        if plan.partials > 0 {
            let threads = (heads.query_width() / 4).next_power_of_two().clamp(WARP, THREADS);
            let join = Launch::new("join_chunks", [rows, heads.query_width().div_ceil(4 * threads), 1], threads);
            stream.launch(join.moving(4 * plan.partials * partial_words), arguments);
        }
        Ok(())
    }
}
