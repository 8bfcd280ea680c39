#![no_main]

use cgperf_filter::{Context, Filter};
use cgperf_record::Sample;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(filter) = Filter::parse_with_fields(text) {
        filter.accepts(&Sample::default(), Context::default());
        filter.comparisons().for_each(|it| drop(filter.error_at(&it.place, "")));
    }
});
