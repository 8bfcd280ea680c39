//! The OpenTelemetry collector's own OTLP receiver. See `clients/collector`.

use std::fs::File;
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::NamedTempFile;

use crate::{Owned, eventually, repository, skip};

pub struct Collector {
    pub http: String,
    pub grpc: String,
    output: NamedTempFile,
    _process: Owned,
}

impl Collector {
    pub fn start() -> Option<Self> {
        let program = repository().join("target/collector");
        if !program.exists() {
            return skip("it needs the collector; run tests/install-tools");
        }
        let output = NamedTempFile::new().unwrap();
        let process = Owned::spawn(
            Command::new(program).stdin(Stdio::piped()).stdout(File::create(&output).unwrap()),
        );
        let (http, grpc) = eventually("the collector to listen", || {
            let said = std::fs::read_to_string(&output).unwrap();
            let (http, grpc) = said.split_once('\n')?.0.split_once(' ')?;
            Some((http.to_owned(), grpc.to_owned()))
        });
        Some(Self { http, grpc, output, _process: process })
    }

    /// All so far, each with `resource`, `type`, `period`, `value` and `stack`.
    pub fn samples(&self) -> Vec<Value> {
        let said = std::fs::read_to_string(&self.output).unwrap();
        let whole_lines = said.rsplit_once('\n').unwrap().0;
        whole_lines.lines().skip(1).map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}
