//! Cuts a tile into patches, and embeds each patch with its place.

use crate::backend::Backend;
use crate::checkpoint::LoadError;
use crate::images::{CHANNELS, Pixels, Size};
use crate::model::blocks::Loader;
use crate::model::fingerprint::TensorRole;
use crate::tensor::StoredTensor;

/// The tower's input for each channel and each byte.
pub type PixelValues = [[f32; 256]; CHANNELS];

/// The order of a patch's values, which is that of the projection's inputs.
#[derive(Clone, Copy)]
pub enum PatchOrder {
    /// `[channel][y][x]`, as a 2D convolution has it.
    ChannelsFirst,
    /// `[channel][frame][y][x]`, as a 3D convolution has it. An image is a video of this many equal frames.
    Frames(usize),
    /// `[y][x][channel]`.
    ChannelsLast,
}

#[derive(Clone, Copy)]
pub enum PositionSpec {
    /// The table has a square of `side` by `side` positions, which is stretched over the tile from corner to corner.
    Square { table: &'static str, side: usize },
    /// The table has `count` rows for x and then as many for y, and a patch gets the sum of its two.
    ByAxis { table: &'static str, count: usize },
}

#[derive(Clone)]
pub struct PatchEmbeddingSpec {
    pub module: &'static str,
    pub has_bias: bool,
    /// The side of a patch, in pixels.
    pub side: usize,
    pub order: PatchOrder,
    pub values: Box<PixelValues>,
    pub positions: Option<PositionSpec>,
}

/// A patch's place among those of its tile.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub y: usize,
    pub x: usize,
}

/// One term of each patch's position embedding: its row of the table, and that row's weight.
type PositionTerm = (Vec<u32>, Vec<f32>);

impl PatchEmbeddingSpec {
    fn input_shape(&self) -> Vec<usize> {
        let side = self.side;
        match self.order {
            PatchOrder::ChannelsFirst => vec![CHANNELS, side, side],
            PatchOrder::Frames(frames) => vec![CHANNELS, frames, side, side],
            PatchOrder::ChannelsLast => vec![side * side * CHANNELS],
        }
    }

    pub(super) fn inputs(&self) -> usize {
        self.input_shape().iter().product()
    }

    pub(super) fn load<B: Backend>(&self, loader: &mut Loader<B>) -> Result<PatchEmbedding<B>, LoadError> {
        let width = loader.hidden;
        let shape = [vec![width], self.input_shape()].concat();
        let stored = loader.tensor(TensorRole::Matrix, &format!("{}.weight", self.module), &shape)?;
        let flattened = StoredTensor::new(stored.encoding, width, self.inputs(), stored.bytes());
        let projection = loader.backend.load_matrix(&[flattened], None)?;
        let bias = self.has_bias.then(|| loader.vector(&format!("{}.bias", self.module), width)).transpose()?;
        let load_table = |positions| {
            let table = match positions {
                PositionSpec::Square { table, side } => loader.tensor(TensorRole::Matrix, table, &[side * side, width]),
                PositionSpec::ByAxis { table, count } => loader.tensor(TensorRole::Matrix, table, &[2, count, width]),
            };
            Ok::<_, LoadError>(loader.backend.load_matrix(&[table?], None)?)
        };
        let position_table = self.positions.map(load_table).transpose()?;
        Ok(PatchEmbedding { spec: self.clone(), width, projection, bias, position_table })
    }

    fn append_patch(&self, pixels: &Pixels, Place { y, x }: Place, out: &mut Vec<f32>) {
        let side = self.side;
        let line = |row: usize| &pixels.row(row).as_chunks::<CHANNELS>().0[x * side..][..side];
        let patch = || (y * side..(y + 1) * side).flat_map(line);
        let value = |pixel: &[u8; CHANNELS], channel: usize| self.values[channel][usize::from(pixel[channel])];
        let frames = match self.order {
            PatchOrder::ChannelsFirst => 1,
            PatchOrder::Frames(frames) => frames,
            PatchOrder::ChannelsLast => {
                return patch().for_each(|pixel| out.extend((0..CHANNELS).map(|channel| value(pixel, channel))));
            }
        };
        for channel in 0..CHANNELS {
            for _ in 0..frames {
                out.extend(patch().map(|pixel| value(pixel, channel)));
            }
        }
    }
}

impl PositionSpec {
    /// `patches` is the tile's size in patches.
    fn terms(self, patches: Size, places: &[Place]) -> Vec<PositionTerm> {
        let term = |of_place: &dyn Fn(Place) -> (usize, f32)| -> PositionTerm {
            places.iter().map(|&place| of_place(place)).map(|(row, weight)| (row as u32, weight)).unzip()
        };
        match self {
            Self::ByAxis { count, .. } => vec![term(&|place| (place.x, 1.0)), term(&|place| (count + place.y, 1.0))],
            Self::Square { side, .. } => {
                let corner = |(below, right): (usize, usize)| {
                    term(&|place| {
                        let (row, row_weight) = neighbours(place.y, patches.height, side)[below];
                        let (column, column_weight) = neighbours(place.x, patches.width, side)[right];
                        (row * side + column, row_weight * column_weight)
                    })
                };
                [(0, 0), (0, 1), (1, 0), (1, 1)].map(corner).into()
            }
        }
    }
}

/// Returns the two of `side` stored positions between which position `index` of `count` lies, with their weights.
fn neighbours(index: usize, count: usize, side: usize) -> [(usize, f32); 2] {
    let source = (index * (side - 1)) as f32 / (count - 1).max(1) as f32;
    let first = source as usize;
    [(first, 1.0 - source.fract()), ((first + 1).min(side - 1), source.fract())]
}

pub(super) struct PatchEmbedding<B: Backend> {
    spec: PatchEmbeddingSpec,
    width: usize,
    projection: B::Matrix,
    bias: Option<B::Vector>,
    position_table: Option<B::Matrix>,
}

impl<B: Backend> PatchEmbedding<B> {
    pub fn forward(
        &self,
        backend: &mut B,
        pixels: &Pixels,
        places: &[Place],
        scratch: &mut B::Rows,
        out: &mut B::Rows,
    ) {
        let mut values = Vec::with_capacity(places.len() * self.spec.inputs());
        for &place in places {
            self.spec.append_patch(pixels, place, &mut values);
        }
        backend.upload_rows(&values, self.spec.inputs(), scratch);
        backend.project(scratch, &self.projection, out);
        if let Some(bias) = &self.bias {
            backend.add_bias(out, bias);
        }
        let Some((positions, table)) = self.spec.positions.zip(self.position_table.as_ref()) else { return };
        for (rows, weights) in positions.terms(pixels.size.map(|side| side / self.spec.side), places) {
            if weights.iter().any(|&weight| weight != 0.0) {
                backend.embed(table, &rows, scratch);
                backend.scale_columns(scratch, 0..self.width, &weights);
                backend.add_rows(out, scratch);
            }
        }
    }
}
