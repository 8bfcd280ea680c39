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

use cgperf_record::tracepoint::Field;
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
    /// It takes the place of `value`.
    pub text: Option<String>,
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

    pub fn has(&self, quantity: Quantity) -> bool {
        self.comparisons().any(|it| it.term.quantity == quantity)
    }

    /// As it was typed.
    pub fn name_of(&self, comparison: &Comparison) -> &str {
        self.text.get(comparison.place.clone()).unwrap_or_default()
    }

    /// Refuses a field that no tracepoint has, or a value of the wrong kind for it.
    pub fn check_fields(&self, fields: &[&Field]) -> Result<(), FilterError> {
        for comparison in self.comparisons().filter(|it| it.term.quantity == Quantity::Field) {
            let name = self.name_of(comparison);
            let message = match fields.iter().find(|field| field.is_called(name)) {
                None => parse::unknown_term(name, fields),
                Some(field) if field.is_text() && comparison.text.is_none() => {
                    format!("`{name}` is text; put its value in quotes")
                }
                Some(field) if !field.is_text() && comparison.text.is_some() => {
                    format!("`{name}` is not text; compare it with a number")
                }
                Some(_) => continue,
            };
            return Err(self.error_at(&comparison.place, &message));
        }
        Ok(())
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
