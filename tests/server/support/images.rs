//! The images and the tiny multimodal checkpoints in `tests/fixtures`.

use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::paths::fixtures;

pub const VISION_CASES: [&str; 6] = ["idefics3", "qwen3_5", "gemma3", "gemma4", "gemma4-bidirectional", "mistral3"];
pub const ENCODED_TILES: &str = "verirow_image_tiles_encoded_total";

pub fn vision_fixture(name: &str) -> PathBuf {
    fixtures().join("vision").join(name)
}

pub fn copy_files(from: &Path, to: &Path) {
    for file in std::fs::read_dir(from).unwrap().flatten() {
        std::fs::copy(file.path(), to.join(file.file_name())).unwrap();
    }
}

pub fn image_bytes(file: &str) -> Vec<u8> {
    std::fs::read(fixtures().join("images").join(file)).unwrap()
}

pub fn data_url(bytes: &[u8]) -> String {
    format!("data:image/png;base64,{}", STANDARD.encode(bytes))
}

pub fn image_url(file: &str) -> String {
    data_url(&image_bytes(file))
}

pub fn image_part(url: &str) -> Value {
    json!({"type": "image_url", "image_url": {"url": url}})
}

pub fn text_part(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

/// Returns the messages of a chat in which the user shows an image, and then asks `question`.
pub fn about_image(file: &str, question: &str) -> Value {
    json!([{"role": "user", "content": [image_part(&image_url(file)), text_part(question)]}])
}

/// Replaces each part that names a file with that file's data.
pub fn with_image_data(messages: &Value) -> Value {
    let mut messages = messages.clone();
    for message in messages.as_array_mut().unwrap() {
        for part in message["content"].as_array_mut().into_iter().flatten() {
            if let Some(file) = part["file"].as_str() {
                *part = image_part(&image_url(file));
            }
        }
    }
    messages
}
