//! Columns that are worked out from a row's sums, such as instructions per cycle.

use crate::{Counts, Text};

/// A factor, times some columns, over some others. Columns are indexes into a table's events.
#[derive(Clone, Debug, PartialEq)]
pub struct Term {
    pub factor: f64,
    pub times: Vec<usize>,
    pub over: Vec<usize>,
}

impl Term {
    pub fn new(factor: f64, times: &[usize], over: &[usize]) -> Self {
        Self { factor, times: times.into(), over: over.into() }
    }

    fn of(&self, counts: &Counts) -> Option<f64> {
        let product = |columns: &[usize]| -> Option<f64> {
            columns.iter().map(|&column| Some(*counts.values.get(column)? as f64)).product()
        };
        Some(
            self.factor * product(&self.times)?
                / product(&self.over).filter(|&value| value > 0.0)?,
        )
    }
}

/// One sum of terms over another.
#[derive(Clone, Debug, PartialEq)]
pub struct Ratio {
    pub name: Text,
    pub numerator: Vec<Term>,
    pub denominator: Vec<Term>,
    /// It lies between 0 and 1, which an estimate from several counters need not.
    pub is_share: bool,
}

/// `scale` times one column, over another.
pub struct Quotient {
    pub numerator: usize,
    pub denominator: usize,
    pub scale: f64,
}

impl Ratio {
    /// The four shares of a top-down analysis.
    pub const RETIRING: &str = "retiring";
    pub const BAD_SPECULATION: &str = "bad_speculation";
    pub const FRONTEND_BOUND: &str = "frontend_bound";
    pub const BACKEND_BOUND: &str = "backend_bound";
    /// A fifth, on AMD.
    pub const SMT_CONTENTION: &str = "smt_contention";

    pub fn quotient(name: &str, Quotient { numerator, denominator, scale }: Quotient) -> Self {
        Self {
            name: name.into(),
            numerator: vec![Term::new(scale, &[numerator], &[])],
            denominator: vec![Term::new(1.0, &[denominator], &[])],
            is_share: false,
        }
    }

    /// `None` for one that takes more to express.
    pub fn as_quotient(&self) -> Option<Quotient> {
        let column = |terms: &[Term]| match terms {
            [Term { factor, times, over }] if times.len() == 1 && over.is_empty() => {
                Some((times[0], *factor))
            }
            _ => None,
        };
        let ((numerator, above), (denominator, below)) =
            (column(&self.numerator)?, column(&self.denominator)?);
        (!self.is_share).then_some(Quotient { numerator, denominator, scale: above / below })
    }

    /// `None` where it would divide by nothing.
    pub fn of(&self, counts: &Counts) -> Option<f64> {
        let sum = |terms: &[Term]| terms.iter().map(|term| term.of(counts)).sum::<Option<f64>>();
        let value = sum(&self.numerator)? / sum(&self.denominator).filter(|&value| value > 0.0)?;
        Some(if self.is_share { value.clamp(0.0, 1.0) } else { value })
    }

    pub fn terms_mut(&mut self) -> impl Iterator<Item = &mut Term> {
        self.numerator.iter_mut().chain(&mut self.denominator)
    }

    pub fn columns(&self) -> impl Iterator<Item = usize> {
        let terms = self.numerator.iter().chain(&self.denominator);
        terms.flat_map(|term| term.times.iter().chain(&term.over)).copied()
    }

    /// With each column at its new place. `None` if one has none.
    pub fn moved(&self, place: impl Fn(usize) -> Option<usize>) -> Option<Self> {
        let mut moved = self.clone();
        for column in moved.terms_mut().flat_map(|term| term.times.iter_mut().chain(&mut term.over))
        {
            *column = place(*column)?;
        }
        Some(moved)
    }
}
