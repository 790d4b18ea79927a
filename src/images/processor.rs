//! Resizes an image and cuts it into tiles, as a model's image processor says.

use std::ops::Range;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::pixels::{CHANNELS, Pixels, Size};
use super::resize::{Filter, resizing_bytes};

/// The pixels that the vision tower encodes together. Most models take a whole image as one tile.
pub struct Tile {
    pub pixels: Pixels,
    /// The hash of the pixels and their size, by which the caches know the tile.
    pub digest: [u8; 32],
    /// The tower gives a row of features for each cell of this grid, row by row.
    pub grid: Size,
    /// If this is true, the tile's rows attend to each other in both directions in the language model.
    pub is_bidirectional: bool,
    pub cost: TileCost,
}

#[derive(Clone, Copy)]
pub struct TileCost {
    /// Encoding takes about as long as this many rows of the language model.
    pub rows: usize,
    /// The memory that is needed only while the tile is being encoded.
    pub working_bytes: usize,
    pub feature_bytes: usize,
}

/// Consecutive positions of a prompt that take rows of one tile's features.
#[derive(Clone)]
pub struct PlannedSpan {
    pub tile: usize,
    pub rows: Range<usize>,
}

/// What becomes of an image. It follows from the image's size, so limits are checked before anything is decoded.
pub struct ImagePlan {
    /// The image is resized to each of these in turn.
    pub sizes: Vec<Size>,
    /// If this is set, the result is cut into tiles of this size, row by row. One more tile shows the whole image.
    pub tile_size: Option<Size>,
    /// This replaces the template's placeholder. It has one [`ImageProcessor::placeholder`] for each span.
    pub text: String,
    pub spans: Vec<PlannedSpan>,
}

impl ImagePlan {
    /// Plans one tile of `size`, whose `rows` of features follow each other in the prompt.
    pub fn of_one_span(size: Size, rows: usize, text: String) -> Self {
        Self { sizes: vec![size], tile_size: None, text, spans: vec![PlannedSpan { tile: 0, rows: 0..rows }] }
    }

    pub fn rows(&self) -> usize {
        self.spans.iter().map(|span| span.rows.len()).sum()
    }

    /// Returns the most memory that processing takes, besides the decoded image of size `original`.
    pub fn processing_bytes(&self, original: Size) -> usize {
        let sizes = Vec::from_iter([original].into_iter().chain(self.sizes.iter().copied()).chain(self.tile_size));
        let resizing: usize = sizes.windows(2).map(|pair| resizing_bytes(pair[0], pair[1])).sum();
        resizing + self.tile_bytes()
    }

    pub fn tile_bytes(&self) -> usize {
        let whole = self.sizes.last().expect("every image is resized");
        (whole.area() + self.tile_size.map_or(0, Size::area)) * CHANNELS
    }
}

pub struct Image {
    pub plan: ImagePlan,
    pub tiles: Vec<Arc<Tile>>,
}

/// A token that stands for an image, or for one row of its features.
#[derive(Clone)]
pub struct Placeholder {
    pub id: u32,
    pub text: String,
}

/// Plans an image of the given size, or says why the model can't take it.
type Planner = dyn Fn(Size) -> Result<ImagePlan, String> + Send + Sync;

pub struct ImageProcessor {
    pub plan: Box<Planner>,
    pub filter: Filter,
    /// The token that the chat template writes for an image.
    pub template_placeholder: Placeholder,
    /// The token at each position that takes a row of features.
    pub placeholder: Placeholder,
    /// The side of the square of pixels that gives one row of features.
    pub cell: usize,
    pub is_bidirectional: bool,
    /// Returns the cost of a tile that gives this many rows of features.
    pub cost: Box<dyn Fn(usize) -> TileCost + Send + Sync>,
}

impl ImageProcessor {
    pub fn process(&self, mut pixels: Pixels, plan: ImagePlan) -> Image {
        for &size in &plan.sizes {
            pixels = pixels.resized(size, self.filter);
        }
        let mut tiles = Vec::new();
        if let Some(size) = plan.tile_size {
            for top in (0..pixels.size.height).step_by(size.height) {
                for left in (0..pixels.size.width).step_by(size.width) {
                    tiles.push(self.tile(pixels.crop(top, left, size)));
                }
            }
            pixels = pixels.resized(size, self.filter);
        }
        tiles.push(self.tile(pixels));
        Image { plan, tiles }
    }

    fn tile(&self, pixels: Pixels) -> Arc<Tile> {
        let hasher = Sha256::new_with_prefix((pixels.size.width as u64).to_le_bytes()).chain_update(&pixels.rgb);
        let grid = pixels.size.map(|side| side / self.cell);
        let cost = (self.cost)(grid.area());
        Arc::new(Tile { digest: hasher.finalize().into(), grid, is_bidirectional: self.is_bidirectional, cost, pixels })
    }
}
