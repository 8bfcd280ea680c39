//! Names, files and lines, from `Method` and what it points to. None of that moves, but it is freed
//! with its class.

use std::ops::Range;
use std::sync::Arc;

use cgperf_record::SourceLine;
use hashbrown::HashMap;

use super::stream::Stream;
use super::structs::{Field, Structs};
use crate::cache::{Batch, Positions};
use crate::frame::clean;
use crate::memory::{Bytes, Reader};
use crate::{AppFrame, Language};

const HAS_LINES: u64 = 1;
const MAX_NAME_BYTES: usize = 512;
const MAX_LINE_TABLE_BYTES: usize = 64 << 10;

pub(super) struct Layout {
    pub avoids_zero: bool,
    constant_part: Field,
    constant_bytes: usize,
    /// In words, with the bytecode and the tables that follow.
    whole_size: Field,
    flags: Field,
    code_size: Field,
    name_index: Field,
    pool: Field,
    pool_bytes: usize,
    class: Field,
    class_name: Field,
    /// In the pool, or before JDK 15 in the class.
    file_index: Field,
    is_file_in_pool: bool,
    symbol_length: Field,
    symbol_text: usize,
}

impl Layout {
    pub fn new(structs: &Structs, version: u64) -> Option<Self> {
        const FILE_IN_POOL: &str = "ConstantPool::_source_file_name_index";
        Some(Self {
            avoids_zero: version >= 20,
            constant_part: structs.field("Method::_constMethod")?,
            constant_bytes: structs.size("ConstMethod")?,
            whole_size: structs.field("ConstMethod::_constMethod_size")?,
            flags: structs.either("ConstMethod::_flags", "ConstMethod::_flags._flags")?,
            code_size: structs.field("ConstMethod::_code_size")?,
            name_index: structs.field("ConstMethod::_name_index")?,
            pool: structs.field("ConstMethod::_constants")?,
            pool_bytes: structs.size("ConstantPool")?,
            class: structs.field("ConstantPool::_pool_holder")?,
            class_name: structs.field("Klass::_name")?,
            file_index: structs.either(FILE_IN_POOL, "InstanceKlass::_source_file_name_index")?,
            is_file_in_pool: structs.field(FILE_IN_POOL).is_some(),
            symbol_length: structs.field("Symbol::_length")?,
            symbol_text: structs.field("Symbol::_body")?.offset,
        })
    }

    fn symbol(&self, address: u64, reader: &Reader<'_>) -> Option<String> {
        const USUAL_BYTES: usize = 128;
        let mut symbol =
            reader.bytes_up_to(address, self.symbol_text.min(USUAL_BYTES), USUAL_BYTES)?;
        let end = self.symbol_text + (self.symbol_length.of(&symbol)? as usize).min(MAX_NAME_BYTES);
        if end > symbol.0.len() {
            symbol = reader.bytes(address, end)?;
        }
        let text = String::from_utf8_lossy(symbol.0.get(self.symbol_text..end)?);
        Some(text.into_owned()).filter(|text| !text.is_empty() && !text.contains(char::is_control))
    }

    fn symbol_in(&self, pool: u64, index: u64, reader: &Reader<'_>) -> Option<String> {
        let offset = self.pool_bytes + 8 * (index & 0xffff) as usize;
        self.symbol(reader.word(pool, offset)?, reader)
    }

    fn identity(&self, method: u64, reader: &Reader<'_>) -> Option<Identity> {
        let address = self.constant_part.read(method, reader).filter(|it| it % 8 == 0)?;
        let constant = reader.bytes(address, self.constant_bytes)?;
        let pool = self.pool.of(&constant)?;
        let class = self.class.read(pool, reader)?;
        Some(Identity {
            class_name: self.symbol(self.class_name.read(class, reader)?, reader)?,
            name: self.symbol_in(pool, self.name_index.of(&constant)?, reader)?,
            address,
            constant,
            class,
        })
    }

