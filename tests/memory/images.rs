//! Chats with one large image each, in every format.

use std::io::Cursor;

use image::{DynamicImage, ImageFormat, Rgba, RgbaImage};
use libjpeg_turbo_rs::{PixelFormat, Subsampling};
use serde_json::json;

use crate::requests::Case;
use crate::support::{CHAT, data_url, image_bytes, image_part};

/// An image of this side takes more to decode than the allowance for metadata, which would otherwise hide a wrong charge.
const SIDE: u32 = 1600;

fn chat(kind: &'static str, file: &[u8]) -> Case {
    let messages = json!([{"role": "user", "content": [image_part(&data_url(file))]}]);
    Case { kind, path: CHAT, body: json!({"messages": messages, "max_tokens": 1}) }
}

pub fn warm_up() -> Case {
    chat("warm-up", &image_bytes("rgb.png"))
}

pub fn cases() -> Vec<Case> {
    let stripes = DynamicImage::from(RgbaImage::from_fn(SIDE, SIDE, |_, row| Rgba([row as u8 & 0xf0, 9, 200, 255])));
    let encoded = |image: &DynamicImage, format| {
        let mut file = Cursor::new(Vec::new());
        image.write_to(&mut file, format).unwrap();
        file.into_inner()
    };
    let side = SIDE as usize;
    let jpeg = libjpeg_turbo_rs::compress_progressive(
        stripes.as_bytes(),
        side,
        side,
        PixelFormat::Rgba,
        80,
        Subsampling::S444,
    );
    vec![
        chat("16-bit PNG", &encoded(&stripes.to_rgba16().into(), ImageFormat::Png)),
        chat("WebP", &encoded(&stripes, ImageFormat::WebP)),
        chat("GIF", &encoded(&stripes, ImageFormat::Gif)),
        chat("progressive JPEG", &jpeg.unwrap()),
    ]
}
