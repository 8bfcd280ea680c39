//! A compiled method, and the methods that are active at each of its instructions.

use std::ops::Range;
use std::sync::Arc;

use hashbrown::HashMap;

use super::methods::Methods;
use super::stream::Stream;
use super::structs::{Field, Structs};
use crate::AppFrame;
use crate::cache::Batch;
use crate::memory::{Bytes, Reader};

/// A `PcDesc` starts with the offsets of its instruction and of its scope.
const PLACE_BYTES: usize = 16;
const MAX_PLACES_BYTES: u64 = 1 << 20;
const MAX_INLINED_DEPTH: usize = 64;

/// Where a part of a blob is. Versions have it as an address, or as an offset from the blob or from
/// an address.
#[derive(Clone, Copy)]
struct Part {
    base: Option<Field>,
    offsets: [Option<Field>; 2],
}

impl Part {
    fn of(self, blob: u64, header: &Bytes) -> Option<u64> {
        let base = self.base.map_or(Some(blob), |base| base.of(header))?;
        let mut offsets = self.offsets.into_iter().flatten();
        offsets.try_fold(base, |sum, offset| sum.checked_add(offset.of(header)?))
    }
}

pub(super) struct Layout {
    pub header_bytes: usize,
    pub number: Field,
    method: Field,
    frame_complete: Field,
    original_pc: Field,
    code: Part,
    places: Part,
    places_end: Part,
    scopes: Part,
    metadata: Part,
    deoptimisers: [Option<Part>; 2],
}

impl Layout {
    pub fn new(structs: &Structs) -> Option<Self> {
        let field = |name: &str| structs.field(name);
        let address = |name: &str| Some(Part { base: Some(field(name)?), offsets: [None; 2] });
        let offset = |base, name: &str| Some(Part { base, offsets: [Some(field(name)?), None] });
        // From JDK 23 the tables are outside the blob, and from 25 the metadata is too.
        let tables = field("nmethod::_immutable_data");
        let metadata = match (field("CodeBlob::_mutable_data"), tables) {
            (Some(data), _) => offset(Some(data), "CodeBlob::_relocation_size")?,
            (None, Some(_)) => Part {
                base: None,
                offsets: [
                    field("CodeBlob::_data_offset"),
                    Some(field("nmethod::_metadata_offset")?),
                ],
            },
            (None, None) => offset(None, "nmethod::_metadata_offset")?,
        };
        let deoptimiser = |kind| {
            address(&format!("CompiledMethod::_deopt_{kind}handler_begin"))
                .or_else(|| offset(None, &format!("nmethod::_deopt_{kind}handler_offset")))
                .or_else(|| offset(None, &format!("nmethod::_deoptimize_{kind}offset")))
        };
        Some(Self {
            header_bytes: structs
                .size("nmethod")
                .filter(|_| structs.size("PcDesc") == Some(PLACE_BYTES))?,
            number: field("nmethod::_compile_id")?,
            method: structs.either("nmethod::_method", "CompiledMethod::_method")?,
            frame_complete: field("CodeBlob::_frame_complete_offset")?,
            original_pc: field("nmethod::_orig_pc_offset")?,
            code: address("CodeBlob::_code_begin")
                .or_else(|| offset(None, "CodeBlob::_code_offset"))?,
            places: offset(tables, "nmethod::_scopes_pcs_offset")?,
            places_end: match tables {
                Some(_) => offset(tables, "nmethod::_scopes_data_offset")?,
                None => offset(None, "nmethod::_dependencies_offset")?,
            },
            scopes: address("CompiledMethod::_scopes_data_begin")
                .or_else(|| offset(tables, "nmethod::_scopes_data_offset"))?,
            metadata,
            deoptimisers: ["", "mh_"].map(deoptimiser),
        })
    }

    pub fn parse(&self, blob: u64, header: &Bytes) -> Option<Compiled> {
        let code = self.code.of(blob, header)?;
        Some(Compiled {
            method: self.method.of(header)?,
            code,
            // It is -1 where the frame is never whole.
            body: code.checked_add(
                self.frame_complete.of(header).filter(|&it| it < 0x8000).unwrap_or(0),
            )?,
            original_pc: self.original_pc.of(header)?,
            deoptimisers: self.deoptimisers.map(|part| part?.of(blob, header)),
            places: self.places.of(blob, header)?..self.places_end.of(blob, header)?,
            scopes: self.scopes.of(blob, header)?,
            metadata: self.metadata.of(blob, header)?,
            sites: HashMap::new(),
            by_scope: HashMap::new(),
        })
    }
}

