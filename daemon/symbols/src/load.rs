//! Reads one table of a file into the store. This is all that touches files, and it can block.

use std::any::Any;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use cgperf_record::BuildId;

use crate::binary::Binary;
use crate::cfi::UnwindTables;
use crate::confined::first_found;
use crate::debug_file::{DebugFile, SupplementLink};
use crate::elf::Elf;
use crate::go::GoInlines;
use crate::lines::{DebugFiles, Lines};
use crate::pages::PAGE_BYTES;
use crate::source::Fingerprint;
use crate::store::{Content, Table};
use crate::text::CalledFunctions;
use crate::{
    Contents, FileError, FileKey, Loaded, Missing, Need, Roots, Scope, Shortfall, Store, Tables,
};

const LARGE_DWARF_BYTES: u64 = 16 << 20;
/// The load whose turn it is may have stalled.
const LONGEST_TURN: Duration = Duration::from_secs(10);

/// How to reach a file, and the debug files that go with it.
pub trait Opener {
    fn open(&self) -> Result<Arc<dyn Contents>, FileError>;
    /// As its process knew it.
    fn path(&self) -> &Path;
    fn roots(&self) -> Roots;
}

pub enum Download {
    Done(File),
    UnderWay,
    Failed(FileError),
}

/// Gives debug files by build id, without waiting long for the network.
pub trait DebugServer: Send + Sync {
    fn fetch(&self, id: &BuildId) -> Download;
    /// Never blocks.
    fn is_downloading(&self, id: &BuildId) -> bool;
}

/// The files that a table is made from.
struct Inputs {
    main: Binary,
    debug: Option<DebugFile>,
    supplement: Option<Binary>,
    package: Option<Binary>,
    awaits: Option<BuildId>,
}

pub(crate) struct Fingerprints {
    /// Of the main file, to find candidates by.
    pub headers: blake3::Hash,
    files: [Option<Fingerprint>; 4],
}

impl Fingerprints {
    pub fn bytes(&self) -> usize {
        self.files.iter().flatten().map(Fingerprint::bytes).sum()
    }
}

impl From<FileError> for Shortfall {
    fn from(error: FileError) -> Self {
        match error {
            FileError::Absent => Self::Gone,
            FileError::Passing => Self::Failing,
        }
    }
}

/// A table can do without a file that is not there, but not without one that failed to open.
pub(crate) fn optional<T>(found: Result<T, FileError>) -> Result<Option<T>, Shortfall> {
    match found {
        Ok(file) => Ok(Some(file)),
        Err(FileError::Absent) => Ok(None),
        Err(FileError::Passing) => Err(Shortfall::Failing),
    }
}

fn open_binary(file: File) -> Result<Binary, FileError> {
    Binary::open(Arc::new(file))
}

/// Whether files in its process's root may add to its tables. It can block.
pub fn needs_own_root(opener: &dyn Opener) -> Result<bool, Shortfall> {
    let Some(main) = optional(Binary::open(opener.open()?))? else { return Ok(false) };
    let may_be_split =
        main.section(".debug_addr").is_some() && main.section(".gopclntab").is_none();
    let roots = Roots { includes_host: false, ..opener.roots() };
    Ok(may_be_split
        || SupplementLink::of(&main).is_some()
        || optional(roots.debug_file(&main, opener.path()))?.is_some())
}

