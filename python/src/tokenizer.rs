//! Wraps the library's tokenizer.

use pyo3::prelude::*;
use verirow::library;

use crate::convert::{detached, to_error};

#[pyclass(frozen, module = "verirow._native")]
pub struct Tokenizer {
    pub inner: library::Tokenizer,
}

#[pymethods]
impl Tokenizer {
    fn encode(&self, py: Python<'_>, text: &str, add_special_tokens: bool) -> PyResult<Vec<u32>> {
        detached(py, || self.inner.encode(text, add_special_tokens))
    }

    fn decode(&self, py: Python<'_>, ids: Vec<i64>, skip_special_tokens: bool) -> PyResult<String> {
        detached(py, || self.inner.decode(&ids, skip_special_tokens))
    }

    fn render(&self, py: Python<'_>, body: &[u8]) -> PyResult<(String, Vec<u32>)> {
        detached(py, || self.inner.render(body))
    }

    fn label(&self, py: Python<'_>, token_id: i64) -> PyResult<String> {
        self.inner.label(token_id).map_err(|error| to_error(py, error))
    }

    fn vocabulary(&self) -> usize {
        self.inner.vocabulary()
    }

    fn id_of(&self, text: &str) -> Option<u32> {
        self.inner.id_of(text)
    }

    fn named_token(&self, name: &str) -> Option<String> {
        self.inner.named_token(name)
    }

    fn chat_template(&self) -> Option<String> {
        self.inner.chat_template()
    }
}
