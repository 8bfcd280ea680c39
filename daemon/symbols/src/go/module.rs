//! Finding Go's function table, and the runtime's description of its module, in a linked file.
//!
//! An outside linker gives neither a section of its own, and in a position-independent file their
//! addresses are only in relocations.

use cgperf_record::Words;

use crate::Missing;
use crate::binary::Binary;

/// Words of `runtime.moduledata`.
const MODULE_WORDS: usize = 48;
const NAMES: usize = 1;
const RECORDS: usize = 13;
const RECORDS_LENGTH: usize = 14;
const TEXT: usize = 22;
/// The address of the functions' data is one of these. It moves from release to release.
const FUNCTION_DATA: std::ops::Range<usize> = 37..MODULE_WORDS;
/// Words of the table's header.
const TEXT_IN_HEADER: usize = 3;
const NAMES_IN_HEADER: usize = 4;

pub struct Found {
    pub table: Vec<u8>,
    /// The address of `runtime.text`, from which the table counts.
    pub text: u64,
    pub function_data_candidates: Vec<u64>,
}

struct Search<'a> {
    binary: &'a Binary,
    room: u64,
    /// Each address that the loader fills in, and with what.
    relocations: Vec<(u64, u64)>,
}

fn is_header(bytes: &[u8]) -> bool {
    matches!(bytes, [0xf0 | 0xf1, 0xff, 0xff, 0xff, 0, 0, 1 | 4, 8, ..])
}

impl Search<'_> {
    /// The section's address and its bytes.
    fn read(&self, name: &str) -> Result<(u64, Vec<u8>), Missing> {
        let section = self.binary.section(name).ok_or(Missing::Absent)?;
        if self.binary.size_of(section) > self.room {
            return Err(Missing::TooLarge);
        }
        Ok((section.addresses.start, self.binary.read(section).ok_or(Missing::Absent)?))
    }

    fn read_relocations(&mut self) {
        const RELATIVE: [u64; 2] = [8, 1027];
        for name in [".rela.dyn", ".rela"] {
            let (_, bytes) = self.read(name).unwrap_or_default();
            for relocation in bytes.as_chunks().0.as_chunks::<3>().0 {
                let [address, kind, value] = relocation.map(u64::from_le_bytes);
                self.relocations.extend(RELATIVE.contains(&kind).then_some((address, value)));
            }
        }
    }

    fn words_at(&self, start: u64) -> Option<Vec<u64>> {
        let bytes = self.binary.read_at(start, 8 * MODULE_WORDS as u64)?;
        let mut words: Vec<_> = Words::new(&bytes).iter().collect();
        for &(address, value) in &self.relocations {
            if let Some(word) = words.get_mut((address.wrapping_sub(start) / 8) as usize) {
                *word = value;
            }
        }
        Some(words).filter(|words| words.len() == MODULE_WORDS)
    }

    /// The module starts with the address of its table, and then that of the table's names.
    fn module_of(&self, table: u64, header: &[u8]) -> Option<Vec<u64>> {
        const MAX_CANDIDATES: usize = 16;
        let names = table.checked_add(Words::new(header).get(NAMES_IN_HEADER)?)?;
        let relocated = self.relocations.iter().filter(|(_, value)| *value == table);
        let in_place = [".go.module", ".noptrdata"].into_iter().flat_map(|name| {
            let (start, bytes) = self.read(name).unwrap_or_default();
            let words = (0..).zip(Words::new(&bytes).iter()).filter(|(_, word)| *word == table);
            words.map(|(index, _)| start.wrapping_add(8 * index)).collect::<Vec<_>>()
        });
        let candidates = relocated.map(|(address, _)| *address).chain(in_place);
        candidates
            .take(MAX_CANDIDATES)
            .filter_map(|at| self.words_at(at))
            .find(|words| words[NAMES] == names)
    }

    fn in_own_section(&self, name: &str) -> Result<Found, Missing> {
        let (address, table) = self.read(name)?;
        if let Some(module) = self.module_of(address, &table) {
            return Ok(Found::new(table, &module));
        }
        let text = Words::new(&table).get(TEXT_IN_HEADER).filter(|&text| text != 0);
        Ok(Found {
            text: text.ok_or(Missing::Absent)?,
            table,
            function_data_candidates: Vec::new(),
        })
    }

    fn among_other_data(&self) -> Result<Found, Missing> {
        const MAX_CANDIDATES: usize = 16;
        let (start, data) = self.read(".data.rel.ro")?;
        let headers = (0..data.len()).step_by(8).filter(|&at| is_header(&data[at..]));
        let found = headers.take(MAX_CANDIDATES).find_map(|at| {
            let address = start.checked_add(at as u64)?;
            let module = self.module_of(address, &data[at..])?;
            let length =
                module[RECORDS].checked_add(module[RECORDS_LENGTH])?.checked_sub(address)?;
            Some(Found::new(data[at..].get(..length as usize)?.to_vec(), &module))
        });
        found.ok_or(Missing::Absent)
    }
}

impl Found {
    fn new(table: Vec<u8>, module: &[u64]) -> Self {
        Self { table, text: module[TEXT], function_data_candidates: module[FUNCTION_DATA].to_vec() }
    }
}

/// Reads no section of more than `room` bytes.
pub fn find(binary: &Binary, room: u64) -> Result<Found, Missing> {
    let own_section = [".gopclntab", ".data.rel.ro.gopclntab"]
        .into_iter()
        .find(|name| binary.section(name).is_some());
    if own_section.is_none() && binary.section(".go.buildinfo").is_none() {
        return Err(Missing::Absent);
    }
    let mut search = Search { binary, room, relocations: Vec::new() };
    search.read_relocations();
    own_section.map_or_else(|| search.among_other_data(), |name| search.in_own_section(name))
}
