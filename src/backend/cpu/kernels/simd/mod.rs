//! The vector abstraction under every kernel, and the choice of its implementation at run time.

/// Defines methods whose whole body is intrinsics of the implementing instruction set.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($($($word:ident)+ ($($argument:ident: $type:ty),*) $(-> $output:ty)? $body:block)*) => {$(
        #[inline(always)]
        $($word)+ (self, $($argument: $type),*) $(-> $output)? {
            // SAFETY: `self` exists only where `detect` found these instructions. Memory is touched through a checked
            // slice, or through a pointer that the caller of an unsafe method vouches for.
            unsafe { $body }
        }
    )*};
}

#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

/// Reductions keep this many partial results, and an element's index alone selects its partial result. The order of
/// summation is therefore the same at any vector width.
pub const VIRTUAL_LANES: usize = 16;
/// The most vectors that [`VIRTUAL_LANES`] take on any implementation.
pub const MAX_PARTS: usize = 2;
pub const CACHE_LINE: usize = 64;

/// IEEE-exact operations on one machine vector of f32. A value of the type proves that the CPU can run them.
///
/// Code that calls these methods must be `#[inline(always)]` all the way up to [`Kernel::run`], with no closure in
/// between. The CPU's target features are enabled only in the function that [`Self::run`] calls it from.
pub trait Simd: Copy + Send + Sync {
    const LANES: usize;
    const REGISTERS: usize;
    /// The number of vectors that make up [`VIRTUAL_LANES`].
    const PARTS: usize = VIRTUAL_LANES / Self::LANES;
    type Vector: Copy;
    /// A vector with one f64 for each lane.
    type Sums: Copy;
    /// A vector with a 32-bit integer for each lane.
    type Ints: Copy;
    /// If this is true, [`Self::dot_quads`] keeps two wrapping 16-bit sums in each lane: one of its first two products,
    /// and one of its last two.
    const HALVED_DOTS: bool = false;
    /// [`Self::dot_bytes`] takes its weights with this much added, for an instruction that wants them unsigned.
    const BYTE_OFFSET: u8 = 0;

    /// Runs `kernel` as a function of its own, with this instruction set enabled.
    fn run<K: Kernel>(self, kernel: K) -> K::Output;

