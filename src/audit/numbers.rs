//! Normalizes numbers, because JSON doesn't distinguish 1 from 1.0 and some tools write every number as a float.

use serde_json::Value;

/// Floats represent every integer up to this size exactly.
const LARGEST_EXACT: f64 = (1_u64 << 53) as f64;

/// Turns each float that is a whole number into an integer.
pub fn normalize(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(normalize),
        Value::Object(members) => members.values_mut().for_each(normalize),
        Value::Number(number) if number.is_f64() => {
            if let Some(whole) = number.as_f64().filter(|float| float.fract() == 0.0 && float.abs() <= LARGEST_EXACT) {
                *number = (whole as i64).into();
            }
        }
        _ => {}
    }
}

/// Returns whether a reply has a float where the server writes an integer.
pub fn were_rewritten(reply: &Value) -> bool {
    let parts = reply.as_array().map_or(std::slice::from_ref(reply), Vec::as_slice);
    let integers = ["/created", "/created_at", "/x_created", "/seed", "/sequence_number", "/index", "/choices/0/index"];
    parts.iter().any(|part| integers.iter().any(|path| part.pointer(path).is_some_and(Value::is_f64)))
}
