//! Source lines and inlined calls, from DWARF.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use addr2line::{LookupContinuation, LookupResult, SplitDwarfLoad};
use cgperf_record::SourceLine;
use gimli::{EndianReader, LittleEndian, Reader as _, SectionId};
use parking_lot::Mutex;

use crate::Missing;
use crate::binary::Binary;
use crate::demangle::demangle;
use crate::units::{Dwarf, Reader, Sections, Units, empty_section};

const MAX_INLINED: usize = 64;
const MAX_PATH_BYTES: usize = 4096;

/// What a unit takes once its header and abbreviations are parsed, beyond its share of the sections.
const UNIT_BYTES: u64 = 4096;

/// Each section that is read, and how many times its size it takes once it is parsed as well.
const SECTIONS: [(SectionId, u64); 12] = [
    (SectionId::DebugCuIndex, 1),
    (SectionId::DebugTuIndex, 1),
    (SectionId::DebugInfo, 2),
    (SectionId::DebugLine, 6),
    (SectionId::DebugAbbrev, 4),
    (SectionId::DebugStr, 1),
    (SectionId::DebugLineStr, 1),
    (SectionId::DebugStrOffsets, 1),
    (SectionId::DebugAddr, 1),
    (SectionId::DebugAranges, 3),
    (SectionId::DebugRanges, 2),
    (SectionId::DebugRngLists, 4),
];

/// Nothing is read from them, but a unit cannot be taken out of a package without its parts of them.
const PACKAGE_SECTIONS: [SectionId; 5] = [
    SectionId::DebugLoc,
    SectionId::DebugLocLists,
    SectionId::DebugMacinfo,
    SectionId::DebugMacro,
    SectionId::DebugTypes,
];

/// A function that an address is in, and the line there.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Call {
    pub function: Option<String>,
    pub source: Option<SourceLine>,
}

/// The files that hold a binary's debug information.
pub struct DebugFiles<'a> {
    pub main: &'a Binary,
    /// What dwz has moved out of it, to share with other files.
    pub supplement: Option<&'a Binary>,
    /// Its split units, in one `.dwp` file.
    pub package: Option<&'a Binary>,
}

/// What reading a file's DWARF takes, and how much more it may.
struct Budget {
    used: u64,
    room: u64,
    is_exceeded: bool,
}

impl Budget {
    /// `name_of` gives a section's name in that kind of file.
    fn spend(
        &mut self,
        file: &Binary,
        name_of: fn(SectionId) -> Option<&'static str>,
        more: &[SectionId],
    ) -> Result<(), Missing> {
        let mut bytes = 0_u64;
        for (id, times) in SECTIONS.into_iter().chain(more.iter().map(|&id| (id, 1))) {
            let size =
                name_of(id).and_then(|name| file.section(name)).map_or(0, |it| file.size_of(it));
            bytes = bytes.saturating_add(size.saturating_mul(times));
        }
        self.spend_bytes(bytes)
    }

    fn spend_bytes(&mut self, bytes: u64) -> Result<(), Missing> {
        let used = self.used.saturating_add(bytes);
        if used > self.room {
            self.is_exceeded = true;
            return Err(Missing::TooLarge);
        }
        self.used = used;
        Ok(())
    }
}

fn section(
    file: &Binary,
    id: SectionId,
    name: Option<&str>,
    more: &[SectionId],
) -> Result<Reader, gimli::Error> {
    let is_wanted = SECTIONS.iter().any(|(wanted, _)| *wanted == id) || more.contains(&id);
    let bytes = match name.and_then(|name| file.section(name)).filter(|_| is_wanted) {
        Some(section) => file.read_shared(section).ok_or(gimli::Error::Io)?,
        None => Arc::default(),
    };
    Ok(EndianReader::new(bytes, LittleEndian))
}

fn read_whole(file: &Binary, budget: &mut Budget) -> Result<Sections, Missing> {
    budget.spend(file, |id| Some(id.name()), &[])?;
    let mut sections = Sections::default();
    for (id, _) in SECTIONS {
        let bytes = section(file, id, Some(id.name()), &[]).map_err(|_| Missing::Absent)?;
        sections.0.insert(id, bytes);
    }
    let mut headers = sections.dwarf().units();
    while let Ok(Some(_)) = headers.next() {
        budget.spend_bytes(UNIT_BYTES)?;
    }
    Ok(sections)
}

fn read_package(file: &Binary, budget: &mut Budget) -> Option<gimli::DwarfPackage<Reader>> {
    budget.spend(file, SectionId::dwo_name, &PACKAGE_SECTIONS).ok()?;
    let read = |id: SectionId| section(file, id, id.dwo_name(), &PACKAGE_SECTIONS);
    gimli::DwarfPackage::load(read, empty_section()).ok()
}

