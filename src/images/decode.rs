//! Decodes PNG, JPEG, WebP and GIF to upright RGB, with any transparency put over white.

use std::io::Cursor;

use image::codecs::gif::GifDecoder;
use image::codecs::png::PngDecoder;
use image::codecs::webp::WebPDecoder;
use image::metadata::Orientation;
use image::{AnimationDecoder, DynamicImage, ImageDecoder, ImageError, ImageFormat, Limits, RgbImage};
use libjpeg_turbo_rs::{ColorSpace, DecodeLimits, JpegError, PixelFormat};

use super::pixels::{CHANNELS, Pixels, Size};

/// Each scan of a progressive JPEG goes over the whole image. Encoders write about ten.
const MAX_JPEG_SCANS: usize = 64;
/// A decoder may take this much for metadata, such as a compressed colour profile.
const METADATA_BYTES: usize = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("is not a PNG, JPEG, WebP or GIF file")]
    UnknownFormat,
    #[error("is animated, and a model sees only still images; send its frames as images of their own")]
    Animated,
    #[error("is a JPEG of {0} bits, and only 8 are supported")]
    JpegPrecision(u8),
    #[error("is cut short or damaged: it has no pixels")]
    Empty,
    #[error("is cut short or damaged: {0}")]
    Image(#[from] ImageError),
    #[error("is cut short or damaged: {0}")]
    Jpeg(#[from] JpegError),
}

type Result<T> = std::result::Result<T, DecodeError>;

/// A file of which only the header has been read.
pub struct ImageFile<'a> {
    bytes: &'a [u8],
    format: ImageFormat,
    orientation: Orientation,
    /// The size after any rotation.
    pub size: Size,
    /// The most memory that decoding takes.
    pub decoding_bytes: usize,
}

impl<'a> ImageFile<'a> {
    /// The format is that of the bytes, whatever the client calls them.
    pub fn open(bytes: &'a [u8]) -> Result<Self> {
        let format = image::guess_format(bytes).map_err(|_| DecodeError::UnknownFormat)?;
        let (stored, orientation, bytes_per_pixel) = if format == ImageFormat::Jpeg {
            let header = libjpeg_turbo_rs::probe(bytes)?;
            if header.precision != 8 {
                return Err(DecodeError::JpegPrecision(header.precision));
            }
            // A channel is held as stored, upsampled and converted, and also as coefficients if it has several scans.
            let bytes_per_pixel = (5 * header.components).max(2 * CHANNELS);
            let orientation = header.exif_orientation.and_then(Orientation::from_exif);
            (Size { height: header.height, width: header.width }, orientation, bytes_per_pixel)
        } else {
            let mut decoder = still_decoder(bytes, format)?;
            let (width, height) = decoder.dimensions();
            // These are the decoder's own buffers, its output, and the RGB before and after a rotation.
            let bytes_per_pixel = 3 * usize::from(decoder.color_type().bytes_per_pixel()) + 2 * CHANNELS;
            (Size { height: height as usize, width: width as usize }, Some(decoder.orientation()?), bytes_per_pixel)
        };
        if stored.area() == 0 {
            return Err(DecodeError::Empty);
        }
        let orientation = orientation.unwrap_or(Orientation::NoTransforms);
        let swaps_sides = matches!(
            orientation,
            Orientation::Rotate90 | Orientation::Rotate270 | Orientation::Rotate90FlipH | Orientation::Rotate270FlipH
        );
        let size = if swaps_sides { Size { height: stored.width, width: stored.height } } else { stored };
        // Decoders pad each side to whole blocks.
        let padded = stored.map(|side| side + 32).area();
        let decoding_bytes = padded.saturating_mul(bytes_per_pixel).saturating_add(METADATA_BYTES + 2 * bytes.len());
        Ok(Self { bytes, format, orientation, size, decoding_bytes })
    }

    pub fn decode(&self) -> Result<Pixels> {
        let stored = match self.format {
            ImageFormat::Jpeg => decode_jpeg(self.bytes)?,
            ImageFormat::Gif => to_rgb(self.only_gif_frame()?),
            format => {
                let mut decoder = still_decoder(self.bytes, format)?;
                decoder.set_limits(limits(self.decoding_bytes))?;
                to_rgb(DynamicImage::from_decoder(decoder)?)
            }
        };
        let mut image = DynamicImage::ImageRgb8(stored);
        image.apply_orientation(self.orientation);
        let size = Size { height: image.height() as usize, width: image.width() as usize };
        Ok(Pixels { size, rgb: image.into_rgb8().into_raw() })
    }