    fn splat(self, value: f32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Returns `a * b + c`, rounded once.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// Returns `a` in the lanes where `a > b`, and `b` in the others.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Returns `a` in the lanes where `a < b`, and `b` in the others.
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Shifts each lane's low bits into its exponent field.
    fn low_bits_as_exponent(self, a: Self::Vector) -> Self::Vector;
    /// Returns `value`, with zero in the lanes where `a < b`.
    fn zero_where_less(self, value: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Returns a mask with a bit set for each lane where `a < b`.
    fn less_mask(self, a: Self::Vector, b: Self::Vector) -> u32;
    fn nan_mask(self, a: Self::Vector) -> u32;

    /// Returns `a`, and keeps the optimizer from moving its computation past that of a later such value.
    #[inline(always)]
    fn in_order(self, a: Self::Vector) -> Self::Vector {
        a
    }

    fn zero_sums(self) -> Self::Sums;
    fn add_to_sums(self, sums: Self::Sums, a: Self::Vector) -> Self::Sums;
    fn read_sums(self, from: &[f64]) -> Self::Sums;
    fn write_sums(self, sums: Self::Sums, out: &mut [f64]);

    fn splat_word(self, word: u32) -> Self::Ints;
    fn and(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn shift_left(self, a: Self::Ints, bits: u32) -> Self::Ints;
    fn shift_right(self, a: Self::Ints, bits: u32) -> Self::Ints;
    /// Adds to each lane the products of its four `codes`, which are below 64, and its four signed `values`.
    fn dot_quads(self, sums: Self::Ints, codes: Self::Ints, values: Self::Ints) -> Self::Ints;
    /// Returns each lane's total from [`Self::dot_quads`]. With [`Self::HALVED_DOTS`], each half may wrap along the
    /// way, but its final sum must fit 16 bits.
    #[inline(always)]
    fn quad_totals(self, sums: Self::Ints) -> Self::Ints {
        sums
    }
    /// Adds to each lane the products of its four 8-bit `weights` and its four signed `values`, none of which is -128.
    fn dot_bytes(self, sums: Self::Ints, weights: Self::Ints, values: Self::Ints) -> Self::Ints;
    /// Adds to each lane the products of its two `weights`, from [`Self::load_pairs`] or [`Self::load_halves`], and two
    /// 16-bit `values`, which are the same in all lanes.
    fn dot_pairs(self, sums: Self::Ints, weights: Self::Ints, values: Self::Ints) -> Self::Ints;
    fn to_floats(self, a: Self::Ints) -> Self::Vector;
    /// Returns the floats that have these bits.
    fn with_bits(self, a: Self::Ints) -> Self::Vector;

    /// Returns whether the hardware alone reads sequential memory faster than it does with [`Self::prefetch`].
    #[inline(always)]
    fn has_fast_prefetcher(self) -> bool {
        false
    }
    /// Hints that the cache line at `address` will be read soon. The address need not be valid.
    fn prefetch(self, address: *const u8);
    #[inline(always)]
    fn prefetch_lines(self, address: *const u8, bytes: usize) {
        for line in 0..bytes.div_ceil(CACHE_LINE) {
            self.prefetch(address.wrapping_add(line * CACHE_LINE));
        }
    }

    /// # Safety
    /// `LANES` values must be readable at `from`.
    unsafe fn load(self, from: *const f32) -> Self::Vector;
    /// # Safety
    /// `LANES` values must be writable at `to`.
    unsafe fn store(self, value: Self::Vector, to: *mut f32);
    /// # Safety
    /// `LANES` values must be readable at `from`.
    unsafe fn load_f16(self, from: *const u16) -> Self::Vector;
    /// Widens the even and the odd values of `2 * LANES` bf16 values.
    ///
    /// # Safety
    /// `2 * LANES` values must be readable at `from`.
    unsafe fn load_bf16_pairs(self, from: *const u16) -> [Self::Vector; 2];
    /// # Safety
    /// `LANES` signed bytes must be readable at `from`.
    unsafe fn load_i8(self, from: *const u8) -> Self::Vector;
    /// # Safety
    /// `4 * LANES` bytes must be readable at `from`.
    unsafe fn load_words(self, from: *const u8) -> Self::Ints;
    /// Loads two 16-bit integers for each lane.
    ///
    /// # Safety
    /// `4 * LANES` bytes must be readable at `from`.
    #[inline(always)]
    unsafe fn load_halves(self, from: *const u8) -> Self::Ints {
        // SAFETY: the caller vouches for the range.
        unsafe { self.load_words(from) }
    }
    /// Loads the even and the odd bytes of each lane, as signed weights times 256.
    ///
    /// # Safety
    /// `4 * LANES` bytes must be readable at `from`.
    unsafe fn load_pairs(self, from: *const u8) -> [Self::Ints; 2];
    /// Does what [`Self::load_pairs`] does, but first replaces each byte with `table[byte >> shift & 15]`.
    ///
    /// # Safety
    /// `4 * LANES` bytes must be readable at `from`.
    #[inline(always)]
    unsafe fn load_table_pairs(self, from: *const u8, shift: u32, table: &[i8; 16]) -> [Self::Ints; 2] {
        let mut weights = [0; 4 * VIRTUAL_LANES];
        // SAFETY: the caller vouches for the range, and `weights` is at least as long.
        unsafe {
            for index in 0..4 * Self::LANES {
                weights[index] = table[usize::from(from.add(index).read() >> shift & 15)] as u8;
            }
            self.load_pairs(weights.as_ptr())
        }
    }

    #[inline(always)]
    fn read(self, from: &[f32]) -> Self::Vector {
        // SAFETY: the slicing checks the length.
        unsafe { self.load(from[..Self::LANES].as_ptr()) }
    }

    #[inline(always)]
    fn write(self, value: Self::Vector, to: &mut [f32]) {
        // SAFETY: the slicing checks the length.
        unsafe { self.store(value, to[..Self::LANES].as_mut_ptr()) }
    }

    /// Returns e^x to within 2 units in the last place. It gives 0 for x below -87, and at most e^88. NaN stays NaN.
    #[inline(always)]
    fn exp(self, x: Self::Vector) -> Self::Vector {
        self.exps([x])[0]
    }

    /// Returns [`Self::exp`] of several vectors. Each takes a long chain of dependent instructions, which overlap here.
    #[inline(always)]
    fn exps<const N: usize>(self, xs: [Self::Vector; N]) -> [Self::Vector; N] {
        // Adding 1.5 * 2^23 rounds to an integer and leaves it, with the exponent's bias, in the low bits.
        const ROUNDER: f32 = 12_582_912.0 + 127.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - std::f32::consts::LN_2 as f64) as f32;
        const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
        let floor = self.splat(-87.0);
        let mut rests = xs;
        let mut twos = xs;
        let mut powers = xs;
        let mut series = [self.splat(1.0 / 5040.0); N];
        macro_rules! stage {
            ($values:ident[$index:ident] = $value:expr) => {
                for $index in 0..N {
                    $values[$index] = if N > 1 { self.in_order($value) } else { $value };
                }
            };
        }
        stage!(rests[index] = self.min(self.splat(88.0), self.max(floor, xs[index])));
        stage!(twos[index] = self.mul_add(rests[index], self.splat(std::f32::consts::LOG2_E), self.splat(ROUNDER)));
        stage!(powers[index] = self.zero_where_less(self.low_bits_as_exponent(twos[index]), xs[index], floor));
        stage!(twos[index] = self.sub(twos[index], self.splat(ROUNDER)));
        stage!(rests[index] = self.mul_add(twos[index], self.splat(-std::f32::consts::LN_2), rests[index]));
        stage!(rests[index] = self.mul_add(twos[index], self.splat(-LN_2_LOW), rests[index]));
        for coefficient in TAYLOR {
            stage!(series[index] = self.mul_add(series[index], rests[index], self.splat(coefficient)));
        }
        for index in 0..N {
            series[index] = self.mul(series[index], powers[index]);
        }
        series
    }

    /// Returns 2^x for x of at most 0, with a relative error within 3e-6. It gives 1 for 0, and 0 for -127 or less. NaN
    /// stays NaN.
    #[inline(always)]
    fn rough_exp2(self, x: Self::Vector) -> Self::Vector {
        const ROUNDER: f32 = 12_582_912.0 + 127.0;
        /// The minimax polynomial for relative error between -0.5 and 0.5.
        const POLYNOMIAL: [f32; 5] = [0.009_582_863, 0.055_906_456, 0.240_240_99, 0.693_124_2, 1.0];
        let clamped = self.max(self.splat(-127.0), x);
        let rounded = self.add(clamped, self.splat(ROUNDER));
        let rest = self.sub(clamped, self.sub(rounded, self.splat(ROUNDER)));
        let mut series = self.splat(POLYNOMIAL[0]);
        for &coefficient in &POLYNOMIAL[1..] {
            series = self.mul_add(series, rest, self.splat(coefficient));
        }
        self.mul(series, self.low_bits_as_exponent(rounded))
    }
}

/// A computation that is generic over the instruction set. Mark `run` with `#[inline(always)]`.
pub trait Kernel {
    type Output;
    fn run<S: Simd>(self, simd: S) -> Self::Output;
}

/// The kernels that can be asked for by name. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum InstructionSet {
    Portable,
    Avx2,
    Avx512,
    Neon,
}

impl InstructionSet {
    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
            Self::Neon => "neon",
        }
    }
}

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug)]
pub enum Isa {
    Portable(portable::Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(x86::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(x86::Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
}

impl Isa {
    pub fn detect(set: InstructionSet) -> Option<Self> {
        match set {
            InstructionSet::Portable => Some(Self::Portable(portable::Portable)),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 => x86::Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512 => x86::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "aarch64")]
            InstructionSet::Neon => neon::Neon::detect().map(Self::Neon),
            _ => None,
        }
    }

    /// Yields every instruction set that this CPU can run, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        [InstructionSet::Avx512, InstructionSet::Avx2, InstructionSet::Neon, InstructionSet::Portable]
            .into_iter()
            .filter_map(Self::detect)
    }

