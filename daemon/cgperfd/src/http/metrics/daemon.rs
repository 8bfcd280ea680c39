//! The daemon's own health.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use prometheus::core::Collector;
use prometheus::process_collector::ProcessCollector;
use prometheus::proto::MetricFamily;
use rustix::time::{ClockId, clock_gettime};

use super::{Scrape, Subjects};
use crate::budget::{Budget, Use};
use crate::{io_pool, procfs};

impl Scrape {
    fn memory(&self, budget: &Budget) -> prometheus::Result<()> {
        self.single(
            "memory_limit_bytes",
            "limits.memory, as it applies on this host.",
            budget.limits().whole as f64,
        )?;
        for purpose in Use::ALL {
            let (name, help) = match purpose {
                Use::Program => (
                    "program_bytes",
                    "Memory in the daemon's own code, and what it takes to start.",
                ),
                Use::Processes => (
                    "process_table_bytes",
                    "Memory in what is known of processes and their mappings.",
                ),
                Use::Rings => {
                    ("ring_bytes", "Memory locked in rings, which resident memory leaves out.")
                }
                Use::Symbols => {
                    ("symbol_bytes", "Memory in cached symbols, unwind tables and source lines.")
                }
                Use::Batches => {
                    ("batch_bytes", "Memory in samples on their way from the rings to the sums.")
                }
                Use::Names => ("name_bytes", "Memory in the addresses that sessions have named."),
                Use::Sums => ("aggregate_bytes", "Memory in the sessions' sums."),
                Use::History => {
                    ("unwritten_history_bytes", "Memory in windows on their way to the disk.")
                }
                Use::Streams => ("stream_bytes", "Memory in what streams have yet to read."),
                Use::Queries => {
                    ("query_bytes", "Memory in queries, and in answers that have yet to be read.")
                }
            };
            self.single(name, help, budget.used(purpose) as f64)?;
        }
        // It tells a leak from a heap with holes.
        if let (Some(resident), Some(in_use)) =
            (procfs::own_resident_memory(), cgperf_kernel::heap_in_use())
            && u32::try_from(resident.anonymous).is_ok()
        {
            let slack = ((resident.anonymous + resident.in_files) as usize)
                .saturating_sub(budget.used(Use::Program) + in_use as usize);
            self.single("heap_slack_bytes", "Memory in threads' stacks, and freed memory that shares its pages with what is in use.", slack as f64)?;
        }
        Ok(())
    }

    /// These have series only while they last.
    fn history_reach(&self, store: &cgperf_history::Store) -> prometheus::Result<()> {
        /// Sessions that are gone keep their histories, so those can be any number.
        const MAX_HISTORIES: usize = 32;
        let reach = self.gauge(
            "history_reach_seconds",
            "How far back a history goes: with each sample's time, and at all.",
            &["session", "detail"],
        )?;
        let mut largest: Vec<_> = store.contents().into_iter().collect();
        largest.sort_by_key(|(_, extent)| std::cmp::Reverse(extent.bytes));
        let now = cgperf_history::UnixMs::now();
        for (name, extent) in largest.into_iter().take(MAX_HISTORIES) {
            let of_slots =
                store.reach(&name).into_iter().find(|it| it.step == cgperf_history::SLOT);
            for (detail, start) in
                [("samples", of_slots.map_or(now, |it| it.start)), ("sums", extent.start)]
            {
                reach.with_label_values(&[&*name, detail]).set(now.since(start).as_secs_f64());
            }
        }
        Ok(())
    }

    fn stalls(&self, daemon: &Subjects<'_>) -> prometheus::Result<()> {
        let stalled = self.gauge(
            "stalled_operations",
            "Reads and writes that have taken too long, by what they wait for.",
            &["resource"],
        )?;
        for resource in io_pool::overdue() {
            stalled.with_label_values(&[resource.kind()]).inc();
        }
        let unwritten = self.gauge(
            "state_file_unwritten",
            "1 while a file of the state directory cannot be written.",
            &["file"],
        )?;
        if daemon.queries.sessions.saved.is_behind() {
            unwritten.with_label_values(&["sessions.json"]).set(1.0);
        }
        if daemon.gate.owes_own_token() {
            unwritten.with_label_values(&["http-token"]).set(1.0);
        }
        Ok(())
    }

    pub fn daemon(&self, daemon: &Subjects<'_>) -> prometheus::Result<()> {
        let sessions = &daemon.queries.sessions;
        let declared = self.gauge(
            "declared_session_up",
            "1 while a session that the config declares is running.",
            &["session"],
        )?;
        for name in
            sessions.config().sessions.keys().filter(|name| sessions.why_forgone(name).is_none())
        {
            declared
                .with_label_values(&[name])
                .set(sessions.find(name).is_some_and(|it| it.published().is_running()).into());
        }
        let runtimes = self.gauge(
            "runtime_up",
            "1 if the container runtime answered when last asked for names.",
            &["runtime"],
        )?;
        sessions
            .env
            .catalog
            .runtimes()
            .into_iter()
            .for_each(|(name, is_up)| runtimes.with_label_values(&[name]).set(is_up.into()));
        sessions.env.loader.bytes();
        self.memory(&sessions.env.budget)?;
        self.stalls(daemon)?;
        self.single(
            "history_bytes",
            "The history's size on disk.",
            sessions.env.history.contents().values().map(|it| it.bytes).sum::<u64>() as f64,
        )?;
        self.history_reach(&sessions.env.history)?;
        self.single(
            "config_current",
            "0 if the last reload was refused.",
            daemon.is_config_current.into(),
        )?;
        self.counter("requests_refused", "Requests and TLS handshakes that were refused.", &[])?
            .with_label_values::<&str>(&[])
            .inc_by(daemon.gate.refusals.load(Relaxed));

        self.counter(
            "history_damaged_reads",
            "Files of the history that a query could not read to their end.",
            &[],
        )?
        .with_label_values::<&str>(&[])
        .inc_by(daemon.queries.damaged_reads.load(Relaxed));

        let windows = self.counter(
            "push_windows",
            "Windows that were sent, rejected for good by the receiver, or too old for it.",
            &["target", "outcome"],
        )?;
        let failures = self.counter(
            "push_failures",
            "Requests that failed, and are to be repeated.",
            &["target"],
        )?;
        let lag = self.gauge(
            "push_lag_seconds",
            "The age of the window that is being sent.",
            &["target"],
        )?;
        for (name, progress) in daemon.pushers.progress() {
            for (outcome, count) in [
                ("sent", progress.sent),
                ("rejected", progress.rejected),
                ("expired", progress.expired),
            ] {
                windows.with_label_values(&[&*name, outcome]).inc_by(count);
            }
            failures.with_label_values(&[&name]).inc_by(progress.failures);
            lag.with_label_values(&[&name]).set(progress.lag().as_secs_f64());
        }
        self.gauge("host_info", "Has the name under which its profiles are filed.", &["host"])?
            .with_label_values(&[&sessions.env.host.name])
            .set(1.0);
        let cpu_time = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
        self.seconds("process_cpu", "The daemon's user and system time.", &[])?
            .with_label_values::<&str>(&[])
            .inc_by(cpu_time.unwrap_or_default().as_secs_f64());
        Ok(())
    }
}

/// The library's, but for its CPU time, which is in whole seconds.
pub fn of_process() -> Vec<MetricFamily> {
    let mut families = ProcessCollector::new(std::process::id() as i32, "cgperf").collect();
    families.retain(|family| family.name() != "cgperf_process_cpu_seconds_total");
    families
}
