//! Request bodies with `Content-Encoding: zstd`.

use std::fmt::Display;

use actix_web::http::header::{CONTENT_ENCODING, HeaderMap};
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

use super::body::Body;
use crate::api::{ApiError, ErrorKind};
use crate::budget::{Budget, Charge, Purpose};

/// RFC 9659 sets this limit for HTTP.
const MAX_WINDOW_BYTES: usize = 8 << 20;
/// A valid block gives at most 128 KiB, but the decoder may expand a malformed one this far.
const BLOCK_BYTES: usize = 1280 << 10;
/// The decoder's tables, and its buffers for one block's literals and sequences.
const SCRATCH_BYTES: usize = 5 << 20;

/// Returns whether the headers declare a zstd body. Any other encoding is refused.
pub fn is_declared(headers: &HeaderMap) -> Result<bool, ApiError> {
    let values = headers.get_all(CONTENT_ENCODING).map(|value| String::from_utf8_lossy(value.as_bytes()));
    let declared = Vec::from_iter(values).join(", ").to_ascii_lowercase();
    let encodings = declared.split(',').map(str::trim).filter(|name| !matches!(*name, "" | "identity"));
    match Vec::from_iter(encodings).as_slice() {
        [] => Ok(false),
        ["zstd"] => Ok(true),
        _ => {
            let message = format!("`Content-Encoding: {declared}` is not supported; send zstd, or no encoding.");
            Err(ApiError::new(ErrorKind::UnsupportedEncoding, message))
        }
    }
}

/// Decompresses one block at a time, so that the work stops as soon as the body is too large.
pub fn decompress(mut input: &[u8], budget: &Budget, limit: usize) -> Result<Body, ApiError> {
    let mut body = Body::empty(budget, limit);
    let mut decoder_memory = budget.charge(Purpose::Work, SCRATCH_BYTES)?;
    while !input.is_empty() {
        // A reused decoder would allocate a frame's whole window at once.
        let mut decoder = FrameDecoder::new();
        decoder.set_max_window_size(MAX_WINDOW_BYTES as u64);
        match decoder.init(&mut input) {
            Ok(()) => read_frame(&mut decoder, &mut input, &mut body, &mut decoder_memory)?,
            Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame { length, .. })) => {
                input = input.get(length as usize..).ok_or_else(|| invalid("a skippable frame is cut short"))?;
            }
            Err(FrameDecoderError::WindowSizeTooBig { requested, .. }) => {
                return Err(invalid(format!("its window has {requested} bytes, and the limit is {MAX_WINDOW_BYTES}")));
            }
            Err(cause) => return Err(invalid(cause)),
        }
    }
    Ok(body)
}

fn read_frame(
    decoder: &mut FrameDecoder,
    input: &mut &[u8],
    body: &mut Body,
    decoder_memory: &mut Charge,
) -> Result<(), ApiError> {
    while !decoder.is_finished() {
        let window_bytes = (decoder.blocks_decoded() * BLOCK_BYTES).min(MAX_WINDOW_BYTES) + BLOCK_BYTES;
        // The window's buffer doubles, and both buffers exist during the copy.
        let needed = SCRATCH_BYTES + 3 * window_bytes;
        decoder_memory.grow(needed.saturating_sub(decoder_memory.bytes()))?;
        decoder.decode_blocks(&mut *input, BlockDecodingStrategy::UptoBlocks(1)).map_err(invalid)?;
        body.reserve(decoder.can_collect(), None)?;
        decoder.collect_to_writer(&mut body.bytes).map_err(invalid)?;
    }
    if decoder.get_checksum_from_data().is_some_and(|sent| Some(sent) != decoder.get_calculated_checksum()) {
        return Err(invalid("its checksum is wrong"));
    }
    Ok(())
}

fn invalid(cause: impl Display) -> ApiError {
    ApiError::new(ErrorKind::InvalidRequest, format!("The body can't be decompressed as zstd: {cause}."))
}
