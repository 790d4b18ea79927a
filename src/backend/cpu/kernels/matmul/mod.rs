//! Multiplies rows by packed weights. Work is divided among lanes, tiles and threads only by output, so every sum keeps
//! one order.

mod activations;
mod fast_panel;
mod fast_tile;
mod float_panel;
mod float_tile;
mod integer_tile;
mod panel_pass;
mod panels;
mod quant_panel;
mod stripes;
mod tile;
mod weight_only_panel;
mod weight_only_tile;
mod widening_tile;

use std::ops::Range;

use activations::QuantizeRows;
use fast_tile::RoundRows;
use float_panel::DEPTH_STEP;
pub use panel_pass::Epilogue;
use panel_pass::{Output, PanelPass, PassScratch};
use panels::Form;
pub use panels::{PackedMatrix, Packer};
use tile::Tiling;

use super::low_rank::Updates;
use super::pool::{Disjoint, Pool};

/// When several tasks share a panel, each gets at least this many tiles, to amortize reading the panel.
const LEAST_TILES_IN_TASK: usize = 3;

/// Holds the input after it is packed into tiles of rows.
#[derive(Default)]
pub struct MatmulScratch {
    floats: Vec<f32>,
    words: Vec<u32>,
    tiles: Vec<Range<usize>>,
    threads: Vec<PassScratch>,
}

/// Neighbouring rows that are multiplied by one matrix.
pub struct RowGroup<'a> {
    pub rows: Range<usize>,
    pub weights: &'a PackedMatrix,
}

pub fn matmul(
    pool: &mut Pool,
    scratch: &mut MatmulScratch,
    input: &[f32],
    weights: &PackedMatrix,
    epilogue: Epilogue,
    output: &mut [f32],
) {
    matmul_updated(pool, scratch, input, weights, None, epilogue, output);
}

/// Multiplies and adds LoRA updates. A gated matrix adds them before its activation, and any other adds them last.
pub fn matmul_updated(
    pool: &mut Pool,
    scratch: &mut MatmulScratch,
    input: &[f32],
    weights: &PackedMatrix,
    updates: Option<&Updates>,
    epilogue: Epilogue,
    output: &mut [f32],
) {
    let rows = input.len() / weights.inputs();
    assert!(input.len() == rows * weights.inputs() && output.len() == rows * weights.outputs());
    let output = Output { values: Disjoint::new(output), epilogue, updates };
    if rows > 0 {
        multiply_groups(pool, scratch, input, &[RowGroup { rows: 0..rows, weights }], &output);
    }
}

/// Multiplies each group of rows by its own matrix. All the matrices must have the same shape. The groups run as one
/// job, because a single expert may have too little work to occupy every thread.
pub fn matmul_groups(
    pool: &mut Pool,
    scratch: &mut MatmulScratch,
    input: &[f32],
    groups: &[RowGroup],
    epilogue: Epilogue,
    output: &mut [f32],
) {
    let output = Output { values: Disjoint::new(output), epilogue, updates: None };
    multiply_groups(pool, scratch, input, groups, &output);
}

fn multiply_groups(pool: &mut Pool, scratch: &mut MatmulScratch, input: &[f32], groups: &[RowGroup], output: &Output) {
    assert!(groups.windows(2).all(|pair| pair[0].rows.end <= pair[1].rows.start));
    for alike in groups.chunk_by(|a, b| a.weights.is_packed_like(b.weights)) {
        for section in 0..alike[0].weights.sections.len() {
            multiply_section(pool, scratch, input, alike, section, output);
        }
    }
}

