//! Makes an engine on any back end. Nothing above this file names a back end's type.

use std::sync::Arc;

use super::control::{EngineCore, Updater};
use super::info::ModelInfo;
use super::load::{LoadOptions, Loaded, WeightLoader, load};
use super::options::EngineOptions;
use super::step::{Executor, GuardedExecutor, ModelExecutor};
use super::sync_engine::{Engine, EngineParts};
use crate::backend::{AnyBackend, Backend};
use crate::checkpoint::LoadError;

type MakeExecutor = dyn FnOnce(&ModelInfo, &EngineOptions) -> Box<dyn Executor> + Send;

/// A loaded model. Building the engine is a separate step, because a caller may choose the options based on the model.
pub struct EngineBuilder {
    /// What is known of the model.
    pub info: Arc<ModelInfo>,
    loader: Option<Box<dyn WeightLoader>>,
    make_executor: Box<MakeExecutor>,
}

impl EngineBuilder {
    /// Loads a Hub id, a folder or a GGUF file onto `backend`.
    pub fn load(model: &str, backend: AnyBackend, options: LoadOptions) -> Result<Self, LoadError> {
        match backend {
            AnyBackend::Cpu(backend) => Self::load_on(model, *backend, options),
            AnyBackend::Cuda(backend) => Self::load_on(model, *backend, options),
            #[cfg(test)]
            AnyBackend::Faulty(backend) => Self::load_on(model, *backend, options),
        }
    }

    fn load_on<B: Backend>(name: &str, backend: B, options: LoadOptions) -> Result<Self, LoadError> {
        let Loaded { info, model, loader } = load(name, backend, options)?;
        let make_executor = |info: &ModelInfo, options: &EngineOptions| -> Box<dyn Executor> {
            let executor = ModelExecutor::new(model, info, options);
            Box::new(GuardedExecutor::new(executor, options.dump_folder.clone()))
        };
        Ok(Self { info: Arc::new(info), loader, make_executor: Box::new(make_executor) })
    }

    /// Makes an engine that runs on the thread which calls it.
    pub fn build(self, options: &EngineOptions) -> Engine {
        Engine::new(self.build_parts(options))
    }

    /// Makes the halves of an engine, for a caller that runs them on separate threads.
    pub fn build_parts(self, options: &EngineOptions) -> EngineParts {
        EngineParts {
            core: EngineCore::new(&self.info, options),
            executor: (self.make_executor)(&self.info, options),
            updater: self.loader.map(|loader| Updater::new(loader, Arc::clone(&self.info))),
            info: self.info,
        }
    }
}
