//! The series of each service, from the closed windows of sessions with history.

use super::Scrape;
use crate::session::Published;

impl Scrape {
    pub fn services(&self, sessions: &[&Published]) -> prometheus::Result<()> {
        let cpu = self.seconds(
            "service_cpu",
            "Time on a CPU, by the session's CPU clock.",
            &["session", "service_name"],
        )?;
        let events = self.counter(
            "service_events",
            "Occurrences of an event.",
            &["session", "service_name", "event"],
        )?;
        let throttled = self.seconds(
            "service_quota_throttled",
            "Time in which a quota kept the service off a CPU.",
            &["session", "service_name"],
        )?;
        let waits = self.seconds(
            "service_wait",
            "Time that the service's threads were off the CPU, summed over threads.",
            &["session", "service_name", "wait_kind"],
        )?;
        let functions = self.counter(
            "function_samples",
            "Samples in a function while it is among its service's top. The rest are in [other].",
            &["session", "service_name", "function"],
        )?;
        for (session, services) in
            sessions.iter().filter_map(|it| Some((it.session.name.as_str(), it.services.as_ref()?)))
        {
            for (name, service) in &services.by_name {
                for (event, &sum) in &service.events {
                    match services.cpu_clock.as_ref() == Some(event) {
                        true => cpu.with_label_values(&[session, name]).inc_by(sum as f64 / 1e9),
                        false => events.with_label_values(&[session, name, event]).inc_by(sum),
                    }
                }
                for (kind, &ns) in &service.waits_ns {
                    waits.with_label_values(&[session, name, kind.name()]).inc_by(ns as f64 / 1e9);
                }
                if service.throttled_ns > 0 {
                    throttled
                        .with_label_values(&[session, name])
                        .inc_by(service.throttled_ns as f64 / 1e9);
                }
                for (function, samples) in service.top_functions() {
                    functions
                        .with_label_values(&[
                            session,
                            name,
                            &function[..function.floor_char_boundary(1000)],
                        ])
                        .inc_by(samples);
                }
            }
        }
        Ok(())
    }
}
