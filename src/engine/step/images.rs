//! Encodes the tiles that a step's plan has paid for, and puts their features into the batch.

use std::ops::Range;

use crate::backend::{self, Backend};
use crate::engine::cache::EncoderEntry;
use crate::engine::request::{ImageSpan, Prompt};
use crate::engine::runner::Device;
use crate::engine::scheduler::{ScheduledImage, ScheduledSequence};
use crate::images::Tile;
use crate::model::{TileEncoding, Tower};
use crate::tensor::{Batch, Coordinates};

/// Encodes a tile until `rows_left` of its cost remain, and returns true if that finished it. It catches up on any
/// work of an earlier plan that failed or was skipped.
pub fn encode<B: Backend>(
    Device { backend, activations, .. }: &mut Device<B>,
    tower: &Tower<B>,
    tile: &Tile,
    entry: &EncoderEntry,
    rows_left: usize,
) -> backend::Result<bool> {
    if entry.features.get().is_some() {
        return Ok(false);
    }
    // The progress is taken out of the entry, so that a pass that fails leaves nothing half done.
    let begun = entry.progress.lock().take();
    let mut encoding: Box<TileEncoding<B>> = match begun {
        Some(encoding) => encoding.downcast().expect("an engine's tiles are on its own back end"),
        None => Box::new(tower.begin(backend, tile)?),
    };
    tower.encode(backend, activations, tile, &mut encoding, tile.cost.rows - rows_left)?;
    if rows_left > 0 {
        *entry.progress.lock() = Some(encoding);
        return Ok(false);
    }
    entry.features.get_or_init(|| encoding.into_features());
    Ok(true)
}

/// Gives the rows of the batch's last sequence, which begin at `first_row`, their images' features.
pub fn push_features(batch: &mut Batch, first_row: usize, prompt: &Prompt, work: &ScheduledSequence) {
    for ScheduledImage { span, entry, .. } in &work.images {
        let span = &prompt.images()[*span];
        let (positions, tile_rows) = span.overlap(&work.positions);
        if positions.is_empty() {
            continue;
        }
        let features = entry.features.get().expect("a tile is encoded before its rows are computed");
        let width = features.len() / span.tile.grid.area();
        let row = first_row + positions.start - work.positions.start;
        batch.set_image_features(row..row + positions.len(), &features[tile_rows.start * width..tile_rows.end * width]);
        if span.tile.is_bidirectional {
            batch.set_bidirectional(span.positions());
        }
    }
}

/// With M-RoPE, an image advances the coordinates only by its longer side, and so saves this many.
fn saved_coordinates(span: &ImageSpan) -> usize {
    span.rows.len() - span.tile.grid.longer_side()
}

/// Returns by how much M-RoPE's coordinates lag behind the positions after all of the prompt's images.
pub fn rope_shift(prompt: &Prompt) -> usize {
    prompt.images().iter().map(saved_coordinates).sum()
}

/// Writes M-RoPE's coordinates for `positions`. An image that begins at `p` gives the cell in row `r` and column `c` the
/// coordinates `[p, p + r, p + c]`. Positions after the last image are left as they are.
pub fn write_coordinates(prompt: &Prompt, positions: Range<usize>, out: &mut [Coordinates]) {
    let mut shift = 0;
    let mut next = positions.start;
    for span in prompt.images().iter() {
        let origin = span.start - shift;
        let columns = span.tile.grid.width;
        while next < span.positions().end.min(positions.end) {
            out[next - positions.start] = match next.checked_sub(span.start) {
                None => [next - shift; 3],
                Some(cell) => [origin, origin + cell / columns, origin + cell % columns],
            };
            next += 1;
        }
        shift += saved_coordinates(span);
    }
}
