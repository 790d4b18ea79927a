//! Reads gpt-oss's fused expert tensors, which are stored either transposed or as MXFP4.

use super::loader::Loader;
use crate::backend::Backend;
use crate::checkpoint::LoadError;
use crate::model::fingerprint::TensorRole;
use crate::tensor::{Encoding, HeldTensor, Quant, StoredTensor};

const BLOCK: usize = 32;

enum Form<'a> {
    Transposed(StoredTensor<'a>),
    /// Each block has one byte in `scales`. Its codes are packed two to a byte, with the first in the low bits.
    Mxfp4 {
        codes: &'a [u8],
        scales: &'a [u8],
    },
}

pub struct InterleavedTensor<'a> {
    form: Form<'a>,
    outputs: usize,
    inputs: usize,
}

impl<'a> InterleavedTensor<'a> {
    pub fn read<B: Backend>(
        loader: &mut Loader<'a, B>,
        name: &str,
        [experts, outputs, inputs]: [usize; 3],
    ) -> Result<Self, LoadError> {
        let codes = format!("{name}_blocks");
        let blocks = inputs / BLOCK;
        let form = if loader.weights.has(&codes) && inputs.is_multiple_of(BLOCK) {
            let codes = loader.codes(&codes, "U8", &[experts, outputs, blocks, BLOCK / 2])?;
            Form::Mxfp4 { codes, scales: loader.codes(&format!("{name}_scales"), "U8", &[experts, outputs, blocks])? }
        } else {
            Form::Transposed(loader.tensor(TensorRole::Matrix, name, &[experts, inputs, outputs])?)
        };
        Ok(Self { form, outputs, inputs })
    }

    /// Returns the matrix of every `step`-th output of one expert, from `first` on.
    pub fn outputs(&self, expert: usize, first: usize, step: usize) -> HeldTensor<'static> {
        let outputs = (first..self.outputs).step_by(step);
        match self.form {
            Form::Transposed(all) => {
                all.slice(expert * self.inputs..(expert + 1) * self.inputs).columns_as_rows(outputs)
            }
            Form::Mxfp4 { codes, scales } => {
                let mut bytes = Vec::new();
                let per_row = self.inputs / BLOCK;
                let rows = outputs.map(|output| expert * self.outputs + output);
                for block in rows.flat_map(|row| row * per_row..(row + 1) * per_row) {
                    // GGUF's block starts with the scale. Byte `i` after it packs code `i` with code `i + 16`.
                    let code = |index: usize| codes[(block * BLOCK + index) / 2] >> (4 * (index % 2)) & 15;
                    bytes.push(scales[block]);
                    bytes.extend((0..BLOCK / 2).map(|index| code(index) | code(index + BLOCK / 2) << 4));
                }
                HeldTensor::Rewritten { encoding: Encoding::Blocks(Quant::Mxfp4), columns: self.inputs, bytes }
            }
        }
    }
}
