//! A caller who may use the training routes.

use std::future::{Ready, ready};

use actix_web::http::StatusCode;
use actix_web::{FromRequest, HttpRequest, dev, web};

use crate::checkpoint::PathError;
use crate::server::actors::Control;
use crate::server::http::call::Call;
use crate::server::updates::{UpdateError, Updates};
use crate::server::wire::{ApiError, Field};

/// Every training route takes this, and so none can forget the checks.
pub struct Trainer(pub Call);

impl FromRequest for Trainer {
    type Error = ApiError;
    type Future = Ready<Result<Self, ApiError>>;

    fn from_request(request: &HttpRequest, payload: &mut dev::Payload) -> Self::Future {
        ready(Call::from_request(request, payload).into_inner().and_then(|call| {
            if call.runtime.updates.is_none() {
                let message = "The training routes are off; start the server with --updates-from DIR.";
                return Err(ApiError::new(StatusCode::NOT_FOUND, message).with_code("training_off"));
            }
            if !call.caller.may_train {
                let message =
                    "This key may not call the training routes; list one under `training_keys` in the tenants file.";
                return Err(ApiError::new(StatusCode::FORBIDDEN, message).with_code("not_a_training_key"));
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

    /// Returns the count of the requests that the control bore on.
    pub async fn control(&self, control: Control) -> Result<usize, ApiError> {
        Ok(self.0.runtime.engine.controls.apply(control).await?.requests)
    }
}

/// `field` is the one with the folder. Trainers retry on a 5xx, which can't help with a folder that is wrong.
pub fn refusal(error: UpdateError, field: &str, if_missing: StatusCode) -> ApiError {
    let status = match error {
        UpdateError::Stopped => return ApiError::internal(error),
        UpdateError::Path(PathError::Missing) => if_missing,
        _ => StatusCode::BAD_REQUEST,
    };
    ApiError::new(status, format!("`{field}` can't be loaded, and nothing has changed: {error}.")).with_param(field)
}
