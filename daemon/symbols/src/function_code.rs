//! The bytes of whole functions, for a disassembly.

use std::ops::Range;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use cgperf_record::{BuildId, FileOffset};

use crate::binary::Binary;
use crate::confined::open_in;
use crate::{
    Contents, FileError, FileKey, Opener, Roots, Scope, SearchRoot, Store, Tables, has_build_id,
};

const MAX_FUNCTION_BYTES: u64 = 1 << 20;
const MAX_FUNCTIONS: usize = 64;

pub struct FunctionCode {
    pub offset: FileOffset,
    /// As the linker has it.
    pub address: u64,
    pub bytes: Vec<u8>,
}

pub struct ProgramCode {
    /// Otherwise it is for x86-64.
    pub is_arm: bool,
    pub functions: Vec<FunctionCode>,
}

struct Program<'a> {
    contents: Arc<dyn Contents>,
    path: &'a Path,
}

impl Opener for Program<'_> {
    fn open(&self) -> Result<Arc<dyn Contents>, FileError> {
        Ok(self.contents.clone())
    }

    fn path(&self) -> &Path {
        self.path
    }

    fn roots(&self) -> Roots {
        Roots { own: Vec::new(), includes_host: true }
    }
}

/// The file at that path in the first root where it is of that build.
pub fn find_program(roots: &[SearchRoot], path: &Path, id: &BuildId) -> Option<Arc<dyn Contents>> {
    let files = roots.iter().flat_map(|root| open_in(root.as_fd(), path));
    files
        .map(|file| Arc::new(file) as Arc<dyn Contents>)
        .find(|file| has_build_id(file.clone(), id))
}

impl Tables<'_> {
    fn function_around(&self, address: u64) -> Option<Range<u64>> {
        let elf = self.elf()?;
        let Some(symbol) = elf.function_at(address).filter(|it| it.is_sized) else {
            return self.unwind_tables()?.function_at(address);
        };
        let is_outside =
            |next: &u64| elf.function_at(*next).is_none_or(|it| it.start != symbol.start);
        Some(
            symbol.start
                ..(address..symbol.start.saturating_add(MAX_FUNCTION_BYTES)).find(is_outside)?,
        )
    }
}

impl Store {
    /// Of the functions that have those offsets. `None` for a CPU whose instructions are not known.
    pub fn function_code(
        &self,
        contents: Arc<dyn Contents>,
        path: &Path,
        id: &BuildId,
        offsets: &[FileOffset],
    ) -> Option<ProgramCode> {
        let binary =
            Binary::of_build(contents.clone(), id).ok().filter(|it| it.machine().is_some())?;
        let (key, program) = (FileKey::Build(Scope::Past, id.clone()), Program { contents, path });
        let load = |need| self.load(&key, need, &program);
        let tables = Tables::new(self, &key, &load);
        let mut functions = Vec::<FunctionCode>::new();
        for offset in offsets {
            let has_it =
                |it: &FunctionCode| offset.0.wrapping_sub(it.offset.0) < it.bytes.len() as u64;
            let read = || {
                let segment = binary
                    .segments
                    .iter()
                    .find(|it| it.executable && it.file.contains(&offset.0))?;
                let range = tables
                    .function_around(segment.address.checked_add(offset.0 - segment.file.start)?)?;
                let size = Some(range.end.checked_sub(range.start)?)
                    .filter(|&it| it <= MAX_FUNCTION_BYTES)?;
                let offset = FileOffset(segment.offset_of(range.start)?);
                Some(FunctionCode {
                    offset,
                    address: range.start,
                    bytes: binary.read_at(range.start, size)?,
                })
            };
            if functions.len() < MAX_FUNCTIONS && !functions.iter().any(has_it) {
                functions.extend(read());
            }
        }
        Some(ProgramCode { is_arm: binary.is_arm, functions })
    }
}