    /// A GIF's header doesn't say whether it is animated.
    fn only_gif_frame(&self) -> Result<DynamicImage> {
        let mut decoder = GifDecoder::new(Cursor::new(self.bytes))?;
        decoder.set_limits(limits(self.decoding_bytes))?;
        let mut frames = decoder.into_frames();
        let first = frames.next().ok_or(DecodeError::Empty)??;
        match frames.next().transpose()? {
            Some(_) => Err(DecodeError::Animated),
            None => Ok(first.into_buffer().into()),
        }
    }
}

fn limits(bytes: usize) -> Limits {
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(bytes as u64);
    limits
}

fn still_decoder(bytes: &[u8], format: ImageFormat) -> Result<Box<dyn ImageDecoder + '_>> {
    let reader = Cursor::new(bytes);
    match format {
        ImageFormat::Gif => Ok(Box::new(GifDecoder::new(reader)?)),
        ImageFormat::Png => {
            let decoder = PngDecoder::with_limits(reader, limits(METADATA_BYTES))?;
            if decoder.is_apng()? { Err(DecodeError::Animated) } else { Ok(Box::new(decoder)) }
        }
        ImageFormat::WebP => {
            let decoder = WebPDecoder::new(reader)?;
            if decoder.has_animation() { Err(DecodeError::Animated) } else { Ok(Box::new(decoder)) }
        }
        _ => Err(DecodeError::UnknownFormat),
    }
}

fn decode_jpeg(bytes: &[u8]) -> Result<RgbImage> {
    let limits = DecodeLimits { max_scans: MAX_JPEG_SCANS, ..DecodeLimits::default() };
    let mut decoder = libjpeg_turbo_rs::Decoder::new_with_limits(bytes, limits)?;
    let is_cmyk = matches!(decoder.jpeg_color_space(), ColorSpace::Cmyk | ColorSpace::Ycck);
    decoder.set_output_format(if is_cmyk { PixelFormat::Cmyk } else { PixelFormat::Rgb });
    // Otherwise the part of the image that a cut file lacks would be grey.
    decoder.set_stop_on_warning(true);
    let image = decoder.decode_image()?;
    let rgb = match is_cmyk {
        true => image.data.as_chunks().0.iter().map(from_inverted_cmyk).collect::<Vec<_>>().into_flattened(),
        false => image.data,
    };
    RgbImage::from_raw(image.width as u32, image.height as u32, rgb).ok_or(DecodeError::Empty)
}

/// Returns the nearest integer to `product / 255`.
fn in_255ths(product: u32) -> u8 {
    ((product + 127) / 255) as u8
}

/// A JPEG stores 255 for no ink.
fn from_inverted_cmyk(&[cyan, magenta, yellow, black]: &[u8; 4]) -> [u8; CHANNELS] {
    [cyan, magenta, yellow].map(|value| in_255ths(u32::from(value) * u32::from(black)))
}

fn over_white([red, green, blue, alpha]: [u8; 4]) -> [u8; CHANNELS] {
    let alpha = u32::from(alpha);
    [red, green, blue].map(|value| in_255ths(u32::from(value) * alpha + 255 * (255 - alpha)))
}

fn to_rgb(image: DynamicImage) -> RgbImage {
    let width = image.width();
    let height = image.height();
    let is_16_bit = image.color().bytes_per_pixel() > image.color().channel_count();
    let pixels: Vec<_> = match image {
        DynamicImage::ImageRgb8(rgb) => return rgb,
        // Pillow takes the high byte, where the `image` crate would round.
        _ if is_16_bit => {
            image.into_rgba16().pixels().map(|pixel| over_white(pixel.0.map(|value| (value >> 8) as u8))).collect()
        }
        _ => image.into_rgba8().pixels().map(|pixel| over_white(pixel.0)).collect(),
    };
    RgbImage::from_raw(width, height, pixels.into_flattened()).expect("each pixel was converted")
}
