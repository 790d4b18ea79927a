//! The header of NumPy's `.npy` files, in version 1 of that format.

const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";
/// Our headers have a fixed size, so that a file's row count can be rewritten in place.
pub const HEADER_BYTES: usize = 128;

/// `dtype` is in NumPy's spelling, such as `<f4`. `shape` has two or more dimensions.
pub fn header(dtype: &str, shape: &[usize]) -> Vec<u8> {
    let shape = Vec::from_iter(shape.iter().map(usize::to_string)).join(", ");
    let description = format!("{{'descr': '{dtype}', 'fortran_order': False, 'shape': ({shape}), }}");
    let length = (HEADER_BYTES - MAGIC.len() - size_of::<u16>()) as u16;
    let mut header = [MAGIC, &length.to_le_bytes(), description.as_bytes()].concat();
    header.resize(HEADER_BYTES - 1, b' ');
    header.push(b'\n');
    header
}

/// Returns the type, the shape and the data of a row-major array.
pub fn parse(file: &[u8]) -> Option<(&str, Vec<usize>, &[u8])> {
    let (length, rest) = file.strip_prefix(MAGIC)?.split_first_chunk()?;
    let (header, data) = rest.split_at_checked(u16::from_le_bytes(*length).into())?;
    let header = str::from_utf8(header).ok().filter(|header| header.contains("'fortran_order': False"))?;
    let between = |opening, closing| Some(header.split_once(opening)?.1.split_once(closing)?.0);
    let shape = between("'shape': (", ')')?.split_terminator(',').map(|size| size.trim().parse().ok());
    Some((between("'descr': '", '\'')?, shape.collect::<Option<_>>()?, data))
}
