//! `/metrics`. Series are made anew for each scrape, so they vanish with their session.

use cgperf_profile::Value;
use cgperf_proto::Accounting;
use prometheus::core::Collector;
use prometheus::process_collector::ProcessCollector;
use prometheus::{CounterVec, Gauge, GaugeVec, IntCounterVec, Opts, TextEncoder};

use crate::session::{Published, Registry};

type Count = fn(&Accounting) -> u64;

const ACCOUNTING: [(&str, &str, Count); 14] = [
    (
        "samples_lost",
        "Samples that did not fit in the session's own ring, or that the PMU's driver discarded.",
        |it| it.lost,
    ),
    (
        "source_lost",
        "Records that did not fit in a ring that the session shares, whichever cgroup's they were.",
        |it| it.source_lost,
    ),
    ("samples_filtered", "Samples that the filter rejected.", |it| it.filtered),
    ("pmu_throttled", "Times that the kernel paused an event for interrupting too often.", |it| {
        it.pmu_throttled
    }),
    ("pmu_dropped", "Lost samples that the PMU's driver discarded.", |it| it.pmu_dropped),
    ("stream_dropped", "Samples that streams read too slowly to get.", |it| it.stream_dropped),
    ("samples_folded", "Samples kept with [other] for some key.", |it| it.folded),
    ("samples_foreign", "Samples from threads that had left the cgroup.", |it| it.foreign),
    ("samples_undecided", "Samples whose cgroup or user could not be learnt.", |it| it.undecided),
    ("records_malformed", "Records that could not be decoded.", |it| it.malformed),
    ("sideband_lost", "Lost records of mappings, forks and the like.", |it| it.sideband_lost),
    (
        "late_threads",
        "Threads that ran in the cgroup for a moment before they were covered.",
        |it| it.late_threads,
    ),
    ("readings_lost", "Lost readings of counters at a context switch or timer.", |it| {
        it.readings_lost
    }),
    ("spool_dropped", "Kept samples that are no longer on disk.", |it| it.spool_dropped),
];

#[derive(Default)]
struct Scrape(prometheus::Registry);

impl Scrape {
    fn add<T: Collector + Clone + 'static>(
        &self,
        made: prometheus::Result<T>,
    ) -> prometheus::Result<T> {
        let family = made?;
        self.0.register(Box::new(family.clone())).map(|()| family)
    }

    fn counter(
        &self,
        name: &str,
        help: &str,
        labels: &[&str],
    ) -> prometheus::Result<IntCounterVec> {
        self.add(IntCounterVec::new(Opts::new(format!("cgperf_{name}_total"), help), labels))
    }

    fn gauge(&self, name: &str, help: &str, labels: &[&str]) -> prometheus::Result<GaugeVec> {
        self.add(GaugeVec::new(Opts::new(format!("cgperf_{name}"), help), labels))
    }

    fn sums(&self, sessions: &[&Published]) -> prometheus::Result<()> {
        let samples = self.counter("samples", "Samples kept.", &["session", "cgroup"])?;
        let events = self.counter(
            "events",
            "Occurrences of an event, or nanoseconds of a clock.",
            &["session", "cgroup", "event"],
        )?;
        for Published { session, cgroups, .. } in sessions {
            let absent = session.accounting.iter().flat_map(|accounting| &accounting.not_counted);
            let other = Some(&cgroups.other)
                .filter(|other| other.samples > 0 || other.values.iter().any(|&value| value > 0));
            let named = cgroups.named.iter().map(|(path, counts)| (path.to_string(), counts));
            for (cgroup, counts) in
                named.chain(other.map(|counts| (Value::OTHER.to_owned(), counts)))
            {
                samples.with_label_values(&[&session.name, &cgroup]).inc_by(counts.samples);
                for (event, &value) in session
                    .events
                    .iter()
                    .zip(&counts.values)
                    .filter(|(event, _)| !absent.clone().any(|name| name == *event))
                {
                    events.with_label_values(&[&session.name, &cgroup, event]).inc_by(value);
                }
            }
        }
        Ok(())
    }

    fn accounting(&self, sessions: &[&Published]) -> prometheus::Result<()> {
        let accounts = || {
            sessions
                .iter()
                .filter_map(|it| Some((&it.session.name, it.session.accounting.as_ref()?)))
        };
        for (name, help, count) in ACCOUNTING {
            let family = self.counter(name, help, &["session"])?;
            accounts().for_each(|(session, accounting)| {
                family.with_label_values(&[session]).inc_by(count(accounting))
            });
        }
        let running = self.gauge(
            "event_running_ratio",
            "The share of its time that an event was on the PMU.",
            &["session", "event"],
        )?;
        let unattributed = self.gauge(
            "events_unattributed",
            "What a group's member counted that no sample carries.",
            &["session", "event"],
        )?;
        for (session, accounting) in accounts() {
            accounting.running.iter().for_each(|(event, &share)| {
                running.with_label_values(&[session, event]).set(share)
            });
            accounting.unattributed.iter().for_each(|(event, &count)| {
                unattributed.with_label_values(&[session, event]).set(count as f64)
            });
        }
        Ok(())
    }

    fn states(&self, sessions: &[&Published]) -> prometheus::Result<()> {
        let running =
            self.gauge("session_running", "1 while the session's events are live.", &["session"])?;
        let seconds = |name: &str, help| {
            self.add(CounterVec::new(
                Opts::new(format!("cgperf_{name}_seconds_total"), help),
                &["session"],
            ))
        };
        let throttled =
            seconds("cpu_quota_throttled", "Time in which its quota kept the cgroup off a CPU.")?;
        let pressure =
            seconds("cpu_pressure", "Time in which some of the cgroup's tasks waited for a CPU.")?;
        for published in sessions {
            let (name, cpu) =
                ([&published.session.name], published.session.cpu.clone().unwrap_or_default());
            running.with_label_values(&name).set(published.is_running().into());
            for (family, time) in
                [(&throttled, cpu.throttled_ns), (&pressure, cpu.pressure_some_ns)]
            {
                time.inspect(|&ns| family.with_label_values(&name).inc_by(ns as f64 / 1e9));
            }
        }
        Ok(())
    }
}

pub fn render(registry: &Registry) -> prometheus::Result<String> {
    let published: Vec<_> = registry.all().iter().map(|session| session.published()).collect();
    let (scrape, sessions) =
        (Scrape::default(), published.iter().map(|it| &**it).collect::<Vec<_>>());
    scrape.sums(&sessions)?;
    scrape.accounting(&sessions)?;
    scrape.states(&sessions)?;
    let declared = scrape.gauge(
        "declared_session_up",
        "1 while a session that the config declares is running.",
        &["session"],
    )?;
    for name in registry.config.sessions.keys() {
        declared
            .with_label_values(&[name])
            .set(sessions.iter().any(|it| it.session.name == *name && it.is_running()).into());
    }
    scrape
        .add(Gauge::new(
            "cgperf_ring_bytes",
            "Memory locked in sessions' rings, which resident memory leaves out.",
        ))?
        .set(registry.locked_bytes() as f64);
    scrape.0.register(Box::new(ProcessCollector::new(std::process::id() as i32, "cgperf")))?;
    TextEncoder::new().encode_to_string(&scrape.0.gather())
}
