//! A filter's verdict on a decoded sample.

use cgperf_record::data_source::{EXTENDED_SNOOP, LEVEL_NOT_AVAILABLE, SNOOP};
use cgperf_record::tracepoint::{Field, FieldValue};
use cgperf_record::{Sample, Weight};

use crate::{Comparison, Filter, Operator, Quantity};

/// A thread's real user and group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Credentials {
    pub uid: u32,
    pub gid: u32,
}

/// What a filter can ask that a sample does not carry.
#[derive(Clone, Copy, Debug, Default)]
pub struct Context<'a> {
    pub comm: Option<&'a str>,
    /// Those of the sample's tracepoint.
    pub fields: &'a [Field],
    pub credentials: Option<Credentials>,
    /// Bit n is set if the sample is from [`Filter::cgroups`]`[n]` or a descendant.
    pub within: u64,
}

impl Filter {
    /// A comparison with a field that the sample lacks does not hold.
    pub fn accepts(&self, sample: &Sample<'_>, context: Context<'_>) -> bool {
        let holds = |comparison: &Comparison| {
            comparison.holds(self.name_of(comparison), sample, context) == Some(true)
        };
        self.clauses.iter().all(|clause| clause.iter().any(holds))
    }
}

impl Comparison {
    fn holds_for_text(&self, seen: &[u8]) -> Option<bool> {
        Some((seen == self.text.as_ref()?.as_bytes()) == (self.operator == Operator::Equal))
    }

    /// `name` is that of its term.
    fn holds(&self, name: &str, sample: &Sample<'_>, context: Context<'_>) -> Option<bool> {
        let mut value = self.value;
        let seen = match self.term.quantity {
            Quantity::Ip => sample.ip?.0,
            Quantity::Id => sample.id?.0,
            Quantity::Pid => sample.task?.0.0.into(),
            Quantity::Tid => sample.task?.1.0.into(),
            Quantity::Cpu => sample.cpu?.0.into(),
            Quantity::Time => sample.exact_time()?.0,
            Quantity::Address => sample.address?.0,
            Quantity::Period => sample.period?,
            Quantity::Transaction => sample.transaction?,
            Quantity::PhysicalAddress => sample.physical_address?,
            Quantity::CodePageSize => sample.code_page_size?,
            Quantity::DataPageSize => sample.data_page_size?,
            Quantity::Weight => sample.weight?.first(),
            Quantity::WeightPart(field) => match sample.weight? {
                Weight::Parts(first, second, third) => {
                    field.of(u64::from(first) | u64::from(second) << 32 | u64::from(third) << 48)
                }
                Weight::Whole(_) => return None,
            },
            Quantity::DataSource(field) => field.of(sample.data_source?.0),
            Quantity::Snoop => {
                let word = sample.data_source?.0;
                SNOOP.of(word) | EXTENDED_SNOOP.of(word) << SNOOP.width
            }
            Quantity::MemoryLevel => match sample.data_source?.level_number() {
                LEVEL_NOT_AVAILABLE if self.operator.is_ordering() => return None,
                level => level,
            },
            Quantity::SpeEvents => sample.spe?.events(),
            Quantity::SpeOperation => sample.spe?.operation()?.traits(),
            Quantity::Uid => context.credentials?.uid.into(),
            Quantity::Gid => context.credentials?.gid.into(),
            Quantity::Comm => return self.holds_for_text(context.comm?.as_bytes()),
            Quantity::Field => {
                let field = context.fields.iter().find(|field| field.is_called(name))?;
                match field.read(sample.raw?)? {
                    FieldValue::Text(text) => return self.holds_for_text(text),
                    FieldValue::Bytes(_) => return None,
                    FieldValue::Unsigned(number) | FieldValue::Pointer(number) => number,
                    // With their signs flipped, signed numbers are in the order of unsigned ones.
                    FieldValue::Signed(number) if self.operator.is_ordering() => {
                        value ^= 1 << 63;
                        number as u64 ^ 1 << 63
                    }
                    FieldValue::Signed(number) => number as u64,
                }
            }
            Quantity::Cgroup => {
                let inside = context.within >> value & 1 == 1;
                return Some(inside == (self.operator == Operator::Equal));
            }
        };
        Some(match self.operator {
            Operator::Equal => seen == value,
            Operator::NotEqual => seen != value,
            Operator::Greater => seen > value,
            Operator::GreaterOrEqual => seen >= value,
            Operator::Less => seen < value,
            Operator::LessOrEqual => seen <= value,
            Operator::AnyBit => seen & value != 0,
            Operator::AllBits => seen & value == value,
            Operator::NotAllBits => seen & value != value,
        })
    }
}
