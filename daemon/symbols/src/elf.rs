//! The symbols and layout of an ELF file.

use std::ops::Range;

use cgperf_record::{BuildId, FileOffset, LinkLayout, SourceLine};
use object::read::elf::{FileHeader, NoteIterator, ProgramHeader, SectionHeader, Sym};
use object::{Endianness, ReadRef, elf};

use crate::go::GoLines;
use crate::table::{Symbol, SymbolTable, name_at};

/// A file's headers can claim any size, so larger tables are left unread.
const MAX_SECTION_BYTES: u64 = 512 << 20;

#[derive(Debug)]
struct Segment {
    file: Range<u64>,
    address: u64,
    executable: bool,
}

#[derive(Debug, Default)]
pub struct Elf {
    pub build_id: Option<BuildId>,
    position_independent: bool,
    go_lines: Option<GoLines>,
    segments: Vec<Segment>,
    functions: SymbolTable,
    objects: SymbolTable,
    strings: Box<[u8]>,
}

impl Elf {
    /// `None` too for a file whose build id is not the `wanted` one.
    pub fn read<'d>(data: impl ReadRef<'d>, wanted: Option<&BuildId>) -> Option<Self> {
        Self::read_as::<elf::FileHeader64<Endianness>>(data, wanted)
            .or_else(|| Self::read_as::<elf::FileHeader32<Endianness>>(data, wanted))
    }

    fn read_as<'d, H: FileHeader<Endian = Endianness>>(
        data: impl ReadRef<'d>,
        wanted: Option<&BuildId>,
    ) -> Option<Self> {
        let header = H::parse(data).ok()?;
        let endian = header.endian().ok()?;
        let position_independent = header.e_type(endian) == elf::ET_DYN;
        let mut file = Self { position_independent, ..Self::default() };
        for segment in header.program_headers(endian, data).ok()? {
            let (offset, size) = segment.file_range(endian);
            if segment.p_type(endian) == elf::PT_LOAD {
                let executable = segment.p_flags(endian).contains(elf::PF_X);
                let address = segment.p_vaddr(endian).into();
                file.segments.push(Segment {
                    file: offset..offset.saturating_add(size),
                    address,
                    executable,
                });
            } else if size < 1 << 16
                && let Ok(Some(notes)) = segment.notes(endian, data)
            {
                file.build_id = build_id_in(notes, endian).or(file.build_id);
            }
        }
        if let Some(wanted) = wanted {
            file.build_id.as_ref().filter(|id| id.matches(wanted))?;
        }
        // Without symbols the build id is still worth having.
        file.read_symbols(header, endian, data);
        Some(file)
    }

    fn read_symbols<'d, H: FileHeader<Endian = Endianness>>(
        &mut self,
        header: &H,
        endian: Endianness,
        data: impl ReadRef<'d>,
    ) -> Option<()> {
        let sections = header.section_headers(endian, data).ok()?;
        let of_type = |kind| sections.iter().find(|section| section.sh_type(endian) == kind);
        let full = of_type(elf::SHT_SYMTAB);
        let table = full.or_else(|| of_type(elf::SHT_DYNSYM))?;
        let strings = sections.get(table.sh_link(endian) as usize)?;
        if [table, strings].iter().any(|section| section.sh_size(endian).into() > MAX_SECTION_BYTES)
        {
            return None;
        }
        self.strings = strings.data(endian, data).ok()?.into();
        let (mut functions, mut objects) = (Vec::new(), Vec::new());
        for entry in table.data_as_array::<H::Sym, _>(endian, data).ok()? {
            let list = match entry.st_type() {
                _ if entry.is_undefined(endian) => continue,
                elf::STT_FUNC | elf::STT_GNU_IFUNC => &mut functions,
                elf::STT_OBJECT => &mut objects,
                _ => continue,
            };
            let rank = match entry.st_bind() {
                elf::STB_WEAK => 2,
                elf::STB_LOCAL => 1,
                _ => 0,
            };
            let (start, size) = (entry.st_value(endian).into(), entry.st_size(endian).into());
            list.push(Symbol { start, size, name: entry.st_name(endian), rank });
        }
        let is_go_text = |symbol: &&Symbol| name_at(&self.strings, symbol.name) == b"runtime.text";
        self.go_lines = functions.iter().find(is_go_text).and_then(|text| {
            let named = header.sections(endian, data).ok()?;
            let (_, lines) = named.section_by_name(endian, b".gopclntab")?;
            let fits = lines.sh_size(endian).into() <= MAX_SECTION_BYTES;
            GoLines::new(fits.then(|| lines.data(endian, data).ok())??, text.start)
        });
        let mut code: Vec<Range<u64>> = (sections.iter())
            .filter(|section| section.sh_flags(endian).contains(elf::SHF_EXECINSTR))
            .map(|section| (section.sh_addr(endian).into(), section.sh_size(endian).into()))
            .map(|(start, size): (u64, u64)| start..start.saturating_add(size))
            .collect();
        code.sort_by_key(|section| section.end);
        // With only the exported symbols, what follows one may be any hidden function.
        let section_end = |address| {
            let section = code.get(code.partition_point(|section| section.end <= address))?;
            (full.is_some() && section.contains(&address)).then_some(section.end)
        };
        self.functions = SymbolTable::new(functions, &self.strings, section_end);
        self.objects = SymbolTable::new(objects, &self.strings, |_| None);
        Some(())
    }

    /// The address that the linker gave the code at `offset`.
    fn link_address(&self, offset: FileOffset) -> Option<u64> {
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

    pub fn line_at(&self, offset: FileOffset) -> Option<SourceLine> {
        self.go_lines.as_ref()?.line_at(self.link_address(offset)?)
    }

    pub fn function_at(&self, offset: FileOffset) -> Option<&[u8]> {
        self.functions
            .find(self.link_address(offset)?)
            .map(|symbol| name_at(&self.strings, symbol.name))
    }

    /// The variable at the place that would be `offset` if the mapping of the file's code ran on
    /// without end, and how far into it that place is. This reaches `.bss`, which is in no file.
    pub fn object_at(&self, offset: FileOffset) -> Option<(&[u8], u64)> {
        let code = self.segments.iter().find(|segment| segment.executable)?;
        let address = offset.0.wrapping_sub(code.file.start).wrapping_add(code.address);
        let symbol = self.objects.find(address)?;
        Some((name_at(&self.strings, symbol.name), address - symbol.start))
    }

    pub fn bytes(&self) -> usize {
        self.go_lines.as_ref().map_or(0, GoLines::bytes)
            + self.strings.len()
            + self.functions.bytes()
            + self.objects.bytes()
    }
}

fn build_id_in<H: FileHeader<Endian = Endianness>>(
    notes: NoteIterator<'_, H>,
    endian: Endianness,
) -> Option<BuildId> {
    let mut notes = notes.map_while(Result::ok).filter(|note| note.name() == elf::ELF_NOTE_GNU);
    notes
        .find(|note| note.n_type(endian) == elf::NT_GNU_BUILD_ID)
        .map(|note| BuildId::new(note.desc()))
}

pub fn running_kernel_build_id() -> Option<BuildId> {
    let (notes, endian) = (std::fs::read("/sys/kernel/notes").ok()?, Endianness::Little);
    build_id_in(NoteIterator::<elf::FileHeader64<Endianness>>::new(endian, 4, &notes).ok()?, endian)
}
