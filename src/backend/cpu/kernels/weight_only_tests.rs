//! A product with weight-only codes must have the bits of the same weights stored as f32.

use super::quant_tests::product;
use super::tests::{bits, random};
use super::*;
use crate::tensor::{
    Arithmetic, Code, Dtype, Encoding, HeldTensor, ScaleType, StoredTensor, WeightOnly, WeightOnlyMatrix, is_fp8_nan,
};

pub(super) const OUTPUTS: usize = 37;

/// Returns a matrix of random codes, scales and zero points.
pub(super) fn matrix(format: WeightOnly, columns: usize, is_reordered: bool) -> HeldTensor<'static> {
    let noise = random(3, OUTPUTS * format.row_bytes(columns), 128.0);
    let bytes = noise.into_iter().map(|value| value as i8 as u8).map(|byte| if is_fp8_nan(byte) { 0x80 } else { byte });
    let mut bytes = Vec::from_iter(bytes);
    for (index, row) in bytes.chunks_exact_mut(format.row_bytes(columns)).enumerate() {
        let row = format.split_mut(columns, row);
        if format.scale != ScaleType::Fp8 {
            // This high byte keeps a scale of any type finite and normal.
            row.scales.chunks_exact_mut(format.scale.bytes()).for_each(|scale| *scale.last_mut().unwrap() = 0x3b);
        }
        row.divisor.iter_mut().zip((1.7 + index as f32).to_le_bytes()).for_each(|(byte, value)| *byte = value);
    }
    let input_order = is_reordered.then(|| (0..columns).map(|column| (7 * column % columns) as u32).collect());
    HeldTensor::WeightOnly(WeightOnlyMatrix { format, columns, bytes, input_order, is_rounded_when_fast: false })
}

fn pack(isa: Isa, tensor: StoredTensor) -> PackedMatrix {
    let pool = &mut Pool::new(1).unwrap();
    let packer = Packer { isa, pool, arena: &mut Arena::default(), quantization: None, arithmetic: Arithmetic::Exact };
    packer.stacked(&[tensor]).unwrap()
}

#[test]
fn every_code_scale_and_group_gives_the_bits_of_f32() {
    let scales = [Dtype::Bf16, Dtype::F16, Dtype::F32].map(ScaleType::Float).into_iter().chain([ScaleType::Fp8]);
    let shapes = [(16, 80), (48, 100), (256, 300), (150, 150), (24, 72)];
    for code in [Code::Uint4, Code::Uint8, Code::Fp4, Code::Fp8] {
        for (scale, (group, columns)) in scales.clone().cycle().skip(code as usize).zip(shapes) {
            let matrix = matrix(WeightOnly { code, scale, group }, columns, false);
            let values = matrix.view().values();
            let floats =
                StoredTensor::new(Encoding::Float(Dtype::F32), OUTPUTS, columns, bytemuck::cast_slice(&values));
            let input = random(5, 30 * columns, 1.0);
            let wanted = product(&pack(Isa::best(), floats), &input, 1);
            assert!(wanted.iter().all(|value| value.is_finite()));
            for isa in Isa::available() {
                let packed = pack(isa, matrix.view());
                for rows in [1, 2, 3, 4, 5, 6, 7, 8, 9, 30] {
                    let served = product(&packed, &input[..rows * columns], 1 + rows % 2);
                    assert_eq!(
                        bits(&served),
                        bits(&wanted[..rows * OUTPUTS]),
                        "{code:?} {scale:?} {group} {isa:?} {rows}"
                    );
                }
            }
        }
    }
}

#[test]
fn reordered_inputs_meet_their_own_weights() {
    let columns = 96;
    let matrix =
        matrix(WeightOnly { code: Code::Uint4, scale: ScaleType::Float(Dtype::F16), group: 32 }, columns, true);
    let one_hot = Vec::from_iter((0..columns * columns).map(|index| f32::from(index / columns == index % columns)));
    let served = product(&pack(Isa::best(), matrix.view()), &one_hot, 2);
    for (index, weight) in matrix.view().values().into_iter().enumerate() {
        assert_eq!(served[index % columns * OUTPUTS + index / columns], weight);
    }
}
