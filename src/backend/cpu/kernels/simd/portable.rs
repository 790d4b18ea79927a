//! Vectors as plain arrays. This implementation runs on any CPU, and defines the results that the others must equal.

use super::{Kernel, Simd};

/// The lane count and the unsigned bytes match AVX-512, so that a machine without AVX-512 tests that layout too.
const LANES: usize = 16;
type Lanes = [f32; LANES];
type Words = [u32; LANES];

#[derive(Clone, Copy, Debug)]
pub struct Portable;

/// This is `array::from_fn`, whose closure a build without LTO calls out of line. Every server runs these kernels as it
/// starts.
#[inline(always)]
fn each_lane<T: Copy + Default>(value: impl Fn(usize) -> T) -> [T; LANES] {
    let mut lanes = [T::default(); LANES];
    for lane in 0..LANES {
        lanes[lane] = value(lane);
    }
    lanes
}

macro_rules! lanewise {
    ($($name:ident: |$a:ident, $b:ident| $value:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, a: Lanes, b: Lanes) -> Lanes {
            each_lane(|lane| {
                let $a = a[lane];
                let $b = b[lane];
                $value
            })
        }
    )*};
}

impl Simd for Portable {
    const LANES: usize = LANES;
    const REGISTERS: usize = 8;
    type Vector = Lanes;
    type Sums = [f64; LANES];
    type Ints = Words;
    const BYTE_OFFSET: u8 = 128;

    #[inline(never)]
    fn run<K: Kernel>(self, kernel: K) -> K::Output {
        kernel.run(self)
    }

    lanewise! {
        add: |a, b| a + b;
        sub: |a, b| a - b;
        mul: |a, b| a * b;
        div: |a, b| a / b;
        max: |a, b| if a > b { a } else { b };
        min: |a, b| if a < b { a } else { b };
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Lanes {
        [value; LANES]
    }

    #[inline(never)]
    fn mul_add(self, a: Lanes, b: Lanes, c: Lanes) -> Lanes {
        each_lane(|lane| a[lane].mul_add(b[lane], c[lane]))
    }

    #[inline(always)]
    fn low_bits_as_exponent(self, a: Lanes) -> Lanes {
        each_lane(|lane| f32::from_bits(a[lane].to_bits() << 23))
    }

    #[inline(always)]
    fn zero_where_less(self, value: Lanes, a: Lanes, b: Lanes) -> Lanes {
        each_lane(|lane| if a[lane] < b[lane] { 0.0 } else { value[lane] })
    }

    #[inline(always)]
    fn less_mask(self, a: Lanes, b: Lanes) -> u32 {
        (0..LANES).fold(0, |mask, lane| mask | u32::from(a[lane] < b[lane]) << lane)
    }

    #[inline(always)]
    fn nan_mask(self, a: Lanes) -> u32 {
        (0..LANES).fold(0, |mask, lane| mask | u32::from(a[lane].is_nan()) << lane)
    }

    #[inline(always)]
    fn zero_sums(self) -> Self::Sums {
        [0.0; LANES]
    }

    #[inline(always)]
    fn add_to_sums(self, sums: Self::Sums, a: Lanes) -> Self::Sums {
        each_lane(|lane| sums[lane] + f64::from(a[lane]))
    }

    #[inline(always)]
    fn read_sums(self, from: &[f64]) -> Self::Sums {
        each_lane(|lane| from[lane])
    }

    #[inline(always)]
    fn write_sums(self, sums: Self::Sums, out: &mut [f64]) {
        out[..LANES].copy_from_slice(&sums);
    }

    #[inline(always)]
    fn splat_word(self, word: u32) -> Words {
        [word; LANES]
    }

    #[inline(always)]
    fn and(self, a: Words, b: Words) -> Words {
        each_lane(|lane| a[lane] & b[lane])
    }

    #[inline(always)]
    fn or(self, a: Words, b: Words) -> Words {
        each_lane(|lane| a[lane] | b[lane])
    }

    #[inline(always)]
    fn shift_left(self, a: Words, bits: u32) -> Words {
        each_lane(|lane| a[lane] << bits)
    }

    #[inline(always)]
    fn shift_right(self, a: Words, bits: u32) -> Words {
        each_lane(|lane| a[lane] >> bits)
    }

    #[inline(never)]
    fn dot_quads(self, sums: Words, codes: Words, values: Words) -> Words {
        let product =
            |lane: usize, bit: u32| i32::from((codes[lane] >> bit) as u8) * i32::from((values[lane] >> bit) as i8);
        each_lane(|lane| sums[lane].wrapping_add_signed((0..4).map(|byte| product(lane, 8 * byte)).sum()))
    }

    #[inline(always)]
    fn dot_bytes(self, sums: Words, weights: Words, values: Words) -> Words {
        self.dot_quads(sums, weights, values)
    }

    #[inline(never)]
    fn dot_pairs(self, sums: Words, weights: Words, values: Words) -> Words {
        let product =
            |lane: usize, bit: u32| i32::from((weights[lane] >> bit) as i16) * i32::from((values[lane] >> bit) as i16);
        each_lane(|lane| sums[lane].wrapping_add_signed(product(lane, 0).wrapping_add(product(lane, 16))))
    }

    #[inline(always)]
    fn with_bits(self, a: Words) -> Lanes {
        each_lane(|lane| f32::from_bits(a[lane]))
    }

    #[inline(always)]
    fn to_floats(self, a: Words) -> Lanes {
        each_lane(|lane| a[lane] as i32 as f32)
    }

    #[inline(always)]
    unsafe fn load_i8(self, from: *const u8) -> Lanes {
        // SAFETY: the caller vouches for the range.
        let bytes = unsafe { from.cast::<[i8; LANES]>().read() };
        each_lane(|lane| f32::from(bytes[lane]))
    }

    #[inline(always)]
    unsafe fn load_words(self, from: *const u8) -> Words {
        // SAFETY: the caller vouches for the range.
        let bytes = unsafe { from.cast::<[[u8; 4]; LANES]>().read() };
        each_lane(|lane| u32::from_le_bytes(bytes[lane]))
    }

    #[inline(always)]
    unsafe fn load_pairs(self, from: *const u8) -> [Words; 2] {
        // SAFETY: the caller vouches for the range.
        let words = unsafe { self.load_words(from) };
        [each_lane(|lane| words[lane] << 8 & 0xff00_ff00), each_lane(|lane| words[lane] & 0xff00_ff00)]
    }

    #[inline(always)]
    fn prefetch(self, _: *const u8) {}

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> Lanes {
        // SAFETY: the caller vouches for the range.
        unsafe { from.cast::<Lanes>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store(self, value: Lanes, to: *mut f32) {
        // SAFETY: the caller vouches for the range.
        unsafe { to.cast::<Lanes>().write_unaligned(value) }
    }

    #[inline(never)]
    unsafe fn load_f16(self, from: *const u16) -> Lanes {
        // SAFETY: the caller vouches for the range.
        let bits = unsafe { from.cast::<[u16; LANES]>().read_unaligned() };
        each_lane(|lane| half::f16::from_bits(bits[lane]).to_f32())
    }

    #[inline(always)]
    unsafe fn load_bf16_pairs(self, from: *const u16) -> [Lanes; 2] {
        // SAFETY: the caller vouches for the range.
        let pairs = unsafe { from.cast::<[[u16; 2]; LANES]>().read_unaligned() };
        let side = |side: usize| each_lane(|lane| f32::from_bits(u32::from(pairs[lane][side]) << 16));
        [side(0), side(1)]
    }
}
