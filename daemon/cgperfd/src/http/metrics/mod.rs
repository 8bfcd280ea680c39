//! `/metrics`. Series are made anew for each scrape, so they vanish with their session.

mod daemon;
mod services;
mod sessions;

use prometheus::core::Collector;
use prometheus::proto::{Metric, MetricFamily};
use prometheus::{CounterVec, GaugeVec, IntCounterVec, Opts, TextEncoder};

use crate::auth::Gate;
use crate::push::Pushers;
use crate::query::Queries;

/// All that has metrics.
pub struct Subjects<'a> {
    pub queries: &'a Queries,
    pub gate: &'a Gate,
    pub pushers: &'a Pushers,
    /// The last reload worked.
    pub is_config_current: bool,
}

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

    fn seconds(&self, name: &str, help: &str, labels: &[&str]) -> prometheus::Result<CounterVec> {
        self.add(CounterVec::new(Opts::new(format!("cgperf_{name}_seconds_total"), help), labels))
    }

    fn single(&self, name: &str, help: &str, value: f64) -> prometheus::Result<()> {
        self.gauge(name, help, &[]).map(|gauge| gauge.with_label_values::<&str>(&[]).set(value))
    }
}

/// Keeps `room` series: the daemon's own, then each session's state and losses, and then sums,
/// the config's sessions before others. Returns how many it took out.
fn trim(
    families: &mut Vec<MetricFamily>,
    mut room: usize,
    is_declared: impl Fn(&str) -> bool,
) -> usize {
    let rank = |metric: &Metric| {
        let label = |name| {
            metric
                .get_label()
                .iter()
                .find(|label| label.name() == name)
                .map(|label| label.value().to_owned())
        };
        let (session, part) = (label("session"), label("service_name").or(label("cgroup")));
        let is_extra = session.as_deref().is_some_and(|name| !is_declared(name));
        (session.is_some(), label("function").is_some(), is_extra, part.is_some(), session, part)
    };
    let mut all: Vec<_> = families
        .iter_mut()
        .enumerate()
        .flat_map(|(index, family)| {
            family.take_metric().into_iter().map(move |metric| (index, metric))
        })
        .collect();
    all.sort_by_cached_key(|(_, metric)| rank(metric));
    let mut omitted = 0;
    for (index, metric) in all {
        let buckets = metric.get_histogram().get_bucket().len();
        let series = if buckets == 0 { 1 } else { buckets + 3 };
        match room.checked_sub(series) {
            Some(left) => (room, _) = (left, families[index].mut_metric().push(metric)),
            None => omitted += series,
        }
    }
    families.retain(|family| !family.get_metric().is_empty());
    omitted
}

pub fn render(subjects: &Subjects<'_>) -> prometheus::Result<String> {
    let config = subjects.queries.sessions.config();
    let (scrape, last) = (Scrape::default(), Scrape::default());
    let all = subjects.queries.sessions.all();
    let published: Vec<_> = all.iter().map(|session| session.published()).collect();
    let sessions: Vec<_> = published.iter().map(|it| &**it).collect();
    scrape.sums(&sessions)?;
    scrape.spe_events(&sessions)?;
    scrape.accounting(&sessions)?;
    scrape.states(&sessions)?;
    scrape.troubles(&all)?;
    scrape.services(&sessions)?;
    scrape.daemon(subjects)?;
    let mut families = scrape.0.gather();
    families.extend(daemon::of_process());
    families.extend(sessions::latency_histograms(&sessions));
    let omitted = trim(&mut families, config.limits.metric_series - 1, |name| {
        config.sessions.contains_key(name)
    });
    last.single(
        "series_omitted",
        "Series that limits.metric_series leaves out of this scrape.",
        omitted as f64,
    )?;
    families.extend(last.0.gather());
    TextEncoder::new().encode_to_string(&families)
}