impl Inputs {
    fn find(
        main: Binary,
        need: Need,
        opener: &dyn Opener,
        server: Option<&dyn DebugServer>,
    ) -> Result<Self, Shortfall> {
        let mut inputs = Self { main, debug: None, supplement: None, package: None, awaits: None };
        let section = match need {
            Need::Symbols => ".symtab",
            Need::UnwindTables => ".debug_frame",
            Need::Lines => ".debug_info",
            _ => return Ok(inputs),
        };
        let (roots, path) = (opener.roots(), opener.path());
        if inputs.main.section(section).is_none() {
            inputs.debug = optional(roots.debug_file(&inputs.main, path))?;
            if let (None, Some(id)) = (&inputs.debug, inputs.main.build_id.clone())
                && let Some(file) = inputs.download(server, &id)?
            {
                let binary = optional(Binary::of_build(Arc::new(file), &id))?;
                inputs.debug = binary.map(|binary| DebugFile { binary, path: path.into() });
            }
        }
        if need != Need::Lines || inputs.with_dwarf().section(section).is_none() {
            return Ok(inputs);
        }
        if let Some(link) = SupplementLink::of(inputs.with_dwarf()) {
            let linked_from = inputs.debug.as_ref().map_or(path, |debug| &debug.path);
            inputs.supplement = optional(roots.supplement(&link, linked_from))?;
            if inputs.supplement.is_none()
                && let Some(file) = inputs.download(server, &link.id)?
            {
                inputs.supplement = optional(link.check(file))?;
            }
        }
        inputs.package = optional(roots.open_own(&path.with_added_extension("dwp"), open_binary))?;
        Ok(inputs)
    }

    fn download(
        &mut self,
        server: Option<&dyn DebugServer>,
        id: &BuildId,
    ) -> Result<Option<File>, Shortfall> {
        match server.map(|server| server.fetch(id)) {
            None => Ok(None),
            Some(Download::Done(file)) => Ok(Some(file)),
            Some(Download::Failed(error)) => optional(Err(error)),
            Some(Download::UnderWay) => {
                self.awaits = Some(id.clone());
                Ok(None)
            }
        }
    }

    fn debug(&self) -> Option<&Binary> {
        self.debug.as_ref().map(|debug| &debug.binary)
    }

    fn with_dwarf(&self) -> &Binary {
        self.debug().unwrap_or(&self.main)
    }

    fn files(&self) -> [Option<&Binary>; 4] {
        [Some(&self.main), self.debug(), self.supplement.as_ref(), self.package.as_ref()]
    }

    fn would_give(&self, content: &Content) -> bool {
        let Some(fingerprints) = &content.fingerprints else { return false };
        self.files().iter().zip(&fingerprints.files).all(|pair| match pair {
            (Some(file), Some(fingerprint)) => file.source.matches(fingerprint),
            (None, None) => true,
            _ => false,
        })
    }
}

fn erased<T: Any + Send + Sync>(read: Result<(T, usize), Missing>) -> (Table, usize) {
    match read {
        Ok((table, bytes)) => (Ok(Arc::new(table)), bytes),
        Err(missing) => (Err(missing), 0),
    }
}

impl Store {
    /// Blocks for as long as the file does.
    pub fn load(
        &self,
        file: &FileKey,
        need: Need,
        opener: &dyn Opener,
    ) -> Result<Loaded, Shortfall> {
        let began = (self.clock)();
        // The opener knows its roots only after this.
        let contents = opener.open()?;
        if let Need::SplitCalls(address) = need {
            return self.load_split_calls(file, address, opener);
        }
        if let Need::Page(number) = need {
            return self.load_page(file, number, &*contents);
        }
        let is_of_host = matches!(
            file,
            FileKey::File(Scope::Live | Scope::Past, _)
                | FileKey::InLayer(_)
                | FileKey::Vdso(Scope::Live)
        );
        let server = self.debug_server.as_deref().filter(|_| is_of_host);
        let mut awaits = None;
        let content = match optional(Binary::open(contents.clone()))? {
            None => Arc::new(Content {
                need,
                table: Err(Missing::Absent),
                bytes: 0,
                fingerprints: None,
            }),
            Some(main) => {
                let headers = main.source.hash();
                let inputs = Inputs::find(main, need, opener, server)?;
                awaits.clone_from(&inputs.awaits);
                match self.candidates(need, headers).into_iter().find(|it| inputs.would_give(it)) {
                    Some(shared) => shared,
                    None => Arc::new(self.read(need, &inputs, headers)?),
                }
            }
        };
        // What was read from a file rewritten since it was mapped would be another program's.
        if !contents.is_unchanged() {
            return Err(Shortfall::Gone);
        }
        let loaded = Loaded { table: content.table.clone(), awaits: awaits.clone() };
        self.insert(file, content, awaits, began);
        Ok(loaded)
    }

