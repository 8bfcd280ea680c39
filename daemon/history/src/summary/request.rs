//! What is asked of the history, and what must be read for that.

use std::time::Duration;

use cgperf_profile::{Key, Query};

use crate::code::{Measure, Shape};
use crate::{Selector, Span, UnixMs, WINDOW};

/// Beside the labels of cgroups.
pub const KEYS: [Key; 14] = [
    Key::FUNCTION,
    Key::LINE,
    Key::INSTRUCTION,
    Key::DSO,
    Key::BUILD_ID,
    Key::STACK,
    Key::LEAF,
    Key::PID,
    Key::COMM,
    Key::EXE,
    Key::EXE_BUILD_ID,
    Key::CGROUP,
    Key::EVENT,
    Key::TIME,
];

/// The values of the key `time`.
#[derive(Clone, Copy, Debug)]
pub struct Steps {
    /// Some step starts here.
    pub origin: UnixMs,
    /// A millisecond or more.
    pub length: Duration,
    /// Sums of a longer time are shared among its steps, as a graph needs. Else they go to the first.
    pub is_spread: bool,
}

impl Steps {
    /// They start on multiples of their length.
    pub fn of(length: Duration) -> Self {
        Self { origin: UnixMs(0), length, is_spread: false }
    }

    pub(super) fn around(self, time: UnixMs) -> Span {
        let length = self.length.as_millis().clamp(1, 1 << 62) as u64;
        let inside = (time.0 % length + length - self.origin.0 % length) % length;
        Span {
            start: UnixMs(time.0.saturating_sub(inside)),
            end: UnixMs(time.0.saturating_add(length - inside)),
        }
    }

    /// Whether sums of aligned times of that length are fine enough.
    pub(super) fn suit(self, resolution: Duration) -> bool {
        let divides = |ms: u128| ms.is_multiple_of(resolution.as_millis());
        let is_close = self.length >= WINDOW && resolution <= WINDOW.max(self.length / 4);
        divides(self.length.as_millis()) && divides(self.origin.0.into())
            || self.is_spread && is_close
    }
}

#[derive(Clone)]
pub struct Request {
    /// Its own test of tasks is not asked.
    pub query: Query,
    /// Its ends are moved back to the start of their slots.
    pub span: Span,
    pub selector: Selector,
    pub process: Option<u32>,
    pub steps: Steps,
    /// Leaves get their offsets, lines and inlined calls, as the key `line` gives them.
    pub lines: bool,
    /// For a flame graph of about this many frames. They have only names, and the lightest stacks
    /// end in `[other]` at the innermost caller that is kept. Without it, a stack that has to go
    /// leaves its leaf, under the root `[other]`.
    pub drawn_frames: Option<usize>,
    /// Only the stacks that start with these names, from the root.
    pub call_site: Vec<String>,
    /// Each label of a cgroup that is met becomes a key, as does `comm`.
    pub is_by_all_labels: bool,
    /// What the sums and their table may take.
    pub budget: usize,
}

impl Request {
    pub fn new(query: Query, span: Span) -> Self {
        Self {
            query,
            span,
            selector: Selector::default(),
            process: None,
            steps: Steps::of(WINDOW),
            lines: false,
            drawn_frames: None,
            call_site: Vec::new(),
            is_by_all_labels: false,
            budget: 96 << 20,
        }
    }

    pub(super) fn has(&self, key: &Key) -> bool {
        self.query.keys.contains(key)
    }

    /// Where there are more frames than can be drawn, those with no more than this share are cut off.
    /// As each sample is in many frames, that still leaves about as many as are wanted.
    pub(super) fn narrowest_frame(&self) -> f32 {
        self.drawn_frames.map_or(0.0, |most| (3.0 / most as f32).min(1e-4))
    }

    pub(super) fn shape(&self) -> Shape {
        let has_any = |keys: &[Key]| keys.iter().any(|key| self.has(key));
        let has_whole_frames = self.has(&Key::STACK) && self.drawn_frames.is_none();
        Shape {
            has_name: has_any(&[Key::FUNCTION, Key::LINE, Key::INSTRUCTION, Key::STACK, Key::LEAF]),
            has_path: has_any(&[Key::DSO, Key::LEAF]),
            has_kind: has_any(&[Key::STACK, Key::LEAF]),
            has_build: has_whole_frames || self.has(&Key::BUILD_ID) || Needs::of(self).offsets,
            symbols_only: self.query.symbols_only.clone(),
        }
    }

    /// For samples of which only the function is known. Lines need their build, and these do not.
    pub(super) fn shape_of_leaves(&self) -> Shape {
        match Needs::of(self).depth {
            Depth::Lines => {
                Shape { has_path: true, has_build: self.has(&Key::BUILD_ID), ..self.shape() }
            }
            _ => self.shape(),
        }
    }
}

/// The part of a rollup that has the answer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    Tasks,
    Functions,
    Lines,
    Stacks,
}

/// What a sample counts once under, in the column `total`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Totals {
    Name,
    NameAndFile,
    File,
}

/// What is done with a measure's counts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    AddToOwn,
    SubtractFromOwn,
    AddToTotal,
    SubtractFromTotal,
}

#[derive(Clone, Copy)]
pub struct Needs {
    pub depth: Depth,
    pub totals: Option<Totals>,
    /// Those of leaves.
    pub offsets: bool,
    /// From debug information.
    pub lines: bool,
    pub times: bool,
    /// Pids or threads' names.
    pub threads: bool,
    /// Dropped stacks count under their callers, and not under their leaves.
    pub cut_stacks: bool,
}

impl Needs {
    pub fn of(request: &Request) -> Self {
        let has = |key: Key| request.has(&key);
        let lines = has(Key::LINE)
            || has(Key::LEAF)
            || request.lines && (has(Key::FUNCTION) || has(Key::STACK));
        let offsets = lines || has(Key::INSTRUCTION);
        let depth = match request.query.has_code() {
            _ if has(Key::STACK) || !request.call_site.is_empty() => Depth::Stacks,
            true if offsets => Depth::Lines,
            true => Depth::Functions,
            false => Depth::Tasks,
        };
        // Callers have no lines, and files without a build id would count twice in one row.
        let totals = match (has(Key::FUNCTION), has(Key::DSO)) {
            _ if !request.query.callers || depth != Depth::Functions => None,
            (true, false) if !has(Key::BUILD_ID) => Some(Totals::Name),
            (true, _) => Some(Totals::NameAndFile),
            (false, true) => Some(Totals::File),
            (false, false) => None,
        };
        let selects_threads = request.process.is_some()
            || request.selector.labels().any(|it| it == Key::COMM.as_ref());
        Self {
            depth,
            totals,
            offsets,
            lines,
            times: has(Key::TIME),
            threads: has(Key::PID) || has(Key::COMM) || selects_threads || request.is_by_all_labels,
            cut_stacks: request.drawn_frames.is_some() || !request.call_site.is_empty(),
        }
    }

    pub fn effect_of(self, measure: Measure) -> Option<Effect> {
        match (measure, self.totals) {
            (Measure::Own | Measure::Inlined, _) => Some(Effect::AddToOwn),
            (Measure::Total, Some(Totals::Name | Totals::NameAndFile))
            | (Measure::FileTotal, Some(Totals::File)) => Some(Effect::AddToTotal),
            (Measure::Namesake, Some(Totals::Name)) => Some(Effect::SubtractFromTotal),
            _ => None,
        }
    }
}
