//! An image in 8-bit RGB.

pub const CHANNELS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Size {
    pub height: usize,
    pub width: usize,
}

impl Size {
    pub fn square(side: usize) -> Self {
        Self { height: side, width: side }
    }

    pub fn area(self) -> usize {
        self.height.saturating_mul(self.width)
    }

    pub fn longer_side(self) -> usize {
        self.height.max(self.width)
    }

    pub fn map(self, function: impl Fn(usize) -> usize) -> Self {
        Self { height: function(self.height), width: function(self.width) }
    }
}

pub struct Pixels {
    pub size: Size,
    /// The layout is `[row][column][channel]`.
    pub rgb: Vec<u8>,
}

impl Pixels {
    pub fn row(&self, row: usize) -> &[u8] {
        let bytes = self.size.width * CHANNELS;
        &self.rgb[row * bytes..][..bytes]
    }

    pub fn crop(&self, top: usize, left: usize, size: Size) -> Self {
        let mut rgb = Vec::with_capacity(size.area() * CHANNELS);
        for row in top..top + size.height {
            rgb.extend_from_slice(&self.row(row)[left * CHANNELS..][..size.width * CHANNELS]);
        }
        Self { size, rgb }
    }
}
