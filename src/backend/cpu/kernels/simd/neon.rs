//! NEON vectors, in pairs, with the dot product instructions of ARMv8.2.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::{Kernel, Simd};

type Floats = [float32x4_t; 2];
type Ints = [int32x4_t; 2];

/// Evaluates the expression once for each of the two registers in the named pairs.
macro_rules! both {
    ($($name:ident),* => $value:expr) => {
        [{ $(let $name = $name[0];)* $value }, { $(let $name = $name[1];)* $value }]
    };
}

#[derive(Clone, Copy, Debug)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

/// Runs `sdot` through inline assembly, because its intrinsic isn't in stable Rust.
#[inline]
#[target_feature(enable = "dotprod")]
fn dot(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the function has the feature, and the instruction touches only these registers.
    unsafe {
        asm!("sdot {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    }
    sums
}

#[inline]
#[target_feature(enable = "neon")]
fn widen_halves(bits: uint16x8_t) -> Floats {
    let (low, high);
    // SAFETY: every AArch64 CPU has these instructions, and they touch only these registers.
    unsafe {
        asm!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) low, in(vreg) bits, options(pure, nomem, nostack));
        asm!("fcvtl2 {0:v}.4s, {1:v}.8h", lateout(vreg) high, in(vreg) bits, options(pure, nomem, nostack));
    }
    [low, high]
}

#[inline]
#[target_feature(enable = "neon")]
fn bit_for_each_lane(masks: [uint32x4_t; 2]) -> u32 {
    let bits = vcombine_u32(vcreate_u32(1 | 2 << 32), vcreate_u32(4 | 8 << 32));
    vaddvq_u32(vorrq_u32(vandq_u32(masks[0], bits), vandq_u32(masks[1], vshlq_n_u32::<4>(bits))))
}

impl Simd for Neon {
    const LANES: usize = 8;
    const REGISTERS: usize = 16;
    type Vector = Floats;
    type Sums = [float64x2_t; 4];
    type Ints = Ints;

    #[inline(always)]
    fn run<K: Kernel>(self, kernel: K) -> K::Output {
        #[inline(never)]
        #[target_feature(enable = "dotprod")]
        fn enabled<K: Kernel>(simd: Neon, kernel: K) -> K::Output {
            kernel.run(simd)
        }
        // SAFETY: `self` exists only where `detect` found this feature.
        unsafe { enabled(self, kernel) }
    }