fn multiply_section(
    pool: &mut Pool,
    scratch: &mut MatmulScratch,
    input: &[f32],
    groups: &[RowGroup],
    section: usize,
    output: &Output,
) {
    let isa = groups[0].weights.isa;
    let width = groups[0].weights.inputs();
    let first = &groups[0].weights.sections[section];
    let registers = isa.lanes_and_registers().1;
    let (tile_rows, row_size) = match first.form {
        Form::Float(_) | Form::WeightOnly(_) => (float_tile::tile_rows(registers), width.next_multiple_of(DEPTH_STEP)),
        Form::WidenedMxfp4 => (widening_tile::tile_rows(registers), width),
        Form::Blocks(quant) => {
            (integer_tile::tile_rows(registers, quant.shape()), activations::words_per_row(quant.shape(), width))
        }
        Form::Fast(integers) => {
            (fast_tile::tile_rows(registers, integers), width.div_ceil(integers.group()) * integers.row_words())
        }
    };
    let tiling_of = |group: &RowGroup| Tiling::new(group.rows.clone(), tile_rows);
    let MatmulScratch { floats, words, tiles, threads } = scratch;
    tiles.clear();
    tiles.extend(groups.iter().flat_map(|group| tiling_of(group).tiles()));
    match first.form {
        Form::Float(_) | Form::WidenedMxfp4 | Form::WeightOnly(_) => {
            pack_tiles(pool, input, width, tiles, row_size, floats, |rows, tile| {
                let Some(order) = &first.input_order else { return float_tile::pack_rows(rows, width, tile) };
                let reordered = rows.chunks_exact(width).flat_map(|row| order.iter().map(|&input| row[input as usize]));
                float_tile::pack_rows(&Vec::from_iter(reordered), width, tile)
            });
        }
        Form::Blocks(quant) => pack_tiles(pool, input, width, tiles, row_size, words, |rows, tile| {
            isa.run(QuantizeRows { rows, width, shape: quant.shape(), tile })
        }),
        Form::Fast(integers) => pack_tiles(pool, input, width, tiles, row_size, words, |rows, tile| {
            isa.run(RoundRows { rows, width, integers, tile })
        }),
    }

    // A narrow matrix has too few panels to occupy many cores, so the tasks also divide the rows.
    let has_single_rows = groups.iter().all(|group| group.rows.len() == 1);
    let takes_pairs = matches!(first.form, Form::WeightOnly(_)) && has_single_rows;
    let panels_in_task = if takes_pairs { 2 } else { 1 };
    let panels = first.stripes.panels.div_ceil(panels_in_task);
    let most_parts = (tiles.len() / groups.len() / LEAST_TILES_IN_TASK).max(1);
    let parts = pool.enough_tasks().div_ceil(groups.len() * panels).min(most_parts);
    threads.resize_with(pool.threads(), PassScratch::default);
    pool.for_each_with(threads, groups.len() * panels * parts, |scratch, task| {
        let group = &groups[task / parts / panels];
        let panel = task / parts % panels * panels_in_task;
        let part = task % parts;
        let weights = group.weights;
        let section = &group.weights.sections[section];
        let tiling = tiling_of(group);
        let tiles = tiling.count * part / parts..tiling.count * (part + 1) / parts;
        let pass = PanelPass {
            floats,
            words,
            row_size,
            tiling,
            tiles,
            weights,
            section,
            panel,
            has_next_panel: takes_pairs && panel + 1 < section.stripes.panels,
            output,
        };
        isa.run((&pass, scratch));
    });
}

fn pack_tiles<T: Copy + Default + Send>(
    pool: &mut Pool,
    input: &[f32],
    width: usize,
    tiles: &[Range<usize>],
    row_size: usize,
    packed: &mut Vec<T>,
    pack: impl Fn(&[f32], &mut [T]) + Sync,
) {
    packed.resize(packed.len().max(input.len() / width * row_size), T::default());
    let packed = Disjoint::new(packed);
    pool.for_each(tiles.len(), |tile| {
        let rows = &tiles[tile];
        // SAFETY: tiles hold different rows.
        let tile = unsafe { packed.slice(rows.start * row_size..rows.end * row_size) };
        pack(&input[rows.start * width..rows.end * width], tile);
    });
}
