//! The tables of all files, within a budget. Files with equal contents share one copy.
//!
//! A table's first load is never refused. Loading one again, in the place of another that is in use,
//! is paced: with more in use than fits, some names come late, and the cost stays flat.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cgperf_record::BuildId;
use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::lines::Lines;
use crate::load::Fingerprints;
use crate::pages::Pages;
use crate::{DebugServer, FileIdentity, LayerFile, Missing, Shortfall};

/// A table counts as in use for this long after a lookup.
const IN_USE_TIME: Duration = Duration::from_secs(60);
/// Paced loads take a hundredth of the time.
const PAUSE_FOR_EACH_LOAD: u32 = 100;
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LINK_BYTES: usize = 256;

/// Whose files these are: the running host's, one recording's, or those found for the history.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    Live,
    Recording(u64),
    Past,
}

/// Equal for mappings whose offsets have the same names.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum FileKey {
    File(Scope, FileIdentity),
    /// Of the running host. Its tables owe nothing to the other files of any container.
    InLayer(LayerFile),
    Build(Scope, BuildId),
    Vdso(Scope),
}

impl FileKey {
    fn scope(&self) -> Scope {
        match self {
            Self::File(scope, _) | Self::Build(scope, _) | Self::Vdso(scope) => *scope,
            Self::InLayer(_) => Scope::Live,
        }
    }
}

/// A part of a file that a lookup needs in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Need {
    Symbols,
    UnwindTables,
    CalledFunctions,
    Lines,
    GoInlines,
    /// Machine code, by the page's number.
    Page(u64),
    /// The calls at an address, from DWARF that is split over several files.
    SplitCalls(u64),
}

impl Need {
    /// Without it, functions and stacks are still right.
    fn is_refinement(self) -> bool {
        matches!(self, Self::Lines | Self::GoInlines)
    }
}

pub(crate) type Table = Result<Arc<dyn Any + Send + Sync>, Missing>;

#[derive(Clone)]
pub struct Loaded {
    pub(crate) table: Table,
    /// A debug file that is being downloaded, and may give a better table.
    pub awaits: Option<BuildId>,
}

/// One table, however many files have it.
pub(crate) struct Content {
    pub need: Need,
    pub table: Table,
    pub bytes: usize,
    /// `None` if no other file may share it.
    pub fingerprints: Option<Fingerprints>,
}

