//! Finding the separate files that hold what was stripped from a binary.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cgperf_record::BuildId;
use rustix::fs::OFlags;

use crate::FileError;
use crate::binary::Binary;
use crate::confined::{first_found, locate, locate_in, open_in};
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

pub(crate) fn by_build_id(id: &BuildId) -> Option<PathBuf> {
    let (first, rest) = id.as_str().split_at_checked(2)?;
    Some(Path::new(DEBUG_DIRECTORY).join(format!(".build-id/{first}/{rest}.debug")))
}

pub struct DebugFile {
    pub binary: Binary,
    pub path: PathBuf,
}

/// Where debug files are looked for.
#[derive(Default)]
pub struct Roots {
    /// A binary chooses the names in its links, so those are followed freely only here.
    pub own: Vec<Arc<dyn AsFd + Send + Sync>>,
    /// Whether the host's debug directory is looked at too, for a matching build id only.
    pub includes_host: bool,
}

/// What a debug file must have in common with its binary.
enum Proof<'a> {
    BuildId(&'a BuildId),
    Checksum([u8; 4]),
}

impl Proof<'_> {
    fn check(&self, file: File) -> Result<Binary, FileError> {
        let found = match self {
            Self::BuildId(id) => Binary::of_build(Arc::new(file), id)?,
            Self::Checksum(wanted) if checksum(&file).map(u32::to_le_bytes) == Some(*wanted) => {
                Binary::open(Arc::new(file))?
            }
            Self::Checksum(_) => return Err(FileError::Absent),
        };
        found.section(".symtab").or(found.section(".debug_info")).ok_or(FileError::Absent)?;
        Ok(found)
    }
}

/// Where the debug file that `link` names may be, for the binary at `path`.
pub(crate) fn linked_places(link: &[u8], path: &Path) -> Option<[PathBuf; 3]> {
    let name = Path::new(OsStr::from_bytes(name_at(link, 0))).file_name()?;
    let directory = path.parent()?;
    let mirrored = Path::new(DEBUG_DIRECTORY).join(directory.strip_prefix("/").ok()?);
    Some([mirrored.join(name), directory.join(name), directory.join(".debug").join(name)])
}

impl Roots {
    /// The first file at `path` in the binary's own roots that `check` accepts.
    pub(crate) fn open_own(
        &self,
        path: &Path,
        check: impl Fn(File) -> Result<Binary, FileError>,
    ) -> Result<Binary, FileError> {
        first_found(self.own.iter().map(|root| check(open_in(root.as_fd(), path)?)))
    }

    fn open_in_hosts(&self, path: &Path) -> Result<File, FileError> {
        let inside = path.strip_prefix(DEBUG_DIRECTORY).ok().filter(|_| self.includes_host);
        let inside = inside.ok_or(FileError::Absent)?;
        open_in(locate_in(locate("/")?, DEBUG_DIRECTORY, OFlags::DIRECTORY)?, inside)
    }

    /// The file that holds what was stripped from the binary at `path`.
    pub(crate) fn debug_file(&self, binary: &Binary, path: &Path) -> Result<DebugFile, FileError> {
        let id = binary.build_id.as_ref();
        let link = binary.read_small(".gnu_debuglink").unwrap_or_default();
        let proof = match id {
            Some(id) => Proof::BuildId(id),
            None => Proof::Checksum(*link.last_chunk().ok_or(FileError::Absent)?),
        };
        let mut places: Vec<_> = id.and_then(by_build_id).into_iter().collect();
        places.extend(linked_places(&link, path).into_iter().flatten());

        let in_own = places.iter().map(|place| {
            let binary = self.open_own(place, |file| proof.check(file))?;
            Ok(DebugFile { binary, path: place.clone() })
        });
        let in_hosts = places.iter().filter(|_| id.is_some()).map(|place| {
            let binary = proof.check(self.open_in_hosts(place)?)?;
            Ok(DebugFile { binary, path: place.clone() })
        });
        first_found(in_own.chain(in_hosts))
    }

    /// `path` is that of the file with the link, from which a relative one counts.
    pub(crate) fn supplement(
        &self,
        link: &SupplementLink,
        path: &Path,
    ) -> Result<Binary, FileError> {
        let linked = path.parent().map(|directory| directory.join(&link.path));
        first_found(linked.into_iter().chain(by_build_id(&link.id)).map(|place| {
            match self.open_own(&place, |file| link.check(file)) {
                Err(FileError::Absent) => link.check(self.open_in_hosts(&place)?),
                outcome => outcome,
            }
        }))
    }
}

/// Says where dwz has moved the debug information that a file shares with others.
pub struct SupplementLink {
    path: PathBuf,
    pub id: BuildId,
}

impl SupplementLink {
    pub fn of(binary: &Binary) -> Option<Self> {
        let gnu = binary.read_small(".gnu_debugaltlink");
        // DWARF 5's form has a version and a flag first, and a byte of length before the id.
        let (link, length_bytes) = match gnu {
            Some(link) => (link, 0),
            None => (binary.read_small(".debug_sup")?.get(3..)?.to_vec(), 1),
        };
        let path = name_at(&link, 0);
        let id =
            link.get(path.len() + 1 + length_bytes..).filter(|id| (1..=64).contains(&id.len()))?;
        Some(Self { path: OsStr::from_bytes(path).into(), id: BuildId::new(id) })
    }

    pub fn check(&self, file: File) -> Result<Binary, FileError> {
        let found = Binary::open(Arc::new(file))?;
        let id = found.build_id.clone().or_else(|| Some(Self::of(&found)?.id));
        if id.as_ref() == Some(&self.id) { Ok(found) } else { Err(FileError::Absent) }
    }
}
