//! Finding the separate files that hold what was stripped from a binary.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cgperf_record::BuildId;
use rustix::fs::OFlags;

use crate::binary::{Binary, Source};
use crate::confined::{locate_in, open_in};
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

fn by_build_id(id: &BuildId) -> Option<PathBuf> {
    let (first, rest) = id.as_str().split_at_checked(2)?;
    Some(Path::new(DEBUG_DIRECTORY).join(format!(".build-id/{first}/{rest}.debug")))
}

pub struct DebugFile {
    pub binary: Binary,
    pub path: PathBuf,
}

/// Where debug files are looked for.
pub struct Roots {
    /// A binary chooses the names in its links, so those are followed freely only here.
    pub own: Vec<Arc<OwnedFd>>,
    /// Here only the debug directory is looked at, and only for a matching build id.
    pub host: Option<OwnedFd>,
}

impl Roots {
    pub fn open_own<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = File> + 'a {
        self.own.iter().filter_map(move |root| open_in(root, path))
    }

    fn open_in_hosts(&self, path: &Path) -> Option<File> {
        let directory = locate_in(self.host.as_ref()?, DEBUG_DIRECTORY, OFlags::DIRECTORY)?;
        open_in(directory, path.strip_prefix(DEBUG_DIRECTORY).ok()?)
    }

    /// The file that holds what was stripped from the binary at `path`.
    pub fn debug_file(&self, binary: &Binary, path: &Path) -> Option<DebugFile> {
        let id = binary.build_id.as_ref();
        let link = binary.read_small(".gnu_debuglink").unwrap_or_default();
        let mut places: Vec<_> = id.and_then(by_build_id).into_iter().collect();
        if let Some(name) = Path::new(OsStr::from_bytes(name_at(&link, 0))).file_name() {
            let directory = path.parent()?;
            let mirrored = Path::new(DEBUG_DIRECTORY).join(directory.strip_prefix("/").ok()?);
            places.extend([
                mirrored.join(name),
                directory.join(name),
                directory.join(".debug").join(name),
            ]);
        }
        let check = |(file, place): (File, &PathBuf)| {
            let found = match id {
                Some(id) => Binary::of_build(file, id)?,
                None if checksum(&file)?.to_le_bytes() == *link.last_chunk()? => {
                    Binary::open(Source::File(file))?
                }
                None => return None,
            };
            found.section(".symtab").or(found.section(".debug_info"))?;
            Some(DebugFile { binary: found, path: place.clone() })
        };
        let own =
            places.iter().flat_map(|place| self.open_own(place).map(move |file| (file, place)));
        let hosts = places
            .iter()
            .filter(|_| id.is_some())
            .filter_map(|place| Some((self.open_in_hosts(place)?, place)));
        own.chain(hosts).find_map(check)
    }

    /// `path` is that of the file with the link, from which a relative one counts.
    pub fn supplement(&self, link: &SupplementLink, path: &Path) -> Option<Binary> {
        let linked = path.parent().map(|directory| directory.join(&link.path));
        linked.into_iter().chain(by_build_id(&link.id)).find_map(|place| {
            let hosts = self.open_in_hosts(&place);
            self.open_own(&place).chain(hosts).find_map(|file| link.check(file))
        })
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

    pub fn check(&self, file: File) -> Option<Binary> {
        let found = Binary::open(Source::File(file))?;
        let id = found.build_id.clone().or_else(|| Some(Self::of(&found)?.id))?;
        (id == self.id).then_some(found)
    }
}