/// Innermost first.
pub(super) type Frames = Arc<[Arc<AppFrame>]>;

#[derive(Clone)]
pub(super) struct Site {
    pub frames: Frames,
    /// The compiler has a record of just this address, as it has of each call of Java code.
    pub is_exact: bool,
}

pub(super) struct Compiled {
    method: u64,
    code: u64,
    /// Where its prologue has ended.
    pub body: u64,
    /// A frame that is to be deoptimised returns to one of these, and has its true address at
    /// that offset.
    pub deoptimisers: [Option<u64>; 2],
    pub original_pc: u64,
    places: Range<u64>,
    scopes: u64,
    metadata: u64,
    /// By their offsets in the code, and whether a call returns there.
    sites: HashMap<(u32, bool), Site>,
    by_scope: HashMap<u32, Frames>,
}

impl Compiled {
    /// The offset of the record for an instruction, and of its scope. A record is at the end of the
    /// code that it describes.
    fn scope_at(&self, offset: u32, is_return: bool, reader: &Reader<'_>) -> Option<(u32, u32)> {
        let size = self.places.end.checked_sub(self.places.start)?.min(MAX_PLACES_BYTES);
        let table = reader.bytes(self.places.start, size as usize)?;
        let record = |at| Some((table.u32(at)?, table.u32(at + 4)?));
        let mut records = (0..table.0.len()).step_by(PLACE_BYTES).filter_map(record);
        let first = i64::from(offset) + i64::from(!is_return);
        Some(
            records
                .find(|&(at, scope)| scope != 0 && i64::from(at as i32) >= first)
                .unwrap_or((0, 0)),
        )
    }

    fn read_scopes(
        &self,
        mut scope: u32,
        methods: &mut Methods,
        reader: &Reader<'_>,
        batch: Batch,
    ) -> Option<Frames> {
        if scope == 0 {
            return Some([methods.frame(self.method, 0, false, reader, batch)?].into());
        }
        let mut frames = Vec::new();
        while scope != 0 && frames.len() < MAX_INLINED_DEPTH {
            if let Some(callers) = self.by_scope.get(&scope) {
                frames.extend_from_slice(callers);
                return Some(frames.into());
            }
            let bytes = reader.bytes_up_to(self.scopes.checked_add(scope.into())?, 3, 15)?;
            let mut stream = Stream { bytes: &bytes.0, avoids_zero: methods.layout.avoids_zero };
            let (caller, number) = (stream.number()?, stream.number()?);
            // It is -1 at the method's entry.
            let index = stream.number()?.saturating_sub(1);
            let method = reader.word(self.metadata, 8 * number.checked_sub(1)? as usize)?;
            if caller == 0 && method != self.method {
                return None;
            }
            frames.push(methods.frame(method, index, caller != 0, reader, batch)?);
            scope = caller;
        }
        (scope == 0).then(|| frames.into())
    }

    pub fn site(
        &mut self,
        address: u64,
        is_return: bool,
        methods: &mut Methods,
        reader: &Reader<'_>,
        batch: Batch,
    ) -> Option<Site> {
        let offset = u32::try_from(address.checked_sub(self.code)?).ok()?;
        if let Some(known) = self.sites.get(&(offset, is_return)) {
            return Some(known.clone());
        }
        // The wrapper of a native method has no records.
        let has_records = !self.places.is_empty() && address >= self.body;
        let (recorded, scope) =
            if has_records { self.scope_at(offset, is_return, reader)? } else { (offset, 0) };
        if !self.by_scope.contains_key(&scope) {
            let frames = self.read_scopes(scope, methods, reader, batch)?;
            methods.bytes += 64 + size_of_val(&*frames);
            self.by_scope.insert(scope, frames);
        }
        let site =
            Site { frames: self.by_scope.get(&scope)?.clone(), is_exact: recorded == offset };
        methods.bytes += 64;
        Some(self.sites.entry((offset, is_return)).or_insert(site).clone())
    }

    /// Without what was inlined, for when the tables can no longer be read.
    pub fn own_frame(&self) -> Option<Arc<AppFrame>> {
        self.by_scope.values().find_map(|frames| frames.last()).map(|known| {
            let first_line =
                |it: cgperf_record::SourceLine| cgperf_record::SourceLine { line: 0, ..it };
            AppFrame::new(
                known.language,
                known.function.clone(),
                known.source.clone().map(first_line),
                false,
            )
        })
    }
}