    fn read(
        &self,
        need: Need,
        inputs: &Inputs,
        headers: blake3::Hash,
    ) -> Result<Content, Shortfall> {
        let (main, room) = (&inputs.main, self.largest_table as u64);
        let mut is_shared = true;
        let (table, bytes) = match need {
            Need::Symbols => {
                let elf = Elf::read(main, inputs.debug(), room);
                let bytes = elf.bytes();
                erased(Ok((elf, bytes)))
            }
            Need::UnwindTables => erased(UnwindTables::read(main, inputs.debug(), room)),
            Need::CalledFunctions => erased(CalledFunctions::read(main)),
            Need::GoInlines => erased(
                crate::go::GoTable::read(main, room)
                    .and_then(|table| GoInlines::read(main, &table, room)),
            ),
            Need::Lines => {
                let lines = self.read_lines(inputs);
                // It goes on to read files that no fingerprint covers.
                is_shared = !lines.as_ref().is_ok_and(|lines| lines.has_split_units);
                erased(lines.map(|lines| (lines, 0)))
            }
            Need::Page(_) | Need::SplitCalls(_) => (Err(Missing::Absent), 0),
        };
        if inputs.files().iter().flatten().any(|file| file.source.has_failed()) {
            return Err(Shortfall::Failing);
        }
        let files = inputs.files().map(|file| Some(file?.source.fingerprint()));
        Ok(Content {
            need,
            table,
            bytes,
            fingerprints: is_shared.then_some(Fingerprints { headers, files }),
        })
    }

    fn read_lines(&self, inputs: &Inputs) -> Result<Lines, Missing> {
        let main = inputs.with_dwarf();
        let is_large =
            main.size_of(main.section(".debug_info").ok_or(Missing::Absent)?) > LARGE_DWARF_BYTES;
        let _turn = is_large.then(|| self.large_load.try_lock_for(LONGEST_TURN));
        let files = DebugFiles {
            main,
            supplement: inputs.supplement.as_ref(),
            package: inputs.package.as_ref(),
        };
        Lines::read(files, self.largest_table as u64)
    }

    fn load_page(
        &self,
        file: &FileKey,
        number: u64,
        contents: &dyn Contents,
    ) -> Result<Loaded, Shortfall> {
        let offset = number * PAGE_BYTES;
        let size = contents.size().map_err(FileError::from)?.saturating_sub(offset);
        let mut page = vec![0; size.min(PAGE_BYTES) as usize];
        contents.read_exact(&mut page, offset).map_err(FileError::from)?;
        if !contents.is_unchanged() {
            return Err(Shortfall::Gone);
        }
        let page = Arc::new(page);
        self.insert_page(file, number, page.clone());
        Ok(Loaded { table: Ok(page), awaits: None })
    }

    fn load_split_calls(
        &self,
        file: &FileKey,
        address: u64,
        opener: &dyn Opener,
    ) -> Result<Loaded, Shortfall> {
        let open_unit = |path: &Path| {
            // Where the compiler wrote it, or shipped beside the program.
            let beside = opener.path().with_file_name(path.file_name()?);
            let roots = opener.roots();
            first_found([path, &beside].into_iter().map(|place| roots.open_own(place, open_binary)))
                .ok()
        };
        let load = |need| self.load(file, need, opener);
        let lines = Tables::new(self, file, &load).get::<Lines>(Need::Lines);
        let calls = lines.map(|lines| (lines.calls_at(address, open_unit), 0));
        Ok(Loaded { table: erased(calls).0, awaits: None })
    }
}
