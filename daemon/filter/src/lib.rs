//! perf's sample filter language: text to a tree, and that tree evaluated or compiled to BPF.
//!
//! The evaluator and the compiled program give the same verdict on every sample. Nothing here
//! makes a system call: callers supply the kernel's BTF, and load the program.

mod compile;
mod evaluate;
mod layout;
mod parse;
mod term;

use std::ops::Range;

pub use compile::{Ancestor, Target};
pub use evaluate::{Context, Credentials};
pub use layout::KernelLayout;
pub use term::{Quantity, TERMS, Term};

pub const MAX_TEXT_BYTES: usize = 4096;
pub const MAX_COMPARISONS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    Equal,
    NotEqual,
    Greater,
    GreaterOrEqual,
    Less,
    LessOrEqual,
    /// `&`.
    AnyBit,
    /// What `==` and `&` mean before a TLB or SPE constant, which stands for bits among others.
    AllBits,
    NotAllBits,
}

impl Operator {
    fn is_ordering(self) -> bool {
        matches!(self, Self::Greater | Self::GreaterOrEqual | Self::Less | Self::LessOrEqual)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Comparison {
    pub term: &'static Term,
    pub operator: Operator,
    /// For `cgroup`, an index into [`Filter::cgroups`].
    pub value: u64,
    /// Where the term is in the text.
    pub place: Range<usize>,
}

/// Passes a sample if every clause has a comparison that holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Filter {
    text: String,
    clauses: Vec<Vec<Comparison>>,
    /// The paths that `cgroup` terms name, as typed, and where they are in the text.
    pub cgroups: Vec<(String, Range<usize>)>,
}

impl Filter {
    pub fn comparisons(&self) -> impl Iterator<Item = &Comparison> {
        self.clauses.iter().flatten()
    }

    pub fn needs_credentials(&self) -> bool {
        self.comparisons().any(|it| matches!(it.term.quantity, Quantity::Uid | Quantity::Gid))
    }

    pub fn error_at(&self, place: &Range<usize>, message: &str) -> FilterError {
        FilterError::at(&self.text, place, message)
    }
}

/// A sentence, then the filter with carets under the mistake.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct FilterError(String);

impl FilterError {
    fn at(text: &str, place: &Range<usize>, message: &str) -> Self {
        let width = |range: Range<usize>| text.get(range).unwrap_or_default().chars().count();
        let (indent, carets) = (width(0..place.start), width(place.clone()).max(1));
        let line = text.replace(char::is_control, " ");
        Self(format!("{message}\n  {line}\n  {}{}", " ".repeat(indent), "^".repeat(carets)))
    }
}
