//! Frames for a table: as they were stored, or better where debug information can be had by now.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cgperf_profile::{Detail, Dso, Frame, Labels, Remarks, SymbolsOnly, Text};
use hashbrown::{HashMap, HashSet};

use super::groups::{Group, Groups, Known};
use crate::code::Code;
use crate::ids::{FileId, FrameId, Id, OwnerId, SourceId};

/// Some code in one build, as one service ran it.
pub struct Unresolved<'a> {
    /// The service's name, or its cgroup where it has none.
    pub owner: &'a Labels,
    pub file: Dso,
    pub offsets: Vec<u64>,
    /// Otherwise only the names of functions are wanted.
    pub lines: bool,
}

pub trait Symbolizer {
    /// The frames at each offset, innermost first. Any list may be empty.
    fn resolve(&self, code: &Unresolved<'_>) -> Vec<Vec<Frame>>;
}

/// Keeps the names that were stored.
impl Symbolizer for () {
    fn resolve(&self, _: &Unresolved<'_>) -> Vec<Vec<Frame>> {
        Vec::new()
    }
}

#[derive(Default)]
struct Wanted {
    offsets: BTreeSet<u64>,
    lines: bool,
}

pub struct Namer<'a> {
    code: &'a Code,
    has_lines: bool,
    symbols_only: &'a SymbolsOnly,
    resolved: HashMap<(OwnerId, FileId, u64), Vec<Frame>>,
    /// How finely those files turned out to be named.
    details: HashMap<FileId, Detail>,
    dsos: HashMap<FileId, Dso>,
    shared: HashMap<(OwnerId, FrameId), Arc<Frame>>,
}

impl<'a> Namer<'a> {
    pub fn new(groups: &'a Groups<'_>, symbolizer: &dyn Symbolizer) -> Self {
        let mut namer = Self {
            code: groups.code.code(),
            has_lines: groups.needs.lines,
            symbols_only: &groups.request.query.symbols_only,
            resolved: HashMap::new(),
            details: HashMap::new(),
            dsos: HashMap::new(),
            shared: HashMap::new(),
        };
        for ((file, owner), Wanted { offsets, lines }) in namer.wanted(groups) {
            let code = Unresolved {
                owner: &groups.owners[owner.index()],
                file: namer.code.to_dso(file),
                offsets: offsets.into_iter().collect(),
                lines,
            };
            for (&offset, frames) in code.offsets.iter().zip(symbolizer.resolve(&code)) {
                let Some(outermost) = frames.last() else { continue };
                namer.details.insert(file, outermost.dso.detail);
                namer.resolved.insert((owner, file, offset), frames);
            }
        }
        namer
    }

    fn leaf_of(&self, group: &Group) -> FrameId {
        self.code.frames_of(group.stack).next().unwrap_or(group.frame)
    }

    /// A session that read debug information itself has stored all that there is.
    fn wants_lines(&self, group: &Group) -> bool {
        let function = self.code.function(self.leaf_of(group));
        let file = self.code.file(function.file);
        self.has_lines
            && group.offset != 0
            && self.code.is_resolvable(function)
            && file.detail != Detail::Inlined
            && !self.symbols_only.covers_path(self.code.text(file.path))
    }

    fn wanted(&self, groups: &Groups<'_>) -> BTreeMap<(FileId, OwnerId), Wanted> {
        let (code, mut wanted, mut seen) =
            (self.code, BTreeMap::<_, Wanted>::new(), HashSet::new());
        for (group, _) in groups.sums.iter().filter(|(it, _)| it.owner != OwnerId::default()) {
            let mut want_name = |frame| {
                let function = code.function(frame);
                if function.offset != 0 && code.is_resolvable(function) {
                    wanted
                        .entry((function.file, group.owner))
                        .or_default()
                        .offsets
                        .insert(function.offset);
                }
            };
            want_name(group.frame);
            let mut stack = group.stack;
            while stack != Id::at(0) && seen.insert((group.owner, stack)) {
                want_name(code.call(stack).frame);
                stack = code.call(stack).caller;
            }
            if self.wants_lines(&group) {
                let file = code.function(self.leaf_of(&group)).file;
                let of_file = wanted.entry((file, group.owner)).or_default();
                of_file.offsets.insert(group.offset);
                of_file.lines = true;
            }
        }
        wanted
    }

    /// The whole function.
    pub fn function(&mut self, owner: OwnerId, id: FrameId) -> Frame {
        let function = self.code.function(id);
        let resolved = (function.offset != 0)
            .then(|| self.resolved.get(&(owner, function.file, function.offset)));
        if let Some(outermost) = resolved.flatten().and_then(|frames| frames.last()) {
            return outermost.whole_function();
        }
        let dso = self.dsos.entry(function.file).or_insert_with(|| self.code.to_dso(function.file));
        self.code.to_frame(function, dso.clone())
    }

    pub fn shared_function(&mut self, owner: OwnerId, id: FrameId) -> Arc<Frame> {
        // Most frames are the same for every service.
        let owner = if self.code.function(id).offset == 0 { OwnerId::default() } else { owner };
        if let Some(known) = self.shared.get(&(owner, id)) {
            return known.clone();
        }
        let frame = Arc::new(self.function(owner, id));
        self.shared.insert((owner, id), frame.clone());
        frame
    }

    /// The frames at the group's offset, innermost first. `None` where it has no offset or line.
    pub fn place(&mut self, group: &Group) -> Option<Vec<Frame>> {
        if group.known != Known::All || group.offset == 0 && group.source == SourceId::default() {
            return None;
        }
        let leaf = self.leaf_of(group);
        let key = (group.owner, self.code.function(leaf).file, group.offset);
        let resolved = self.resolved.get(&key).filter(|_| self.wants_lines(group));
        if let Some(frames) = resolved.filter(|frames| frames.iter().any(|it| it.source.is_some()))
        {
            return Some(frames.clone());
        }
        let Frame { dso, name, kind, inlined, hint, source, .. } = self.function(group.owner, leaf);
        let frame = Frame::new(dso, group.offset, Some(name), kind).with_hint(hint);
        Some(vec![frame.with_source(self.code.to_source(group.source).or(source), inlined)])
    }

    pub fn add_details(&self, remarks: &mut Remarks) {
        for (id, file) in (0..).map(FileId::at).zip(&self.code.files) {
            let dso = self.code.to_dso(id);
            // Those without a build id may stand for several, some of which have been resolved.
            let is_superseded = dso.build_id.is_none()
                && self.details.keys().any(|&other| self.code.file(other).path == file.path);
            if dso.path.starts_with('/') && !is_superseded {
                let detail = self.details.get(&id).copied().unwrap_or(file.detail);
                remarks.details.insert((Text::from(dso.file_name()), detail));
            }
        }
    }
}
