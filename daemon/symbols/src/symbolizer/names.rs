//! Names for code and for variables.

use std::path::Path;
use std::sync::Arc;

use cgperf_record::{Address, BuildId, Detail, Hint, LinkLayout, Timestamp};

use super::Symbolizer;
use crate::binary::{Binary, Source};
use crate::cache::Missing;
use crate::debug_file::{DebugFile, SupplementLink};
use crate::demangle::demangle;
use crate::elf::Elf;
use crate::go::{GoFunction, GoInlines, GoTable};
use crate::lines::{DebugFiles, Lines};
use crate::{AddressSpace, Backing, Call, Region};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CodeName {
    pub dso: String,
    pub build_id: Option<BuildId>,
    pub layout: Option<LinkLayout>,
    pub detail: Detail,
    /// In the file; or in the kernel's text, the module or the anonymous mapping.
    pub offset: u64,
    /// For a function without a name, the offset at which it starts.
    pub function_start: Option<u64>,
    /// Innermost first. All but the last were inlined.
    pub calls: Vec<Call>,
    /// What would give it a name, or a better one.
    pub hint: Option<Hint>,
}

impl Symbolizer {
    fn read_lines(&self, backing: &Backing, binary: &Binary, room: u64) -> Result<Lines, Missing> {
        let separate = binary
            .section(".debug_info")
            .is_none()
            .then(|| self.debug_file(backing, binary))
            .flatten();
        let (main, path) = match &separate {
            Some(DebugFile { binary, path }) => (binary, &**path),
            None => (binary, backing.as_path()),
        };
        main.section(".debug_info").ok_or(Missing::Absent)?;
        let roots = self.roots(backing);
        let supplement = SupplementLink::of(main).and_then(|link| {
            let download = || link.check(self.settings.debug_server.as_ref()?(&link.id)?);
            roots.supplement(&link, path).or_else(download)
        });
        let package_path = backing.as_path().with_added_extension("dwp");
        let package =
            roots.open_own(&package_path).find_map(|file| Binary::open(Source::File(file)));
        Lines::read(DebugFiles { main, supplement, package }, room)
    }

    fn add_dwarf_calls(
        &self,
        backing: &Backing,
        address: u64,
        name: &mut CodeName,
    ) -> Result<(), Missing> {
        let lines: Arc<Lines> = self.table(backing, |binary, room| {
            let lines = self.read_lines(backing, binary, room)?;
            let bytes = lines.bytes();
            Ok((lines, bytes))
        })?;
        let open_split_unit = |path: &Path| {
            // Where the compiler wrote it, or shipped beside the program.
            let beside = backing.as_path().with_file_name(path.file_name()?);
            let roots = self.roots(backing);
            let file = roots.open_own(path).chain(roots.open_own(&beside)).next();
            Binary::open(Source::File(file?))
        };
        (name.calls, name.detail) = (lines.calls_at(address, open_split_unit), Detail::Inlined);
        self.tables.resize::<Lines>(self.identity(backing).ok_or(Missing::Absent)?, lines.bytes());
        if lines.is_incomplete() { Err(Missing::TooLarge) } else { Ok(()) }
    }

    fn add_go_calls(
        &self,
        backing: &Backing,
        table: &GoTable,
        function: &GoFunction<'_>,
        name: &mut CodeName,
    ) -> Result<(), Missing> {
        let inlines = self.table(backing, |binary, room| GoInlines::read(binary, table, room))?;
        (name.calls, name.detail) =
            (inlines.calls_in(function).ok_or(Missing::Absent)?, Detail::Inlined);
        Ok(())
    }

    /// Where the function at `address` starts, by its unwind table or else by what is called.
    fn function_start(&self, backing: &Backing, address: u64) -> Option<u64> {
        let described = self.unwind_tables(backing).ok().and_then(|it| it.function_at(address));
        described
            .map(|function| function.start)
            .or_else(|| self.called_functions(backing)?.start_of(address))
    }

    /// A symbol without a size names an address only if no other function can lie between them.
    fn symbol_at<'e>(&self, backing: &Backing, elf: &'e Elf, address: u64) -> Option<&'e [u8]> {
        let symbol = elf.function_at(address)?;
        let is_sure = symbol.is_sized
            || match self.function_start(backing, address) {
                Some(start) if elf.is_stripped => start == symbol.start,
                Some(start) => start <= symbol.start,
                None => !elf.is_stripped,
            };
        is_sure.then_some(symbol.name)
    }

    /// Why a recording's file could not be read.
    fn hint_for_missing(&self, backing: &Backing) -> Option<Hint> {
        self.settings
            .recorded
            .as_ref()
            .filter(|it| !it.of_this_boot && backing.is_file() && !backing.may_hold_jit())?;
        Some(if self.recorded_build_id(backing).is_some() {
            Hint::BuildNotFound
        } else {
            Hint::NoBuildId
        })
    }

    /// Whether a file with an ELF header lies behind the mapping.
    pub fn is_elf(&self, backing: &Backing) -> bool {
        self.elf(backing).is_some()
    }

    /// Without `lines`, inlined calls count as their callers, and no DWARF is read.
    pub fn user_code(&self, region: &Region, address: Address, lines: bool) -> CodeName {
        let (backing, offset) = (&region.backing, region.offset_of(address));
        let mut name = CodeName {
            dso: backing.path().into_owned(),
            build_id: self.build_id(backing),
            detail: Detail::Stripped,
            offset: offset.0,
            ..CodeName::default()
        };
        let Some(elf) = self.elf(backing) else {
            return CodeName { hint: self.hint_for_missing(backing), ..name };
        };
        name.layout = elf.layout();
        name.detail = if elf.is_stripped { Detail::Stripped } else { Detail::Symbols };
        let Some(address) = elf.link_address(offset) else { return name };

        let of_go = elf.go.as_ref().and_then(|table| Some((table, table.function_at(address)?)));
        name.calls.extend(of_go.iter().map(|(_, it)| Call { function: None, source: it.line() }));
        let outcome = match &of_go {
            _ if !lines => Ok(()),
            Some((table, function)) => self.add_go_calls(backing, table, function, &mut name),
            None => self.add_dwarf_calls(backing, address, &mut name),
        };
        if elf.is_incomplete || outcome == Err(Missing::TooLarge) {
            name.hint = Some(Hint::SymbolMemory);
        }

        let outer = name.calls.pop().unwrap_or_default();
        let symbol = self.symbol_at(backing, &elf, address).map(demangle);
        let function = symbol.filter(|name| !name.is_empty()).or(outer.function);
        if function.is_none() {
            let start = self.function_start(backing, address);
            name.function_start = start.and_then(|start| offset.0.checked_sub(address - start));
        }
        name.calls.push(Call { function, ..outer });
        name
    }

    /// For a global or static variable at `address`: where its file's code is, its name, and how
    /// far into it that address is.
    pub fn variable(
        &self,
        space: &AddressSpace,
        address: Address,
        time: Timestamp,
    ) -> Option<(Address, String, u64)> {
        space.files_around(address, time).into_iter().flatten().find_map(|region| {
            let elf = self.elf(&region.backing)?;
            elf.object_at(region.offset_of(address))
                .map(|(name, inside)| (region.start, demangle(name), inside))
        })
    }
}
