//! A few of a file's symbols, found by name, with the bytes that they start out with.

use std::sync::Arc;

use cgperf_record::FileOffset;
use object::read::elf::Sym;
use object::{Endianness, elf, pod};

use crate::binary::{Binary, ENDIAN, Segment};
use crate::table::name_at;
use crate::{Contents, FileError};

const MAX_TABLE_BYTES: u64 = 64 << 20;
const MAX_EXPORTS: usize = 4096;
const MAX_INITIAL_BYTES: u64 = 1024;

#[derive(Clone, Debug)]
pub struct Export {
    pub name: String,
    /// As linked.
    pub address: u64,
    /// Empty for one that starts as zeros.
    pub initial: Vec<u8>,
}

#[derive(Clone, Debug, Default)]
pub struct Exports {
    pub segments: Vec<Segment>,
    pub symbols: Vec<Export>,
}

impl Exports {
    /// Those of a 64-bit file whose names have one of the prefixes. It blocks as long as the file does.
    pub fn read(contents: Arc<dyn Contents>, prefixes: &[&str]) -> Result<Self, FileError> {
        let binary = Binary::open(contents)?;
        let mut exports = Self { segments: binary.segments.clone(), symbols: Vec::new() };
        // The first has all that the second has, unless the file is stripped.
        if binary.is_64_bit && exports.add_table(&binary, ".symtab", prefixes).is_none() {
            exports.add_table(&binary, ".dynsym", prefixes);
        }
        if binary.source.has_failed() { Err(FileError::Passing) } else { Ok(exports) }
    }

    fn add_table(&mut self, binary: &Binary, name: &str, prefixes: &[&str]) -> Option<()> {
        let table = binary.section(name)?;
        let strings = binary.sections.get(table.link)?;
        if binary.size_of(table).max(binary.size_of(strings)) > MAX_TABLE_BYTES {
            return None;
        }
        let (entries, strings) = (binary.read(table)?, binary.read(strings)?);
        let is_wanted = |entry: &&elf::Sym64<Endianness>| {
            let name = strings.get(entry.st_name(ENDIAN) as usize..).unwrap_or_default();
            !entry.is_undefined(ENDIAN) && prefixes.iter().any(|it| name.starts_with(it.as_bytes()))
        };
        let entries = pod::slice_from_all_bytes::<elf::Sym64<Endianness>>(&entries).ok()?;
        for entry in entries.iter().filter(is_wanted).take(MAX_EXPORTS) {
            let (address, size) = (entry.st_value(ENDIAN), entry.st_size(ENDIAN));
            let name = name_at(&strings, entry.st_name(ENDIAN));
            self.symbols.push(Export {
                name: String::from_utf8_lossy(&name[..name.len().min(256)]).into(),
                address,
                initial: binary.read_at(address, size.min(MAX_INITIAL_BYTES)).unwrap_or_default(),
            });
        }
        (!self.symbols.is_empty()).then_some(())
    }

    pub fn get(&self, name: &str) -> Option<&Export> {
        self.symbols.iter().find(|symbol| symbol.name == name)
    }
}

/// What to add to a link-time address, in a process that has the code at `offset` mapped at `start`.
pub fn load_bias(segments: &[Segment], start: u64, offset: FileOffset) -> Option<u64> {
    // A mapping starts on a page, which can be before its segment.
    let holds = |segment: &&Segment| segment.executable && offset.0 < segment.file.end;
    let segment = segments.iter().find(holds)?;
    let linked = segment.address.wrapping_add(offset.0).wrapping_sub(segment.file.start);
    Some(start.wrapping_sub(linked))
}
