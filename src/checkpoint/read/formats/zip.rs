//! The members of a zip archive, which may itself be a member of one.

use super::limits::{MOST_TENSORS, check_count};
use super::section::{Section, read_failure};
use crate::checkpoint::read::checksum::{Checksum, Verifier};
use crate::checkpoint::read::contents::FileRange;
use crate::checkpoint::read::window::{Files, READ_AHEAD};
use crate::error::{Result, ensure, error};
use crate::memory::check_room;
use flate2::read::DeflateDecoder;
use std::collections::BTreeMap;
use std::io::{self, Read, Seek, SeekFrom};
use zip::read::{ArchiveOffset, Config};
use zip::{CompressionMethod, ZipArchive};

/// No stream of deflate's inflates to more than this many times its length.
const MOST_INFLATION: u64 = 1032;
/// Weights hardly compress. A member may claim this, and [`PLAUSIBLE_BYTES`], without proof.
const PLAUSIBLE_INFLATION: u64 = 16;
const PLAUSIBLE_BYTES: u64 = 16 << 20;
/// A checkpoint has one for each storage, and a few more.
const MOST_MEMBERS: usize = 2 * MOST_TENSORS;
const HEADER_BYTES: usize = 30;
/// The least that a member takes of the directory.
const ENTRY_BYTES: u64 = 46;
const END_BYTES: usize = 22;

pub(super) type Members = BTreeMap<String, FileRange>;

/// `archive` is neither compressed nor behind a header.
pub(super) fn members(files: &mut Files<'_>, archive: FileRange) -> Result<Members> {
    check_ended(files, archive)?;
    let malformed = |cause| match cause {
        zip::result::ZipError::Io(cause) => read_failure(cause),
        other => error!(Corrupt, "its zip directory is malformed: {other}"),
    };
    let config = Config { archive_offset: ArchiveOffset::Known(0) };
    let section = Section::new(files, archive, archive.length);
    let directory = ZipArchive::with_config(config, CountChecking(section));
    let directory = directory.map_err(malformed)?;
    let member = |index| {
        let entry = directory.by_index_data(index).map_err(malformed)?;
        // PyTorch writes UTF-8 without saying so.
        let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        let (length, stored) = (entry.size(), entry.compressed_size());
        #[expect(
            deprecated,
            reason = "the crate names no method whose decoder it was built without"
        )]
        let deflated_length = match entry.compression() {
            _ if entry.encrypted() => return Err(error!(Unsupported, "`{name}` is encrypted")),
            CompressionMethod::Stored => None,
            method if method.to_u16() == 8 => Some(stored),
            method => {
                return Err(error!(Unsupported, "`{name}` is compressed with {method}; unzip it"));
            }
        };
        let is_inside = entry.header_start().saturating_add(stored) <= archive.length;
        let most = deflated_length.map_or(stored, |stored| stored.saturating_mul(MOST_INFLATION));
        ensure!(is_inside && length <= most, Corrupt, "the size of `{name}` is impossible");
        // PyTorch can be told to write zeros for its checksums.
        let checksum =
            Some(entry.crc32()).filter(|&sum| sum != 0).map(|sum| Checksum::Crc32 { seed: 0, sum });
        let start = archive.start + entry.header_start();
        Ok((
            name,
            FileRange {
                file: archive.file,
                start,
                length,
                has_header: true,
                deflated_length,
                checksum,
            },
        ))
    };
    let members = (0..directory.len()).map(member).collect::<Result<_>>()?;
    check_apart(&members).map(|()| members)
}

/// Members that shared their data would make any amount of it from a small file.
fn check_apart(members: &Members) -> Result<()> {
    let mut in_order: Vec<_> = members.iter().collect();
    in_order.sort_by_key(|(_, extent)| extent.start);
    for ((name, extent), (other, next)) in in_order.iter().zip(in_order.iter().skip(1)) {
        let stored = HEADER_BYTES as u64 + extent.deflated_length.unwrap_or(extent.length);
        ensure!(extent.start + stored <= next.start, Corrupt, "`{name}` and `{other}` overlap");
    }
    Ok(())
}

fn is_plausible(member: &FileRange) -> bool {
    let most = |stored: u64| stored.saturating_mul(PLAUSIBLE_INFLATION) + PLAUSIBLE_BYTES;
    member.deflated_length.is_none_or(|stored| member.length <= most(stored))
}

/// Memory is taken for a member's stated length, so one that is hard to believe is tried first.
pub(super) fn check_inflated_lengths(files: &mut Files<'_>, members: &Members) -> Result<()> {
    for (name, &member) in members.iter().filter(|(_, member)| !is_plausible(member)) {
        let length = io::copy(&mut open(files, member)?, &mut io::sink()).map_err(read_failure)?;
        let stated = member.length;
        ensure!(length == stated, Corrupt, "`{name}` claims {stated} bytes and has {length}");
    }
    Ok(())
}

