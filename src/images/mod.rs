//! Turns an image file into the tiles that a vision tower encodes, with the pixels that transformers gets from Pillow.

mod decode;
mod pixels;
mod processor;
mod resize;
#[cfg(test)]
mod tests;

pub use decode::ImageFile;
pub use pixels::{CHANNELS, Pixels, Size};
pub use processor::{Image, ImagePlan, ImageProcessor, Placeholder, PlannedSpan, Tile, TileCost};
pub use resize::Filter;
