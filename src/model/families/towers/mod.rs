//! The families' vision towers, with the way in which each resizes an image and lays it out in a prompt.

pub mod gemma3;
pub mod gemma4;
pub mod idefics3;
pub mod mistral3;
mod parts;
pub mod qwen3_5;
mod siglip;
