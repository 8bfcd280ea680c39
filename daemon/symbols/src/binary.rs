//! An ELF file's headers, and its sections on demand.

use std::io::{Cursor, Read};
use std::ops::Range;
use std::sync::Arc;

use cgperf_record::BuildId;
use object::read::elf::{FileHeader, NoteIterator, ProgramHeader, SectionHeader};
use object::{Endianness, elf, pod};

use crate::FileError;
use crate::instructions::Machine;
use crate::source::{Contents, Source};
use crate::table::name_at;

pub const ENDIAN: Endianness = Endianness::Little;
const MAX_SEGMENTS: usize = 256;
const MAX_SMALL_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug)]
pub struct Segment {
    pub file: Range<u64>,
    pub address: u64,
    pub executable: bool,
}

impl Segment {
    /// Where in the file the byte at a link-time address is.
    pub fn offset_of(&self, address: u64) -> Option<u64> {
        let offset = self.file.start.checked_add(address.checked_sub(self.address)?)?;
        (offset < self.file.end).then_some(offset)
    }
}

#[derive(Debug)]
pub struct Section {
    pub addresses: Range<u64>,
    pub is_code: bool,
    /// For a symbol table, the index of its strings.
    pub link: usize,
    name: Vec<u8>,
    /// Empty where the file only describes it, as a debug file does code.
    file: Range<u64>,
    is_compressed: bool,
}

pub struct Binary {
    pub source: Arc<Source>,
    pub build_id: Option<BuildId>,
    pub is_64_bit: bool,
    pub is_arm: bool,
    machine: Option<Machine>,
    pub position_independent: bool,
    pub entry: u64,
    pub segments: Vec<Segment>,
    pub sections: Vec<Section>,
}

impl Binary {
    /// What is no ELF file counts as absent.
    pub fn open(contents: Arc<dyn Contents>) -> Result<Self, FileError> {
        let source = Arc::new(Source::new(contents)?);
        let binary = match source.read(0, 6).as_deref() {
            Some([0x7f, b'E', b'L', b'F', 2, 1]) => {
                Self::open_as::<elf::FileHeader64<Endianness>>(source.clone())
            }
            Some([0x7f, b'E', b'L', b'F', 1, 1]) => {
                Self::open_as::<elf::FileHeader32<Endianness>>(source.clone())
            }
            _ => None,
        };
        if source.has_failed() {
            return Err(FileError::Passing);
        }
        binary.ok_or(FileError::Absent)
    }

    /// So does a file with another build id.
    pub fn of_build(contents: Arc<dyn Contents>, wanted: &BuildId) -> Result<Self, FileError> {
        let binary = Self::open(contents)?;
        match &binary.build_id {
            Some(id) if id.matches(wanted) => Ok(binary),
            _ => Err(FileError::Absent),
        }
    }

    fn open_as<H: FileHeader<Endian = Endianness>>(source: Arc<Source>) -> Option<Self> {
        let start = source.read(0, size_of::<H>() as u64)?;
        let header: &H = pod::from_bytes(&start).ok()?.0;
        let count = usize::from(header.e_phnum(ENDIAN)).min(MAX_SEGMENTS);
        let program = source
            .read(header.e_phoff(ENDIAN).into(), (count * size_of::<H::ProgramHeader>()) as u64)?;
        let (mut segments, mut build_id) = (Vec::new(), None);
        for segment in pod::slice_from_all_bytes::<H::ProgramHeader>(&program).unwrap_or_default() {
            let (offset, size) = segment.file_range(ENDIAN);
            if segment.p_type(ENDIAN) == elf::PT_LOAD {
                let executable = segment.p_flags(ENDIAN).contains(elf::PF_X);
                segments.push(Segment {
                    file: offset..offset.saturating_add(size),
                    address: segment.p_vaddr(ENDIAN).into(),
                    executable,
                });
            } else if segment.p_type(ENDIAN) == elf::PT_NOTE && size < 1 << 16 {
                let notes = source.read(offset, size).unwrap_or_default();
                build_id = build_id.or_else(|| {
                    build_id_in(
                        NoteIterator::<H>::new(ENDIAN, segment.p_align(ENDIAN), &notes).ok()?,
                    )
                });
            }
        }
        let mut binary = Self {
            // Without sections the build id is still worth having.
            sections: read_sections(header, &source).unwrap_or_default(),
            is_64_bit: header.is_type_64(),
            is_arm: header.e_machine(ENDIAN) == elf::EM_AARCH64,
            machine: match header.e_machine(ENDIAN) {
                elf::EM_X86_64 => Some(Machine::X86),
                elf::EM_AARCH64 => Some(Machine::Arm),
                _ => None,
            },
            position_independent: header.e_type(ENDIAN) == elf::ET_DYN,
            entry: header.e_entry(ENDIAN).into(),
            source,
            build_id,
            segments,
        };
        // Go's linker can leave it out of the segments.
        binary.build_id = binary
            .build_id
            .take()
            .or_else(|| build_id_in_notes(&binary.read_small(".note.gnu.build-id")?));
        Some(binary)
    }

    /// `None` unless the file has its contents.
    pub fn section(&self, name: &str) -> Option<&Section> {
        self.sections
            .iter()
            .find(|section| section.name == name.as_bytes() && !section.file.is_empty())
    }

    /// Its method, its size once unpacked, and the size of this header.
    fn compression(&self, section: &Section) -> Option<(u32, u64, u64)> {
        let header = self.source.read(section.file.start, 24).filter(|_| self.is_64_bit)?;
        Some((
            u32::from_le_bytes(*header.first_chunk()?),
            u64::from_le_bytes(*header[8..].first_chunk()?),
            24,
        ))
    }

