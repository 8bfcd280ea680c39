//! Parses a file's DWARF one compilation unit at a time.
//!
//! A library has thousands of units, and a profile meets a few. Parsing the heads of all would take
//! more memory than the sections themselves.

use std::ops::Range;
use std::sync::Arc;

use gimli::{EndianReader, LittleEndian, SectionId};
use hashbrown::HashMap;

pub type Reader = EndianReader<LittleEndian, Arc<[u8]>>;
pub type Dwarf = gimli::Dwarf<Reader>;
pub type Context = addr2line::Context<Reader>;

pub fn empty_section() -> Reader {
    EndianReader::new(Arc::default(), LittleEndian)
}

#[derive(Clone, Default)]
pub struct Sections(pub HashMap<SectionId, Reader>);

impl Sections {
    fn get(&self, id: SectionId) -> Reader {
        self.0.get(&id).cloned().unwrap_or_else(empty_section)
    }

    pub fn dwarf(&self) -> Dwarf {
        let Ok(dwarf) = Dwarf::load(|id| Ok::<_, std::convert::Infallible>(self.get(id)));
        dwarf
    }

    pub fn bytes(&self) -> usize {
        self.0.values().map(|section| section.bytes().len()).sum()
    }
}

struct UnitCode {
    addresses: Range<u64>,
    /// Where the unit is in `.debug_info`.
    unit: Range<usize>,
}

/// By address. `None` if some address is in two units, since then each must be tried.
fn index_of(dwarf: &Dwarf) -> Option<Vec<UnitCode>> {
    let mut listed = HashMap::<usize, Vec<gimli::Range>>::new();
    let mut sets = dwarf.debug_aranges.headers();
    while let Some(set) = sets.next().ok()? {
        let (ranges, mut entries) =
            (listed.entry(set.debug_info_offset().0).or_default(), set.entries());
        while let Some(entry) = entries.next().ok()? {
            ranges.push(entry.range());
        }
    }
    let (mut index, mut headers) = (Vec::new(), dwarf.units());
    while let Some(header) = headers.next().ok()? {
        let start = header.debug_info_offset()?.0;
        let unit = start..start + header.length_including_self();
        let mut ranges = listed.remove(&start).unwrap_or_default();
        if ranges.is_empty() {
            let mut own = dwarf.unit_ranges(&dwarf.unit(header).ok()?).ok()?;
            while let Some(range) = own.next().ok()? {
                ranges.push(range);
            }
        }
        // The linker moves code that it has dropped to address 0.
        let kept = ranges.into_iter().filter(|range| 0 < range.begin && range.begin < range.end);
        index.extend(kept.map(|it| UnitCode { addresses: it.begin..it.end, unit: unit.clone() }));
    }
    index.sort_by_key(|code| code.addresses.start);
    // A function in a header file is listed by each unit that has it.
    index.dedup_by_key(|code| code.addresses.clone());
    index.shrink_to_fit();
    index.is_sorted_by(|a, b| a.addresses.end <= b.addresses.start).then_some(index)
}

/// Whether the only unit of `dwarf` has the names of its functions itself.
fn stands_alone(dwarf: &Dwarf) -> Option<bool> {
    let header = dwarf.units().next().ok()??;
    let abbreviations = dwarf.abbreviations(&header).ok()?;
    let mut entries = header.entries_raw(&abbreviations, None).ok()?;
    let leads_elsewhere = |attribute: &gimli::AttributeSpecification| {
        matches!(attribute.name(), gimli::DW_AT_abstract_origin | gimli::DW_AT_specification)
            && matches!(attribute.form(), gimli::DW_FORM_ref_addr | gimli::DW_FORM_indirect)
    };
    while !entries.is_empty() {
        let Some(entry) = entries.read_abbreviation().ok()? else { continue };
        if entry.attributes().iter().any(leads_elsewhere) {
            return Some(false);
        }
        entries.skip_attributes(entry.attributes()).ok()?;
    }
    Some(true)
}

pub struct SingleUnits {
    sections: Sections,
    index: Vec<UnitCode>,
    /// By the unit's offset.
    parsed: HashMap<usize, Context>,
    parsed_length: usize,
}

pub enum Units {
    Single(SingleUnits),
    All(Context),
}

impl SingleUnits {
    fn unit_at(&self, address: u64) -> Option<Range<usize>> {
        let after = self.index.partition_point(|code| code.addresses.start <= address);
        let code = self.index[..after].last()?;
        code.addresses.contains(&address).then(|| code.unit.clone())
    }

    /// `None` if the unit cannot be read without the others.
    fn parse(&mut self, unit: &Range<usize>) -> Option<()> {
        if self.parsed.contains_key(&unit.start) {
            return Some(());
        }
        let mut alone = self.sections.clone();
        alone.0.remove(&SectionId::DebugAranges);
        let info = self.sections.get(SectionId::DebugInfo);
        alone.0.insert(SectionId::DebugInfo, info.range(unit.clone()));
        let dwarf = Some(alone.dwarf()).filter(|dwarf| stands_alone(dwarf) == Some(true))?;
        self.parsed.insert(unit.start, Context::from_dwarf(dwarf).ok()?);
        self.parsed_length += unit.len();
        Some(())
    }
}

impl Units {
    pub fn all(dwarf: Dwarf) -> Option<Self> {
        Context::from_dwarf(dwarf).ok().map(Self::All)
    }

    /// One at a time, if the file allows.
    pub fn as_needed(sections: Sections) -> Option<Self> {
        let Some(index) = index_of(&sections.dwarf()) else { return Self::all(sections.dwarf()) };
        Some(Self::Single(SingleUnits {
            sections,
            index,
            parsed: HashMap::new(),
            parsed_length: 0,
        }))
    }

    /// `None` if no unit has the address.
    pub fn context_for(&mut self, address: u64) -> Option<&Context> {
        if let Self::Single(units) = self
            && units.parse(&units.unit_at(address)?).is_none()
        {
            *self = Self::all(units.sections.dwarf())?;
        }
        match self {
            Self::Single(units) => units.parsed.get(&units.unit_at(address)?.start),
            Self::All(context) => Some(context),
        }
    }

    /// From 0 to 1, by length.
    pub fn parsed_share(&self) -> f64 {
        let Self::Single(units) = self else { return 1.0 };
        let length = units.sections.get(SectionId::DebugInfo).bytes().len();
        units.parsed_length as f64 / length.max(1) as f64
    }
}
