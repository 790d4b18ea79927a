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

#[inline(always)]
fn apply<S: Simd>(simd: S, function: Pointwise, x: S::Vector) -> S::Vector {
    // 1 + tanh(z) is 2 * sigmoid(2 * z).
    const TWICE_ROOT_2_OVER_PI: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
    let one = simd.splat(1.0);
    match function {
        Pointwise::Scale(factor) => simd.mul(x, simd.splat(factor)),
        Pointwise::Sigmoid => times_sigmoid(simd, one, x),
        Pointwise::Silu => times_sigmoid(simd, x, x),
        Pointwise::Gelu => {
            let cubic = simd.mul(x, simd.mul_add(simd.mul(x, x), simd.splat(0.044_715), one));
            times_sigmoid(simd, x, simd.mul(cubic, simd.splat(TWICE_ROOT_2_OVER_PI)))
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