/// The unit from its own `.dwo` file, unless that is from another build.
fn read_split_unit(
    wanted: &SplitDwarfLoad<Reader>,
    open: impl Fn(&Path) -> Option<Binary>,
    budget: &mut Budget,
) -> Option<Dwarf> {
    let mut path = PathBuf::new();
    for part in wanted.comp_dir.iter().chain(&wanted.path) {
        path.push(OsStr::from_bytes(&part.to_slice().ok()?));
    }
    let file = open(&path)?;
    budget.spend(&file, SectionId::dwo_name, &[]).ok()?;
    let mut dwarf = Dwarf::load(|id| section(&file, id, id.dwo_name(), &[])).ok()?;
    dwarf.make_dwo(&wanted.parent);
    let mut headers = dwarf.units();
    while let Some(header) = headers.next().ok()? {
        if dwarf.unit(header).ok()?.dwo_id == Some(wanted.dwo_id) {
            return Some(dwarf);
        }
    }
    None
}

struct Parsed {
    units: Units,
    package: Option<gimli::DwarfPackage<Reader>>,
    /// It has room for all units, whether or not they have been parsed.
    budget: Budget,
    section_bytes: usize,
}

impl Parsed {
    fn bytes(&self) -> usize {
        let of_all_units = (self.budget.used as usize).saturating_sub(self.section_bytes);
        self.section_bytes + (of_all_units as f64 * self.units.parsed_share()) as usize
    }

    fn calls_at(&mut self, address: u64, open: impl Fn(&Path) -> Option<Binary>) -> Vec<Call> {
        let Self { units, package, budget, .. } = self;
        let Some(context) = units.context_for(address) else { return vec![Call::default()] };
        let line = |at: addr2line::Location<'_>| {
            let file = at.file?;
            Some(SourceLine {
                file: file[..file.floor_char_boundary(MAX_PATH_BYTES)].into(),
                line: at.line?,
                function_line: 0,
            })
        };
        let mut all = || {
            let mut lookup = context.find_frames(address);
            let mut frames = loop {
                match lookup {
                    LookupResult::Output(frames) => break frames.ok()?,
                    LookupResult::Load { load, continuation } => {
                        let packaged = package
                            .as_ref()
                            .and_then(|it| it.find_cu(load.dwo_id, &load.parent).ok()?);
                        let unit = packaged.or_else(|| read_split_unit(&load, &open, budget));
                        lookup = continuation.resume(unit.map(Arc::new));
                    }
                }
            };
            let mut calls = Vec::new();
            while let Some(frame) = frames.next().ok()? {
                let function = frame
                    .function
                    .and_then(|function| Some(demangle(&function.name.to_slice().ok()?)));
                calls.push(Call { function, source: frame.location.and_then(line) });
            }
            // An inlined call whose name is in a file that is missing counts as its caller.
            let outermost = calls.pop()?;
            calls.retain(|call| call.function.is_some());
            calls.push(outermost);
            (calls.len() <= MAX_INLINED).then_some(calls)
        };
        all().unwrap_or_else(|| {
            vec![Call {
                function: None,
                source: context.find_location(address).ok().flatten().and_then(line),
            }]
        })
    }
}

pub struct Lines {
    parsed: Mutex<Parsed>,
    /// Some units are in files of their own, which a lookup may have to read.
    pub has_split_units: bool,
    /// It grows as units are read.
    bytes: AtomicUsize,
    /// Some file was left unread, for want of memory.
    is_incomplete: AtomicBool,
}

fn has_split_units(dwarf: &Dwarf, main: &Binary) -> bool {
    let mut headers = dwarf.units();
    while let Ok(Some(header)) = headers.next() {
        // Before DWARF 5, only split units have a table of addresses.
        let is_old_skeleton = header.version() < 5 && main.section(".debug_addr").is_some();
        if is_old_skeleton || matches!(header.type_(), gimli::UnitType::Skeleton(_)) {
            return true;
        }
    }
    false
}

impl Lines {
    pub fn read(files: DebugFiles<'_>, room: u64) -> Result<Self, Missing> {
        let mut budget = Budget { used: 0, room, is_exceeded: false };
        let sections = read_whole(files.main, &mut budget)?;
        let (mut dwarf, section_bytes) = (sections.dwarf(), sections.bytes());
        if let Some(supplement) = files.supplement.and_then(|it| read_whole(it, &mut budget).ok()) {
            dwarf.set_sup(supplement.dwarf());
        }
        let package = files.package.and_then(|file| read_package(file, &mut budget));
        let has_split_units = has_split_units(&dwarf, files.main);
        let is_in_one_file = !has_split_units && dwarf.sup().is_none();
        let units = if is_in_one_file { Units::as_needed(sections) } else { Units::all(dwarf) };
        let parsed =
            Parsed { units: units.ok_or(Missing::Absent)?, package, budget, section_bytes };
        Ok(Self {
            has_split_units,
            bytes: AtomicUsize::new(parsed.bytes()),
            is_incomplete: AtomicBool::new(parsed.budget.is_exceeded),
            parsed: Mutex::new(parsed),
        })
    }

    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    pub fn is_incomplete(&self) -> bool {
        self.is_incomplete.load(Relaxed)
    }

    /// Innermost first. The last is the function that the others were inlined into. `open` is for
    /// the file of a split unit.
    pub fn calls_at(&self, address: u64, open: impl Fn(&Path) -> Option<Binary>) -> Vec<Call> {
        let mut parsed = self.parsed.lock();
        let calls = parsed.calls_at(address, open);
        self.bytes.store(parsed.bytes(), Relaxed);
        self.is_incomplete.store(parsed.budget.is_exceeded, Relaxed);
        calls
    }
}
