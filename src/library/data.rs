//! A result as a tree of plain values, whose long runs of numbers are packed for NumPy.

use bytemuck::NoUninit;

pub enum Data {
    None,
    Integer(u64),
    Float(f64),
    Text(String),
    Bytes(Vec<u8>),
    /// `dtype` is NumPy's name for the type, and `bytes` are in row-major order.
    Array {
        dtype: &'static str,
        shape: Vec<usize>,
        bytes: Vec<u8>,
    },
    List(Vec<Data>),
    Record(Vec<(&'static str, Data)>),
}

pub(super) trait Element: NoUninit {
    const DTYPE: &'static str;
}

impl Element for bool {
    const DTYPE: &'static str = "bool";
}

impl Element for i32 {
    const DTYPE: &'static str = "int32";
}

impl Element for f32 {
    const DTYPE: &'static str = "float32";
}

impl Element for f64 {
    const DTYPE: &'static str = "float64";
}

impl Data {
    pub(super) fn vector<T: Element>(values: impl IntoIterator<Item = T>) -> Self {
        let values: Vec<T> = values.into_iter().collect();
        Self::packed(vec![values.len()], &values)
    }

    pub(super) fn matrix<T: Element>(rows: usize, columns: usize, cell: impl Fn(usize, usize) -> T) -> Self {
        let values: Vec<T> = (0..rows * columns).map(|index| cell(index / columns, index % columns)).collect();
        Self::packed(vec![rows, columns], &values)
    }

    /// Ids are signed, since -1 pads a row and PyTorch can't index with unsigned integers.
    pub(super) fn token_ids(ids: &[u32]) -> Self {
        Self::vector(ids.iter().map(|&id| id as i32))
    }

    fn packed<T: Element>(shape: Vec<usize>, values: &[T]) -> Self {
        Self::Array { dtype: T::DTYPE, shape, bytes: bytemuck::cast_slice::<T, u8>(values).to_vec() }
    }
}
