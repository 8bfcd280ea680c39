//! The symbols and layout of an ELF file.

use std::ops::Range;
use std::sync::Arc;

use cgperf_record::{BuildId, FileOffset, LinkLayout};
use object::read::elf::Sym;
use object::{Endianness, elf, pod};

use crate::Missing;
use crate::binary::{Binary, ENDIAN, Segment};
use crate::go::GoTable;
use crate::instructions::Machine;
use crate::table::{Symbol, SymbolTable, name_at};

/// The code at a file's entry point has no unwind table in some C libraries.
const ENTRY_BYTES: u64 = 96;

#[derive(Debug, Default)]
pub struct Elf {
    pub build_id: Option<BuildId>,
    pub go: Option<GoTable>,
    /// Some symbols were left unread, for want of memory.
    pub is_incomplete: bool,
    /// Only what it exports has symbols.
    pub is_stripped: bool,
    pub machine: Option<Machine>,
    pub segments: Vec<Segment>,
    position_independent: bool,
    entry: u64,
    functions: SymbolTable,
    objects: SymbolTable,
}

pub struct Function {
    pub start: u64,
    /// Otherwise it is taken to reach the next symbol, and may end before the address.
    pub is_sized: bool,
}

/// Symbols from a file's several tables.
#[derive(Default)]
struct Gathered {
    functions: Vec<Symbol>,
    objects: Vec<Symbol>,
    strings: Vec<u8>,
    room: u64,
    is_incomplete: bool,
}

impl Gathered {
    fn spend(&mut self, bytes: u64) -> Option<()> {
        self.is_incomplete |= bytes > self.room;
        self.room = self.room.checked_sub(bytes)?;
        Some(())
    }

    fn add_table(&mut self, binary: &Binary, name: &str) -> Option<()> {
        let table = binary.section(name)?;
        let strings = binary.sections.get(table.link)?;
        self.spend(binary.size_of(table).saturating_add(binary.size_of(strings)))?;
        let (entries, mut strings, base) =
            (binary.read(table)?, binary.read(strings)?, u32::try_from(self.strings.len()).ok()?);
        if self.strings.is_empty() {
            self.strings = strings
        } else {
            self.strings.append(&mut strings)
        }
        match binary.is_64_bit {
            true => self.add_entries::<elf::Sym64<Endianness>>(&entries, base),
            false => self.add_entries::<elf::Sym32<Endianness>>(&entries, base),
        }
    }

    fn add_entries<S: Sym<Endian = Endianness>>(
        &mut self,
        entries: &[u8],
        base: u32,
    ) -> Option<()> {
        for entry in pod::slice_from_all_bytes::<S>(entries).ok()? {
            let name = base.saturating_add(entry.st_name(ENDIAN));
            // Arm's `$x` and `$d` mark code and data, and `.L` is the assembler's own.
            let is_label =
                || !matches!(self.strings.get(name as usize), None | Some(0 | b'$' | b'.'));
            let (list, first_rank) = match entry.st_type() {
                _ if entry.is_undefined(ENDIAN) => continue,
                elf::STT_FUNC | elf::STT_GNU_IFUNC => (&mut self.functions, 0),
                elf::STT_NOTYPE if entry.st_shndx(ENDIAN) != elf::SHN_ABS && is_label() => {
                    (&mut self.functions, Symbol::LABEL)
                }
                elf::STT_OBJECT => (&mut self.objects, 0),
                _ => continue,
            };
            let rank = match entry.st_bind() {
                elf::STB_WEAK => 2,
                elf::STB_LOCAL => 1,
                _ => 0,
            };
            let (start, size) = (entry.st_value(ENDIAN).into(), entry.st_size(ENDIAN).into());
            list.push(Symbol::new(start, size, name, first_rank + rank));
        }
        Some(())
    }

    /// Fedora and its kin keep the functions that are not exported in a small ELF file within.
    fn add_embedded(&mut self, binary: &Binary) -> Option<()> {
        const MOST_BYTES: usize = 64 << 20;
        let section = binary.section(".gnu_debugdata")?;
        self.spend(binary.size_of(section))?;
        let mut image = Vec::new();
        let unpacker =
            lzma_rust2::XzReader::new(std::io::Cursor::new(binary.read(section)?), false);
        std::io::copy(
            &mut std::io::Read::take(unpacker, self.room.min(MOST_BYTES as u64)),
            &mut image,
        )
        .ok()?;
        self.add_table(&Binary::open(Arc::new(image)).ok()?, ".symtab")
    }
}

