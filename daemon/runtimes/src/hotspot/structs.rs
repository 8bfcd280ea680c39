//! HotSpot's own description of its structures, which it has for debuggers.

use cgperf_symbols::Exports;
use hashbrown::HashMap;

use crate::memory::{Bytes, Reader, number_in};

const MAX_ENTRIES: usize = 4096;
const TYPES: [&str; 21] = [
    "AbstractInterpreter",
    "Abstract_VM_Version",
    "CodeBlob",
    "CodeCache",
    "CodeHeap",
    "CompiledMethod",
    "ConstMethod",
    "ConstantPool",
    "GrowableArray<int>",
    "HeapBlock",
    "HeapBlock::Header",
    "InstanceKlass",
    "Klass",
    "Method",
    "PcDesc",
    "PerfMemory",
    "StubQueue",
    "StubRoutines",
    "Symbol",
    "VirtualSpace",
    "nmethod",
];

/// The link-time addresses of the variables that lead to the tables.
#[derive(Clone, Debug)]
pub struct Symbols {
    addresses: HashMap<String, u64>,
}

impl Symbols {
    pub fn new(exports: &Exports) -> Option<Self> {
        exports.get("gHotSpotVMStructs")?;
        let addresses = exports.symbols.iter().map(|it| (it.name.clone(), it.address)).collect();
        Some(Self { addresses })
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Field {
    /// Or the address of a static one.
    pub offset: usize,
    pub width: usize,
}

impl Field {
    pub fn of(self, object: &Bytes) -> Option<u64> {
        object.number(self.offset, self.width)
    }

    pub fn read(self, object: u64, reader: &Reader<'_>) -> Option<u64> {
        reader.number(object, self.offset, self.width)
    }
}

fn width_of(type_name: &str) -> usize {
    match type_name.trim_start_matches("volatile ").trim_start_matches("const ") {
        "bool" | "u1" => 1,
        "u2" | "uint16_t" | "int16_t" | "short" | "unsigned short" => 2,
        "int" | "u4" | "uint" | "uint32_t" | "unsigned int" => 4,
        _ => 8,
    }
}

#[derive(Default)]
pub(super) struct Structs {
    /// By `Type::field`.
    fields: HashMap<String, Field>,
    sizes: HashMap<String, usize>,
}

struct Tables<'a> {
    symbols: &'a Symbols,
    bias: u64,
    reader: &'a Reader<'a>,
    strings: HashMap<u64, String>,
}

impl Tables<'_> {
    fn variable(&self, name: &str) -> Option<u64> {
        let address = self.symbols.addresses.get(&format!("gHotSpotVM{name}"))?;
        self.reader.word(address.wrapping_add(self.bias), 0)
    }

    fn string(&mut self, address: u64) -> Option<String> {
        if !self.strings.contains_key(&address) {
            self.strings.insert(address, self.reader.c_string(address)?);
        }
        self.strings.get(&address).cloned()
    }

    /// For each entry of a type that we need, its name and the words of those columns.
    fn rows<const N: usize>(
        &mut self,
        table: &str,
        columns: [&str; N],
    ) -> Option<Vec<(String, [u64; N])>> {
        const AT_ONCE: usize = 32;
        let column = |name: &str| self.variable(&format!("{table}Entry{name}Offset"));
        let (name_column, columns) = (column("TypeName")?, columns.map(column));
        let stride = self
            .variable(&format!("{table}EntryArrayStride"))
            .filter(|it| (8..=256).contains(it))?;
        let (start, mut rows) = (self.variable(&format!("{table}s"))?, Vec::new());
        for first in (0..MAX_ENTRIES as u64).step_by(AT_ONCE) {
            let size = AT_ONCE * stride as usize;
            let entries = self.reader.bytes_up_to(start.checked_add(first * stride)?, 8, size)?;
            for entry in entries.0.chunks(stride as usize) {
                let word = |column: u64| number_in(entry, column as usize, 8);
                let name = match word(name_column)? {
                    0 => return Some(rows),
                    address => self.string(address)?,
                };
                if TYPES.contains(&name.as_str()) {
                    rows.push((name, columns.map(|column| column.and_then(word).unwrap_or(0))));
                }
            }
        }
        None
    }
}

impl Structs {
    pub fn read(symbols: &Symbols, bias: u64, reader: &Reader<'_>) -> Option<Self> {
        let mut tables = Tables { symbols, bias, reader, strings: HashMap::new() };
        let mut structs = Self::default();
        let columns = ["FieldName", "TypeString", "IsStatic", "Offset", "Address"];
        for (owner, [name, type_name, is_static, offset, address]) in
            tables.rows("Struct", columns)?
        {
            let field = Field {
                offset: if is_static as u32 == 0 { offset & 0xffff } else { address } as usize,
                width: width_of(&tables.string(type_name).unwrap_or_default()),
            };
            structs.fields.insert(format!("{owner}::{}", tables.string(name)?), field);
        }
        for (name, [size]) in tables.rows("Type", ["Size"])? {
            structs.sizes.insert(name, size.min(4096) as usize);
        }
        Some(structs)
    }

    pub fn field(&self, name: &str) -> Option<Field> {
        self.fields.get(name).copied()
    }

    /// For a field that has moved between versions.
    pub fn either(&self, name: &str, other: &str) -> Option<Field> {
        self.field(name).or_else(|| self.field(other))
    }

    pub fn size(&self, name: &str) -> Option<usize> {
        self.sizes.get(name).copied()
    }

    pub fn value(&self, name: &str, reader: &Reader<'_>) -> Option<u64> {
        self.field(name)?.read(0, reader)
    }
}
