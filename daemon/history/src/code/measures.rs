//! Sums by function, from sums by stack. With them a report needs no stack, and so stays exact when
//! stacks have been dropped.

use hashbrown::HashSet;

use super::Code;
use crate::ids::{FrameId, Memo, StackId, TextId};
use crate::sums;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Measure {
    /// The samples whose leaf it is.
    Own,
    /// Those whose leaf was inlined into it.
    Inlined,
    /// Those that have it anywhere on their stack. Recursion counts once.
    Total,
    /// The part of that in which a caller of the same name, in another file, has counted too.
    Namesake,
    /// Those in which it is the outermost frame of its file.
    FileTotal,
}

impl Measure {
    pub const ALL: [Self; 5] =
        [Self::Own, Self::Inlined, Self::Total, Self::Namesake, Self::FileTotal];
}

#[derive(Default)]
pub struct Measurer {
    frames: Vec<FrameId>,
    places: Memo<FrameId, u32>,
    /// For each of those frames, the counts of each measure.
    sums: Vec<u64>,
    width: usize,
    // The rest is of the present stack.
    chain: Vec<FrameId>,
    /// The path of the outermost frame with each name.
    names: Memo<TextId, TextId>,
    namesakes: HashSet<(TextId, TextId)>,
    paths: Memo<TextId, ()>,
}

impl Measurer {
    /// Until it is drained, the dictionary and the width must stay the same.
    pub fn set_width(&mut self, width: usize) {
        self.width = width;
    }

    #[inline]
    pub fn count(&mut self, frame: FrameId, measure: Measure, counts: &[u64]) {
        let stride = Measure::ALL.len() * self.width;
        let place = self.places.get(frame).unwrap_or_else(|| {
            self.frames.push(frame);
            self.sums.resize(self.frames.len() * stride, 0);
            self.places.set(frame, self.frames.len() as u32 - 1)
        });
        let start = place as usize * stride + measure as usize * self.width;
        sums::add(&mut self.sums[start..start + self.width], counts);
    }

    /// This and [`Self::add_totals`] set the width to that of the counts.
    pub fn add_leaf(&mut self, code: &Code, stack: StackId, counts: &[u64]) {
        self.width = counts.len();
        let leaf = code.call(stack).frame;
        self.count(leaf, Measure::Own, counts);
        if code.function(leaf).inlined
            && let Some(outer) = code.frames_of(stack).find(|&it| !code.function(it).inlined)
        {
            self.count(outer, Measure::Inlined, counts);
        }
    }

    pub fn add_totals(&mut self, code: &Code, stack: StackId, counts: &[u64]) {
        self.width = counts.len();
        self.names.clear();
        self.paths.clear();
        if !self.namesakes.is_empty() {
            self.namesakes.clear();
        }
        let mut chain = std::mem::take(&mut self.chain);
        chain.extend(code.frames_of(stack));
        if chain.is_empty() {
            chain.push(FrameId::default());
        }
        for frame in chain.drain(..).rev() {
            let function = code.function(frame);
            let path = code.file(function.file).path;
            match self.names.get(function.name) {
                None => {
                    self.names.set(function.name, path);
                    self.count(frame, Measure::Total, counts);
                }
                Some(first) if first != path && self.namesakes.insert((function.name, path)) => {
                    self.count(frame, Measure::Total, counts);
                    self.count(frame, Measure::Namesake, counts);
                }
                Some(_) => {}
            }
            if self.paths.get(path).is_none() {
                self.paths.set(path, ());
                self.count(frame, Measure::FileTotal, counts);
            }
        }
        self.chain = chain;
    }

    pub fn drain(&mut self, mut visit: impl FnMut(Measure, FrameId, &[u64])) {
        let mut all = self.sums.chunks(self.width.max(1));
        for frame in self.frames.drain(..) {
            for (measure, counts) in Measure::ALL.into_iter().zip(&mut all) {
                if !sums::is_zero(counts) {
                    visit(measure, frame, counts);
                }
            }
        }
        self.sums.clear();
        self.places.clear();
    }
}