impl Elf {
    /// Reads no more than `room` bytes of tables.
    pub fn read(binary: &Binary, debug_file: Option<&Binary>, room: u64) -> Self {
        let mut all = Gathered { room, ..Gathered::default() };
        let is_full = all
            .add_table(binary, ".symtab")
            .or_else(|| all.add_table(debug_file?, ".symtab"))
            .is_some();
        let mut is_stripped = !is_full;
        if is_stripped {
            all.add_table(binary, ".dynsym");
            is_stripped = all.add_embedded(binary).is_none();
        }
        let go = GoTable::read(binary, all.room);
        all.is_incomplete |= matches!(go, Err(Missing::TooLarge));
        let resolver = |address| {
            all.functions
                .iter()
                .find(|symbol| symbol.start == address)
                .map(|symbol| name_at(&all.strings, symbol.name).to_vec())
        };
        for (stub, name) in crate::plt::stubs(binary, resolver).unwrap_or_default() {
            all.functions.push(Symbol::new(
                stub.start,
                stub.end - stub.start,
                all.strings.len() as u32,
                0,
            ));
            all.strings.extend(name.into_iter().chain(*b"@plt\0"));
        }

        let mut code: Vec<&Range<u64>> = binary
            .sections
            .iter()
            .filter(|section| section.is_code)
            .map(|section| &section.addresses)
            .collect();
        code.sort_by_key(|section| section.end);

        let section_end = |address| {
            let section = code.get(code.partition_point(|section| section.end <= address))?;
            section.contains(&address).then_some(section.end)
        };

        Self {
            build_id: binary.build_id.clone(),
            is_incomplete: all.is_incomplete,
            is_stripped: is_stripped && go.is_err(),
            machine: binary.machine(),
            position_independent: binary.position_independent,
            entry: binary.entry,
            segments: binary.segments.clone(),
            functions: SymbolTable::new(all.functions, &all.strings, section_end),
            objects: SymbolTable::new(all.objects, &all.strings, |_| None),
            go: go.ok(),
        }
    }

    /// The address that the linker gave the code at `offset`.
    pub fn link_address(&self, offset: FileOffset) -> Option<u64> {
        let segment = self
            .segments
            .iter()
            .find(|segment| segment.executable && segment.file.contains(&offset.0))?;
        Some((offset.0 - segment.file.start).wrapping_add(segment.address))
    }

    pub fn layout(&self) -> Option<LinkLayout> {
        let code = self.segments.iter().find(|segment| segment.executable)?;
        let first = self.segments.first().filter(|_| self.position_independent);
        Some(LinkLayout {
            bias: code.address.wrapping_sub(code.file.start),
            code_start: code.address & !0xfff,
            image_start: first.map_or(0, |segment| segment.address),
        })
    }

    pub fn is_entry(&self, address: u64) -> bool {
        self.entry != 0 && address.wrapping_sub(self.entry) < ENTRY_BYTES
    }

    pub fn function_at(&self, address: u64) -> Option<Function> {
        if let Some(function) = self.go.as_ref().and_then(|go| go.function_at(address)) {
            return Some(Function { start: address - function.inside(), is_sized: true });
        }
        let symbol = self.functions.find(address)?;
        Some(Function { start: symbol.start, is_sized: symbol.is_sized() })
    }

    /// As the file spells it.
    pub fn function_name(&self, address: u64) -> Option<Vec<u8>> {
        match self.go.as_ref().and_then(|go| go.function_at(address)) {
            Some(function) => Some(function.name().to_vec()),
            None => Some(self.functions.name(self.functions.find(address)?)),
        }
    }

    /// The variable at the place that would be `offset` if the mapping of the file's code ran on
    /// without end. This reaches `.bss`, which is in no file.
    pub fn object_at(&self, offset: FileOffset) -> Option<crate::Variable> {
        let code = self.segments.iter().find(|segment| segment.executable)?;
        let address = offset.0.wrapping_sub(code.file.start).wrapping_add(code.address);
        let symbol = self.objects.find(address)?;
        Some(crate::Variable {
            name: crate::demangle(&self.objects.name(symbol)),
            offset: address - symbol.start,
            size: self.objects.end_of(symbol) - symbol.start,
        })
    }

    pub fn bytes(&self) -> usize {
        self.go.as_ref().map_or(0, GoTable::bytes) + self.functions.bytes() + self.objects.bytes()
    }
}
