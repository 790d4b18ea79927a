//! Resizes an image to the same bytes as Pillow 13. A model's logprobs move by far more than our tolerance if pixels
//! are off by one, and no crate rounds as Pillow does.
//!
//! Each axis is resized in a pass of its own, with weights in fixed point, and each pass rounds to bytes.

use std::f64::consts::PI;

use super::pixels::{CHANNELS, Pixels, Size};

const FRACTION_BITS: u32 = 22;
const HALF: i32 = 1 << (FRACTION_BITS - 1);
/// An upper bound on the memory of a pass's weights, for each pixel of the axis before and after it.
const WEIGHT_BYTES_PER_PIXEL: usize = 160;

#[derive(Clone, Copy)]
pub enum Filter {
    Bilinear,
    Bicubic,
    Lanczos,
}

impl Filter {
    /// Returns the filter that has this number in Pillow, and so in a processor's `resample`.
    pub fn of_number(number: u64) -> Option<Self> {
        match number {
            1 => Some(Self::Lanczos),
            2 => Some(Self::Bilinear),
            3 => Some(Self::Bicubic),
            _ => None,
        }
    }

    fn radius(self) -> f64 {
        match self {
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn at(self, offset: f64) -> f64 {
        let distance = offset.abs();
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { libm::sin(x * PI) / (x * PI) };
        match self {
            _ if distance >= self.radius() => 0.0,
            Self::Bilinear => 1.0 - distance,
            Self::Bicubic if distance < 1.0 => (1.5 * distance - 2.5) * distance * distance + 1.0,
            Self::Bicubic => (((distance - 5.0) * distance + 8.0) * distance - 4.0) * -0.5,
            Self::Lanczos => sinc(distance) * sinc(distance / 3.0),
        }
    }

    /// Returns the taps of each output pixel along one axis.
    fn taps(self, from: usize, to: usize) -> impl Iterator<Item = Taps> {
        let scale = from as f64 / to as f64;
        let widening = scale.max(1.0);
        let reach = self.radius() * widening;
        (0..to).map(move |output| {
            let centre = (output as f64 + 0.5) * scale;
            let first = (centre - reach + 0.5) as usize;
            let end = ((centre + reach + 0.5) as usize).min(from);
            let weight_of = |input: usize| self.at((input as f64 - centre + 0.5) * (1.0 / widening));
            let weights = Vec::from_iter((first..end).map(weight_of));
            let total: f64 = weights.iter().sum();
            let in_fixed_point = |weight: &f64| (weight / total * f64::from(1 << FRACTION_BITS)).round() as i32;
            Taps { first, weights: weights.iter().map(in_fixed_point).collect() }
        })
    }
}

/// The weights of the consecutive input pixels that make one output pixel.
struct Taps {
    first: usize,
    weights: Vec<i32>,
}

fn to_byte(sum: i32) -> u8 {
    (sum >> FRACTION_BITS).clamp(0, 255) as u8
}

/// Returns the size between the two passes. Pillow takes the height first if that shrinks much more than the width.
fn between(from: Size, to: Size) -> Size {
    let takes_height_first = from.height > to.height && from.height + 2 * to.width > to.height + 2 * from.width;
    if takes_height_first { Size { height: to.height, ..from } } else { Size { width: to.width, ..from } }
}

/// Returns the most memory that resizing takes, besides the image that it starts from.
pub fn resizing_bytes(from: Size, to: Size) -> usize {
    let weights = (from.longer_side() + to.longer_side()) * WEIGHT_BYTES_PER_PIXEL;
    (between(from, to).area() + to.area()) * CHANNELS + weights
}

impl Pixels {
    pub fn resized(self, to: Size, filter: Filter) -> Self {
        let halfway = between(self.size, to);
        self.resized_along_one_axis(halfway, filter).resized_along_one_axis(to, filter)
    }

    fn resized_along_one_axis(self, size: Size, filter: Filter) -> Self {
        let rgb = match size {
            _ if size == self.size => return self,
            Size { height, width } if height == self.size.height => self.with_width(width, filter),
            Size { height, .. } => self.with_height(height, filter),
        };
        Self { size, rgb }
    }

    fn with_width(&self, width: usize, filter: Filter) -> Vec<u8> {
        let all_taps = Vec::from_iter(filter.taps(self.size.width, width));
        let mut rgb = Vec::with_capacity(self.size.height * width * CHANNELS);
        for row in 0..self.size.height {
            let pixels = self.row(row).as_chunks::<CHANNELS>().0;
            for Taps { first, weights } in &all_taps {
                let mut sums = [HALF; CHANNELS];
                for (pixel, weight) in pixels[*first..].iter().zip(weights) {
                    for (sum, &value) in sums.iter_mut().zip(pixel) {
                        *sum = sum.wrapping_add(i32::from(value).wrapping_mul(*weight));
                    }
                }
                rgb.extend(sums.map(to_byte));
            }
        }
        rgb
    }

    fn with_height(&self, height: usize, filter: Filter) -> Vec<u8> {
        let mut sums = vec![0; self.size.width * CHANNELS];
        let mut rgb = Vec::with_capacity(height * sums.len());
        for Taps { first, weights } in filter.taps(self.size.height, height) {
            sums.fill(HALF);
            for (row, weight) in (first..).zip(weights) {
                for (sum, &value) in sums.iter_mut().zip(self.row(row)) {
                    *sum = sum.wrapping_add(i32::from(value).wrapping_mul(weight));
                }
            }
            rgb.extend(sums.iter().copied().map(to_byte));
        }
        rgb
    }
}
