//! Compiled code: whose it is, and what was inlined into it.

use std::ops::Range;
use std::sync::Arc;

use cgperf_record::Timestamp;
use hashbrown::HashMap;

use super::Layout;
use super::functions::{Function, Functions};
use super::heap::{Heap, ITEMS};
use super::positions::{self, SourcePosition};
use crate::cache::{Batch, CodeMap, Positions};
use crate::memory::Bytes;

const CODE_BYTES: usize = 64;
const CODE_START: usize = 40;
const CODE_ALIGNMENT: u64 = 32;
/// No object starts in one page of the heap and ends in another, but for a few huge ones.
const HEAP_PAGE_BYTES: u64 = 256 << 10;
const SEARCH_BYTES: u64 = 8 << 10;
const MAX_INLININGS: usize = 4096;
const INLINING_BYTES: usize = 16;
/// For how many batches a page without code objects, as WebAssembly has, is not searched again.
const FOREIGN_PAGE_BATCHES: u64 = 16;

/// Code is freed by a full collection, and its place is not used again this soon after it ran.
const SETTLED_NS: u64 = 5_000_000;

pub(super) struct Inlining {
    pub function: Option<Arc<Function>>,
    pub call: SourcePosition,
}

pub(super) enum Kind {
    /// A regular expression, or other code that is no function's.
    Stub,
    Baseline,
    Optimised {
        function: Arc<Function>,
        positions: Positions<SourcePosition>,
        inlinings: Vec<Inlining>,
    },
}

pub(super) struct Code {
    pub addresses: Range<u64>,
    pub kind: Kind,
    /// Its `Code` object's data, which later code at these addresses seldom shares.
    data: u64,
}

/// Code, and when it was at its addresses.
#[derive(Clone)]
pub(super) struct Seen {
    pub code: Arc<Code>,
    first: Timestamp,
    last: Timestamp,
    checked: Batch,
}

impl Seen {
    pub fn was_there_at(&self, time: Timestamp) -> bool {
        self.first.0 <= time.0.saturating_add(SETTLED_NS) && time <= self.last
    }
}

#[derive(Default)]
pub(super) struct CodeSpace {
    known: CodeMap<Seen>,
    /// Of the present batch.
    pub now: Timestamp,
    /// The map of every `InstructionStream`, once one has been found.
    map: Option<u64>,
    foreign_pages: HashMap<u64, Batch>,
    pub bytes: usize,
}

/// The `Code` object of the instructions at `start`, which points back to them.
fn code_object(layout: &Layout, start: u64, heap: &mut Heap<'_>) -> Option<Bytes> {
    let pointer = heap.reader.word(start.checked_sub(layout.instructions_start as u64)?, 8)?;
    let code = heap.object_of(layout.types.code, pointer, CODE_BYTES)?;
    (code.word(CODE_START)? == start).then_some(code)
}

/// Of optimised code: the start of its data, and whose it is.
fn read_owner(
    layout: &Layout,
    code: &Bytes,
    functions: &mut Functions,
    heap: &mut Heap<'_>,
) -> Option<(Bytes, Arc<Function>)> {
    let data = heap.items(code.word(layout.code_data)?, 8, layout.data_inlinings + 1)?;
    // The function comes just before the inlinings, and from version 13 is in a wrapper.
    let own = data.word(8 * layout.data_inlinings.checked_sub(1)?)?;
    let function = functions
        .read(layout, own, None, heap)
        .or_else(|| functions.read(layout, heap.reader.word(own & !7, 8)?, None, heap))?;
    Some((data, function))
}

fn read_optimised(
    layout: &Layout,
    code: &Bytes,
    functions: &mut Functions,
    heap: &mut Heap<'_>,
) -> Option<Kind> {
    let (data, function) = read_owner(layout, code, functions, heap)?;
    let literals = data.word(8 * layout.data_literals)? & !7;
    let table =
        heap.items(data.word(8 * layout.data_inlinings)?, 1, MAX_INLININGS * INLINING_BYTES)?;
    let mut inlinings = Vec::new();
    for offset in (0..table.0.len()).step_by(INLINING_BYTES) {
        let function = match table.u32(offset + 8)? as i32 {
            ..0 => Some(function.clone()),
            index => (heap.reader.word(literals, ITEMS + 8 * index as usize))
                .and_then(|weak| functions.read(layout, weak & !2, None, heap)),
        };
        inlinings.push(Inlining { function, call: SourcePosition(table.word(offset)?) });
    }
    let table = heap.items(code.word(layout.code_data + 8)?, 1, usize::MAX)?;
    let positions = positions::decode(&table.0, layout.position_flags, 0);
    Some(Kind::Optimised { function, positions, inlinings })
}

