//! A JPEG or PNG file as upright 8-bit RGB, whatever its name says.

use crate::data::source::PixelBuffers;
use crate::data::transform::PictureSize;
use crate::error::{Error, Result, ensure, error};
use crate::memory::{Region, human_bytes};
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Cursor};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

const JPEG: &[u8] = b"\xff\xd8\xff";
const PNG: &[u8] = b"\x89PNG";
/// The most that a file may hold beside its pixels.
const MAX_METADATA_BYTES: u64 = 64 << 20;

struct Decoded {
    sides: PictureSize,
    /// The EXIF orientation, in which 1 is upright.
    orientation: u32,
}

/// Decodes into the scratch's `pixels`.
pub(super) fn decode(
    path: &Path,
    max_pixels: u64,
    scratch: &mut PixelBuffers,
) -> Result<PictureSize> {
    let file = read(path, max_pixels, &mut scratch.spare)?;
    let decoder = if file.starts_with(JPEG) { jpeg } else { png };
    // A decoder that trips over a damaged file does so each time, which makes it a bad sample.
    let decoded = catch_unwind(AssertUnwindSafe(|| decoder(file, max_pixels, &mut scratch.pixels)));
    let Decoded { sides, orientation } = decoded.map_err(|_| corrupt("its decoder gave up"))??;
    if (2..=8).contains(&orientation) {
        turn_upright(sides, orientation, scratch)
    } else {
        Ok(sides)
    }
}

pub(super) fn read<'a>(path: &Path, max_pixels: u64, buffer: &'a mut Region) -> Result<&'a [u8]> {
    let failed = |cause: io::Error| match cause.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory | io::ErrorKind::InvalidFilename => {
            error!(NotFound, "there is no such file")
        }
        _ => error!(Io, "it cannot be read: {cause}"),
    };
    // Without the flag, opening a pipe would wait for its writer.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    let file = file.map_err(failed)?;
    let metadata = file.metadata().map_err(failed)?;
    let (length, mut magic) = (metadata.len(), [0; 4]);
    ensure!(metadata.is_file(), Corrupt, "it is not a file");
    ensure!(length >= 4, Corrupt, "it has only {length} bytes");
    file.read_exact_at(&mut magic, 0).map_err(failed)?;
    ensure!(magic.starts_with(JPEG) || magic == PNG, Corrupt, "it is neither a JPEG nor a PNG");
    ensure!(
        length.saturating_sub(MAX_METADATA_BYTES) / 8 <= max_pixels,
        InvalidInput,
        "its {} are too many for the limit of {max_pixels} pixels (--max-pixels)",
        human_bytes(length as usize)
    );
    buffer.regrow_to(length as usize)?;
    let bytes = &mut buffer.bytes_mut()[..length as usize];
    file.read_exact_at(bytes, 0).map_err(failed)?;
    Ok(bytes)
}

fn corrupt(cause: impl Display) -> Error {
    error!(Corrupt, "it is damaged: {}", cause.to_string().trim().trim_matches('"'))
}

fn area([height, width]: PictureSize, max_pixels: u64) -> Result<usize> {
    ensure!(height > 0 && width > 0, Corrupt, "it has no pixels");
    ensure!(
        height as u64 * width as u64 <= max_pixels.min(1 << 40),
        InvalidInput,
        "its {width}x{height} pixels are above the limit of {max_pixels} (--max-pixels)"
    );
    Ok(height * width)
}

fn jpeg(file: &[u8], max_pixels: u64, pixels: &mut Region) -> Result<Decoded> {
    let options = DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX);
    let options = options.jpeg_set_out_colorspace(ColorSpace::RGB);
    // Cameras pad their headers, which does no harm. A lenient scan would paint what is cut off grey.
    let mut decoder = zune_jpeg::JpegDecoder::new_with_options(
        ZCursor::new(file),
        options.set_strict_mode(false),
    );
    decoder.decode_headers().map_err(corrupt)?;
    decoder.set_options(options.set_strict_mode(true));
    let sides = decoder.info().map_or([0; 2], |info| [info.height, info.width].map(usize::from));
    let bytes = 3 * area(sides, max_pixels)?;
    pixels.regrow_to(bytes)?;
    decoder.decode_into(&mut pixels.bytes_mut()[..bytes]).map_err(corrupt)?;
    Ok(Decoded { sides, orientation: orientation(decoder.exif().map(Vec::as_slice)) })
}

fn png(file: &[u8], max_pixels: u64, pixels: &mut Region) -> Result<Decoded> {
    let mut decoder = png::Decoder::new(Cursor::new(file));
    decoder.set_transformations(png::Transformations::normalize_to_color8());
    decoder.set_ignore_text_chunk(true);
    decoder.set_ignore_iccp_chunk(true);
    let header = decoder.read_header_info().map_err(corrupt)?;
    let sides = [header.height as usize, header.width as usize];
    let area = area(sides, max_pixels)?;
    let mut reader = decoder.read_info().map_err(corrupt)?;
    let channels = reader.output_color_type().0.samples();
    pixels.regrow_to(area * channels.max(3))?;
    let pixels = pixels.bytes_mut();
    let frame = reader.next_frame(&mut pixels[..area * channels]).map_err(corrupt)?;
    ensure!(frame.buffer_size() == area * channels, Corrupt, "its first frame is only a part");
    // EXIF may follow the pixels, which are whole even if what follows them is not.
    reader.finish().ok();
    // This converts in place, so grey is widened from the end. Alpha is dropped, as by Pillow's
    // `convert("RGB")`.
    match channels {
        1 | 2 => (0..area).rev().for_each(|at| {
            let grey = pixels[at * channels];
            pixels[3 * at..][..3].fill(grey);
        }),
        4 => (0..area).for_each(|at| pixels.copy_within(4 * at..4 * at + 3, 3 * at)),
        _ => {}
    }
    Ok(Decoded { sides, orientation: orientation(reader.info().exif_metadata.as_deref()) })
}

/// Many files have some broken EXIF field, which must not hide the orientation.
fn orientation(exif: Option<&[u8]>) -> u32 {
    let find = |exif: &[u8]| {
        let fields = exif::Reader::new().continue_on_error(true).read_raw(exif.into());
        let fields = fields.or_else(|cause| cause.distill_partial_result(drop)).ok()?;
        fields.get_field(exif::Tag::Orientation, exif::In::PRIMARY)?.value.get_uint(0)
    };
    exif.and_then(find).unwrap_or(1)
}

fn turn_upright(
    [height, width]: PictureSize,
    orientation: u32,
    scratch: &mut PixelBuffers,
) -> Result<PictureSize> {
    let transposes = orientation >= 5;
    let (from_bottom, from_right) =
        (matches!(orientation, 3 | 4 | 6 | 7), matches!(orientation, 2 | 3 | 7 | 8));
    let upright = if transposes { [width, height] } else { [height, width] };
    scratch.spare.regrow_to(3 * height * width)?;
    let stored = scratch.pixels.bytes().as_chunks::<3>().0;
    let turned = &mut scratch.spare.bytes_mut().as_chunks_mut::<3>().0[..height * width];
    for (y, line) in turned.chunks_exact_mut(upright[1]).enumerate() {
        for (x, pixel) in line.iter_mut().enumerate() {
            let (row, column) = if transposes { (x, y) } else { (y, x) };
            let row = if from_bottom { height - 1 - row } else { row };
            *pixel = stored[row * width + if from_right { width - 1 - column } else { column }];
        }
    }
    std::mem::swap(&mut scratch.pixels, &mut scratch.spare);
    Ok(upright)
}
