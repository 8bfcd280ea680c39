//! Names code of which only a path, a build id and offsets were kept, from whatever file has that
//! build's symbols by now.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cgperf_record::{BuildId, FileOffset, LinkLayout};

use crate::binary::Binary;
use crate::confined::open_in;
use crate::debug_file::{by_build_id, linked_places};
use crate::load::optional;
use crate::{
    Answer, CodeName, Contents, Download, FileError, FileIdentity, FileKey, Opener, Roots, Scope,
    Shortfall, Store, Tables,
};

pub type SearchRoot = Arc<dyn AsFd + Send + Sync>;

pub struct PastCode {
    /// As its process knew it.
    pub path: String,
    pub build_id: BuildId,
    /// Known if the file could be read when it ran.
    pub layout: Option<LinkLayout>,
    pub offsets: Vec<FileOffset>,
    pub lines: bool,
}

/// A program or a debug file. It is read by itself, so that no file from one root can change what
/// a file from another is taken to say.
struct Found {
    file: Arc<File>,
    binary: Binary,
    path: PathBuf,
    root: Option<SearchRoot>,
}

impl Opener for Found {
    fn open(&self) -> Result<Arc<dyn Contents>, FileError> {
        Ok(self.file.clone())
    }

    fn path(&self) -> &Path {
        &self.path
    }

    fn roots(&self) -> Roots {
        Roots { own: self.root.iter().cloned().collect(), includes_host: true }
    }
}

impl Found {
    fn of_build(file: File, id: &BuildId, path: &Path) -> Result<Self, FileError> {
        let file = Arc::new(file);
        let binary = Binary::of_build(file.clone(), id)?;
        Ok(Self { file, binary, path: path.to_owned(), root: None })
    }

    fn in_root(root: &SearchRoot, path: &Path, id: &BuildId) -> Result<Option<Self>, Shortfall> {
        let found = open_in(root.as_fd(), path).and_then(|file| Self::of_build(file, id, path));
        Ok(optional(found)?.map(|found| Self { root: Some(root.clone()), ..found }))
    }

    fn has(&self, section: &str) -> bool {
        self.binary.section(section).is_some()
    }

    /// What turns its offsets into the linker's addresses.
    fn bias(&self) -> Option<u64> {
        let code = self.binary.segments.iter().find(|segment| segment.executable)?;
        Some(code.address.wrapping_sub(code.file.start))
    }
}

/// What a search has come up with.
#[derive(Default)]
struct Files {
    program: Option<Found>,
    debug_file: Option<Found>,
}

impl Files {
    fn with(&self, section: &str) -> Option<&Found> {
        self.program.iter().chain(&self.debug_file).find(|found| found.has(section))
    }

    fn search(
        &mut self,
        root: &SearchRoot,
        code: &PastCode,
        section: &str,
    ) -> Result<(), Shortfall> {
        let (path, id) = (Path::new(&code.path), &code.build_id);
        let program = Found::in_root(root, path, id)?;
        let link = program.as_ref().and_then(|it| it.binary.read_small(".gnu_debuglink"));
        if program.as_ref().is_some_and(|it| self.program.is_none() || it.has(section)) {
            self.program = program;
        }
        let linked = link.and_then(|link| linked_places(&link, path)).into_iter().flatten();
        for place in by_build_id(id).into_iter().chain(linked) {
            if self.with(section).is_none() {
                self.debug_file = Found::in_root(root, &place, id)?.or(self.debug_file.take());
            }
        }
        Ok(())
    }
}

impl Store {
    /// Looks in each root in turn, and then asks the debug server. It blocks for as long as the files
    /// do. The list is empty if nothing can be had that says more than was known.
    pub fn name_past(
        &self,
        code: &PastCode,
        roots: &[SearchRoot],
    ) -> Answer<Vec<Option<CodeName>>> {
        let (section, mut files) =
            (if code.lines { ".debug_info" } else { ".symtab" }, Files::default());
        let mut shortfall = None;
        for root in roots {
            if files.with(section).is_none() {
                shortfall = shortfall.max(files.search(root, code, section).err());
            }
        }
        if let Some(server) = self.debug_server.as_ref().filter(|_| files.with(section).is_none()) {
            match server.fetch(&code.build_id) {
                Download::Done(file) => {
                    files.debug_file =
                        Found::of_build(file, &code.build_id, Path::new(&code.path)).ok();
                }
                Download::UnderWay => shortfall = Some(Shortfall::Downloading),
                Download::Failed(_) => {}
            }
        }

        // A stripped program that was read when it ran has nothing new, unless Go's tables give it lines.
        let stripped = files
            .program
            .as_ref()
            .filter(|it| code.layout.is_none() || code.lines && it.has(".gopclntab"));
        let bias = code.layout.map(|it| it.bias).or_else(|| files.program.as_ref()?.bias());
        let best = files.with(section).or(stripped).or(files.with(".symtab"));
        let Some((found, bias)) = best.zip(bias) else {
            return Answer { value: Vec::new(), shortfall };
        };
        let Ok(stat) = found.file.metadata() else {
            return Answer::short(Vec::new(), Shortfall::Failing);
        };

        let key = FileKey::File(Scope::Past, FileIdentity::of(&stat));
        let load = |need| self.load(&key, need, found);
        let tables = Tables::new(self, &key, &load);
        let name = |&offset: &FileOffset| {
            let name = tables.name_at(
                &code.path,
                offset,
                Some(offset.0.wrapping_add(bias)),
                code.lines,
            )?;
            Some(CodeName { layout: code.layout.or(name.layout), ..name })
        };
        let value = code.offsets.iter().map(name).collect();
        Answer { value, shortfall: shortfall.max(tables.shortfall()) }
    }
}
