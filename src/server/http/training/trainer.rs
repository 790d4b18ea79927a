//! A caller who may use the training routes.

use std::future::{Ready, ready};

use crate::api::ErrorKind;
use actix_web::{FromRequest, HttpRequest, dev, web};

use crate::api::{ApiError, Field};
use crate::checkpoint::PathError;
use crate::engine::{Command, UpdateError};
use crate::server::http::call::Call;
use crate::server::updates::Updates;

/// Every training route takes this, and so none can forget the checks.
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
        Ok(self.0.parse(self.0.read_body(payload).await?.or_empty_object(), read).await?.0)
    }

    /// Returns the count of the requests that the command affected.
    pub async fn run(&self, command: Command) -> Result<usize, ApiError> {
        Ok(self.0.runtime.engine.controls.apply(command).await?.requests)
    }
}

/// `field` is the one with the folder. Trainers retry on a 5xx, which can't help with a folder that is wrong.
pub fn refusal(error: UpdateError, field: &str, if_missing: ErrorKind) -> ApiError {
    let kind = match error {
        UpdateError::Stopped => return ApiError::internal(error),
        UpdateError::Path(PathError::Missing) => if_missing,
        _ => ErrorKind::InvalidRequest,
    };
    ApiError::new(kind, format!("`{field}` can't be loaded, and nothing has changed: {error}.")).with_param(field)
}
