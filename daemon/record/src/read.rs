//! Counter values, as `read(2)` returns them and as they ride on a sample.

use crate::cursor::{Cursor, DecodeError, Words};
use crate::{EventId, ReadFormat};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CounterValue {
    pub count: u64,
    pub id: Option<EventId>,
    /// Records that this event could not write to its ring.
    pub lost: Option<u64>,
}

/// One event's value, or those of its whole group, leader first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CounterRead<'a> {
    pub enabled_ns: Option<u64>,
    pub running_ns: Option<u64>,
    format: ReadFormat,
    /// A lone event's count, which the times part from its id.
    lone_count: Option<u64>,
    members: Words<'a>,
}

impl<'a> CounterRead<'a> {
    pub fn parse(bytes: &'a [u8], format: ReadFormat) -> Result<Self, DecodeError> {
        Self::take(&mut Cursor(bytes), format)
    }

    #[inline]
    pub(crate) fn take(cursor: &mut Cursor<'a>, format: ReadFormat) -> Result<Self, DecodeError> {
        let first = cursor.u64()?;
        let enabled_ns = cursor.u64_if(format.contains(ReadFormat::TOTAL_TIME_ENABLED))?;
        let running_ns = cursor.u64_if(format.contains(ReadFormat::TOTAL_TIME_RUNNING))?;
        let extra = extra_words(format) as u64;
        let (lone_count, words) = match format.contains(ReadFormat::GROUP) {
            true => (None, first.saturating_mul(1 + extra)),
            false => (Some(first), extra),
        };
        Ok(Self { enabled_ns, running_ns, format, lone_count, members: cursor.words(words)? })
    }

    pub fn values(self) -> impl ExactSizeIterator<Item = CounterValue> + 'a {
        let stride = 1 + extra_words(self.format);
        let members = if self.lone_count.is_some() { 1 } else { self.members.len() / stride };
        (0..members).map(move |member| {
            let mut words = self.members.iter().skip(member * stride);
            let count = self.lone_count.or_else(|| words.next()).unwrap_or_default();
            let mut next_if = |bit| self.format.contains(bit).then(|| words.next()).flatten();
            let id = next_if(ReadFormat::ID).map(EventId);
            CounterValue { count, id, lost: next_if(ReadFormat::LOST) }
        })
    }
}

fn extra_words(format: ReadFormat) -> usize {
    (format & (ReadFormat::ID | ReadFormat::LOST)).bits().count_ones() as usize
}
