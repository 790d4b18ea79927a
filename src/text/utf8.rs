//! Decodes UTF-8 incrementally. The result equals a lossy decoding of all the bytes at once.

#[derive(Default)]
pub struct Utf8Stream {
    unfinished: Vec<u8>,
}

impl Utf8Stream {
    /// Appends `bytes`, and returns the text that they complete.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.unfinished.extend_from_slice(bytes);
        let tail = self.unfinished.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_go_on = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let done = self.unfinished.len() - if may_go_on { tail.len() } else { 0 };
        let text = String::from_utf8_lossy(&self.unfinished[..done]).into_owned();
        self.unfinished.drain(..done);
        text
    }

    pub fn is_between_characters(&self) -> bool {
        self.unfinished.is_empty()
    }

    /// Ends the stream. Returns U+FFFD if a character was left unfinished, or else nothing.
    pub fn finish(&mut self) -> &'static str {
        if std::mem::take(&mut self.unfinished).is_empty() { "" } else { "\u{fffd}" }
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn any_split_of_any_bytes_joins_to_the_lossy_whole() {
        let alphabet = [b'a', 0xc3, 0xa9, 0xe2, 0x80, 0xf0, 0x9f, 0xed, 0xa0, 0xff];
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        for _ in 0..5000 {
            let bytes: Vec<u8> = (0..12).map(|_| alphabet[random.random_range(0..alphabet.len())]).collect();
            let mut stream = Utf8Stream::default();
            let joined: String = bytes.chunks(random.random_range(1..5)).map(|piece| stream.push(piece)).collect();
            assert_eq!(joined + stream.finish(), String::from_utf8_lossy(&bytes));
        }
    }
}