/// The directory is written last. Without this check, half an archive would be searched from end to
/// start for it, and that of an archive inside it might be found.
fn check_ended(files: &mut Files<'_>, archive: FileRange) -> Result<()> {
    let length = archive.length.min(READ_AHEAD as u64);
    let tail =
        files.fetch(archive.file, archive.start + archive.length - length, length as usize)?;
    let is_end = |(comment, record): (usize, &[u8])| {
        record.starts_with(b"PK\x05\x06")
            && record[END_BYTES - 2..] == (comment as u16).to_le_bytes()
    };
    let mut records = tail.windows(END_BYTES).rev().enumerate();
    let is_ended = records.find(|&record| is_end(record)).is_some_and(|(comment, record)| {
        let number = |at: usize| {
            u64::from(u32::from_le_bytes(bytemuck::pod_read_unaligned(&record[at..at + 4])))
        };
        // The records of zip64, of 76 bytes, may stand between the directory and this one.
        let end = number(12) + number(16) + (END_BYTES + comment) as u64;
        [end, end + 76].contains(&archive.length) || number(16) == u64::from(u32::MAX)
    });
    ensure!(is_ended, Incomplete, "its zip directory is missing: truncated, or being written");
    Ok(())
}

pub(in crate::checkpoint) fn without_header(
    files: &mut Files<'_>,
    extent: FileRange,
) -> Result<FileRange> {
    if !extent.has_header {
        return Ok(extent);
    }
    let header = files.fetch(extent.file, extent.start, HEADER_BYTES)?;
    ensure!(header.starts_with(b"PK\x03\x04"), Corrupt, "a header in its zip archive is damaged");
    let length = |at: usize| u64::from(u16::from_le_bytes([header[at], header[at + 1]]));
    let start = extent.start + HEADER_BYTES as u64 + length(26) + length(28);
    Ok(FileRange { start, has_header: false, ..extent })
}

/// A member's bytes in order. Their checksum is the caller's to verify.
pub(super) fn open<'a>(files: &'a mut Files<'_>, extent: FileRange) -> Result<Box<dyn Read + 'a>> {
    let extent = without_header(files, extent)?;
    Ok(match extent.deflated_length {
        Some(stored) => {
            Box::new(DeflateDecoder::new(Section::new(files, extent, stored)).take(extent.length))
        }
        None => Box::new(Section::new(files, extent, extent.length)),
    })
}

/// Fills `to` with an extent, which need not be a member.
pub(in crate::checkpoint) fn unpack(
    files: &mut Files<'_>,
    extent: &FileRange,
    to: &mut [u8],
) -> Result<()> {
    let extent = without_header(files, *extent)?;
    match extent.deflated_length {
        Some(_) => open(files, extent)?.read_exact(to).map_err(read_failure),
        None => files.read_into(extent.file, extent.start, to),
    }
}

/// A member that is an archive, as [`members`] needs it. One that is compressed has to be inflated
/// whole.
pub(super) fn nested(files: &mut Files<'_>, name: &str, member: FileRange) -> Result<FileRange> {
    if member.deflated_length.is_none() {
        return without_header(files, member);
    }
    ensure!(
        is_plausible(&member),
        Unsupported,
        "it inflates to {} bytes: the limit is {} MiB plus {PLAUSIBLE_INFLATION} times its stored \
         size; unzip it",
        member.length,
        PLAUSIBLE_BYTES >> 20
    );
    check_room(member.length as usize)?;
    let mut bytes = Vec::new();
    open(files, member)?.read_to_end(&mut bytes).map_err(read_failure)?;
    let mut verifier = Verifier::new(member.checksum);
    verifier.update(&bytes);
    verifier.finish(name)?;
    let file = files.add_decoded(member.file, bytes);
    Ok(FileRange { file, length: files.length(file), ..FileRange::default() })
}

/// The library reserves room for as many members as a zip64 end record claims, and may try several
/// such records. So each is checked as the library reads it.
struct CountChecking<'a, 'b>(Section<'a, 'b>);

impl Read for CountChecking<'_, '_> {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        let (FileRange { file, start, length, .. }, position) = (self.0.extent, self.0.position);
        let count = self.0.read(to)?;
        if to[..count].starts_with(b"PK\x06\x06") && position + 40 <= length {
            let claimed = self.0.files.fetch(file, start + position + 32, 8).and_then(|bytes| {
                let claimed = u64::from_le_bytes(bytemuck::pod_read_unaligned(bytes));
                let fits = claimed <= length / ENTRY_BYTES;
                ensure!(fits, Corrupt, "its zip directory cannot hold its {claimed} members");
                check_count(claimed as usize, MOST_MEMBERS, "members")
            });
            claimed.map_err(io::Error::other)?;
        }
        Ok(count)
    }
}

impl Seek for CountChecking<'_, '_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.seek(to)
    }
}