    #[cfg(any(test, fuzzing))]
    pub fn best() -> Self {
        Self::available().next().expect("the portable kernels run everywhere")
    }

    pub fn set(self) -> InstructionSet {
        match self {
            Self::Portable(_) => InstructionSet::Portable,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => InstructionSet::Avx2,
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => InstructionSet::Avx512,
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => InstructionSet::Neon,
        }
    }

    pub(super) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        match self {
            Self::Portable(simd) => simd.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(simd) => simd.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(simd) => simd.run(kernel),
            #[cfg(target_arch = "aarch64")]
            Self::Neon(simd) => simd.run(kernel),
        }
    }

    pub(super) fn lanes(self) -> usize {
        self.lanes_and_registers().0
    }

    pub(super) fn byte_offset(self) -> u8 {
        struct Offset;
        impl Kernel for Offset {
            type Output = u8;
            fn run<S: Simd>(self, _: S) -> u8 {
                S::BYTE_OFFSET
            }
        }
        self.run(Offset)
    }

    /// Returns the number of lanes in a vector, and the number of vector registers.
    pub(super) fn lanes_and_registers(self) -> (usize, usize) {
        struct Shape;
        impl Kernel for Shape {
            type Output = (usize, usize);
            fn run<S: Simd>(self, _: S) -> (usize, usize) {
                (S::LANES, S::REGISTERS)
            }
        }
        self.run(Shape)
    }
}

