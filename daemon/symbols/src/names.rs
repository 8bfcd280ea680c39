//! Names for code and for variables.

use cgperf_record::{BuildId, Detail, FileOffset, Hint, LinkLayout};

use crate::demangle::demangle;
use crate::elf::Elf;
use crate::go::{GoFunction, GoInlines};
use crate::lines::Lines;
use crate::{Call, Missing, Need, Tables};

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

impl CodeName {
    /// For code in a file of which nothing is known.
    pub fn by_offset(path: &str, offset: FileOffset) -> Self {
        Self { dso: path.to_owned(), detail: Detail::Stripped, offset: offset.0, ..Self::default() }
    }
}

/// A global or static one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Variable {
    pub name: String,
    /// How far into it the address is.
    pub offset: u64,
    pub size: u64,
}

impl Tables<'_> {
    fn add_dwarf_calls(&self, address: u64, name: &mut CodeName) -> Result<(), Missing> {
        let lines = self.get::<Lines>(Need::Lines)?;
        name.calls = if lines.has_split_units {
            self.get::<Vec<Call>>(Need::SplitCalls(address))?.to_vec()
        } else {
            lines.calls_at(address, |_| None)
        };
        name.detail = Detail::Inlined;
        if lines.is_incomplete() { Err(Missing::TooLarge) } else { Ok(()) }
    }

    fn add_go_calls(&self, function: &GoFunction<'_>, name: &mut CodeName) -> Result<(), Missing> {
        let inlines = self.get::<GoInlines>(Need::GoInlines)?;
        name.calls = inlines.calls_in(function).ok_or(Missing::Absent)?;
        name.detail = Detail::Inlined;
        Ok(())
    }

    /// Where the function at `address` starts, by its unwind table or else by what is called.
    fn function_start(&self, address: u64) -> Option<u64> {
        match self.unwind_tables().and_then(|tables| tables.function_at(address)) {
            Some(function) => Some(function.start),
            None => self.called_functions()?.start_of(address),
        }
    }

    /// A symbol without a size names an address only if no other function can lie between them.
    fn symbol_at(&self, elf: &Elf, address: u64) -> Option<String> {
        let symbol = elf.function_at(address)?;
        let is_sure = symbol.is_sized
            || match self.function_start(address) {
                Some(start) if elf.is_stripped => start == symbol.start,
                Some(start) => start <= symbol.start,
                None => !elf.is_stripped,
            };
        let name = demangle(&elf.function_name(address).filter(|_| is_sure)?);
        Some(name).filter(|name| !name.is_empty())
    }

    /// `None` if the file is no ELF file, or cannot be had. Without `lines`, inlined calls count as
    /// their callers, and no DWARF is read.
    pub fn name(&self, path: &str, offset: FileOffset, lines: bool) -> Option<CodeName> {
        self.name_at(path, offset, self.elf()?.link_address(offset), lines)
    }

    /// `address` is the one that the linker gave the offset, which a debug file cannot tell.
    pub(crate) fn name_at(
        &self,
        path: &str,
        offset: FileOffset,
        address: Option<u64>,
        lines: bool,
    ) -> Option<CodeName> {
        let elf = self.elf()?;
        let mut name = CodeName {
            build_id: elf.build_id.clone(),
            layout: elf.layout(),
            detail: if elf.is_stripped { Detail::Stripped } else { Detail::Symbols },
            ..CodeName::by_offset(path, offset)
        };
        let Some(address) = address else { return Some(name) };

        let go_function = elf.go.as_ref().and_then(|table| table.function_at(address));
        if let Some(function) = &go_function {
            name.calls.push(Call { function: None, source: function.line() });
        }
        let outcome = match &go_function {
            _ if !lines => Ok(()),
            Some(function) => self.add_go_calls(function, &mut name),
            None => self.add_dwarf_calls(address, &mut name),
        };
        if elf.is_incomplete || outcome == Err(Missing::TooLarge) {
            name.hint = Some(Hint::SymbolMemory);
        }

        let outer = name.calls.pop().unwrap_or_default();
        let function = self.symbol_at(&elf, address).or(outer.function);
        if function.is_none() {
            let start = self.function_start(address);
            name.function_start = start.and_then(|start| offset.0.checked_sub(address - start));
        }
        name.calls.push(Call { function, ..outer });
        Some(name)
    }

    /// The one at the place that would be `offset` if the mapping of the file's code ran on.
    pub fn variable(&self, offset: FileOffset) -> Option<Variable> {
        self.elf()?.object_at(offset)
    }
}