impl Content {
    fn current_bytes(&self) -> usize {
        let lines = self.table.as_ref().ok().and_then(|table| table.downcast_ref::<Lines>());
        lines.map_or(self.bytes, Lines::bytes)
            + self.fingerprints.as_ref().map_or(0, Fingerprints::bytes)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct ContentId(usize);

struct Stored {
    content: Arc<Content>,
    used: Instant,
}

/// From a file to its table. It outlives an eviction, and so tells a second load from a first.
struct Link {
    content: std::sync::Weak<Content>,
    bytes: usize,
    awaits: Option<BuildId>,
    used: Instant,
}

struct State {
    budget: usize,
    links: HashMap<(FileKey, Need), Link>,
    contents: HashMap<ContentId, Stored>,
    pages: Pages,
    next_paced_load: Instant,
}

pub(crate) enum Cached {
    Hit(Loaded),
    /// Its debug file has come since, or will not. This is the table without it.
    Outdated(Loaded),
    Miss,
    Refused(Shortfall),
}

pub struct Store {
    /// The most that one table may take.
    pub(crate) largest_table: usize,
    pub(crate) debug_server: Option<Arc<dyn DebugServer>>,
    /// Large loads take turns, since each needs its memory before anything is evicted for it.
    pub(crate) large_load: Mutex<()>,
    pub(crate) clock: Box<dyn Fn() -> Instant + Send + Sync>,
    state: Mutex<State>,
}

fn id_of(content: *const Content) -> ContentId {
    ContentId(content.addr())
}

impl State {
    fn bytes(&self) -> usize {
        let tables: usize = self.contents.values().map(|it| it.content.current_bytes()).sum();
        tables + self.links.len() * LINK_BYTES + self.pages.bytes()
    }

    /// Whether it would fit beside all that is in use and matters as much.
    fn fits(&self, need: Need, bytes: usize, now: Instant) -> bool {
        let rivals = self.contents.values().filter(|it| {
            now.duration_since(it.used) < IN_USE_TIME
                && (need.is_refinement() || !it.content.need.is_refinement())
        });
        let taken: usize = rivals.map(|it| it.content.current_bytes()).sum();
        taken + bytes + self.links.len() * LINK_BYTES + self.pages.bytes() <= self.budget
    }

    /// Evicts what is not in use, then lines, then the rest; of each, the longest unused first.
    fn keep_to_budget(&mut self, spared: Option<ContentId>, now: Instant) {
        let mut bytes = self.bytes();
        if bytes <= self.budget {
            return;
        }
        let mut order: Vec<_> =
            self.contents.keys().copied().filter(|&id| Some(id) != spared).collect();
        order.sort_by_key(|id| {
            let Stored { content, used } = &self.contents[id];
            let is_in_use = now.duration_since(*used) < IN_USE_TIME;
            (content.table.is_err(), is_in_use, !content.need.is_refinement(), *used)
        });
        for id in order {
            if bytes <= self.budget {
                return;
            }
            let evicted = self.contents.remove(&id);
            bytes = bytes.saturating_sub(evicted.map_or(0, |it| it.content.current_bytes()));
        }
    }

    fn forget_unlinked(&mut self) {
        let linked: hashbrown::HashSet<_> =
            self.links.values().map(|link| id_of(link.content.as_ptr())).collect();
        self.contents.retain(|id, _| linked.contains(id));
    }
}

impl Store {
    /// A table that has not been used for so long is forgotten.
    pub const UNUSED_TIME: Duration = Duration::from_secs(300);
    /// Each of a file's tables counts.
    pub const MAX_FILES: usize = 1 << 15;

    pub fn new(budget: usize, debug_server: Option<Arc<dyn DebugServer>>) -> Self {
        Self::with_clock(budget, debug_server, Box::new(Instant::now))
    }

    pub fn with_clock(
        budget: usize,
        debug_server: Option<Arc<dyn DebugServer>>,
        clock: Box<dyn Fn() -> Instant + Send + Sync>,
    ) -> Self {
        let state = State {
            budget,
            links: HashMap::new(),
            contents: HashMap::new(),
            pages: Pages::default(),
            next_paced_load: clock(),
        };
        Self {
            largest_table: budget / 3 * 2,
            debug_server,
            large_load: Mutex::new(()),
            clock,
            state: Mutex::new(state),
        }
    }

    pub fn bytes(&self) -> usize {
        self.state.lock().bytes()
    }

    /// Forgets what has long been unused, and keeps to `budget` from now on.
    pub fn tidy(&self, budget: usize) {
        let now = (self.clock)();
        let mut state = self.state.lock();
        state.budget = budget;
        state.pages.forget_unused(now);
        if state
            .links
            .extract_if(|_, link| now.duration_since(link.used) >= Self::UNUSED_TIME)
            .count()
            > 0
        {
            state.forget_unlinked();
        }
        state.keep_to_budget(None, now);
    }

    pub fn forget(&self, scope: Scope) {
        let mut state = self.state.lock();
        state.links.retain(|(file, _), _| file.scope() != scope);
        state.forget_unlinked();
        state.pages = Pages::default();
    }

    pub(crate) fn get(&self, file: &FileKey, need: Need) -> Cached {
        let now = (self.clock)();
        let state = &mut *self.state.lock();
        if let Need::Page(number) = need {
            return match state.pages.get(file, number, now) {
                Some(page) => Cached::Hit(Loaded { table: Ok(page), awaits: None }),
                None => Cached::Miss,
            };
        }
        let Some(link) = state.links.get_mut(&(file.clone(), need)) else { return Cached::Miss };
        link.used = now;
        if let Some(stored) = state.contents.get_mut(&id_of(link.content.as_ptr())) {
            stored.used = now;
            let table = stored.content.table.clone();
            return match (&link.awaits, &self.debug_server) {
                (Some(id), Some(server)) if !server.is_downloading(id) => {
                    Cached::Outdated(Loaded { table, awaits: None })
                }
                _ => Cached::Hit(Loaded { table, awaits: link.awaits.clone() }),
            };
        }
        // A recording cannot fill in a name later, and can wait.
        let bytes = link.bytes;
        if file.scope() != Scope::Live || state.fits(need, bytes, now) {
            return Cached::Miss;
        }
        if now < state.next_paced_load {
            return Cached::Refused(Shortfall::NoRoom);
        }
        state.next_paced_load = now + SHORTEST_PAUSE;
        Cached::Miss
    }

    /// Tables that a file with these headers may share.
    pub(crate) fn candidates(&self, need: Need, headers: blake3::Hash) -> Vec<Arc<Content>> {
        let state = self.state.lock();
        let contents = state.contents.values().map(|stored| &stored.content);
        contents
            .filter(|it| {
                it.need == need && it.fingerprints.as_ref().is_some_and(|it| it.headers == headers)
            })
            .cloned()
            .collect()
    }

    pub(crate) fn insert_page(&self, file: &FileKey, number: u64, bytes: Arc<Vec<u8>>) {
        self.state.lock().pages.insert(file, number, bytes, (self.clock)());
    }

    /// `began` is when its load did.
    pub(crate) fn insert(
        &self,
        file: &FileKey,
        content: Arc<Content>,
        awaits: Option<BuildId>,
        began: Instant,
    ) {
        let now = (self.clock)();
        let mut state = self.state.lock();
        let id = id_of(Arc::as_ptr(&content));
        let (need, bytes) = (content.need, content.current_bytes());
        let is_displacing = !state.contents.contains_key(&id) && !state.fits(need, bytes, now);
        if state.links.len() >= Self::MAX_FILES {
            state.links.retain(|_, link| now.duration_since(link.used) < IN_USE_TIME / 10);
            state.forget_unlinked();
        }
        let link = Link { content: Arc::downgrade(&content), bytes, awaits, used: now };
        let earlier = state.links.insert((file.clone(), need), link);
        state.contents.insert(id, Stored { content, used: now });
        if earlier.is_some() {
            state.forget_unlinked();
        }
        if is_displacing {
            let pause = now.duration_since(began) * PAUSE_FOR_EACH_LOAD;
            state.next_paced_load = now + pause.clamp(SHORTEST_PAUSE, Self::UNUSED_TIME);
        }
        state.keep_to_budget(Some(id), now);
    }
}
