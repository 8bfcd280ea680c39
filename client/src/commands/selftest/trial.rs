//! One built-in workload under one session.

use std::io;
use std::os::unix::fs::FileExt;
use std::process::Stdio;

use cgperf_profile::Table;
use cgperf_proto::{self as api, SessionSpec};
use clap::ValueEnum;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use super::workload::Layout;
use crate::arguments::Work;
use crate::commands::local::ScratchCgroup;
use crate::commands::{check_not_failed, owned, whole};
use crate::failure::Failure;
use crate::fleet::Fleet;

/// All that a check judges.
pub struct Seen {
    pub layout: Layout,
    /// The bytes at `layout.code`, where they may be read.
    pub code: Vec<u8>,
    /// By `comm`, or for counts by cgroup.
    pub table: Table,
    pub session: api::Session,
    pub samples: Vec<api::Sample>,
}

/// It is killed when this is dropped.
pub struct Workload {
    _process: Child,
    input: ChildStdin,
    output: Lines<BufReader<ChildStdout>>,
    pid: u32,
    pub layout: Layout,
}

impl Workload {
    /// Returns once it waits to begin.
    pub async fn prepare(work: Work, cgroup: &ScratchCgroup) -> Result<Self, Failure> {
        let workload = Self::spawn(work).await.map_err(Failure::no_process)?;
        cgroup.admit(workload.pid)?;
        Ok(workload)
    }

    async fn spawn(work: Work) -> io::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .arg("internal-workload")
            .args(work.to_possible_value().iter().map(|it| it.get_name()));
        let mut process =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let (Some(input), Some(output), Some(pid)) =
            (process.stdin.take(), process.stdout.take(), process.id())
        else {
            return Err(io::ErrorKind::BrokenPipe.into());
        };
        let mut output = BufReader::new(output).lines();
        let layout = serde_json::from_str(&output.next_line().await?.unwrap_or_default())?;
        Ok(Self { _process: process, input, output, pid, layout })
    }

    async fn work(&mut self) -> io::Result<()> {
        self.input.write_all(b"\n").await?;
        self.output.next_line().await?.map(drop).ok_or(io::ErrorKind::UnexpectedEof.into())
    }

    fn code(&self) -> io::Result<Vec<u8>> {
        let mut code = vec![0; self.layout.code.clone().count()];
        std::fs::File::open(format!("/proc/{}/mem", self.pid))?
            .read_exact_at(&mut code, self.layout.code.start)?;
        Ok(code)
    }

    pub async fn observe(self, fleet: &Fleet, spec: SessionSpec) -> Result<Seen, Failure> {
        let counting = spec.counting;
        let name = owned::start(fleet, "", spec).await?.name;
        owned::remove_after(fleet, &name, self.work_under(fleet, &name, counting).await).await
    }

    async fn work_under(
        mut self,
        fleet: &Fleet,
        name: &str,
        counting: bool,
    ) -> Result<Seen, Failure> {
        let mut stream = None;
        if !counting {
            let request = api::StreamSamplesRequest { name: name.into(), ..Default::default() };
            stream = Some(
                fleet.single("a self-test")?.rpc().stream_samples(request).await?.into_inner(),
            );
        }
        self.work().await.map_err(Failure::no_process)?;
        check_not_failed(&fleet.stop(name).await?)?;

        let mut samples = Vec::new();
        while let Some(stream) = &mut stream
            && let Some(message) = stream.message().await?
        {
            samples.extend(message.batch.into_iter().flat_map(|batch| batch.samples));
        }
        let by = if counting { "cgroup" } else { "comm" };
        let (table, session) = fleet.query(&whole(name), &[by.into()], false).await?;
        Ok(Seen {
            code: self.code().unwrap_or_default(),
            layout: self.layout,
            table,
            session,
            samples,
        })
    }
}
