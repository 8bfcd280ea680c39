//! The permission that each RPC and route needs. What is not here is refused.

use super::Permission::{self, ReadCode, ReadSums, RunSessions, TransferRecordings};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    Nothing,
    Permission(Permission),
    /// Reading sums, unless the config opens profiles to all.
    Profiles,
}

pub fn need_of(path: &str) -> Option<Need> {
    Some(match path.rsplit_once('/')? {
        // The page has no data of its own, and asks for a token.
        ("", "" | "metrics" | "healthz" | "readyz") => Need::Nothing,
        ("/api", "sessions" | "view" | "function" | "timeline" | "heat")
        | ("/debug/pprof", "profile")
        | ("/pyroscope", "render" | "render-diff")
        | ("/settings.v1.SettingsService", "Get")
        | ("/capabilities.v1.FeatureFlagsService", "GetFeatureFlags")
        | ("/querier.v1.QuerierService", _) => Need::Profiles,
        ("/grpc.health.v1.Health", "Check" | "Watch")
        | (
            "/grpc.reflection.v1.ServerReflection" | "/grpc.reflection.v1alpha.ServerReflection",
            "ServerReflectionInfo",
        ) => Need::Permission(ReadSums),
        ("/cgperf.v1.ProfilerService", method) => Need::Permission(match method {
            "GetHostInfo" | "ListEvents" | "ListCgroups" | "ListSessions" | "GetSession"
            | "WaitSession" | "Query" | "StreamAggregates" => ReadSums,
            "PlanSession" | "StartSession" | "StopSession" | "DeleteSession" | "StreamSamples"
            | "DumpThreads" => RunSessions,
            "ImportRecording" | "ExportRecording" => TransferRecordings,
            "ReadCode" => ReadCode,
            _ => return None,
        }),
        _ => return None,
    })
}
