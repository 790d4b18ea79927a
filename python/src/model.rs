//! Wraps the library's model. `python/verirow/_engine.py` makes sure that one thread at a time calls it.

use pyo3::prelude::*;
use verirow::library::{self, Ended, Error, MemoryTensor, ResultForm};

use crate::convert::{detached, to_error, to_exception, to_object};
use crate::tensors::{GivenTensor, lend};
use crate::tokenizer::Tokenizer;

#[pyclass(frozen, module = "verirow._native")]
pub struct Model {
    inner: library::Model,
}

enum LoadFailure {
    Failed(Error),
    /// A signal's handler raised this, as Ctrl-C does.
    Interrupted(PyErr),
}

impl From<Error> for LoadFailure {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

fn run_signal_handlers() -> Result<(), LoadFailure> {
    Python::attach(|py| py.check_signals()).map_err(LoadFailure::Interrupted)
}

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python<'_>, flags: Vec<String>) -> PyResult<Self> {
        match py.detach(move || library::Model::load(flags, run_signal_handlers)) {
            Ok(inner) => Ok(Self { inner }),
            Err(LoadFailure::Failed(error)) => Err(to_error(py, error)),
            Err(LoadFailure::Interrupted(error)) => Err(error),
        }
    }

    fn tokenizer(&self) -> Tokenizer {
        Tokenizer { inner: self.inner.tokenizer() }
    }

    fn max_model_len(&self) -> usize {
        self.inner.max_model_len()
    }

    fn stated_dtype(&self) -> Option<String> {
        self.inner.stated_dtype()
    }

    fn sampling_defaults<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_object(py, self.inner.sampling_defaults())
    }

    fn fingerprint(&self, py: Python<'_>) -> PyResult<String> {
        detached(py, || self.inner.fingerprint())
    }

    fn check(&self, py: Python<'_>, path: &str, body: &[u8]) -> PyResult<()> {
        detached(py, || self.inner.check(path, body))
    }

    fn submit(&self, py: Python<'_>, index: usize, path: &str, body: &[u8], as_json: bool) -> PyResult<usize> {
        let form = if as_json { ResultForm::Json } else { ResultForm::Arrays };
        detached(py, || self.inner.submit(index, path, body, form))
    }

    fn submit_stream(&self, py: Python<'_>, index: usize, path: &str, body: &[u8]) -> PyResult<usize> {
        detached(py, || self.inner.submit(index, path, body, ResultForm::Stream))
    }

    /// Returns the index of each request that has ended or has streamed tokens, with its result or its exception.
    fn advance<'py>(&self, py: Python<'py>) -> PyResult<Vec<(usize, Bound<'py, PyAny>)>> {
        let mut outcomes = Vec::new();
        for Ended { index, result } in detached(py, || self.inner.advance())? {
            let outcome = match result {
                Ok(data) => to_object(py, data)?,
                Err(error) => to_exception(py, error)?,
            };
            outcomes.push((index, outcome));
        }
        Ok(outcomes)
    }

    fn cancel_all(&self, py: Python<'_>) {
        py.detach(|| self.inner.cancel_all());
    }

    fn cancel(&self, py: Python<'_>, index: usize) -> PyResult<()> {
        detached(py, || self.inner.cancel(index))
    }

    fn start_cache_events(&self, py: Python<'_>) -> PyResult<usize> {
        detached(py, || self.inner.start_cache_events())
    }

    fn take_cache_events<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_object(py, detached(py, || self.inner.take_cache_events())?)
    }

    fn reset_prefix_cache(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.inner.reset_prefix_cache())
    }

    fn update_from_folder(&self, py: Python<'_>, folder: String, label: Option<String>) -> PyResult<()> {
        detached(py, || self.inner.update_from_folder(folder, label))
    }

    fn update_from_tensors(&self, py: Python<'_>, given: Vec<GivenTensor<'_>>, label: Option<String>) -> PyResult<()> {
        let tensors = given.into_iter().map(lend).collect::<PyResult<Vec<MemoryTensor>>>()?;
        // The engine gets clones, so that the buffers are released on this thread, which has the GIL again by then.
        detached(py, || self.inner.update_from_tensors(tensors.clone(), label))
    }

    fn load_adapter(&self, py: Python<'_>, name: String, source: String) -> PyResult<()> {
        detached(py, || self.inner.load_adapter(name, source))
    }

    fn unload_adapter(&self, name: &str) {
        self.inner.unload_adapter(name);
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| {
            self.inner.close();
            mimalloc::collect(true);
        });
    }
}
