//! Writes the header of NumPy's `.npy` files, in version 1 of that format.

const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";
/// Our headers have a fixed size, so that a file's row count can be rewritten in place.
pub const HEADER_BYTES: usize = 128;

/// Returns the header for an array. `dtype` is in NumPy's notation, such as `<f4`. `shape` has two or more dimensions.
pub fn header(dtype: &str, shape: &[usize]) -> Vec<u8> {
    let shape = Vec::from_iter(shape.iter().map(usize::to_string)).join(", ");
    let description = format!("{{'descr': '{dtype}', 'fortran_order': False, 'shape': ({shape}), }}");
    let length = (HEADER_BYTES - MAGIC.len() - size_of::<u16>()) as u16;
    let mut header = [MAGIC, &length.to_le_bytes(), description.as_bytes()].concat();
    header.resize(HEADER_BYTES - 1, b' ');
    header.push(b'\n');
    header
}
