//! Names, files and lines, from `SharedFunctionInfo` and `Script`.

use std::sync::Arc;

use cgperf_record::SourceLine;
use cgperf_record::companion::stamp;
use hashbrown::HashMap;

use super::heap::{Characters, Heap, small_integer};
use super::positions::{self, SourcePosition};
use super::{Layout, Probe};
use crate::cache::Positions;
use crate::frame::clean;
use crate::{AppFrame, Language};

const SHARED_BYTES: usize = 72;
const SHARED_DATA: usize = 8;
const SCRIPT_SOURCE: usize = 8;
const SCRIPT_NAME: usize = 16;
const SCRIPT_FIRST_LINE: usize = 24;

const MAX_SOURCE_CHARACTERS: usize = 32 << 20;
const MAX_LINES: usize = 1 << 20;
const CHARACTERS_AT_ONCE: usize = 128 << 10;
/// With this many, the names of a scope's variables are in one table.
const MANY_VARIABLES: usize = 75;

struct Script {
    name: Arc<str>,
    first_line: u32,
    /// The characters at which lines end. `None` if the source could not be read.
    line_ends: Option<Vec<u32>>,
}

impl Script {
    /// 0 if that is not known.
    fn line_of(&self, character: Option<u32>) -> u32 {
        let Some((ends, character)) = self.line_ends.as_ref().zip(character) else { return 0 };
        self.first_line.wrapping_add(ends.partition_point(|&end| end < character) as u32)
    }
}

/// The address of a `SharedFunctionInfo`, and its stamp.
pub(super) type FunctionId = (u64, u32);

pub(super) struct Function {
    pub id: FunctionId,
    name: Arc<str>,
    /// `None` for one of V8's own.
    script: Option<Arc<Script>>,
    first_line: u32,
    /// V8 makes these only for functions that it optimises, or that are in an error's stack.
    pub bytecode_positions: Positions<SourcePosition>,
}

#[derive(Default)]
pub(super) struct Functions {
    /// An entry stays true after its object has moved.
    known: HashMap<FunctionId, Arc<Function>>,
    /// By address and id.
    scripts: HashMap<(u64, u64), Arc<Script>>,
    frames: HashMap<(FunctionId, Option<u32>, bool), Arc<AppFrame>>,
    pub bytes: usize,
}

fn line_ends(source: u64, heap: &mut Heap<'_>) -> Option<Vec<u32>> {
    let (mut ends, mut done) = (Vec::new(), 0);
    for Characters { address, count, width } in heap.characters(source)? {
        if done + count > MAX_SOURCE_CHARACTERS {
            return None;
        }
        for start in (0..count).step_by(CHARACTERS_AT_ONCE) {
            let size = (count - start).min(CHARACTERS_AT_ONCE) * width;
            let part = heap.reader.bytes(address.checked_add((start * width) as u64)?, size)?;
            let breaks = (0..size / width)
                .filter(|index| part.0[index * width] == b'\n')
                .filter(|index| width == 1 || part.0[index * width + 1] == 0);
            ends.extend(breaks.map(|index| (done + start + index) as u32));
            if ends.len() > MAX_LINES {
                return None;
            }
        }
        done += count;
    }
    ends.shrink_to_fit();
    Some(ends)
}

/// A function's name, which may be empty, and the character at which it starts.
fn read_scope(layout: &Layout, scope: u64, heap: &mut Heap<'_>) -> Option<(String, Option<u32>)> {
    let header = heap.object_of(layout.types.scope, scope, 48)?;
    let variables = small_integer(header.word(24)?)? as usize;
    let names = if variables < MANY_VARIABLES { variables } else { 1 };
    let after_variables = 8 * (1 + layout.scope_first_variable + names + variables);
    // The name, its slot, the name that was inferred, and in older versions the start.
    let rest = heap.reader.bytes_up_to((scope & !7) + after_variables as u64, 8, 32)?;
    let mut name_at = |offset| heap.string(rest.word(offset)?).filter(|name| !name.is_empty());
    let name = name_at(0).or_else(|| name_at(16)).unwrap_or_default();
    let start = match (layout.scope_first_variable, rest.word(16).and_then(small_integer)) {
        // Only a function's scope has an inferred name.
        (3, Some(start)) => Some(start),
        (3, None) => rest.word(24).and_then(small_integer),
        _ => header.word(32).and_then(small_integer),
    };
    Some((name, start))
}

