//! The role that each RPC and route needs. What is not here is refused.

use crate::config::Role::{self, Admin, Operator, Viewer};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    Nothing,
    Role(Role),
    /// A viewer, unless the config opens profiles to all.
    Profiles,
}

pub fn need_of(path: &str) -> Option<Need> {
    Some(match path.rsplit_once('/')? {
        ("", "metrics" | "healthz" | "readyz") => Need::Nothing,
        ("", "")
        | ("/api", "view")
        | ("/debug/pprof", "profile")
        | ("/pyroscope", "render" | "render-diff")
        | ("/querier.v1.QuerierService", _) => Need::Profiles,
        ("/grpc.health.v1.Health", "Check" | "Watch")
        | (
            "/grpc.reflection.v1.ServerReflection" | "/grpc.reflection.v1alpha.ServerReflection",
            "ServerReflectionInfo",
        ) => Need::Role(Viewer),
        ("/cgperf.v1.ProfilerService", method) => Need::Role(match method {
            "GetHostInfo" | "ListEvents" | "ListCgroups" | "ListSessions" | "GetSession"
            | "WaitSession" | "Query" | "StreamAggregates" => Viewer,
            "PlanSession" | "StartSession" | "StopSession" | "DeleteSession" | "StreamSamples" => {
                Operator
            }
            "ImportRecording" | "ExportRecording" => Admin,
            _ => return None,
        }),
        _ => return None,
    })
}
