#![no_main]

use cgperf_history::Selector;
use cgperf_profile::Key;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(selector) = text.parse::<Selector>() {
        selector.matches(&selector.labels().map(|label| (Key::new(label), text.into())).collect());
    }
});
