//! AVX2 and AVX-512 vectors.

use std::arch::x86_64::*;

use super::{Kernel, Simd};

const HIGH_HALF: i32 = 0xffff_0000_u32 as i32;
const HIGH_BYTE: i16 = 0xff00_u16 as i16;

/// Keeps a kernel from being inlined into another, which would slow the build and cost it registers. The compiler
/// ignores `#[inline(never)]` on a function with target features.
#[inline(always)]
fn out_of_line<S, K: Kernel>(function: unsafe fn(S, K) -> K::Output) -> unsafe fn(S, K) -> K::Output {
    std::hint::black_box(function)
}

#[derive(Clone, Copy, Debug)]
pub struct Avx2 {
    is_amd: bool,
}

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let found =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        // The vendor's name begins in this register, and AMD's is "AuthenticAMD".
        let is_amd = __cpuid(0).ebx.to_le_bytes() == *b"Auth";
        found.then_some(Self { is_amd })
    }
}

/// Hides a sum from the optimizer, which would otherwise regroup a tile's integer additions and run out of registers.
#[inline]
#[target_feature(enable = "avx2")]
fn in_order(mut sum: __m256i) -> __m256i {
    // SAFETY: the assembly is only a comment, so it runs no instruction.
    unsafe { std::arch::asm!("/* {} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    const REGISTERS: usize = 16;
    type Vector = __m256;
    type Sums = [__m256d; 2];
    type Ints = __m256i;
    const HALVED_DOTS: bool = true;

    #[inline(always)]
    fn run<K: Kernel>(self, kernel: K) -> K::Output {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<K: Kernel>(simd: Avx2, kernel: K) -> K::Output {
            kernel.run(simd)
        }
        // SAFETY: `self` exists only where `detect` found these features.
        unsafe { out_of_line(enabled)(self, kernel) }
    }

    #[inline(always)]
    fn has_fast_prefetcher(self) -> bool {
        self.is_amd
    }

    intrinsics! {
        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn sub(a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn min(a: __m256, b: __m256) -> __m256 { _mm256_min_ps(a, b) }
        fn low_bits_as_exponent(a: __m256) -> __m256 {
            _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(a)))
        }
        fn zero_where_less(value: __m256, a: __m256, b: __m256) -> __m256 {
            _mm256_andnot_ps(_mm256_cmp_ps::<_CMP_LT_OQ>(a, b), value)
        }
        fn less_mask(a: __m256, b: __m256) -> u32 { _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_LT_OQ>(a, b)) as u32 }
        fn nan_mask(a: __m256) -> u32 { _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_UNORD_Q>(a, a)) as u32 }
        fn in_order(a: __m256) -> __m256 { _mm256_castsi256_ps(in_order(_mm256_castps_si256(a))) }
        fn zero_sums() -> Self::Sums { [_mm256_setzero_pd(); 2] }
        fn add_to_sums(sums: Self::Sums, a: __m256) -> Self::Sums {
            let low = _mm256_castps256_ps128(a);
            let high = _mm256_extractf128_ps::<1>(a);
            [_mm256_add_pd(sums[0], _mm256_cvtps_pd(low)), _mm256_add_pd(sums[1], _mm256_cvtps_pd(high))]
        }
        fn read_sums(from: &[f64]) -> Self::Sums { [_mm256_loadu_pd(from[..4].as_ptr()), _mm256_loadu_pd(from[4..8].as_ptr())] }
        fn write_sums(sums: Self::Sums, out: &mut [f64]) {
            _mm256_storeu_pd(out[..4].as_mut_ptr(), sums[0]);
            _mm256_storeu_pd(out[4..8].as_mut_ptr(), sums[1]);
        }
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        fn splat_word(word: u32) -> __m256i { _mm256_set1_epi32(word as i32) }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn shift_left(a: __m256i, bits: u32) -> __m256i { _mm256_sll_epi32(a, _mm_cvtsi32_si128(bits as i32)) }
        fn shift_right(a: __m256i, bits: u32) -> __m256i { _mm256_srl_epi32(a, _mm_cvtsi32_si128(bits as i32)) }
        // Codes below 64 can't saturate the 16-bit sum of two products.
        fn dot_quads(sums: __m256i, codes: __m256i, values: __m256i) -> __m256i {
            in_order(_mm256_add_epi16(sums, _mm256_maddubs_epi16(codes, values)))
        }
        fn quad_totals(sums: __m256i) -> __m256i { _mm256_madd_epi16(sums, _mm256_set1_epi16(1)) }
        // With its sign moved to the value, a weight is at most 128, and two products can't saturate 16 bits.
        fn dot_bytes(sums: __m256i, weights: __m256i, values: __m256i) -> __m256i {
            let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(values, weights));
            in_order(_mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))))
        }
        fn dot_pairs(sums: __m256i, weights: __m256i, values: __m256i) -> __m256i {
            in_order(_mm256_add_epi32(sums, _mm256_madd_epi16(weights, values)))
        }
        fn with_bits(a: __m256i) -> __m256 { _mm256_castsi256_ps(a) }
        fn to_floats(a: __m256i) -> __m256 { _mm256_cvtepi32_ps(a) }
        unsafe fn load_i8(from: *const u8) -> __m256 {
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast())))
        }
        unsafe fn load_words(from: *const u8) -> __m256i { _mm256_loadu_si256(from.cast()) }
        unsafe fn load_pairs(from: *const u8) -> [__m256i; 2] {
            let bytes = _mm256_loadu_si256(from.cast());
            [_mm256_slli_epi16::<8>(bytes), _mm256_and_si256(bytes, _mm256_set1_epi16(HIGH_BYTE))]
        }
        unsafe fn load_table_pairs(from: *const u8, shift: u32, table: &[i8; 16]) -> [__m256i; 2] {
            let shifted = _mm256_srl_epi16(_mm256_loadu_si256(from.cast()), _mm_cvtsi32_si128(shift as i32));
            let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
            let bytes = _mm256_shuffle_epi8(table, _mm256_and_si256(shifted, _mm256_set1_epi8(15)));
            [_mm256_slli_epi16::<8>(bytes), _mm256_and_si256(bytes, _mm256_set1_epi16(HIGH_BYTE))]
        }
        unsafe fn load(from: *const f32) -> __m256 { _mm256_loadu_ps(from) }
        unsafe fn store(value: __m256, to: *mut f32) { _mm256_storeu_ps(to, value) }
        unsafe fn load_f16(from: *const u16) -> __m256 { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
        unsafe fn load_bf16_pairs(from: *const u16) -> [__m256; 2] {
            let pairs = _mm256_loadu_si256(from.cast());
            let odd = _mm256_and_si256(pairs, _mm256_set1_epi32(HIGH_HALF));
            [_mm256_castsi256_ps(_mm256_slli_epi32::<16>(pairs)), _mm256_castsi256_ps(odd)]
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Avx512(Avx2);

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vnni");
        Avx2::detect().filter(|_| found).map(Self)
    }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn wide_in_order(mut value: __m512) -> __m512 {
    // SAFETY: the assembly is only a comment, so it runs no instruction.
    unsafe { std::arch::asm!("/* {} */", inout(zmm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

/// Runs `vpdpwssd` through inline assembly, because the optimizer splits most uses of its intrinsic into two
/// instructions.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn fused_dot_pairs(mut sums: __m512i, weights: __m512i, values: __m512i) -> __m512i {
    // SAFETY: the function has the features, and the instruction touches only these registers.
    unsafe {
        std::arch::asm!(
            "vpdpwssd {}, {}, {}",
            inout(zmm_reg) sums,
            in(zmm_reg) weights,
            in(zmm_reg) values,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;
    type Vector = __m512;
    type Sums = [__m512d; 2];
    type Ints = __m512i;
    const BYTE_OFFSET: u8 = 128;

    #[inline(always)]
    fn run<K: Kernel>(self, kernel: K) -> K::Output {
        #[target_feature(enable = "avx512f,avx512dq,avx512bw,avx512vnni")]
        fn enabled<K: Kernel>(simd: Avx512, kernel: K) -> K::Output {
            kernel.run(simd)
        }
        // SAFETY: `self` exists only where `detect` found these features.
        unsafe { out_of_line(enabled)(self, kernel) }
    }

    #[inline(always)]
    fn has_fast_prefetcher(self) -> bool {
        self.0.is_amd
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn low_bits_as_exponent(a: __m512) -> __m512 {
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(a)))
        }
        fn zero_where_less(value: __m512, a: __m512, b: __m512) -> __m512 {
            _mm512_maskz_mov_ps(_mm512_cmp_ps_mask::<_CMP_NLT_UQ>(a, b), value)
        }
        fn less_mask(a: __m512, b: __m512) -> u32 { _mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b).into() }
        fn nan_mask(a: __m512) -> u32 { _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(a, a).into() }
        fn in_order(a: __m512) -> __m512 { wide_in_order(a) }
        fn zero_sums() -> Self::Sums { [_mm512_setzero_pd(); 2] }
        fn add_to_sums(sums: Self::Sums, a: __m512) -> Self::Sums {
            let low = _mm512_castps512_ps256(a);
            let high = _mm512_extractf32x8_ps::<1>(a);
            [_mm512_add_pd(sums[0], _mm512_cvtps_pd(low)), _mm512_add_pd(sums[1], _mm512_cvtps_pd(high))]
        }
        fn read_sums(from: &[f64]) -> Self::Sums { [_mm512_loadu_pd(from[..8].as_ptr()), _mm512_loadu_pd(from[8..16].as_ptr())] }
        fn write_sums(sums: Self::Sums, out: &mut [f64]) {
            _mm512_storeu_pd(out[..8].as_mut_ptr(), sums[0]);
            _mm512_storeu_pd(out[8..16].as_mut_ptr(), sums[1]);
        }
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        fn splat_word(word: u32) -> __m512i { _mm512_set1_epi32(word as i32) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn shift_left(a: __m512i, bits: u32) -> __m512i { _mm512_sll_epi32(a, _mm_cvtsi32_si128(bits as i32)) }
        fn shift_right(a: __m512i, bits: u32) -> __m512i { _mm512_srl_epi32(a, _mm_cvtsi32_si128(bits as i32)) }
        fn dot_quads(sums: __m512i, codes: __m512i, values: __m512i) -> __m512i { _mm512_dpbusd_epi32(sums, codes, values) }
        fn dot_bytes(sums: __m512i, weights: __m512i, values: __m512i) -> __m512i { _mm512_dpbusd_epi32(sums, weights, values) }
        fn dot_pairs(sums: __m512i, weights: __m512i, values: __m512i) -> __m512i { fused_dot_pairs(sums, weights, values) }
        fn with_bits(a: __m512i) -> __m512 { _mm512_castsi512_ps(a) }
        fn to_floats(a: __m512i) -> __m512 { _mm512_cvtepi32_ps(a) }
        unsafe fn load_i8(from: *const u8) -> __m512 {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())))
        }
        unsafe fn load_words(from: *const u8) -> __m512i { _mm512_loadu_si512(from.cast()) }
        unsafe fn load_pairs(from: *const u8) -> [__m512i; 2] {
            let bytes = _mm512_loadu_si512(from.cast());
            [_mm512_slli_epi16::<8>(bytes), _mm512_and_si512(bytes, _mm512_set1_epi16(HIGH_BYTE))]
        }
        unsafe fn load_table_pairs(from: *const u8, shift: u32, table: &[i8; 16]) -> [__m512i; 2] {
            let shifted = _mm512_srl_epi16(_mm512_loadu_si512(from.cast()), _mm_cvtsi32_si128(shift as i32));
            let table = _mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast()));
            let bytes = _mm512_shuffle_epi8(table, _mm512_and_si512(shifted, _mm512_set1_epi8(15)));
            [_mm512_slli_epi16::<8>(bytes), _mm512_and_si512(bytes, _mm512_set1_epi16(HIGH_BYTE))]
        }
        unsafe fn load(from: *const f32) -> __m512 { _mm512_loadu_ps(from) }
        unsafe fn store(value: __m512, to: *mut f32) { _mm512_storeu_ps(to, value) }
        unsafe fn load_f16(from: *const u16) -> __m512 { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
        unsafe fn load_bf16_pairs(from: *const u16) -> [__m512; 2] {
            let pairs = _mm512_loadu_si512(from.cast());
            let odd = _mm512_and_si512(pairs, _mm512_set1_epi32(HIGH_HALF));
            [_mm512_castsi512_ps(_mm512_slli_epi32::<16>(pairs)), _mm512_castsi512_ps(odd)]
        }
    }
}
