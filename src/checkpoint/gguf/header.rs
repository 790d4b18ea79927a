//! Parses a GGUF file's header, which holds the metadata and the offsets of the tensors.

use serde_json::{Map, Value};

use crate::tensor::{Dtype, Encoding, Quant};

const DEFAULT_ALIGNMENT: u64 = 32;
/// A header may hold this many values, several times what the largest tokenizers need. The limit bounds memory, since
/// each value takes 72 bytes however small it is in the file.
const MAX_VALUES: u64 = 8_000_000;
const MAX_NAME_BYTES: u64 = 256;
const MAX_NESTING: usize = 4;
const MAX_DIMENSIONS: u32 = 4;
const SUPPORTED_TYPES: &str = "F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K to Q6_K, IQ4_NL, IQ4_XS and MXFP4";

pub struct TensorInfo {
    pub name: String,
    /// The index of the file that holds this tensor, if the model is split over several files.
    pub part: usize,
    pub encoding: Encoding,
    /// The dimensions, starting with the number of rows. GGUF stores them in the reverse order.
    pub shape: Vec<usize>,
    /// The tensor's byte range, counted from the start of the file.
    pub bytes: std::ops::Range<usize>,
}

pub struct Header {
    pub metadata: Map<String, Value>,
    pub tensors: Vec<TensorInfo>,
}

impl Header {
    pub fn parse(file: &[u8]) -> Result<Self, String> {
        let Some(rest) = file.strip_prefix(b"GGUF") else {
            return Err("not a GGUF file; give one of those, or the folder that holds config.json".to_owned());
        };
        let mut reader = Reader { rest, values_left: MAX_VALUES };
        let version = reader.u32()?;
        if !(2..=3).contains(&version) {
            return Err(format!("GGUF version {version} is not supported (only 2 and 3, little-endian)"));
        }
        let tensor_count = reader.count()?;
        let key_count = reader.count()?;
        let mut metadata = Map::new();
        for _ in 0..key_count {
            let key = reader.name()?;
            let kind = reader.u32()?;
            metadata.insert(key, reader.value(kind, 0)?);
        }
        let mut tensors = (0..tensor_count).map(|_| reader.tensor()).collect::<Result<Vec<_>, _>>()?;

        let alignment = metadata.get("general.alignment").map_or(Some(DEFAULT_ALIGNMENT), Value::as_u64);
        let alignment = alignment.filter(|bytes| bytes.is_power_of_two() && *bytes <= 1 << 30);
        let alignment = alignment.ok_or("`general.alignment` must be a power of two")?;
        let data = (file.len() - reader.rest.len()).next_multiple_of(alignment as usize);
        let mut next = 0;
        for TensorInfo { name, bytes, .. } in &mut tensors {
            if bytes.start != next {
                return Err(format!("the header is damaged: the tensor {name:?} doesn't follow the one before it"));
            }
            next = bytes.end.checked_next_multiple_of(alignment as usize).unwrap_or(usize::MAX);
            *bytes = data.saturating_add(bytes.start)..data.saturating_add(bytes.end);
            if bytes.end > file.len() {
                return Err(format!(
                    "the file is cut short: it has {} bytes, and the tensor {name:?} needs {}",
                    file.len(),
                    bytes.end
                ));
            }
        }
        Ok(Self { metadata, tensors })
    }
}

fn encoding(id: u32) -> Result<Encoding, String> {
    let unsupported = |name: &str| Err(format!("has the type {name}; supported are {SUPPORTED_TYPES}"));
    Ok(match id {
        0 => Encoding::Float(Dtype::F32),
        1 => Encoding::Float(Dtype::F16),
        30 => Encoding::Float(Dtype::Bf16),
        2 => Encoding::Blocks(Quant::Q4_0),
        3 => Encoding::Blocks(Quant::Q4_1),
        6 => Encoding::Blocks(Quant::Q5_0),
        7 => Encoding::Blocks(Quant::Q5_1),
        8 => Encoding::Blocks(Quant::Q8_0),
        12 => Encoding::Blocks(Quant::Q4K),
        13 => Encoding::Blocks(Quant::Q5K),
        14 => Encoding::Blocks(Quant::Q6K),
        10 => Encoding::Blocks(Quant::Q2K),
        11 => Encoding::Blocks(Quant::Q3K),
        20 => Encoding::Blocks(Quant::Iq4Nl),
        23 => Encoding::Blocks(Quant::Iq4Xs),
        39 => Encoding::Blocks(Quant::Mxfp4),
        16..=19 | 21 | 22 | 29 => return unsupported(&format!("{id}, one of the IQ types")),
        _ => return unsupported(&id.to_string()),
    })
}

