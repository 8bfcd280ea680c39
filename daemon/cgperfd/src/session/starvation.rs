//! How long a cgroup has waited for a CPU since its session began.

use std::time::Duration;

use cgperf_kernel::cgroup::{Cgroup, CpuStarvation};
use cgperf_proto as api;

#[derive(Clone)]
pub struct StarvationMeter {
    last: CpuStarvation,
    pub total: api::Starvation,
}

impl StarvationMeter {
    pub fn new(cgroup: &Cgroup) -> Self {
        let mut meter = Self { last: cgroup.cpu_starvation(), total: api::Starvation::default() };
        meter.read(cgroup);
        meter
    }

    pub fn read(&mut self, cgroup: &Cgroup) {
        let now = cgroup.cpu_starvation();
        if cgroup.is_removed() {
            return;
        }
        let add = |total: &mut Option<u64>, before: Option<u64>, now: Option<u64>| {
            if let Some(now) = now {
                *total.get_or_insert(0) += now.saturating_sub(before.unwrap_or(now));
            }
        };
        let ns = |time: Option<Duration>| time.map(|time| time.as_nanos() as u64);
        // Throttling is read where the quota is, and two cgroups' totals cannot be compared.
        let place = |reading: &CpuStarvation| {
            reading.quota.as_ref().map_or(cgroup.path.clone(), |(path, _)| path.clone())
        };
        let throttling = if place(&self.last) == place(&now) { &self.last } else { &now };
        add(&mut self.total.throttled_ns, ns(throttling.throttled), ns(now.throttled));
        add(&mut self.total.throttled_periods, throttling.throttled_periods, now.throttled_periods);
        add(&mut self.total.pressure_some_ns, ns(self.last.pressure_some), ns(now.pressure_some));
        add(&mut self.total.pressure_full_ns, ns(self.last.pressure_full), ns(now.pressure_full));
        let quota = now.quota.as_ref().map(|(_, quota)| quota);
        self.total.max = quota.map_or("max".into(), |quota| {
            format!("{} {}", quota.runtime.as_micros(), quota.period.as_micros())
        });
        self.total.quota_cpus = quota.map(|quota| quota.runtime.div_duration_f64(quota.period));
        self.last = now;
    }
}
