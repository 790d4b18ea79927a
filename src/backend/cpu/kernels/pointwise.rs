//! Functions of single values, built on the one `exp` that every instruction set shares.

use super::simd::{Isa, Kernel, Simd, VIRTUAL_LANES, padded_block};
use crate::tensor::{Activation, Pointwise};

pub fn map(isa: Isa, function: Pointwise, values: &mut [f32]) {
    isa.run(Map { function, values });
}

struct Map<'a> {
    function: Pointwise,
    values: &'a mut [f32],
}

impl Kernel for Map<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let (blocks, tail) = self.values.as_chunks_mut::<VIRTUAL_LANES>();
        let mut last = padded_block(tail, 0.0);
        for block in blocks.iter_mut().chain([&mut last]) {
            for part in 0..S::PARTS {
                let values = &mut block[part * S::LANES..];
                simd.write(apply(simd, self.function, simd.read(values)), values);
            }
        }
        tail.copy_from_slice(&last[..tail.len()]);
    }
}

/// Returns `value * sigmoid(x)`.
#[inline(always)]
fn times_sigmoid<S: Simd>(simd: S, value: S::Vector, x: S::Vector) -> S::Vector {
    simd.div(value, simd.add(simd.splat(1.0), simd.exp(simd.sub(simd.splat(0.0), x))))
}

/// Returns the probability that a standard normal value exceeds `x`, which must not be negative. That is half of
/// `erfc(z)` for `z = x / sqrt(2)`, and `erfc(z)` is `t * exp(p(t) - z^2)` for `t = 1 / (1 + z / 2)`.
#[inline(always)]
fn normal_tail<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    // This is the Chebyshev fit of `p` from Numerical Recipes, whose relative error is below 1.2e-7.
    const POLYNOMIAL: [f32; 9] = [
        -0.822_152_23,
        1.488_515_9,
        -1.135_204,
        0.278_868_07,
        -0.186_288_06,
        0.096_784_18,
        0.374_091_96,
        1.000_023_7,
        -1.265_512_2,
    ];
    let one = simd.splat(1.0);
    let t = simd.div(one, simd.mul_add(x, simd.splat(std::f32::consts::FRAC_1_SQRT_2 / 2.0), one));
    let mut fit = simd.splat(0.170_872_77);
    for coefficient in POLYNOMIAL {
        fit = simd.mul_add(fit, t, simd.splat(coefficient));
    }
    let exponent = simd.mul_add(simd.mul(x, simd.splat(-0.5)), x, fit);
    simd.mul(simd.mul(t, simd.splat(0.5)), simd.exp(exponent))
}

#[inline(always)]
fn apply<S: Simd>(simd: S, function: Pointwise, x: S::Vector) -> S::Vector {
    // 1 + tanh(z) is 2 * sigmoid(2 * z).
    const TWICE_ROOT_2_OVER_PI: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
    let one = simd.splat(1.0);
    match function {
        Pointwise::Scale(factor) => simd.mul(x, simd.splat(factor)),
        Pointwise::Clamp { low, high } => simd.min(simd.splat(high), simd.max(simd.splat(low), x)),
        Pointwise::Sigmoid => times_sigmoid(simd, one, x),
        Pointwise::Silu => times_sigmoid(simd, x, x),
        Pointwise::Gelu => {
            let cubic = simd.mul(x, simd.mul_add(simd.mul(x, x), simd.splat(0.044_715), one));
            times_sigmoid(simd, x, simd.mul(cubic, simd.splat(TWICE_ROOT_2_OVER_PI)))
        }
        Pointwise::ErfGelu => {
            let zero = simd.splat(0.0);
            let size = simd.max(simd.sub(zero, x), x);
            simd.sub(simd.max(zero, x), simd.mul(size, normal_tail(simd, size)))
        }
        Pointwise::SoftCap(cap) => {
            let grown = simd.exp(simd.div(x, simd.splat(cap / 2.0)));
            simd.mul(simd.splat(cap), simd.div(simd.sub(grown, one), simd.add(grown, one)))
        }
    }
}

#[inline(always)]
pub(super) fn gated<S: Simd>(simd: S, activation: Activation, gate: S::Vector, up: S::Vector) -> S::Vector {
    match activation {
        Activation::Silu => simd.mul(apply(simd, Pointwise::Silu, gate), up),
        Activation::Gelu => simd.mul(apply(simd, Pointwise::Gelu, gate), up),
        Activation::ClampedSilu { alpha, limit } => {
            let gate = simd.min(simd.splat(limit), gate);
            let up = simd.max(simd.splat(-limit), simd.min(simd.splat(limit), up));
            simd.mul(times_sigmoid(simd, gate, simd.mul(gate, simd.splat(alpha))), simd.add(up, simd.splat(1.0)))
        }
    }
}