    intrinsics! {
        fn splat(value: f32) -> Floats { [vdupq_n_f32(value); 2] }
        fn add(a: Floats, b: Floats) -> Floats { both!(a, b => vaddq_f32(a, b)) }
        fn sub(a: Floats, b: Floats) -> Floats { both!(a, b => vsubq_f32(a, b)) }
        fn mul(a: Floats, b: Floats) -> Floats { both!(a, b => vmulq_f32(a, b)) }
        fn div(a: Floats, b: Floats) -> Floats { both!(a, b => vdivq_f32(a, b)) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { both!(a, b, c => vfmaq_f32(c, a, b)) }
        // NEON's own maximum and minimum treat NaN and signed zeros differently from the other instruction sets.
        fn max(a: Floats, b: Floats) -> Floats { both!(a, b => vbslq_f32(vcgtq_f32(a, b), a, b)) }
        fn min(a: Floats, b: Floats) -> Floats { both!(a, b => vbslq_f32(vcltq_f32(a, b), a, b)) }
        fn low_bits_as_exponent(a: Floats) -> Floats {
            both!(a => vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(a))))
        }
        fn zero_where_less(value: Floats, a: Floats, b: Floats) -> Floats {
            both!(value, a, b => vbslq_f32(vcltq_f32(a, b), vdupq_n_f32(0.0), value))
        }
        fn less_mask(a: Floats, b: Floats) -> u32 { bit_for_each_lane(both!(a, b => vcltq_f32(a, b))) }
        fn nan_mask(a: Floats) -> u32 { bit_for_each_lane(both!(a => vmvnq_u32(vceqq_f32(a, a)))) }
        fn zero_sums() -> Self::Sums { [vdupq_n_f64(0.0); 4] }
        fn add_to_sums(sums: Self::Sums, a: Floats) -> Self::Sums {
            [
                vaddq_f64(sums[0], vcvt_f64_f32(vget_low_f32(a[0]))),
                vaddq_f64(sums[1], vcvt_high_f64_f32(a[0])),
                vaddq_f64(sums[2], vcvt_f64_f32(vget_low_f32(a[1]))),
                vaddq_f64(sums[3], vcvt_high_f64_f32(a[1])),
            ]
        }
        fn read_sums(from: &[f64]) -> Self::Sums { from[..8].as_ptr().cast::<Self::Sums>().read_unaligned() }
        fn write_sums(sums: Self::Sums, out: &mut [f64]) {
            out[..8].as_mut_ptr().cast::<Self::Sums>().write_unaligned(sums)
        }
        fn splat_word(word: u32) -> Ints { [vdupq_n_s32(word as i32); 2] }
        fn and(a: Ints, b: Ints) -> Ints { both!(a, b => vandq_s32(a, b)) }
        fn or(a: Ints, b: Ints) -> Ints { both!(a, b => vorrq_s32(a, b)) }
        fn shift_left(a: Ints, bits: u32) -> Ints { both!(a => vshlq_s32(a, vdupq_n_s32(bits as i32))) }
        fn shift_right(a: Ints, bits: u32) -> Ints {
            both!(a => vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(a), vdupq_n_s32(-(bits as i32)))))
        }
        fn dot_quads(sums: Ints, codes: Ints, values: Ints) -> Ints {
            both!(sums, codes, values => dot(sums, codes, values))
        }
        fn dot_bytes(sums: Ints, weights: Ints, values: Ints) -> Ints {
            both!(sums, weights, values => dot(sums, weights, values))
        }
        // `load_pairs` and `load_halves` put the lanes' first weights in one register, and their second in the other.
        fn dot_pairs(sums: Ints, weights: Ints, values: Ints) -> Ints {
            let [first, second] = both!(weights => vreinterpretq_s16_s32(weights));
            let values = vreinterpretq_s16_s32(values[0]);
            let low = vmlal_laneq_s16::<0>(sums[0], vget_low_s16(first), values);
            let high = vmlal_high_laneq_s16::<0>(sums[1], first, values);
            [vmlal_laneq_s16::<1>(low, vget_low_s16(second), values), vmlal_high_laneq_s16::<1>(high, second, values)]
        }
        fn with_bits(a: Ints) -> Floats { both!(a => vreinterpretq_f32_s32(a)) }
        fn to_floats(a: Ints) -> Floats { both!(a => vcvtq_f32_s32(a)) }
        fn prefetch(address: *const u8) {
            asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags))
        }
        unsafe fn load(from: *const f32) -> Floats { [vld1q_f32(from), vld1q_f32(from.add(4))] }
        unsafe fn store(value: Floats, to: *mut f32) { to.cast::<Floats>().write_unaligned(value) }
        unsafe fn load_f16(from: *const u16) -> Floats { widen_halves(vld1q_u16(from)) }
        unsafe fn load_bf16_pairs(from: *const u16) -> [Floats; 2] {
            let pairs = from.cast::<[uint32x4_t; 2]>().read_unaligned();
            let odd = both!(pairs => vreinterpretq_f32_u32(vandq_u32(pairs, vdupq_n_u32(0xffff_0000))));
            [both!(pairs => vreinterpretq_f32_u32(vshlq_n_u32::<16>(pairs))), odd]
        }
        unsafe fn load_i8(from: *const u8) -> Floats {
            let values = vmovl_s8(vld1_s8(from.cast()));
            [vcvtq_f32_s32(vmovl_s16(vget_low_s16(values))), vcvtq_f32_s32(vmovl_high_s16(values))]
        }
        unsafe fn load_words(from: *const u8) -> Ints { from.cast::<Ints>().read_unaligned() }
        unsafe fn load_halves(from: *const u8) -> Ints {
            let int16x8x2_t(first, second) = vld2q_s16(from.cast());
            [vreinterpretq_s32_s16(first), vreinterpretq_s32_s16(second)]
        }
        unsafe fn load_pairs(from: *const u8) -> [Ints; 2] {
            let int16x8x2_t(first, second) = vld2q_s16(from.cast());
            let bytes = [first, second];
            let odd = both!(bytes => vreinterpretq_s32_s16(vandq_s16(bytes, vdupq_n_s16(0xff00_u16 as i16))));
            [both!(bytes => vreinterpretq_s32_s16(vshlq_n_s16::<8>(bytes))), odd]
        }
    }
}
