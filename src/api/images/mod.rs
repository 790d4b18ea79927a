//! Images in requests: how each format sends one, the limits on them, and their place in a prompt.

mod placing;
mod processing;
mod wire;

pub use placing::{place_among_ids, place_images};
pub use processing::{ImageTotals, image_input, process_images};
pub use wire::{Base64ImagePart, ContentPartImage, ImageUrlPart, InputImagePart};
