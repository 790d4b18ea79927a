//! The sampler's randomness: a pure function of the seed, the choice, all preceding tokens and the candidate token.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use xxhash_rust::xxh3::xxh3_128;

/// One refill of the generator gives the high bits for this many tokens.
pub const BLOCK_TOKENS: usize = 256;
const HIGH_BITS_STREAM: u64 = 0;
const LOW_BITS_STREAM: u64 = 1;
const LOW_BITS: u32 = 44;

/// The key that determines the noise of one row.
#[derive(Clone, Copy)]
pub struct NoiseKey {
    seed: u64,
    choice: u64,
    context: u128,
}

impl NoiseKey {
    pub fn new(seed: u64, choice: usize) -> Self {
        Self { seed, choice: choice as u64, context: 0 }
    }

    /// Moves on to the row after `token`.
    pub fn absorb(&mut self, token: u32) {
        let mut bytes = [0; 20];
        bytes[..16].copy_from_slice(&self.context.to_le_bytes());
        bytes[16..].copy_from_slice(&token.to_le_bytes());
        self.context = xxh3_128(&bytes);
    }

    /// Returns the 32-byte key that seeds ChaCha8.
    pub fn bytes(&self) -> [u8; 32] {
        let mut key = [0; 32];
        key[..8].copy_from_slice(&self.seed.to_le_bytes());
        key[8..16].copy_from_slice(&self.choice.to_le_bytes());
        key[16..].copy_from_slice(&self.context.to_le_bytes());
        key
    }

    pub fn noise(&self) -> Noise {
        let stream = |stream| {
            let mut generator = ChaCha8Rng::from_seed(self.bytes());
            generator.set_stream(stream);
            generator
        };
        Noise { high: stream(HIGH_BITS_STREAM), low: stream(LOW_BITS_STREAM), block: None, bytes: [0; BLOCK_TOKENS] }
    }
}

/// A 52-bit uniform random number for each token of a row. The 8 high bits are cheap to generate in bulk, and they are
/// enough to rule out most tokens. The low bits are generated on demand.
pub struct Noise {
    high: ChaCha8Rng,
    low: ChaCha8Rng,
    block: Option<usize>,
    bytes: [u8; BLOCK_TOKENS],
}

impl Noise {
    /// Returns the high bits of the tokens from `block * BLOCK_TOKENS` on.
    pub fn high_block(&mut self, block: usize) -> &[u8; BLOCK_TOKENS] {
        if self.block != Some(block) {
            self.high.set_word_pos((block * BLOCK_TOKENS / 4) as u128);
            self.high.fill_bytes(&mut self.bytes);
            self.block = Some(block);
        }
        &self.bytes
    }

    pub fn high_bits(&mut self, token: u32) -> u8 {
        self.high_block(token as usize / BLOCK_TOKENS)[token as usize % BLOCK_TOKENS]
    }

    /// Returns the token's uniform number, given its `high` bits. The number is above `high / 256` and below 1.
    pub fn uniform(&mut self, token: u32, high: u8) -> f64 {
        self.low.set_word_pos(2 * u128::from(token));
        let bits = u64::from(high) << LOW_BITS | self.low.next_u64() >> (64 - LOW_BITS);
        (bits as f64 + 0.5) / (1_u64 << 52) as f64
    }
}
