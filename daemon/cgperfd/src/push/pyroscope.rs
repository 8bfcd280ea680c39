//! Pyroscope's Push: a pprof profile for each series.

use std::time::{Duration, SystemTime};

use aws_lc_rs::digest::{SHA256, digest};

use cgperf_profile::export::{PprofOptions, pprof_message};
use prost::Message;

use super::messages::push::{LabelPair, PushRequest, RawProfileSeries, RawSample};
use super::series::{Origin, Part};

pub fn encode(origin: &Origin<'_>, series: &[Part<'_>]) -> Vec<u8> {
    let one = |Part { labels, table, start }: &Part<'_>| {
        let options = PprofOptions {
            weight: Some(0),
            start: SystemTime::UNIX_EPOCH + Duration::from_millis(start.0),
            duration: origin.window.span.length(),
            comments: &[],
        };
        let raw_profile = pprof_message(table, &options).encode_to_vec();
        // The same when it is sent again, so that the receiver can tell.
        let hash = digest(
            &SHA256,
            &[format!("{} {labels:?}", origin.session).as_bytes(), &raw_profile].concat(),
        );
        let id = uuid::Builder::from_custom_bytes(std::array::from_fn(|at| hash.as_ref()[at]))
            .into_uuid()
            .to_string();
        let all = [("__delta__", "false"), ("__name__", &origin.name)]
            .into_iter()
            .chain(labels.iter().map(|(name, value)| (&**name, &**value)));
        RawProfileSeries {
            labels: all
                .map(|(name, value)| LabelPair { name: name.into(), value: value.into() })
                .collect(),
            samples: vec![RawSample { raw_profile, id }],
        }
    };
    PushRequest { series: series.iter().map(one).collect() }.encode_to_vec()
}