impl Functions {
    fn script(
        &mut self,
        layout: &Layout,
        pointer: u64,
        heap: &mut Heap<'_>,
    ) -> Option<Arc<Script>> {
        let object = heap.object_of(layout.types.script, pointer, Probe::SCRIPT_ID + 8)?;
        let key = (pointer, object.word(Probe::SCRIPT_ID)?);
        if let Some(known) = self.scripts.get(&key) {
            return Some(known.clone());
        }
        let name = heap.string(object.word(SCRIPT_NAME)?).filter(|name| !name.is_empty());
        let name = name.unwrap_or_else(|| "[eval]".into());
        let script = Script {
            name: clean(name.strip_prefix("file://").unwrap_or(&name)),
            first_line: small_integer(object.word(SCRIPT_FIRST_LINE)?)?.wrapping_add(1),
            line_ends: line_ends(object.word(SCRIPT_SOURCE)?, heap),
        };
        // The collector may have moved its strings meanwhile.
        let now = heap.object_of(layout.types.script, pointer, SCRIPT_FIRST_LINE)?;
        if !object.0.starts_with(&now.0) {
            return None;
        }
        self.bytes += 128 + name.len() + 4 * script.line_ends.as_ref().map_or(0, Vec::len);
        Some(self.scripts.entry(key).or_insert(script.into()).clone())
    }

    /// `data` is its bytecode, or the baseline code that has that.
    fn bytecode_positions(
        layout: &Layout,
        mut data: u64,
        heap: &mut Heap<'_>,
    ) -> Option<Positions<SourcePosition>> {
        if let Some(baseline) = heap.object_of(layout.types.code, data, layout.code_data + 8) {
            data = baseline.word(layout.code_data)?;
        }
        let bytecode =
            heap.object_of(layout.types.bytecode, data, layout.bytecode_positions + 8)?;
        let table = heap.items(bytecode.word(layout.bytecode_positions)?, 1, usize::MAX)?;
        Some(positions::decode(&table.0, layout.position_flags, -1))
    }

    /// With a `sampled` stamp, it is `None` unless the object still has that.
    pub fn read(
        &mut self,
        layout: &Layout,
        pointer: u64,
        sampled: Option<u32>,
        heap: &mut Heap<'_>,
    ) -> Option<Arc<Function>> {
        if let Some(known) = sampled.and_then(|stamp| self.known.get(&(pointer, stamp))) {
            return Some(known.clone());
        }
        let shared = heap.object_of(layout.types.shared, pointer, SHARED_BYTES)?;
        let words = layout.probe.stamp.map(|offset| shared.u32(offset.into()).unwrap_or(0).into());
        let script_id = match layout.probe.script {
            0 => 0,
            offset => heap.reader.word(shared.word(offset.into())?, Probe::SCRIPT_ID - 1)?,
        };
        let id = (pointer, stamp(words.into_iter().chain([script_id])));
        if sampled.is_some_and(|stamp| stamp != id.1) {
            return None;
        }
        if let Some(known) = self.known.get(&id) {
            return Some(known.clone());
        }
        let (name_or_scope, script) =
            (shared.word(layout.shared_name)?, shared.word(layout.shared_script)?);
        let is_of_script = heap.object(script, 8)?.0 == layout.types.script;
        let mut function = Function {
            id,
            name: "".into(),
            script: None,
            first_line: 0,
            bytecode_positions: Positions::default(),
        };
        if is_of_script {
            let script = self.script(layout, script, heap)?;
            // One whose bytecode has been thrown away has its name in place of its scope.
            let (name, start) = read_scope(layout, name_or_scope, heap)
                .or_else(|| Some((heap.string(name_or_scope)?, None)))?;
            function.first_line = script.line_of(start);
            function.name = if name.is_empty() {
                let file = script.name.rsplit('/').next().unwrap_or_default();
                format!("(anonymous {file}:{})", function.first_line).into()
            } else {
                clean(&name)
            };
            function.script = Some(script);
            function.bytecode_positions =
                Self::bytecode_positions(layout, shared.word(SHARED_DATA)?, heap)
                    .unwrap_or_default();
        }
        // The collector may have moved it meanwhile.
        let now = heap.object_of(layout.types.shared, pointer, SHARED_BYTES)?;
        if now.word(layout.shared_name)? != name_or_scope {
            return None;
        }
        self.bytes += 192 + function.name.len() + function.bytecode_positions.bytes();
        Some(self.known.entry(id).or_insert(function.into()).clone())
    }

    /// `None` for one of V8's own. Without a `character`, it has the line where it starts.
    pub fn frame(
        &mut self,
        function: &Function,
        character: Option<u32>,
        inlined: bool,
    ) -> Option<Arc<AppFrame>> {
        let script = function.script.as_ref()?;
        let new = || {
            let source = SourceLine {
                file: script.name.clone(),
                line: script.line_of(character).max(function.first_line),
                function_line: function.first_line,
            };
            self.bytes += AppFrame::BYTES;
            AppFrame::new(Language::JavaScript, function.name.clone(), Some(source), inlined)
        };
        Some(self.frames.entry((function.id, character, inlined)).or_insert_with(new).clone())
    }
}
