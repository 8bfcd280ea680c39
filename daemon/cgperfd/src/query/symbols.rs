//! Gives the history's frames the lines and names that can be had by now.

use std::cell::{OnceCell, RefCell};

use cgperf_history::{Symbolizer, Unresolved};
use cgperf_kernel::cgroup::{CgroupPath, Hierarchy};
use cgperf_profile::{Frame, FrameKind, Labels};
use cgperf_record::{BuildId, FileOffset, Pid};
use cgperf_symbols::PastCode;
use hashbrown::HashMap;
use indexmap::IndexSet;

use super::Context;
use crate::loader::PastLookup;

/// How many of a service's cgroups are looked into, and how many processes of each.
const MAX_CGROUPS: usize = 8;
const MAX_PROCESSES: usize = 4;
const MAX_NOTES: usize = 4;

/// The cgroups that there are now, by service.
struct Present {
    hierarchy: Hierarchy,
    cgroups: HashMap<Labels, Vec<CgroupPath>>,
}

pub struct PastSymbols<'a> {
    context: &'a Context<'a>,
    lookup: RefCell<PastLookup>,
    present: OnceCell<Option<Present>>,
    processes: RefCell<HashMap<Labels, Vec<Pid>>>,
    /// Each with how many places it is about.
    notes: RefCell<Vec<(usize, String)>>,
}

impl<'a> PastSymbols<'a> {
    pub fn new(context: &'a Context<'a>) -> Self {
        Self {
            context,
            lookup: RefCell::new(PastLookup::new(&context.sessions.env.loader)),
            present: OnceCell::new(),
            processes: RefCell::default(),
            notes: RefCell::default(),
        }
    }

    /// Of the files that matter most.
    pub fn into_notes(self) -> impl Iterator<Item = String> {
        let mut notes = self.notes.into_inner();
        notes.sort_by_key(|(places, _)| std::cmp::Reverse(*places));
        notes.into_iter().map(|(_, note)| note).collect::<IndexSet<_>>().into_iter().take(MAX_NOTES)
    }

    fn look_around(&self) -> Option<Present> {
        let (hierarchy, mut cgroups) = (Hierarchy::find().ok()?, HashMap::<_, Vec<_>>::new());
        for path in hierarchy.subtree(&CgroupPath::root()) {
            let labels = self.context.sessions.env.catalog.labels_of(&path.to_string());
            cgroups.entry(cgperf_history::owner_of(&labels)).or_default().push(path);
        }
        Some(Present { hierarchy, cgroups })
    }

    pub fn processes_of(&self, owner: &Labels) -> Vec<Pid> {
        let Some(Present { hierarchy, cgroups }) = self.present.get_or_init(|| self.look_around())
        else {
            return Vec::new();
        };
        let lists =
            cgroups.get(owner).into_iter().flatten().map(|path| hierarchy.processes_in(path));
        let lists = lists.filter(|pids| !pids.is_empty()).take(MAX_CGROUPS);
        lists.flat_map(|pids| pids.into_iter().take(MAX_PROCESSES)).collect()
    }
}

impl Symbolizer for PastSymbols<'_> {
    fn resolve(&self, wanted: &Unresolved<'_>) -> Vec<Vec<Frame>> {
        let (path, id) = (&*wanted.file.path, wanted.file.build_id.as_deref().unwrap_or_default());
        let Some(bytes) = hex::decode(id).ok().filter(|_| self.context.turn.proceeds()) else {
            return Vec::new();
        };
        let code = PastCode {
            path: path.to_owned(),
            build_id: BuildId::new(&bytes),
            layout: wanted.file.layout,
            offsets: wanted.offsets.iter().copied().map(FileOffset).collect(),
            lines: wanted.lines,
        };
        let mut known = self.processes.borrow_mut();
        let processes =
            known.entry(wanted.owner.clone()).or_insert_with(|| self.processes_of(wanted.owner));
        let answer = self.lookup.borrow_mut().name(code, processes);

        let has_lines =
            answer.value.iter().flatten().flat_map(|it| &it.calls).any(|it| it.source.is_some());
        let note = match answer.late_hint() {
            Some(hint) => Some(format!("{} Then ask again.", hint.sentence(path))),
            None if wanted.lines && !has_lines && path.starts_with('/') => Some(format!(
                "{path} has no source lines: there is no debug information here for its build {id}. \
                 Install its debug package or set debuginfod_urls, and ask again."
            )),
            None => None,
        };
        self.notes.borrow_mut().extend(note.map(|note| (wanted.offsets.len(), note)));
        let frames = |name| cgperf_pipeline::frames_of(name, FrameKind::Native);
        answer.value.into_iter().map(|name| name.map(frames).unwrap_or_default()).collect()
    }
}
