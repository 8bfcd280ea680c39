//! One file's tables, for the length of one lookup.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::sync::Arc;

use cgperf_record::{BuildId, Hint};

use crate::cfi::UnwindTables;
use crate::elf::Elf;
use crate::pages::PAGE_BYTES;
use crate::store::{Cached, Table};
use crate::text::CalledFunctions;
use crate::{FileKey, Loaded, Missing, Need, Segment, Store};

/// Why an answer is poorer than its file could make it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shortfall {
    /// The file can no longer be reached. This alone is for good.
    Gone,
    Downloading,
    NoRoom,
    Failing,
    Stalled,
}

impl Shortfall {
    /// The mark of a frame that is to be named again later, if this one is.
    pub fn hint(self) -> Option<Hint> {
        match self {
            Self::Gone => None,
            Self::Downloading => Some(Hint::Downloading),
            Self::NoRoom => Some(Hint::SymbolsEvicted),
            Self::Failing => Some(Hint::FileFailing),
            Self::Stalled => Some(Hint::FileStalled),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer<T> {
    pub value: T,
    pub shortfall: Option<Shortfall>,
}

impl<T> Answer<T> {
    pub fn whole(value: T) -> Self {
        Self { value, shortfall: None }
    }

    pub fn short(value: T, shortfall: Shortfall) -> Self {
        Self { value, shortfall: Some(shortfall) }
    }

    /// `None` unless asking again later may give more.
    pub fn late_hint(&self) -> Option<Hint> {
        self.shortfall?.hint()
    }
}

/// Has [`Store::load`] called, wherever and for however long it sees fit.
type Load<'a> = &'a dyn Fn(Need) -> Result<Loaded, Shortfall>;

pub struct Tables<'a> {
    store: &'a Store,
    file: &'a FileKey,
    load: Load<'a>,
    /// So that one of its tables cannot evict another in the middle of a lookup.
    at_hand: RefCell<Vec<(Need, Table)>>,
    shortfall: Cell<Option<Shortfall>>,
}

impl<'a> Tables<'a> {
    pub fn new(store: &'a Store, file: &'a FileKey, load: Load<'a>) -> Self {
        Self { store, file, load, at_hand: RefCell::default(), shortfall: Cell::new(None) }
    }

    /// The worst that any table asked for so far has met.
    pub fn shortfall(&self) -> Option<Shortfall> {
        self.shortfall.get()
    }

    fn note(&self, shortfall: Shortfall) {
        self.shortfall.set(self.shortfall.get().max(Some(shortfall)));
    }

    fn fetch(&self, need: Need) -> Result<Loaded, Shortfall> {
        let is_stalled = self.shortfall() == Some(Shortfall::Stalled);
        match self.store.get(self.file, need) {
            Cached::Hit(loaded) => Ok(loaded),
            Cached::Outdated(earlier) => (self.load)(need).or_else(|shortfall| match shortfall {
                Shortfall::Gone => Ok(earlier),
                _ => {
                    self.note(shortfall);
                    Ok(earlier)
                }
            }),
            Cached::Miss if is_stalled => Err(Shortfall::Stalled),
            Cached::Miss => (self.load)(need),
            Cached::Refused(shortfall) => Err(shortfall),
        }
    }

    /// A table that cannot be had counts as absent, and [`Self::shortfall`] says why.
    pub(crate) fn get<T: Any + Send + Sync>(&self, need: Need) -> Result<Arc<T>, Missing> {
        let at_hand = self.at_hand.borrow().iter().find(|it| it.0 == need).map(|it| it.1.clone());
        let table = at_hand.unwrap_or_else(|| {
            let loaded = self.fetch(need);
            match &loaded {
                Ok(Loaded { awaits: None, .. }) => {}
                Ok(_) => self.note(Shortfall::Downloading),
                Err(shortfall) => self.note(*shortfall),
            }
            let table = loaded.map_or(Err(Missing::Absent), |loaded| loaded.table);
            self.at_hand.borrow_mut().push((need, table.clone()));
            table
        });
        table?.downcast().map_err(|_| Missing::Absent)
    }

    pub(crate) fn elf(&self) -> Option<Arc<Elf>> {
        self.get(Need::Symbols).ok()
    }

    pub(crate) fn unwind_tables(&self) -> Option<Arc<UnwindTables>> {
        self.get(Need::UnwindTables).ok()
    }

    pub(crate) fn called_functions(&self) -> Option<Arc<CalledFunctions>> {
        self.get(Need::CalledFunctions).ok()
    }

    pub fn is_elf(&self) -> bool {
        self.elf().is_some()
    }

    pub fn build_id(&self) -> Option<BuildId> {
        self.elf()?.build_id.clone()
    }

    pub fn segments(&self) -> Vec<Segment> {
        self.elf().map(|elf| elf.segments.clone()).unwrap_or_default()
    }

    /// A short range of the file.
    pub fn read(&self, range: Range<u64>) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        let mut offset = range.start;
        while offset < range.end {
            let page = self.get::<Vec<u8>>(Need::Page(offset / PAGE_BYTES)).ok()?;
            let inside = offset % PAGE_BYTES;
            let size = (PAGE_BYTES - inside).min(range.end - offset);
            bytes.extend_from_slice(page.get(inside as usize..(inside + size) as usize)?);
            offset += size;
        }
        Some(bytes)
    }
}
