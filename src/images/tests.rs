//! Pillow's pixels are the oracle. `tests/fixtures/make_images.py` writes the files and their hashes.

use std::path::{Path, PathBuf};

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::decode::DecodeError;
use super::*;

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/images")
}

fn read(file: &str) -> Vec<u8> {
    std::fs::read(folder().join(file)).unwrap()
}

fn expected() -> Value {
    serde_json::from_slice(&read("pixels.json")).unwrap()
}

fn decode(bytes: &[u8]) -> Result<Pixels, DecodeError> {
    let file = ImageFile::open(bytes)?;
    let pixels = file.decode()?;
    assert_eq!(pixels.size, file.size, "the header gives the size");
    Ok(pixels)
}

fn matches(pixels: &Pixels, expected: &Value) -> bool {
    let hash: String = Sha256::digest(&pixels.rgb).iter().map(|byte| format!("{byte:02x}")).collect();
    json!([pixels.size.width, pixels.size.height, hash])
        == json!([expected["width"], expected["height"], expected["sha256"]])
}

#[test]
fn every_ordinary_file_decodes_to_pillows_pixels() {
    let expected = expected();
    let files = expected["decoded"].as_object().unwrap();
    assert!(files.len() > 30);
    let differs = |file: &&String| !decode(&read(file)).is_ok_and(|pixels| matches(&pixels, &files[*file]));
    assert_eq!(Vec::from_iter(files.keys().filter(differs)), [""; 0]);
}

#[test]
fn resizing_gives_pillows_pixels() {
    let expected = expected();
    let cases = expected["resized"].as_array().unwrap();
    assert!(cases.len() > 20);
    for case in cases {
        let filter = match case["filter"].as_str().unwrap() {
            "bilinear" => Filter::Bilinear,
            "bicubic" => Filter::Bicubic,
            _ => Filter::Lanczos,
        };
        let [height, width] = ["height", "width"].map(|side| case[side].as_u64().unwrap() as usize);
        let pixels = decode(&read(case["file"].as_str().unwrap())).unwrap();
        assert!(matches(&pixels.resized(Size { height, width }, filter), case), "{case}");
    }
}

#[test]
fn a_cut_file_is_refused_unless_it_still_has_every_pixel() {
    let mut accepted = Vec::new();
    for (file, expected) in expected()["decoded"].as_object().unwrap() {
        let bytes = read(file);
        for length in (0..12).map(|part| bytes.len() * part / 12).chain([bytes.len() - 9]) {
            if decode(&bytes[..length]).is_ok_and(|pixels| !matches(&pixels, expected)) {
                accepted.push(format!("{length} of {} bytes of {file}", bytes.len()));
            }
        }
    }
    assert_eq!(accepted, [""; 0]);
}

#[test]
fn a_damaged_file_never_panics() {
    let random = &mut ChaCha8Rng::seed_from_u64(0);
    let rounds = std::env::var("VERIROW_DAMAGE_ROUNDS").map_or(4, |rounds| rounds.parse().unwrap());
    let mut refused = 0;
    for file in expected()["decoded"].as_object().unwrap().keys() {
        for _ in 0..rounds {
            let mut bytes = read(file);
            // Headers come first, so early bytes are damaged most.
            for _ in 0..random.random_range(1..4) {
                let place = (bytes.len() as f64).powf(random.random()) as usize;
                bytes[place - 1] = random.random();
            }
            let is_small = ImageFile::open(&bytes).is_ok_and(|file| file.size.area() < 1 << 20);
            refused += usize::from(!is_small || decode(&bytes).is_err());
        }
    }
    assert!(refused > rounds * 10, "{refused}");
}

#[test]
fn an_animation_is_refused() {
    for file in ["animated.gif", "animated.png", "animated.webp"] {
        assert!(matches!(decode(&read(file)), Err(DecodeError::Animated)), "{file}");
    }
}
