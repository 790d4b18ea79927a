//! Vision towers, which turn a tile of an image into rows that the language model takes in place of embeddings.

mod patches;
mod spec;
mod steps;
mod tower;

pub use patches::{PatchEmbeddingSpec, PatchOrder, PixelValues, PositionSpec};
pub use spec::{TowerSpec, VisionSpec};
pub use steps::StepSpec;
pub use tower::{TileEncoding, Tower};
