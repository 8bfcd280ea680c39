//! Bounds-checked little-endian reading.

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("a record ends early: a field needs {need} bytes and {have} are left")]
    Truncated { need: u64, have: usize },
    #[error("a record has {0} bytes more than its event's fields account for")]
    Oversized(usize),
    #[error("a record claims a size of {0} bytes, less than its own header")]
    ImpossibleSize(u16),
    /// [`crate::RawRecord::write_realigned`] mends it.
    #[error("a sample has a stray word after its empty stack copy, {rest} bytes from its end")]
    StrayWord { rest: usize },
}

#[derive(Clone, Copy)]
pub(crate) struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    #[inline(always)]
    pub fn bytes(&mut self, need: u64) -> Result<&'a [u8], DecodeError> {
        let split = usize::try_from(need).ok().and_then(|at| self.0.split_at_checked(at));
        let (taken, rest) = split.ok_or(DecodeError::Truncated { need, have: self.0.len() })?;
        self.0 = rest;
        Ok(taken)
    }

    #[inline(always)]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], DecodeError> {
        let truncated = DecodeError::Truncated { need: N as u64, have: self.0.len() };
        let (taken, rest) = self.0.split_first_chunk().ok_or(truncated)?;
        self.0 = rest;
        Ok(*taken)
    }

    #[inline(always)]
    pub fn u16(&mut self) -> Result<u16, DecodeError> {
        self.array().map(u16::from_le_bytes)
    }

    #[inline(always)]
    pub fn u32(&mut self) -> Result<u32, DecodeError> {
        self.array().map(u32::from_le_bytes)
    }

    #[inline(always)]
    pub fn u64(&mut self) -> Result<u64, DecodeError> {
        self.array().map(u64::from_le_bytes)
    }

    #[inline(always)]
    pub fn u64_if(&mut self, present: bool) -> Result<Option<u64>, DecodeError> {
        if present { self.u64().map(Some) } else { Ok(None) }
    }

    #[inline(always)]
    pub fn words(&mut self, count: u64) -> Result<Words<'a>, DecodeError> {
        self.bytes(count.saturating_mul(8)).map(Words::new)
    }
}

/// The bytes before the first NUL.
pub(crate) fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

/// 64-bit words that need not be aligned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Words<'a>(&'a [[u8; 8]]);

impl<'a> Words<'a> {
    #[inline(always)]
    pub fn new(bytes: &'a [u8]) -> Self {
        Words(bytes.as_chunks().0)
    }

    pub fn len(self) -> usize {
        self.0.len()
    }

    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn get(self, index: usize) -> Option<u64> {
        self.0.get(index).copied().map(u64::from_le_bytes)
    }

    pub fn iter(self) -> impl ExactSizeIterator<Item = u64> + 'a {
        self.0.iter().copied().map(u64::from_le_bytes)
    }

    #[inline]
    pub fn as_bytes(self) -> &'a [u8] {
        self.0.as_flattened()
    }
}
