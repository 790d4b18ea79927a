//! Samples by an exponential race, which is equivalent to the Gumbel-max trick. Each token arrives at the time
//! `-ln(1 - uniform) / weight`, and the first to arrive wins. A token's chance of winning is proportional to its
//! weight.

use crate::sampling::{BLOCK_TOKENS, Noise};

/// Returns the winner among `survivors`, whose ids ascend, or among all tokens if that is `None`. `favourite` must be
/// one of these tokens. It is timed first to set a time to beat, which doesn't change who wins.
pub fn race(mut noise: Noise, weights: &[f32], survivors: Option<&[u32]>, favourite: u32) -> u32 {
    let leader = Leader::alone(&mut noise, weights, favourite);
    run(noise, weights, survivors, leader).token
}

/// Returns how far the log of another token's weight would have to rise for it to beat `winner`, up to `most`.
pub fn lead(mut noise: Noise, weights: &[f32], survivors: Option<&[u32]>, winner: u32, most: f64) -> f64 {
    let time = Leader::alone(&mut noise, weights, winner).time;
    let second = run(noise, weights, survivors, Leader { token: winner, time: time * libm::exp(most) });
    libm::log(second.time / time)
}

/// Compares every other token with `leader`, and returns the one that arrives first.
fn run(mut noise: Noise, weights: &[f32], survivors: Option<&[u32]>, mut leader: Leader) -> Leader {
    let first = leader.token;
    if let Some(survivors) = survivors {
        let mut rest = survivors;
        while let Some(block) = rest.first().map(|&token| token as usize / BLOCK_TOKENS) {
            let count =
                rest[..rest.len().min(BLOCK_TOKENS)].partition_point(|&token| token as usize / BLOCK_TOKENS == block);
            let highs = *noise.high_block(block);
            for &token in rest.split_off(..count).expect("they were counted there") {
                let high = highs[token as usize % BLOCK_TOKENS];
                let weight = weights[token as usize];
                if could_beat(leader.time, high, weight) && token != first {
                    leader.challenge(&mut noise, token, high, weight);
                }
            }
        }
        return leader;
    }
    for (block, weights) in weights.chunks(BLOCK_TOKENS).enumerate() {
        let highs = *noise.high_block(block);
        for (token, (&weight, high)) in ((block * BLOCK_TOKENS) as u32..).zip(weights.iter().zip(highs)) {
            if could_beat(leader.time, high, weight) && token != first {
                leader.challenge(&mut noise, token, high, weight);
            }
        }
    }
    leader
}

/// Returns false if the noise's high bits alone show that a token can't beat `time`. The bound holds because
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
    fn alone(noise: &mut Noise, weights: &[f32], token: u32) -> Self {
        let mut leader = Self { token, time: f64::INFINITY };
        let high = noise.high_bits(token);
        leader.challenge(noise, token, high, weights[token as usize]);
        leader
    }

    fn challenge(&mut self, noise: &mut Noise, token: u32, high: u8, weight: f32) {
        if !could_beat(self.time, high, weight) {
            return;
        }
        let uniform = noise.uniform(token, high);
        let weight = f64::from(weight);
        if uniform / weight > self.time {
            return;
        }
        let time = -libm::log1p(-uniform) / weight;
        if (time, token) < (self.time, self.token) {
            *self = Self { token, time };
        }
    }
}
