//! Tests request bodies that have a `Content-Encoding`.

use std::io::Write;

use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use serde_json::{Value, json};

use crate::support::*;

const TOKENIZE: &str = "/tokenize";
const BLOCK_BYTES: u32 = 128 << 10;

/// Returns the reply's status and its body.
fn post(server: &Server, path: &str, encoding: &str, body: &[u8]) -> (u16, String) {
    let headers = format!("Connection: close\r\nContent-Encoding: {encoding}\r\nContent-Length: {}", body.len());
    let mut client = server.send_raw(&format!("POST {path} HTTP/1.1\r\n{headers}\r\n\r\n"));
    client.write_all(body).unwrap();
    let reply = read_to_end(client);
    (reply[9..12].parse().unwrap(), reply.split_once("\r\n\r\n").unwrap().1.to_owned())
}

fn compressed(bytes: &[u8]) -> Vec<u8> {
    compress_to_vec(bytes, CompressionLevel::Fastest)
}

/// Returns a frame with a window of 2^`window_log` bytes, and run-length blocks that each give 128 KiB of spaces.
fn frame_of_spaces(window_log: u8, blocks: u32) -> Vec<u8> {
    const RUN_LENGTH_TYPE: u32 = 1 << 1;
    let mut frame = vec![0x28, 0xb5, 0x2f, 0xfd, 0, (window_log - 10) << 3];
    for block in 1..=blocks {
        let header = (BLOCK_BYTES << 3) | RUN_LENGTH_TYPE | u32::from(block == blocks);
        frame.extend_from_slice(&header.to_le_bytes()[..3]);
        frame.push(b' ');
    }
    frame
}

#[test]
fn a_zstd_body_gets_the_reply_of_the_plain_one() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let body = json!({"prompt": "abc é".repeat(50)});
    let text = body.to_string();
    let (head, tail) = text.as_bytes().split_at(20);
    let skippable = vec![0x50, 0x2a, 0x4d, 0x18, 2, 0, 0, 0, 7, 7];
    let frames = [compressed(head), skippable, compressed(tail), frame_of_spaces(17, 3)].concat();
    let cases =
        [("zstd", compressed(text.as_bytes())), ("identity, ZSTD", frames), ("identity", text.clone().into_bytes())];
    for (encoding, bytes) in cases {
        let (status, reply) = post(&server, TOKENIZE, encoding, &bytes);
        assert_eq!(status, 200, "{encoding}: {reply}");
        assert_eq!(serde_json::from_str::<Value>(&reply).unwrap(), server.post(TOKENIZE, &body));
    }
}

#[test]
fn bombs_broken_frames_and_other_encodings_are_refused() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let valid = compressed(br#"{"prompt": "abc"}"#);
    let mut wrong_checksum = valid.clone();
    *wrong_checksum.last_mut().unwrap() ^= 1;
    let cases = [
        // These 32 KiB stand for 1 GiB.
        ("zstd", frame_of_spaces(23, 8192), 413, "is over 33554432 bytes"),
        ("zstd", frame_of_spaces(24, 1), 400, "its window"),
        ("zstd", valid[..valid.len() - 6].to_vec(), 400, "can't be decompressed"),
        ("zstd", wrong_checksum, 400, "checksum"),
        ("zstd", br#"{"prompt": "abc"}"#.to_vec(), 400, "can't be decompressed"),
        ("gzip", Vec::new(), 415, "`Content-Encoding: gzip`"),
        ("zstd, zstd", Vec::new(), 415, "zstd, zstd"),
    ];
    for (encoding, bytes, wanted, words) in cases {
        let (status, reply) = post(&server, COMPLETIONS, encoding, &bytes);
        assert!(status == wanted && reply.contains(words), "{words}: {status} {reply}");
    }
    let charged = server.metric("verirow_tenant_memory_peak_bytes", &[]);
    assert!((32e6..128e6).contains(&charged), "{charged}");
}
