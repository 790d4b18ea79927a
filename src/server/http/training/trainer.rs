//! A caller who may use the training routes.

use std::future::{Ready, ready};

use crate::api::ErrorKind;
use actix_web::{FromRequest, HttpRequest, dev, web};

use crate::api::{ApiError, Field};
use crate::checkpoint::PathError;
use crate::engine::{Command, UpdateError};
use crate::server::http::call::Call;
use crate::server::updates::{TrainingError, Updates};

/// An extractor that checks that the training routes are enabled and that the caller's key may use them. Every training
/// handler takes one, so no handler can skip the checks.
pub struct Trainer(pub Call);

impl FromRequest for Trainer {
    type Error = ApiError;
    type Future = Ready<Result<Self, ApiError>>;

    fn from_request(request: &HttpRequest, payload: &mut dev::Payload) -> Self::Future {
        ready(Call::from_request(request, payload).into_inner().and_then(|call| {
            if call.runtime.updates.is_none() {
                let message = "The training routes are off; start the server with --updates-from DIR.";
                return Err(ApiError::new(ErrorKind::NotFound, message).with_code("training_off"));
            }
            if !call.caller.may_train {
                let message =
                    "This key may not call the training routes; list one under `training_keys` in the tenants file.";
                return Err(ApiError::new(ErrorKind::Forbidden, message).with_code("not_a_training_key"));
            }
            Ok(Self(call))
        }))
    }
}

impl Trainer {
    pub fn updates(&self) -> &Updates {
        self.0.runtime.updates.as_ref().expect("there is a trainer only if the routes are on")
    }

    pub async fn read<T: Send + 'static>(
        &self,
        payload: web::Payload,
        read: fn(Field) -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        let body = self.0.read_body(payload).await?.or_empty_object();
        let (value, _charges) = self.0.parse(body, read).await?;
        Ok(value)
    }

    /// Returns the count of the requests that the command affected.
    pub async fn run(&self, command: Command) -> Result<usize, ApiError> {
        Ok(self.updates().run(command).await?)
    }
}

impl From<TrainingError> for ApiError {
    fn from(error: TrainingError) -> Self {
        match error {
            TrainingError::Update(_) => Self::internal(error),
            TrainingError::NoSuchAdapter => {
                Self::new(ErrorKind::NotFound, "`lora_name` names no adapter that is loaded.")
                    .with_param("lora_name")
                    .with_code("model_not_found")
            }
            TrainingError::Record(_) => {
                Self::new(ErrorKind::Unavailable, format!("The call failed: {error}.")).with_code("record_unavailable")
            }
            TrainingError::Behind(_) => {
                Self::new(ErrorKind::Unavailable, format!("The call is recorded, but {error}."))
                    .with_code("replicas_behind")
            }
        }
    }
}

/// Converts a failed update into an API error that names `field`, the request field with the folder's path. A bad
/// folder gets a 4xx status, because trainers retry on a 5xx and a retry would not help.
pub fn refusal(error: TrainingError, field: &str, if_missing: ErrorKind) -> ApiError {
    let kind = match error {
        TrainingError::Update(UpdateError::Path(PathError::Missing)) => if_missing,
        TrainingError::Update(UpdateError::Stopped) => return error.into(),
        TrainingError::Update(_) => ErrorKind::InvalidRequest,
        _ => return error.into(),
    };
    ApiError::new(kind, format!("`{field}` can't be loaded, and nothing has changed: {error}.")).with_param(field)
}
