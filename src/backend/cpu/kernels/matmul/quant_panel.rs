//! A panel of quantized weights.
//!
//! The panel holds one block after another. A block has each column's 16-bit scale, then each column's minimum if the
//! type has one, and then its groups. A group has each column's 8-bit factors if the block has several groups, and then
//! lines with four bytes for each lane:
//!
//! - With 8-bit codes, a line holds two inputs. A lane has the first input's signed codes for both sides, and then the
//!   second input's.
//!
//! - With a lookup table, two such lines are packed into one. The first line uses the low four bits of each byte.
//!
//! - Otherwise, a line holds four inputs, one in each byte. The byte's low half has the top four bits of side 0's code,
//!   and its high half has those of side 1's. The remaining low bits of 5- and 6-bit codes come before these lines, in
//!   one line for each side. There, the first four inputs use the lowest bits.

use half::f16;

use crate::tensor::{Quant, QuantBlock, QuantShape, Quantization, StoredTensor};

#[derive(Clone, Copy)]
pub struct QuantPanel {
    quant: Quant,
    shape: QuantShape,
    lanes: usize,
}

impl QuantPanel {
    pub const fn new(quant: Quant, lanes: usize) -> Self {
        Self { quant, shape: quant.shape(), lanes }
    }

    /// Returns the size of a set of 8-bit factors: a scale for each column, and a minimum if the type has one.
    fn factors_bytes(self) -> usize {
        2 * self.lanes * (1 + usize::from(self.shape.has_min))
    }

    #[inline(always)]
    pub fn group_header_bytes(self) -> usize {
        if self.shape.groups() > 1 { self.factors_bytes() } else { 0 }
    }

    fn group_at(self, group: usize) -> usize {
        let codes = 2 * self.lanes * self.shape.group * self.shape.bits / 8;
        2 * self.factors_bytes() + group * (self.group_header_bytes() + codes)
    }

    #[inline(always)]
    pub fn block_bytes(self) -> usize {
        self.group_at(self.shape.groups())
    }

    /// Fills a panel. `rows` gives the stored row of each column, which must already have the panel's type unless
    /// `quantization` is given.
    pub fn fill(self, rows: &[Option<(StoredTensor, usize)>], quantization: Option<Quantization>, panel: &mut [u8]) {
        let mut block = QuantBlock::default();
        let mut values = Vec::new();
        for (column, row) in rows.iter().enumerate() {
            let Some((tensor, row)) = *row else { continue };
            if quantization.is_some() {
                values.resize(tensor.columns.next_multiple_of(self.shape.block), 0.0);
                tensor.read_row(row, &mut values);
            }
            let stored = tensor.row_bytes(row);
            let size = self.shape.stored_bytes;
            for (index, bytes) in panel.chunks_exact_mut(self.block_bytes()).enumerate() {
                match quantization {
                    Some(quantization) => quantization.quantize(&values.as_chunks().0[index], &mut block),
                    None => block.read(self.quant, &stored[index * size..][..size]),
                }
                self.write(&block, column, bytes);
            }
        }
    }

    fn write(self, block: &QuantBlock, column: usize, bytes: &mut [u8]) {
        let shape = self.shape;
        let lanes = self.lanes;
        let side = column / self.lanes;
        let lane = column % self.lanes;
        let factors = [(block.scale, &block.group_scales), (block.min, &block.group_mins)];
        for (kind, (factor, of_groups)) in factors.into_iter().enumerate().take(1 + usize::from(shape.has_min)) {
            let place = kind * 2 * lanes + column;
            bytes[2 * place..][..2].copy_from_slice(&factor.to_le_bytes());
            for group in (0..shape.groups()).filter(|_| shape.groups() > 1) {
                bytes[self.group_at(group) + place] = of_groups[group] as u8;
            }
        }
        for (group, codes) in block.codes[..shape.block].chunks_exact(shape.group).enumerate() {
            let words = bytes[self.group_at(group) + self.group_header_bytes()..].as_chunks_mut::<4>().0;
            let mut merge = |line: usize, bits: u32| {
                let word = &mut words[line * lanes + lane];
                *word = (u32::from_le_bytes(*word) | bits).to_le_bytes();
            };
            if shape.bits == 8 {
                for (line, pair) in codes.as_chunks::<2>().0.iter().enumerate() {
                    merge(line, u32::from_le_bytes([pair[0] ^ 0x80, 0, pair[1] ^ 0x80, 0]) << (8 * side));
                }
                continue;
            }
            if shape.table.is_some() {
                for (step, pair) in codes.as_chunks::<2>().0.iter().enumerate() {
                    merge(step / 2, u32::from_le_bytes([pair[0], 0, pair[1], 0]) << (8 * side + 4 * (step % 2)));
                }
                continue;
            }
            let extra = shape.bits - 4;
            let mut low_bits = 0;
            for (quad, codes) in codes.as_chunks::<4>().0.iter().enumerate() {
                let codes = u32::from_le_bytes(*codes);
                merge(self.low_bit_lines() + quad, (codes >> extra & 0x0f0f_0f0f) << (4 * side));
                low_bits |= (codes & (0x0101_0101 * ((1 << extra) - 1))) << (quad * extra);
            }
            merge(side, low_bits);
        }
    }

    fn low_bit_lines(self) -> usize {
        if self.shape.bits == 4 { 0 } else { 2 }
    }

    pub fn read_column(self, panel: &[u8], column: usize, out: &mut [f32]) {
        let shape = self.shape;
        let lanes = self.lanes;
        let side = column / self.lanes;
        let lane = column % self.lanes;
        let mut block = QuantBlock::default();
        for (bytes, out) in panel.chunks_exact(self.block_bytes()).zip(out.chunks_mut(shape.block)) {
            // If the type has no minimums, this reads unrelated bytes as minimums, and `dequantize` ignores them.
            let places = [column, 2 * lanes + column];
            [block.scale, block.min] = places.map(|place| f16::from_le_bytes([bytes[2 * place], bytes[2 * place + 1]]));
            for (group, codes) in block.codes[..shape.block].chunks_exact_mut(shape.group).enumerate() {
                let bytes = &bytes[self.group_at(group)..];
                if shape.groups() > 1 {
                    [block.group_scales[group], block.group_mins[group]] = places.map(|place| bytes[place] as i8);
                }
                let byte =
                    |line: usize, index: usize| bytes[self.group_header_bytes() + 4 * (line * lanes + lane) + index];
                for (input, code) in codes.iter_mut().enumerate() {
                    let extra = shape.bits - 4;
                    let quad = input / 4;
                    *code = if shape.bits == 8 {
                        byte(input / 2, input % 2 * 2 + side) ^ 0x80
                    } else if shape.table.is_some() {
                        byte(quad, input % 2 * 2 + side) >> (4 * (input / 2 % 2)) & 15
                    } else {
                        let top = byte(self.low_bit_lines() + quad, input % 4) >> (4 * side) & 15;
                        top << extra | byte(side, input % 4) >> (quad * extra) & ((1 << extra) - 1)
                    };
                }
            }
            block.dequantize(shape, out);
        }
    }
}
