//! The series of each session: its sums, its accounting and its state.

use std::sync::Arc;

use cgperf_profile::{Counter, Value};
use cgperf_record::spe::event_names;
use prometheus::proto::{Bucket, Histogram, LabelPair, Metric, MetricFamily, MetricType};

use super::Scrape;
use crate::session::{Published, Session};
use cgperf_pipeline::{CgroupSums, CgroupTotals, LATENCY_BUCKETS};

fn labelled(cgroups: &CgroupTotals) -> impl Iterator<Item = (String, &CgroupSums)> {
    let other = Some(&cgroups.other).filter(|other| {
        other.counts.samples > 0 || other.counts.values.iter().any(|&value| value > 0)
    });
    let named = cgroups.named.iter().map(|(path, sums)| (path.to_string(), sums));
    named.chain(other.map(|sums| (Value::OTHER.to_owned(), sums)))
}

/// The crate's own histograms can only be filled one observation at a time.
pub fn latency_histograms(sessions: &[&Published]) -> Option<MetricFamily> {
    let mut metrics = Vec::new();
    for Published { session, cgroups, .. } in sessions {
        for (cgroup, sums) in labelled(cgroups).filter(|(_, sums)| !sums.latency_buckets.is_empty())
        {
            let bucket = |index: usize| {
                let mut bucket = Bucket::default();
                bucket.set_upper_bound(f64::from(4 << index));
                bucket.set_cumulative_count(sums.latency_buckets[..=index].iter().sum());
                bucket
            };
            let mut histogram = Histogram::default();
            histogram.set_bucket((0..LATENCY_BUCKETS - 1).map(bucket).collect());
            histogram.set_sample_count(sums.latency_buckets.iter().sum());
            histogram.set_sample_sum(sums.latency_sum as f64);
            let labels =
                [("cgroup", cgroup), ("session", session.name.clone())].map(|(name, value)| {
                    let mut label = LabelPair::default();
                    label.set_name(name.into());
                    label.set_value(value);
                    label
                });
            let mut metric = Metric::from_label(labels.into());
            metric.set_histogram(histogram);
            metrics.push(metric);
        }
    }
    let mut family = (!metrics.is_empty()).then(MetricFamily::default)?;
    family.set_name("cgperf_latency_cycles".into());
    family.set_help("The latency of sampled operations.".into());
    family.set_field_type(MetricType::HISTOGRAM);
    family.set_metric(metrics);
    Some(family)
}

impl Scrape {
    pub fn sums(&self, sessions: &[&Published]) -> prometheus::Result<()> {
        let samples = self.counter("samples", "Samples kept.", &["session", "cgroup"])?;
        let events = self.counter(
            "events",
            "Occurrences of an event, or nanoseconds of a clock.",
            &["session", "cgroup", "event"],
        )?;
        for Published { session, cgroups, .. } in sessions {
            let absent = session.accounting.iter().flat_map(|accounting| &accounting.not_counted);
            for (cgroup, CgroupSums { counts, .. }) in labelled(cgroups) {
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

    pub fn spe_events(&self, sessions: &[&Published]) -> prometheus::Result<()> {
        let family = self.counter(
            "spe_records",
            "SPE records that have an event.",
            &["session", "cgroup", "spe_event"],
        )?;
        for Published { session, cgroups, .. } in sessions {
            for (cgroup, sums) in labelled(cgroups) {
                for (name, &count) in
                    event_names(u64::MAX).zip(&sums.spe_events).filter(|(_, count)| **count > 0)
                {
                    family.with_label_values(&[&session.name, &cgroup, &name]).inc_by(count);
                }
            }
        }
        Ok(())
    }

    pub fn accounting(&self, sessions: &[&Published]) -> prometheus::Result<()> {
        let accounts = || {
            sessions
                .iter()
                .filter_map(|it| Some((&it.session.name, it.session.accounting.as_ref()?)))
        };
        for facts in Counter::ALL.iter().map(|counter| counter.facts()) {
            let family = self.counter(facts.metric, facts.help, &["session"])?;
            for (session, accounting) in accounts() {
                let count = accounting.count(facts.name);
                if count > 0 || facts.is_shown_at_zero {
                    family.with_label_values(&[session]).inc_by(count);
                }
            }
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

    /// These have series only while they last.
    pub fn troubles(&self, sessions: &[Arc<Session>]) -> prometheus::Result<()> {
        let gauge = |name, help| self.gauge(name, help, &["session"]);
        let stalled =
            gauge("session_stalled", "1 while the session, or its history, makes no progress.")?;
        let late =
            gauge("session_late_files", "Files whose names the session is still waiting for.")?;
        let short = gauge(
            "session_short_of_memory",
            "1 while the session's new rows fold for want of memory that others have.",
        )?;
        let suspended = gauge(
            "session_giving_way",
            "1 while the session counts nothing, since another needs its counters.",
        )?;
        for session in sessions {
            let published = session.published();
            let values = [
                (&suspended, usize::from(published.is_suspended)),
                (&stalled, usize::from(session.stall().is_some())),
                (&late, published.late_files),
                (&short, usize::from(published.is_short_of_memory)),
            ];
            for (family, value) in values.into_iter().filter(|(_, value)| *value > 0) {
                family.with_label_values(&[&session.name]).set(value as f64);
            }
        }
        Ok(())
    }

    pub fn states(&self, sessions: &[&Published]) -> prometheus::Result<()> {
        let running =
            self.gauge("session_running", "1 while the session's events are live.", &["session"])?;
        let seconds = |name, help| self.seconds(name, help, &["session"]);
        let slowdown = self.gauge(
            "session_slowdown",
            "By how much the CPU budget divides the session's rate.",
            &["session"],
        )?;
        let throttled =
            seconds("cpu_quota_throttled", "Time in which its quota kept the cgroup off a CPU.")?;
        let pressure =
            seconds("cpu_pressure", "Time in which some of the cgroup's tasks waited for a CPU.")?;
        for published in sessions {
            let (name, cpu) =
                ([&published.session.name], published.session.cpu.clone().unwrap_or_default());
            running.with_label_values(&name).set(published.is_running().into());
            if published.slowdown > 1 {
                slowdown.with_label_values(&name).set(published.slowdown as f64);
            }
            for (family, time) in
                [(&throttled, cpu.throttled_ns), (&pressure, cpu.pressure_some_ns)]
            {
                time.inspect(|&ns| family.with_label_values(&name).inc_by(ns as f64 / 1e9));
            }
        }
        Ok(())
    }
}
