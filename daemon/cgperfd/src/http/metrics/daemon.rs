//! The daemon's own health.

use std::sync::atomic::Ordering::Relaxed;

use prometheus::process_collector::ProcessCollector;

use super::Scrape;
use crate::app::Daemon;

impl Scrape {
    pub fn daemon(&self, daemon: &Daemon) -> prometheus::Result<()> {
        let registry = &daemon.registry;
        let declared = self.gauge(
            "declared_session_up",
            "1 while a session that the config declares is running.",
            &["session"],
        )?;
        for name in registry
            .config()
            .sessions
            .keys()
            .filter(|name| !registry.forgone.lock().contains_key(*name))
        {
            declared
                .with_label_values(&[name])
                .set(registry.find(name).is_some_and(|it| it.published().is_running()).into());
        }
        let runtimes = self.gauge(
            "runtime_up",
            "1 if the container runtime answered when last asked for names.",
            &["runtime"],
        )?;
        registry
            .catalog
            .runtimes()
            .into_iter()
            .for_each(|(name, is_up)| runtimes.with_label_values(&[name]).set(is_up.into()));
        self.single(
            "ring_bytes",
            "Memory locked in sessions' rings, which resident memory leaves out.",
            registry.locked_bytes() as f64,
        )?;
        self.single(
            "symbol_bytes",
            "Memory in cached symbols, unwind tables and source lines.",
            registry.symbol_bytes() as f64,
        )?;
        self.single(
            "aggregate_bytes",
            "Memory in the sessions' sums.",
            registry.aggregate_bytes() as f64,
        )?;
        self.single(
            "history_bytes",
            "The history's size on disk.",
            registry.history.contents().values().map(|(_, bytes)| bytes).sum::<u64>() as f64,
        )?;
        self.single(
            "config_current",
            "0 if the last reload was refused.",
            daemon.is_config_current.load(Relaxed).into(),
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
        .inc_by(registry.damaged_reads.load(Relaxed));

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
        self.0.register(Box::new(ProcessCollector::new(std::process::id() as i32, "cgperf")))
    }
}
