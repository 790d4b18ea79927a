//! Encodes and decodes a choice's routed experts, in vLLM's format and in prime-rl's.

use base64::prelude::{BASE64_STANDARD, Engine};
use npyz::{DType, NpyHeader, Order};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{DecodeError, Problem};
use crate::npy;

/// The integer types of expert ids, each with its size in bytes, its name, and its `descr` in a NumPy file.
const TYPES: [(usize, &str, &str); 2] = [(1, "uint8", "|u1"), (2, "uint16", "<u2")];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum RouteForm {
    /// A NumPy file in base64
    Vllm,
    /// The ids in base64, with their shape, start and type
    PrimeRl,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
#[schemars(rename = "RoutedExperts")]
pub(crate) enum WireRoutedExperts {
    Npy(String),
    /// `data` comes first: clients cut it out of the body by the bytes before it.
    Packed {
        data: String,
        shape: [usize; 3],
        start: usize,
        dtype: String,
    },
}

impl WireRoutedExperts {
    /// Encodes little-endian expert `ids`, of which the first belong to the position `start`.
    pub(crate) fn new(form: RouteForm, ids: &[u8], shape: [usize; 3], id_bytes: usize, start: usize) -> Self {
        let (_, name, spelling) = TYPES[id_bytes - 1];
        match form {
            RouteForm::Vllm => Self::Npy(BASE64_STANDARD.encode([&npy::header(spelling, &shape), ids].concat())),
            RouteForm::PrimeRl => {
                Self::Packed { data: BASE64_STANDARD.encode(ids), shape, start, dtype: name.to_owned() }
            }
        }
    }

    fn decode(self) -> Option<RoutedExperts> {
        let (ids, shape, dtype, start) = match self {
            Self::Packed { data, shape, start, dtype } => {
                (BASE64_STANDARD.decode(data).ok()?, shape, dtype, Some(start))
            }
            Self::Npy(data) => {
                let file = BASE64_STANDARD.decode(data).ok()?;
                // Reading the header advances `ids` to the array's data.
                let mut ids = &file[..];
                let header = NpyHeader::from_reader(&mut ids).ok().filter(|header| header.order() == Order::C)?;
                let DType::Plain(dtype) = header.dtype() else { return None };
                let shape = <[u64; 3]>::try_from(header.shape()).ok()?.map(|size| size as usize);
                (ids.to_vec(), shape, dtype.to_string(), None)
            }
        };
        let (id_bytes, ..) = TYPES.into_iter().find(|&(_, name, spelling)| dtype == name || dtype == spelling)?;
        let id = |bytes: &[u8]| u16::from_le_bytes([bytes[0], bytes.get(1).copied().unwrap_or(0)]);
        let expected_bytes = shape.into_iter().try_fold(id_bytes, usize::checked_mul)?;
        if expected_bytes != ids.len() {
            return None;
        }
        Some(RoutedExperts { shape, ids: ids.chunks_exact(id_bytes).map(id).collect(), start })
    }
}

/// The experts that each position of a sequence was routed to, up to but not including its last token.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RoutedExperts {
    /// The number of positions, the number of layers, and the number of experts per token.
    pub shape: [usize; 3],
    /// The experts' ids, row-major.
    pub ids: Vec<u16>,
    /// The first position, counted from the prompt's start. Only prime-rl's form states it.
    pub start: Option<usize>,
}

/// Returns a choice's routed experts, which may be in either format.
pub fn routed_experts(choice: &Value) -> Result<RoutedExperts, DecodeError> {
    let wire = &choice["routed_experts"];
    if wire.is_null() {
        return Err(DecodeError::new(Problem::Missing, "the choice has no routed_experts"));
    }
    let message = "routed_experts must be base64 of uint8 or uint16, in its stated shape of three dimensions";
    WireRoutedExperts::deserialize(wire)
        .ok()
        .and_then(WireRoutedExperts::decode)
        .ok_or_else(|| DecodeError::new(Problem::Malformed, message))
}
