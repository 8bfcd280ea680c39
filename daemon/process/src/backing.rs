//! What lies behind a mapping: a file, or a name such as `[vdso]`.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;

use cgperf_record::{Address, BuildId, Inode, Mapping, Tid, Timestamp};
use cgperf_symbols::FileIdentity;

use crate::Region;

/// The starts of the names of memory that a runtime may have filled with code itself.
const ANONYMOUS: [&[u8]; 5] = [b"[anon", b"[heap]", b"/memfd:", b"/dev/zero", b"/anon_hugepage"];

/// Forked processes share their parent's.
#[derive(Debug)]
pub struct Backing {
    pub path_bytes: Box<[u8]>,
    pub inode: Option<Inode>,
    /// Only recordings have one.
    pub build_id: Option<BuildId>,
    /// Who mapped it and where, which is how /proc names it.
    pub mapped_by: Tid,
    pub addresses: Range<Address>,
    /// `None` where the file's present contents are wanted, as for a mapping that /proc lists.
    pub mapped_at: Option<Timestamp>,
    /// Set once the very file has been found.
    pub identity: OnceLock<FileIdentity>,
    /// For memory that holds a copy of a file's code: that file, as if it were mapped here.
    pub original: OnceLock<Option<Region>>,
    /// For a JVM's library.
    pub keeps_frame_pointers: OnceLock<bool>,
}

impl Backing {
    pub(crate) fn new(mapping: &Mapping<'_>, end: Address, mapped_at: Option<Timestamp>) -> Self {
        let path = match mapping.path {
            b"" | b"//anon" => b"[anon]",
            path => path.strip_suffix(b" (deleted)").unwrap_or(path),
        };
        Self {
            path_bytes: path.into(),
            inode: mapping.inode,
            build_id: mapping.build_id.map(BuildId::new),
            mapped_by: mapping.tid,
            addresses: mapping.start..end,
            mapped_at,
            identity: OnceLock::new(),
            original: OnceLock::new(),
            keeps_frame_pointers: OnceLock::new(),
        }
    }

    pub fn path(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.path_bytes)
    }

    pub fn as_path(&self) -> &Path {
        OsStr::from_bytes(&self.path_bytes).as_ref()
    }

    pub fn is_file(&self) -> bool {
        self.path_bytes.starts_with(b"/")
    }

    pub fn may_hold_jit(&self) -> bool {
        ANONYMOUS.iter().any(|start| self.path_bytes.starts_with(start))
    }

    /// Such a file is mapped only to announce it, and grows afterwards.
    pub fn is_jitdump(&self) -> bool {
        self.path_bytes.ends_with(b".dump")
    }

    pub(crate) fn is_same_source(&self, other: &Self) -> bool {
        self.inode == other.inode
            && self.path_bytes == other.path_bytes
            && self.build_id == other.build_id
    }

    /// A 32-bit process has another vDSO than ours, and maps it low.
    pub fn is_our_vdso(&self) -> bool {
        &*self.path_bytes == b"[vdso]" && self.addresses.start.0 > u32::MAX.into()
    }

    /// Whether it was mapped with the contents that its file got at `time`.
    pub fn is_since(&self, time: Timestamp) -> bool {
        self.is_jitdump() || self.mapped_at.is_none_or(|mapped_at| time <= mapped_at)
    }
}
