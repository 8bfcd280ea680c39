//! Finding the separate file that holds what was stripped from a binary.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::binary::{Binary, Source};
use crate::confined::open_in;
use crate::table::name_at;

const DEBUG_DIRECTORY: &str = "/usr/lib/debug";
const MAX_CHECKSUMMED_BYTES: u64 = 1 << 30;

fn checksum(file: &File) -> Option<u32> {
    let (mut reader, mut sum) =
        (BufReader::new(file.take(MAX_CHECKSUMMED_BYTES)), crc32fast::Hasher::new());
    while let part @ [_, ..] = reader.fill_buf().ok()? {
        sum.update(part);
        let length = part.len();
        reader.consume(length);
    }
    Some(sum.finalize())
}

/// The binary at `path` chooses the name in its debug link, so that is followed freely only in
/// `own` roots. In `other` roots only the debug directory is looked at, for a matching build id.
pub fn find(
    binary: &Binary,
    path: &[u8],
    own: &[BorrowedFd<'_>],
    other: &[BorrowedFd<'_>],
) -> Option<Binary> {
    let id = binary.build_id.as_ref();
    let by_id = id
        .and_then(|id| id.as_str().split_at_checked(2))
        .map(|(first, rest)| PathBuf::from(format!(".build-id/{first}/{rest}.debug")));
    let link = binary.read_small(".gnu_debuglink").unwrap_or_default();
    let name = Path::new(OsStr::from_bytes(name_at(&link, 0))).file_name();
    let directory = Path::new(OsStr::from_bytes(path)).parent()?.strip_prefix("/").ok()?;
    let beside = name
        .into_iter()
        .flat_map(|name| [directory.join(name), directory.join(".debug").join(name)]);
    let within: Vec<_> = by_id.into_iter().chain(name.map(|name| directory.join(name))).collect();

    let is_match = |file: File| match id {
        Some(id) => Binary::of_build(file, id),
        None => (checksum(&file)?.to_le_bytes() == *link.last_chunk()?)
            .then(|| Binary::open(Source::File(file)))?,
    };
    let is_useful =
        |found: &Binary| found.section(".symtab").or(found.section(".debug_info")).is_some();
    let places: Vec<_> =
        within.iter().map(|place| Path::new(DEBUG_DIRECTORY).join(place)).chain(beside).collect();
    let in_own =
        own.iter().flat_map(|root| places.iter().filter_map(move |place| open_in(root, place)));
    let directories: Vec<_> = other
        .iter()
        .filter(|_| id.is_some())
        .filter_map(|root| {
            crate::confined::locate_in(root, DEBUG_DIRECTORY, rustix::fs::OFlags::DIRECTORY)
        })
        .collect();
    let in_other = directories
        .iter()
        .flat_map(|directory| within.iter().filter_map(move |place| open_in(directory, place)));
    in_own.chain(in_other).filter_map(is_match).find(is_useful)
}
