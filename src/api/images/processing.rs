//! Decodes and resizes a prompt's images. Every limit is checked on the files' headers, before any pixel is decoded.

use std::cell::Cell;
use std::sync::Arc;

use data_url::DataUrl;

use crate::api::error::ApiError;
use crate::api::parsing::Parsing;
use crate::api::reading::Result;
use crate::api::service::Service;
use crate::budget::Purpose;
use crate::chat::ImageSource;
use crate::engine::ImageInput;
use crate::images::{Image, ImageFile, ImagePlan, ImageProcessor, Size};

const MAX_IMAGES: usize = 256;
const MAX_FILE_BYTES: usize = 64 << 20;
/// The largest sensors in phones have 200 million.
const MAX_PIXELS: usize = 1 << 28;
/// A file of a few kilobytes can have the most pixels, so this bounds the time that one request's images take.
const MAX_PIXELS_IN_REQUEST: usize = 1 << 30;

/// What a request's images have amounted to so far.
#[derive(Default)]
pub struct ImageTotals {
    images: Cell<usize>,
    pixels: Cell<usize>,
}

impl ImageTotals {
    fn add(&self, field: &str, size: Size) -> Result<()> {
        self.images.update(|images| images + 1);
        self.pixels.update(|pixels| pixels.saturating_add(size.area()));
        let problem = if size.area() > MAX_PIXELS {
            format!("must have at most {MAX_PIXELS} pixels; got {} by {}", size.width, size.height)
        } else if self.images.get() > MAX_IMAGES {
            format!("is one image too many: a request may have {MAX_IMAGES}")
        } else if self.pixels.get() > MAX_PIXELS_IN_REQUEST {
            format!("takes the request's images past {MAX_PIXELS_IN_REQUEST} pixels in all")
        } else {
            return Ok(());
        };
        Err(ApiError::invalid(field, problem))
    }
}

/// Refuses the image in `field` if the model takes none.
pub fn image_input<'a>(service: &'a Service, field: &str) -> Result<&'a ImageInput> {
    service.info.images.as_ref().map_err(|cause| {
        ApiError::invalid(field, format!("is an image, which this model can't take: {cause}"))
            .with_code("unsupported_parameter")
    })
}

/// Returns the images of the prompt in the request field `field`.
pub fn process_images(parsing: &Parsing, field: &str, sources: &[Arc<ImageSource>]) -> Result<Vec<Arc<Image>>> {
    let Some(first) = sources.first() else { return Ok(Vec::new()) };
    let processor = &image_input(parsing.service, &first.field)?.processor;
    let context = parsing.service.info.capacity.max_model_len;
    let mut unprocessed = Vec::new();
    let mut rows = 0;
    for source in sources.iter().filter(|source| source.processed.get().is_none()) {
        let bytes = file_bytes(parsing, source)?;
        let size = open(source, &bytes)?.size;
        parsing.image_totals.add(&source.field, size)?;
        let plan = (processor.plan)(size).map_err(|problem| ApiError::invalid(&source.field, problem))?;
        rows += plan.rows();
        if rows > context {
            let advice = format!("The images up to `{}` alone take {rows} tokens.", source.field);
            return Err(ApiError::context_overflow(field, format!("more than {context}"), context).with_advice(&advice));
        }
        unprocessed.push((source, bytes, plan));
    }
    for (source, bytes, plan) in unprocessed {
        let image = process(parsing, processor, source, &bytes, plan)?;
        source.processed.get_or_init(|| Arc::new(image));
    }
    Ok(sources.iter().filter_map(|source| source.processed.get().cloned()).collect())
}

fn file_bytes(parsing: &Parsing, source: &ImageSource) -> Result<Vec<u8>> {
    let invalid = |problem: String| ApiError::invalid(&source.field, problem);
    // The buffer doubles as it grows, and base64 gives three bytes for four.
    parsing.hold(source.data_url.len() * 9 / 4)?;
    let url =
        DataUrl::process(&source.data_url).map_err(|cause| invalid(format!("is not a whole data URL: {cause}")))?;
    let (bytes, _) = url.decode_to_vec().map_err(|cause| invalid(format!("is not valid base64: {cause}")))?;
    if bytes.len() > MAX_FILE_BYTES {
        return Err(invalid(format!("must be a file of at most {MAX_FILE_BYTES} bytes; got {}", bytes.len())));
    }
    Ok(bytes)
}

fn open<'a>(source: &ImageSource, bytes: &'a [u8]) -> Result<ImageFile<'a>> {
    ImageFile::open(bytes).map_err(|problem| ApiError::invalid(&source.field, problem))
}

fn process(
    parsing: &Parsing,
    processor: &ImageProcessor,
    source: &ImageSource,
    bytes: &[u8],
    plan: ImagePlan,
) -> Result<Image> {
    let file = open(source, bytes)?;
    let _working = parsing.budget.charge(Purpose::Work, file.decoding_bytes + plan.processing_bytes(file.size))?;
    parsing.hold(plan.tile_bytes())?;
    let pixels = file.decode().map_err(|problem| ApiError::invalid(&source.field, problem))?;
    Ok(processor.process(pixels, plan))
}
