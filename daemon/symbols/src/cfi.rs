//! A file's `.eh_frame` and `.debug_frame`: for each address, where its caller's registers are.

use gimli::{
    BaseAddresses, CieOrFde, DebugFrame, EhFrame, EndianSlice, LittleEndian, UnwindContext,
    UnwindSection,
};

use crate::Missing;
use crate::binary::Binary;

type Slice<'a> = EndianSlice<'a, LittleEndian>;

/// A value, in terms of the frame's registers and its canonical frame address.
#[derive(Debug, PartialEq, Eq)]
pub enum CfaRule {
    Register(u16, i64),
    FromFrame(i64),
    Expression(Box<[u8]>),
}

#[derive(Debug, PartialEq, Eq)]
pub enum RegisterRule {
    StoredAt(CfaRule),
    Is(CfaRule),
    Lost,
}

/// Registers that are not listed are the same in the caller.
#[derive(Debug, PartialEq, Eq)]
pub struct Rules {
    pub frame: CfaRule,
    pub registers: Vec<(u16, RegisterRule)>,
    pub return_address: u16,
    pub is_signal_frame: bool,
    /// The C library calls `main`, or a thread's function, from here.
    pub is_start_up: bool,
}

struct Table {
    bytes: Vec<u8>,
    bases: BaseAddresses,
    is_debug_frame: bool,
    /// By start.
    index: Vec<Function>,
}

#[derive(Clone, Copy)]
struct Function {
    start: u64,
    length: u32,
    /// Where its entry is in the table.
    offset: u32,
}

fn index_of<'a>(section: impl UnwindSection<Slice<'a>>, bases: &BaseAddresses) -> Vec<Function> {
    let (mut entries, mut index) = (section.entries(bases), Vec::new());
    while let Ok(Some(entry)) = entries.next() {
        if let CieOrFde::Fde(partial) = entry
            && let Ok(entry) = partial.parse(UnwindSection::cie_from_offset)
            && let (Ok(length @ 1..), Ok(offset)) =
                (entry.len().try_into(), entry.offset().try_into())
        {
            index.push(Function { start: entry.initial_address(), length, offset });
        }
    }
    index.sort_unstable_by_key(|function| function.start);
    index.shrink_to_fit();
    index
}

fn rules_in<'a, S: UnwindSection<Slice<'a>>>(
    section: S,
    bases: &BaseAddresses,
    offset: usize,
    address: u64,
) -> Option<Rules> {
    const LAST_GENERAL_REGISTER: u16 = 31;
    let (entry, mut context) = (
        section.fde_from_offset(bases, offset.into(), S::cie_from_offset).ok()?,
        UnwindContext::new(),
    );
    let row = entry.unwind_info_for_address(&section, bases, &mut context, address).ok()?;
    let cfa_rule = |expression: &gimli::UnwindExpression<usize>| {
        Some(CfaRule::Expression(
            expression
                .get(&section)
                .ok()?
                .0
                .slice()
                .get(..)
                .filter(|code| code.len() <= 256)?
                .into(),
        ))
    };
    let register_rule = |rule: &gimli::RegisterRule<usize>| {
        Some(match rule {
            gimli::RegisterRule::Offset(offset) => {
                RegisterRule::StoredAt(CfaRule::FromFrame(*offset))
            }
            gimli::RegisterRule::ValOffset(offset) => RegisterRule::Is(CfaRule::FromFrame(*offset)),
            gimli::RegisterRule::Register(other) => RegisterRule::Is(CfaRule::Register(other.0, 0)),
            gimli::RegisterRule::Expression(expression) => {
                RegisterRule::StoredAt(cfa_rule(expression)?)
            }
            gimli::RegisterRule::ValExpression(expression) => {
                RegisterRule::Is(cfa_rule(expression)?)
            }
            _ => RegisterRule::Lost,
        })
    };
    let changed = row.registers().filter(|(register, rule)| {
        register.0 <= LAST_GENERAL_REGISTER && *rule != gimli::RegisterRule::SameValue
    });
    Some(Rules {
        frame: match row.cfa() {
            gimli::CfaRule::RegisterAndOffset { register, offset } => {
                CfaRule::Register(register.0, *offset)
            }
            gimli::CfaRule::Expression(expression) => cfa_rule(expression)?,
        },
        registers: changed
            .map(|(register, rule)| Some((register.0, register_rule(rule)?)))
            .collect::<Option<_>>()?,
        return_address: entry.cie().return_address_register().0,
        is_signal_frame: entry.is_signal_trampoline(),
        is_start_up: false,
    })
}

pub struct UnwindTables {
    tables: Vec<Table>,
    vendor: gimli::Vendor,
}

impl UnwindTables {
    /// Returns them with their size.
    pub fn read(
        binary: &Binary,
        debug_file: Option<&Binary>,
        room: u64,
    ) -> Result<(Self, usize), Missing> {
        let vendor = if binary.is_arm { gimli::Vendor::AArch64 } else { gimli::Vendor::Default };
        let (mut all, mut size) = (Self { tables: Vec::new(), vendor }, 0_u64);

        for (file, name) in [(binary, ".eh_frame"), (debug_file.unwrap_or(binary), ".debug_frame")]
        {
            let Some(section) = file.section(name) else { continue };
            // The index is smaller than the table.
            size = Some(size.saturating_add(file.size_of(section).saturating_mul(2)))
                .filter(|&size| size <= room)
                .ok_or(Missing::TooLarge)?;
            let (bytes, bases) = (
                file.read(section).ok_or(Missing::Absent)?,
                BaseAddresses::default().set_eh_frame(section.addresses.start),
            );
            let is_debug_frame = name == ".debug_frame";
            let index = if is_debug_frame {
                index_of(all.debug_frame(&bytes), &bases)
            } else {
                index_of(all.eh_frame(&bytes), &bases)
            };
            all.tables.push(Table { bytes, bases, is_debug_frame, index });
        }
        let size =
            all.tables.iter().map(|table| table.bytes.len() + size_of_val(&table.index[..])).sum();
        Ok((all, size))
    }

    fn eh_frame<'a>(&self, bytes: &'a [u8]) -> EhFrame<Slice<'a>> {
        let mut section = EhFrame::new(bytes, LittleEndian);
        section.set_vendor(self.vendor);
        section
    }

    fn debug_frame<'a>(&self, bytes: &'a [u8]) -> DebugFrame<Slice<'a>> {
        let mut section = DebugFrame::new(bytes, LittleEndian);
        section.set_vendor(self.vendor);
        section
    }

    fn find(&self, address: u64) -> Option<(&Table, Function)> {
        self.tables.iter().find_map(|table| {
            let function =
                *table.index[..table.index.partition_point(|it| it.start <= address)].last()?;
            (address - function.start < function.length.into()).then_some((table, function))
        })
    }

    /// The addresses of the function that `address` is in.
    pub fn function_at(&self, address: u64) -> Option<std::ops::Range<u64>> {
        let (_, Function { start, length, .. }) = self.find(address)?;
        Some(start..start.saturating_add(length.into()))
    }

    pub fn rules_at(&self, address: u64) -> Option<Rules> {
        let (Table { bytes, bases, is_debug_frame, .. }, function) = self.find(address)?;
        match is_debug_frame {
            true => rules_in(self.debug_frame(bytes), bases, function.offset as usize, address),
            false => rules_in(self.eh_frame(bytes), bases, function.offset as usize, address),
        }
    }
}
