//! Where a build of V8 keeps things. Its `v8dbg_` symbols say most of that.

use cgperf_symbols::Exports;

use crate::memory::number_in;

const VERSIONS: std::ops::RangeInclusive<usize> = 11..=14;

/// Byte offsets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Probe {
    /// Of the `SharedFunctionInfo` in a `JSFunction`.
    pub shared: u16,
    /// Of two 32-bit words in that, which make its stamp. The last is the highest.
    pub stamp: [u16; 2],
    /// Of its script, where the stamp needs that one's id too, and else 0.
    pub script: u16,
}

impl Probe {
    pub const SCRIPT_ID: usize = 64;
}

/// Numbers of instance types.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Types {
    pub shared: u16,
    pub script: u16,
    pub scope: u16,
    pub code: u16,
    pub instructions: u16,
    pub bytecode: u16,
}

/// Byte offsets, unless said otherwise.
#[derive(Clone, Copy, Debug, Default)]
pub struct Layout {
    pub(crate) probe: Probe,
    pub(super) types: Types,
    pub(super) shared_name: usize,
    pub(super) shared_script: usize,
    /// In words after the map.
    pub(super) scope_first_variable: usize,
    pub(super) bytecode_start: usize,
    pub(super) bytecode_positions: usize,
    pub(super) instructions_start: usize,
    pub(super) code_data: usize,
    pub(super) code_flags: usize,
    pub(super) code_size: usize,
    /// The number of that kind of code. Optimised code has the higher ones.
    pub(super) baseline: u32,
    /// Indexes in the deoptimisation data.
    pub(super) data_literals: usize,
    pub(super) data_inlinings: usize,
    /// How many flags lie below each offset in a table of positions.
    pub(super) position_flags: u32,
}

impl Layout {
    pub fn new(exports: &Exports) -> Option<Self> {
        // The ends of the names change with the fields' types.
        let find = |prefix: &str| {
            let longer = || exports.symbols.iter().find(|it| it.name.starts_with(prefix));
            let symbol = exports.get(prefix).or_else(longer)?;
            let value = number_in(&symbol.initial, 0, 4).unwrap_or(0);
            u16::try_from(value).ok().filter(|&value| value < 4096)
        };
        let value = |name: &str| find(&format!("v8dbg_{name}")).map(usize::from);
        let instance_type = |name: &str| find(&format!("v8dbg_type_{name}__"));
        let major = usize::from(find("_ZN2v88internal7Version6major_E")?);
        if !VERSIONS.contains(&major) || value("TaggedSize")? != 8 {
            return None;
        }
        let shared_name = value("class_SharedFunctionInfo__name_or_scope_info__")?;
        let shared_script = value("class_SharedFunctionInfo__script")?;
        let literal_id = value("class_SharedFunctionInfo__flags__")? + 4;
        // From version 12, a number that no other function has follows.
        let (stamp, script) = match major {
            11 => ([literal_id, literal_id], shared_script.min(literal_id)),
            _ => ([literal_id, literal_id + 4], 0),
        };
        let bytecode_start = value("class_BytecodeArray__data__")?;
        let flags = value("class_Code__flags__").unwrap_or(48);
        Some(Self {
            probe: Probe {
                shared: value("class_JSFunction__shared__")? as u16,
                stamp: stamp.map(|offset| offset.min(240) as u16),
                script: script.min(240) as u16,
            },
            types: Types {
                shared: instance_type("SharedFunctionInfo")?,
                script: instance_type("Script")?,
                scope: instance_type("ScopeInfo")?,
                code: instance_type("Code")?,
                instructions: instance_type("InstructionStream")?,
                bytecode: instance_type("BytecodeArray")?,
            },
            shared_name,
            shared_script,
            scope_first_variable: value("scopeinfo_idx_first_vars")?,
            bytecode_start,
            bytecode_positions: if bytecode_start < 64 { 32 } else { 24 },
            instructions_start: value("class_InstructionStream__instruction_start__")?,
            code_data: value("class_Code__deoptimization_data__").unwrap_or(8),
            code_flags: flags,
            code_size: value("class_Code__instruction_size__").unwrap_or(56),
            baseline: value("CodeKindBaseline")? as u32,
            data_literals: value("DeoptimizationDataLiteralArrayIndex")?,
            data_inlinings: value("DeoptimizationDataInliningPositionsIndex")?,
            position_flags: if major >= 14 { 2 } else { 1 },
        })
    }
}