struct Reader<'a> {
    rest: &'a [u8],
    values_left: u64,
}

impl<'a> Reader<'a> {
    fn bytes(&mut self, count: u64) -> Result<&'a [u8], String> {
        let taken = usize::try_from(count).ok().and_then(|count| self.rest.split_off(..count));
        taken.ok_or_else(|| "the file is cut short or damaged: it ends inside its header".to_owned())
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], String> {
        Ok(self.bytes(N as u64)?.try_into().expect("as many as were asked for"))
    }

    fn u32(&mut self) -> Result<u32, String> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, String> {
        self.array().map(u64::from_le_bytes)
    }

    fn count(&mut self) -> Result<u64, String> {
        let count = self.u64()?;
        let left = self.values_left.checked_sub(count);
        self.values_left = left.ok_or_else(|| format!("the header is damaged: it claims a list of {count} items"))?;
        Ok(count)
    }

    fn string(&mut self) -> Result<String, String> {
        let length = self.u64()?;
        Ok(String::from_utf8_lossy(self.bytes(length)?).into_owned())
    }

    fn name(&mut self) -> Result<String, String> {
        match self.u64()? {
            length @ ..=MAX_NAME_BYTES => Ok(String::from_utf8_lossy(self.bytes(length)?).into_owned()),
            length => Err(format!("the header is damaged: it claims a name of {length} bytes")),
        }
    }

    fn value(&mut self, kind: u32, depth: usize) -> Result<Value, String> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            // An f32 is widened through its decimal digits, so that 0.95 stays 0.95.
            6 => f32::from_le_bytes(self.array()?).to_string().parse::<f64>().ok().into(),
            7 => (self.array()? != [0]).into(),
            8 => self.string()?.into(),
            9 if depth < MAX_NESTING => {
                let kind = self.u32()?;
                let count = self.count()?;
                (0..count).map(|_| self.value(kind, depth + 1)).collect::<Result<_, _>>()?
            }
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.array()?).into(),
            12 => f64::from_le_bytes(self.array()?).into(),
            _ => return Err(format!("the header is damaged: a value has the type {kind}")),
        })
    }

    /// Reads one tensor's description. Its byte range is still counted from the start of the data section.
    fn tensor(&mut self) -> Result<TensorInfo, String> {
        let name = self.name()?;
        let dimensions = self.u32()?;
        let damaged = || format!("the header is damaged: the tensor {name:?} has an impossible shape or place");
        if !(1..=MAX_DIMENSIONS).contains(&dimensions) {
            return Err(damaged());
        }
        let mut shape = (0..dimensions).map(|_| Ok(self.u64()? as usize)).collect::<Result<Vec<_>, String>>()?;
        let encoding = encoding(self.u32()?).map_err(|cause| format!("the tensor {name:?} {cause}"))?;
        let start = self.u64()? as usize;
        let (unit, unit_bytes) = encoding.unit();
        let size =
            shape[1..].iter().chain([&unit_bytes]).try_fold(shape[0] / unit, |size, &factor| size.checked_mul(factor));
        let end =
            size.filter(|&size| size > 0 && shape[0].is_multiple_of(unit)).and_then(|size| size.checked_add(start));
        let bytes = start..end.ok_or_else(damaged)?;
        shape.reverse();
        Ok(TensorInfo { name, part: 0, encoding, shape, bytes })
    }
}