    fn lines(
        &self,
        identity: &Identity,
        after: u64,
        reader: &Reader<'_>,
    ) -> Option<Positions<u32>> {
        let constant = &identity.constant;
        self.flags.of(constant).filter(|flags| flags & HAS_LINES != 0)?;
        let end = identity.address + 8 * (self.whole_size.of(constant)? & 0xff_ffff);
        let table =
            reader.bytes(after, (end.checked_sub(after)? as usize).min(MAX_LINE_TABLE_BYTES))?;
        Stream { bytes: &table.0, avoids_zero: self.avoids_zero }.lines()
    }

    /// Below the folders of its package, as a source tree has it.
    fn file(&self, identity: &Identity, reader: &Reader<'_>) -> Option<Arc<str>> {
        let pool = self.pool.of(&identity.constant)?;
        let index =
            self.file_index.read(if self.is_file_in_pool { pool } else { identity.class }, reader);
        let file = self.symbol_in(pool, index.filter(|&index| index != 0)?, reader)?;
        let package = identity.class_name.rfind('/').map_or(0, |slash| slash + 1);
        Some(format!("{}{file}", &identity.class_name[..package]).into())
    }
}

/// What tells a method from a later one at its address.
struct Identity {
    /// Of its `ConstMethod`, and that object's bytes.
    address: u64,
    constant: Bytes,
    class: u64,
    class_name: String,
    name: String,
}

impl Identity {
    fn full_name(&self) -> Arc<str> {
        // A lambda's class has its address in its name, which would differ in each process.
        let class = self.class_name.split("+0x").next().unwrap_or_default();
        clean(&format!("{}.{}", class.replace('/', "."), self.name))
    }
}

pub(super) struct Method {
    name: Arc<str>,
    file: Option<Arc<str>>,
    /// Empty for a native method.
    pub bytecode: Range<u64>,
    lines: Positions<u32>,
    checked: Batch,
    frames: HashMap<(u32, bool), Arc<AppFrame>>,
}

pub(super) struct Methods {
    pub layout: Layout,
    known: HashMap<u64, Method>,
    pub bytes: usize,
}

impl Methods {
    pub fn new(layout: Layout) -> Self {
        Self { layout, known: HashMap::new(), bytes: 0 }
    }

    pub fn get(&mut self, address: u64, reader: &Reader<'_>, batch: Batch) -> Option<&mut Method> {
        if address == 0 || !address.is_multiple_of(8) {
            return None;
        }
        if self.known.get(&address).is_some_and(|known| known.checked == batch) {
            return self.known.get_mut(&address);
        }
        let Some(identity) = self.layout.identity(address, reader) else {
            return self
                .known
                .get_mut(&address)
                .filter(|it| reader.is_gone() && it.checked.is_just_before(batch));
        };
        let start = identity.address + self.layout.constant_bytes as u64;
        let bytecode = start..start + (self.layout.code_size.of(&identity.constant)? & 0xffff);
        let name = identity.full_name();
        if self.known.get(&address).is_none_or(|it| it.name != name || it.bytecode != bytecode) {
            let file = self.layout.file(&identity, reader);
            let lines = self.layout.lines(&identity, bytecode.end, reader).unwrap_or_default();
            self.bytes += 256 + 2 * name.len() + lines.bytes();
            let method =
                Method { name, file, bytecode, lines, checked: batch, frames: HashMap::new() };
            self.known.insert(address, method);
        }
        let method = self.known.get_mut(&address)?;
        method.checked = batch;
        Some(method)
    }

    /// At the bytecode of that index.
    pub fn frame(
        &mut self,
        address: u64,
        index: u32,
        inlined: bool,
        reader: &Reader<'_>,
        batch: Batch,
    ) -> Option<Arc<AppFrame>> {
        let Method { name, file, lines, frames, .. } = self.get(address, reader, batch)?;
        let (line, before) = (lines.at(index).unwrap_or(0), frames.len());
        let new = || {
            let function_line = lines.at(0).unwrap_or(0);
            let source = file.clone().map(|file| SourceLine { file, line, function_line });
            AppFrame::new(Language::Java, name.clone(), source, inlined)
        };
        let frame = frames.entry((line, inlined)).or_insert_with(new).clone();
        let added = frames.len() - before;
        self.bytes += added * AppFrame::BYTES;
        Some(frame)
    }
}