    /// What reading it would take. A header can claim anything, so check this first.
    pub fn size_of(&self, section: &Section) -> u64 {
        let unpacked = section.is_compressed.then(|| self.compression(section)).flatten();
        unpacked.map_or(0, |(_, size, _)| size).max(section.file.end - section.file.start)
    }

    /// What gives a compressed section's contents, and their size.
    fn unpacker(&self, section: &Section) -> Option<(Box<dyn Read>, u64)> {
        let stored = self.source.read(section.file.start, section.file.end - section.file.start)?;
        let (method, size, header) = self.compression(section)?;
        let mut packed = Cursor::new(stored);
        packed.set_position(header);
        match method {
            1 => Some((Box::new(flate2::bufread::ZlibDecoder::new(packed)), size)),
            2 => Some((Box::new(zstd::Decoder::with_buffer(packed).ok()?), size)),
            _ => None,
        }
    }

    pub fn read(&self, section: &Section) -> Option<Vec<u8>> {
        if !section.is_compressed {
            return self.source.read(section.file.start, section.file.end - section.file.start);
        }
        let (unpacker, size) = self.unpacker(section)?;
        let mut bytes = Vec::with_capacity(size as usize);
        unpacker.take(size).read_to_end(&mut bytes).ok().map(|_| bytes)
    }

    /// Making an `Arc` of [`Self::read`] would hold a large section twice.
    pub fn read_shared(&self, section: &Section) -> Option<Arc<[u8]>> {
        let zeros = |size| std::iter::repeat_n(0, size).collect::<Arc<[u8]>>();
        let Range { start, end } = section.file;
        if !section.is_compressed {
            let mut bytes = zeros(self.source.size_within(start, end - start)?);
            return self.source.read_into(Arc::get_mut(&mut bytes)?, start).map(|()| bytes);
        }
        let (mut unpacker, size) = self.unpacker(section)?;
        let mut bytes = zeros(size as usize);
        unpacker.read_exact(Arc::get_mut(&mut bytes)?).ok().map(|()| bytes)
    }

    /// Up to `size` bytes from a link-time address, as far as its segment goes.
    pub fn read_at(&self, address: u64, size: u64) -> Option<Vec<u8>> {
        let place = file_range(&self.segments, address, size)?;
        self.source.read(place.start, place.end - place.start)
    }

    /// Whether its instructions are of a kind that we decode.
    pub fn machine(&self) -> Option<Machine> {
        self.machine.filter(|_| self.is_64_bit)
    }

    pub fn read_small(&self, name: &str) -> Option<Vec<u8>> {
        self.read(self.section(name).filter(|section| self.size_of(section) <= MAX_SMALL_BYTES)?)
    }
}

fn read_sections<H: FileHeader<Endian = Endianness>>(
    header: &H,
    source: &Source,
) -> Option<Vec<Section>> {
    let size = usize::from(header.e_shnum(ENDIAN)) * size_of::<H::SectionHeader>();
    let bytes = source.read(header.e_shoff(ENDIAN).into(), size as u64)?;
    let headers = pod::slice_from_all_bytes::<H::SectionHeader>(&bytes).ok()?;
    let (offset, size) = headers.get(header.e_shstrndx(ENDIAN).0 as usize)?.file_range(ENDIAN)?;
    let names = source.read(offset, size.min(MAX_SMALL_BYTES))?;
    let section = |section: &H::SectionHeader| {
        let ((offset, size), address): (_, u64) =
            (section.file_range(ENDIAN).unwrap_or_default(), section.sh_addr(ENDIAN).into());
        let name = names.get(section.sh_name(ENDIAN) as usize..).unwrap_or_default();
        Section {
            addresses: address..address.saturating_add(section.sh_size(ENDIAN).into()),
            is_code: section.sh_flags(ENDIAN).contains(elf::SHF_EXECINSTR),
            link: section.sh_link(ENDIAN) as usize,
            name: name_at(&name[..name.len().min(64)], 0).to_vec(),
            file: offset..offset.saturating_add(size),
            is_compressed: section.sh_flags(ENDIAN).contains(elf::SHF_COMPRESSED),
        }
    };
    Some(headers.iter().map(section).collect())
}

fn build_id_in<H: FileHeader<Endian = Endianness>>(notes: NoteIterator<'_, H>) -> Option<BuildId> {
    let mut notes = notes.map_while(Result::ok).filter(|note| note.name() == elf::ELF_NOTE_GNU);
    notes
        .find(|note| note.n_type(ENDIAN) == elf::NT_GNU_BUILD_ID && note.desc().len() <= 64)
        .map(|note| BuildId::new(note.desc()))
}

pub fn build_id_in_notes(notes: &[u8]) -> Option<BuildId> {
    build_id_in(NoteIterator::<elf::FileHeader64<Endianness>>::new(ENDIAN, 4, notes).ok()?)
}

pub fn has_build_id(contents: Arc<dyn Contents>, wanted: &BuildId) -> bool {
    Binary::of_build(contents, wanted).is_ok()
}

/// Where in the file up to `size` bytes from a link-time address are, as far as their segment goes.
pub fn file_range(segments: &[Segment], address: u64, size: u64) -> Option<Range<u64>> {
    segments.iter().find_map(|segment| {
        let offset = segment.offset_of(address)?;
        Some(offset..offset + size.min(segment.file.end - offset))
    })
}
