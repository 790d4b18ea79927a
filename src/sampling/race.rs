//! The exponential race: each token arrives at `-ln(1 - uniform) / weight`, and the first to arrive is drawn with
//! probability proportional to its weight.

use super::noise::{BLOCK_TOKENS, Noise};

/// The winner among `survivors` (rising ids), or among all tokens. `favourite` runs first to set a time to beat; it
/// must be one of them, and doesn't change who wins.
pub fn race(mut noise: Noise, weights: &[f32], survivors: Option<&[u32]>, favourite: u32) -> u32 {
    let mut leader = Leader { token: favourite, time: f64::INFINITY };
    let mut run = |noise: &mut Noise, token: u32| {
        let high = noise.high_bits(token);
        leader.challenge(noise, token, high, weights[token as usize]);
        leader.time
    };
    let mut time = run(&mut noise, favourite);
    if let Some(survivors) = survivors {
        survivors.iter().for_each(|&token| _ = run(&mut noise, token));
        return leader.token;
    }
    for (block, weights) in weights.chunks(BLOCK_TOKENS).enumerate() {
        let highs = *noise.high_block(block);
        for (offset, (&weight, high)) in weights.iter().zip(highs).enumerate() {
            if could_beat(time, high, weight) {
                time = run(&mut noise, (block * BLOCK_TOKENS + offset) as u32);
            }
        }
    }
    leader.token
}

/// `-ln(1 - u)` is at least `u`, which is above `high / 256`.
#[inline]
fn could_beat(time: f64, high: u8, weight: f32) -> bool {
    f64::from(high) < 256.0 * time * f64::from(weight)
}

struct Leader {
    token: u32,
    time: f64,
}

impl Leader {
    fn challenge(&mut self, noise: &mut Noise, token: u32, high: u8, weight: f32) {
        if !could_beat(self.time, high, weight) {
            return;
        }
        let (uniform, weight) = (noise.uniform(token, high), f64::from(weight));
        if uniform / weight > self.time {
            return;
        }
        let time = -libm::log1p(-uniform) / weight;
        if (time, token) < (self.time, self.token) {
            *self = Self { token, time };
        }
    }
}
