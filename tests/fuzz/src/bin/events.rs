#![no_main]

use std::sync::LazyLock;

use cgperf_kernel::Host;

static HOST: LazyLock<Host> = LazyLock::new(|| {
    let mut host = Host::probe(Default::default());
    // Its files would make each run slow.
    host.tracefs = None;
    host
});

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = cgperf_kernel::event::resolve(text, &HOST);
});