impl CodeSpace {
    /// Where the nearest instructions at or below `address` start. V8 has no index that we could read.
    fn search(&mut self, layout: &Layout, address: u64, heap: &mut Heap<'_>) -> Option<u64> {
        let (page, header) = (address & !(HEAP_PAGE_BYTES - 1), layout.instructions_start as u64);
        let mut end = (address & !(CODE_ALIGNMENT - 1)).checked_sub(header)? + 8;
        while end > page {
            let first = (end - 1) & !(SEARCH_BYTES - 1);
            let part = heap.reader.bytes(first, (end - first) as usize)?;
            let words = (first / 8..end / 8).rev().map(|word| 8 * word);
            for at in words.filter(|at| (at + header).is_multiple_of(CODE_ALIGNMENT)) {
                let word = part.word((at - first) as usize)?;
                let is_map = match self.map {
                    Some(map) => word == map,
                    None => {
                        word >> 48 == 0 && heap.type_of_map(word) == Some(layout.types.instructions)
                    }
                };
                if is_map && code_object(layout, at + header, heap).is_some() {
                    self.map = Some(word);
                    return Some(at + header);
                }
            }
            end = first;
        }
        None
    }

    /// Only among those that have been read before.
    pub fn known(
        &mut self,
        layout: &Layout,
        address: u64,
        heap: &mut Heap<'_>,
        batch: Batch,
    ) -> Option<Seen> {
        let seen = self.known.get(address)?;
        if seen.checked != batch {
            let object = code_object(layout, seen.code.addresses.start, heap);
            let data = object.and_then(|it| it.word(layout.code_data));
            if data != Some(seen.code.data) && !heap.reader.is_gone() {
                self.known.remove(address..address + 1);
                return None;
            }
            seen.checked = batch;
        }
        Some(seen.clone())
    }

    /// A closer check than [`Self::known`] makes, for optimised code that no frame's stamp vouches for.
    pub fn confirm(
        &mut self,
        layout: &Layout,
        address: u64,
        functions: &mut Functions,
        heap: &mut Heap<'_>,
    ) {
        let Some(seen) = self.known.get(address).filter(|seen| seen.last != self.now) else {
            return;
        };
        let Kind::Optimised { function, .. } = &seen.code.kind else { return };
        let object = code_object(layout, seen.code.addresses.start, heap);
        let owner = object.and_then(|object| read_owner(layout, &object, functions, heap));
        if owner.is_some_and(|(_, owner)| owner.id.1 == function.id.1) {
            seen.last = self.now;
        } else if !heap.reader.is_gone() {
            self.known.remove(address..address + 1);
        }
    }

    pub fn find(
        &mut self,
        layout: &Layout,
        address: u64,
        functions: &mut Functions,
        heap: &mut Heap<'_>,
        batch: Batch,
    ) -> Option<Seen> {
        if let Some(known) = self.known(layout, address, heap, batch) {
            return Some(known);
        }
        let page = address / SEARCH_BYTES;
        if self.foreign_pages.get(&page).is_some_and(|it| batch.0 < it.0 + FOREIGN_PAGE_BATCHES) {
            return None;
        }
        let Some(start) = self.search(layout, address, heap) else {
            self.bytes += if self.foreign_pages.insert(page, batch).is_none() { 32 } else { 0 };
            return None;
        };
        let object = code_object(layout, start, heap)?;
        let addresses = start..start + u64::from(object.u32(layout.code_size)?);
        if !addresses.contains(&address) {
            return None;
        }
        let kind = match (object.u32(layout.code_flags)? & 15).cmp(&layout.baseline) {
            std::cmp::Ordering::Less => Kind::Stub,
            std::cmp::Ordering::Equal => Kind::Baseline,
            std::cmp::Ordering::Greater => read_optimised(layout, &object, functions, heap)?,
        };
        self.bytes += 192;
        if let Kind::Optimised { positions, inlinings, .. } = &kind {
            self.bytes += positions.bytes() + size_of_val(&inlinings[..]);
        }
        let code = Arc::new(Code { addresses, kind, data: object.word(layout.code_data)? });
        let seen = Seen { code, first: self.now, last: self.now, checked: batch };
        self.known.insert(seen.code.addresses.clone(), seen.clone());
        Some(seen)
    }
}