/// Pads the last few values of a row with `fill` to make a whole block.
#[inline(always)]
pub fn padded_block(tail: &[f32], fill: f32) -> [f32; VIRTUAL_LANES] {
    let mut block = [fill; VIRTUAL_LANES];
    block[..tail.len()].copy_from_slice(tail);
    block
}

/// Adds up the virtual lanes, first to last.
#[inline(always)]
pub fn total<S: Simd>(simd: S, sums: [S::Sums; MAX_PARTS]) -> f64 {
    let mut lanes = [0.0; VIRTUAL_LANES];
    for part in 0..S::PARTS {
        simd.write_sums(sums[part], &mut lanes[part * S::LANES..]);
    }
    lanes.iter().sum()
}

/// Combines the virtual lanes in a fixed tree: first lanes that are eight apart, then four, two and one.
#[inline(always)]
pub fn fold_lanes<S: Simd>(simd: S, parts: [S::Vector; MAX_PARTS], combine: impl Fn(f32, f32) -> f32) -> f32 {
    let mut lanes = [0.0; VIRTUAL_LANES];
    for part in 0..S::PARTS {
        simd.write(parts[part], &mut lanes[part * S::LANES..]);
    }
    fold_halves::<8>(&mut lanes, &combine);
    fold_halves::<4>(&mut lanes, &combine);
    fold_halves::<2>(&mut lanes, &combine);
    combine(lanes[0], lanes[1])
}

#[inline(always)]
fn fold_halves<const HALF: usize>(lanes: &mut [f32; VIRTUAL_LANES], combine: &impl Fn(f32, f32) -> f32) {
    for lane in 0..HALF {
        lanes[lane] = combine(lanes[lane], lanes[lane + HALF]);
    }
}
