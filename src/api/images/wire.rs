//! The part that holds an image, in each wire format. The server never fetches a URL or opens a path for a client.

use std::sync::{Arc, OnceLock};

use schemars::JsonSchema;
use serde_json::Value;

use super::processing::image_input;
use crate::api::reading::{Field, FromField, List, Result, inline_schema, keywords, request_type};
use crate::chat::ImageSource;

const SEND_THE_DATA: &str = "Send the file's data, as in `data:image/png;base64,iVBORw0KGgo…`.";
/// A PNG, a JPEG, a WebP and a GIF file begin with these in base64.
const BASE64_BEGINNINGS: [&str; 4] = ["iVBORw0KGg", "/9j/", "UklGR", "R0lGOD"];

/// An image file, as a `data:` URL or as bare base64.
pub struct ImageData(pub Arc<ImageSource>);

inline_schema!(impl [] ImageData, |_| schemars::json_schema!({
    "type": "string",
    "description": "A PNG, JPEG, WebP or GIF file, as a `data:` URL or as base64.",
}));

impl ImageData {
    fn new(field: &Field, data_url: String) -> Result<Self> {
        image_input(field.service, field.path())?;
        Ok(Self(Arc::new(ImageSource { field: field.path().to_owned(), data_url, processed: OnceLock::new() })))
    }

    fn of_base64(field: &Field, base64: &str) -> Result<Self> {
        Self::new(field, format!("data:;base64,{base64}"))
    }
}

impl<'a> FromField<'a> for ImageData {
    fn read(field: Field<'a>) -> Result<Self> {
        let text = field.clone().read::<&str>()?.trim_start();
        field.parsing.hold(text.len())?;
        if text.get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:")) {
            return Self::new(&field, text.to_owned());
        }
        if BASE64_BEGINNINGS.iter().any(|beginning| text.starts_with(beginning)) {
            return Self::of_base64(&field, text);
        }
        let problem = "is not the data of a PNG, JPEG, WebP or GIF file, and this server opens no URL or path";
        Err(field.invalid(problem).with_advice(SEND_THE_DATA))
    }
}

keywords! {
    /// An image always gets all the detail that the model's processor keeps, so `low` is refused.
    enum ImageDetail { Auto = "auto", High = "high", Original = "original" }
}

keywords! {
    enum ImageUrlType { ImageUrl = "image_url" } else unsupported
}

request_type! {
    /// An image in a chat.
    pub struct ImageUrlPart {
        image_url: ImageUrl,
    }
    checks { r#type: ImageUrlType }
    refuses ["min_pixels", "max_pixels"]
}

#[derive(JsonSchema)]
#[serde(untagged)]
enum ImageUrl {
    Bare(ImageData),
    Object(ImageUrlObject),
}

impl<'a> FromField<'a> for ImageUrl {
    fn read(field: Field<'a>) -> Result<Self> {
        match field.value {
            Value::String(_) => field.read().map(Self::Bare),
            _ => field.read().map(Self::Object),
        }
    }
}

request_type! {
    struct ImageUrlObject {
        url: ImageData,
    }
    checks { detail: Option<ImageDetail> }
    refuses ["min_pixels", "max_pixels"]
}

impl ImageUrlPart {
    pub fn source(&self) -> Arc<ImageSource> {
        let (ImageUrl::Bare(data) | ImageUrl::Object(ImageUrlObject { url: data, .. })) = &self.image_url;
        Arc::clone(&data.0)
    }
}

request_type! {
    /// An image for the placeholder at its place among a prompt's token ids.
    pub struct ContentPartImage {
        url: ImageData,
    }
    checks { r#type: ImageUrlType }
}

impl ContentPartImage {
    pub fn sources<const MOST: usize>(parts: Option<&List<Self, 0, MOST>>) -> Vec<Arc<ImageSource>> {
        parts.iter().flat_map(|parts| &parts.0).map(|part| Arc::clone(&part.url.0)).collect()
    }
}

keywords! {
    enum InputImageType { Image = "input_image" }
}

request_type! {
    /// An image in the Responses API, or in the input of a decision.
    pub struct InputImagePart {
        image_url: ImageData,
    }
    checks { r#type: InputImageType, detail: Option<ImageDetail> }
    refuses ["file_id"] with "This server stores no files. Send the image as a `data:` URL in `image_url`."
}

impl InputImagePart {
    pub fn source(&self) -> Arc<ImageSource> {
        Arc::clone(&self.image_url.0)
    }
}

keywords! {
    enum ImageBlockType { Image = "image" }
}

request_type! {
    /// An image in Anthropic's format.
    pub struct Base64ImagePart {
        source: ImageBlockSource,
    }
    checks { r#type: ImageBlockType }
}

#[derive(JsonSchema)]
#[serde(untagged)]
enum ImageBlockSource {
    Base64(Base64Source),
    Url(UrlSource),
}

keywords! {
    enum ImageSourceType { Base64 = "base64", Url = "url" }
}

request_type! {
    struct Base64Source {
        data: ImageData,
    }
    checks { r#type: ImageSourceType }
}

request_type! {
    struct UrlSource {
        url: ImageData,
    }
    checks { r#type: ImageSourceType }
}

impl<'a> FromField<'a> for ImageBlockSource {
    fn read(field: Field<'a>) -> Result<Self> {
        field.object()?;
        match field.member("type")? {
            ImageSourceType::Base64 => field.read().map(Self::Base64),
            ImageSourceType::Url => field.read().map(Self::Url),
        }
    }
}

impl Base64ImagePart {
    pub fn source(&self) -> Arc<ImageSource> {
        let (ImageBlockSource::Base64(Base64Source { data, .. }) | ImageBlockSource::Url(UrlSource { url: data, .. })) =
            &self.source;
        Arc::clone(&data.0)
    }
}
