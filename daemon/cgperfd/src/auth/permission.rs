//! All that a caller can be allowed to do, and the least role that may.

use cgperf_pipeline::Exposure;

use crate::config::Role;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission {
    ReadSums,
    RunSessions,
    StopSessions,
    SeeDataAddresses,
    StopDeclaredSessions,
    TransferRecordings,
    ReadCode,
    ReadRecordings,
    KeepRecordings,
    ReplaySessions,
    FilterOnAddresses,
    ReadAddressFilters,
    SampleRegisters,
    KeepStackBytes,
    SamplePhysicalAddresses,
    /// Kernel addresses, registers, stack bytes and tracepoints' payloads.
    SeeRawData,
}

impl Permission {
    pub fn least_role(self) -> Role {
        match self {
            Self::ReadSums => Role::Viewer,
            Self::RunSessions | Self::StopSessions | Self::SeeDataAddresses => Role::Operator,
            Self::StopDeclaredSessions
            | Self::TransferRecordings
            | Self::ReadCode
            | Self::ReadRecordings
            | Self::KeepRecordings
            | Self::ReplaySessions
            | Self::FilterOnAddresses
            | Self::ReadAddressFilters
            | Self::SampleRegisters
            | Self::KeepStackBytes
            | Self::SamplePhysicalAddresses
            | Self::SeeRawData => Role::Admin,
        }
    }

    /// What a refusal says it was that needs the role.
    pub fn subject(self) -> &'static str {
        match self {
            Self::ReadSums => "reading sums",
            Self::RunSessions => "running a session",
            Self::StopSessions => "stopping a session",
            Self::SeeDataAddresses => "seeing data addresses",
            Self::StopDeclaredSessions => "stopping a session that the config declares",
            Self::TransferRecordings => "importing or exporting a recording",
            Self::ReadCode => "reading a program's instructions",
            Self::ReadRecordings => "a recording",
            Self::KeepRecordings => "keeping a recording",
            Self::ReplaySessions => "replaying a session that has ended",
            Self::FilterOnAddresses => "a filter on addresses",
            Self::ReadAddressFilters => "a session that names addresses",
            Self::SampleRegisters => "sampling registers",
            Self::KeepStackBytes => "keeping stack bytes",
            Self::SamplePhysicalAddresses => "sampling physical addresses",
            Self::SeeRawData => "seeing raw data",
        }
    }

    pub fn to_see(exposure: Exposure) -> Self {
        match exposure {
            Exposure::Names => Self::ReadSums,
            Exposure::VirtualAddresses => Self::SeeDataAddresses,
            Exposure::RawData => Self::SeeRawData,
        }
    }
}
