//! Places in a dictionary's tables, and notes that are kept by them.

use std::hash::Hash;
use std::marker::PhantomData;

pub trait Id: Copy + Default + Ord + Hash {
    fn at(index: usize) -> Self;

    fn index(self) -> usize;

    /// For a number from a file, whose table has `length` items.
    fn checked(number: u64, length: usize) -> Option<Self> {
        (number < length as u64).then(|| Self::at(number as usize))
    }

    fn number(self) -> u64 {
        self.index() as u64
    }
}

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(u32);

        impl Id for $name {
            fn at(index: usize) -> Self {
                Self(index as u32)
            }

            fn index(self) -> usize {
                self.0 as usize
            }
        }
    )*};
}

ids! {
    /// The default is the empty text.
    TextId;
    FileId;
    /// The default stands for no source line.
    SourceId;
    /// The default stands for no frame, as in a counting session.
    FrameId;
    /// The default is the empty stack. A stack's callers have lower ids than it has.
    StackId;
    SeriesId;
    TaskId;
    /// The values of a query's keys that come from labels.
    CellsId;
    /// The service whose files may name some code. The default stands for none.
    OwnerId;
}

/// A value for some ids. Clearing it takes no time, however many there are.
pub struct Memo<I, T> {
    /// Each with the generation in which it was set.
    values: Vec<(u32, T)>,
    generation: u32,
    id: PhantomData<I>,
}

impl<I, T> Default for Memo<I, T> {
    fn default() -> Self {
        Self { values: Vec::new(), generation: 1, id: PhantomData }
    }
}

impl<I: Id, T: Copy + Default> Memo<I, T> {
    #[inline]
    pub fn get(&self, id: I) -> Option<T> {
        let &(generation, value) = self.values.get(id.index())?;
        (generation == self.generation).then_some(value)
    }

    #[inline]
    pub fn set(&mut self, id: I, value: T) -> T {
        if id.index() >= self.values.len() {
            self.values.resize(id.index() + 1, Default::default());
        }
        self.values[id.index()] = (self.generation, value);
        value
    }

    #[inline]
    pub fn clear(&mut self) {
        match self.generation.checked_add(1) {
            Some(next) => self.generation = next,
            None => *self = Self::default(),
        }
    }
}
