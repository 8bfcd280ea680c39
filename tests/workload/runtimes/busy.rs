use std::collections::BTreeMap;
use std::time::Instant;

#[inline(never)]
fn fill(count: u64) -> BTreeMap<String, u64> {
    std::hint::black_box((0..count).map(|number| ((number * 7919 % 10007).to_string(), number)).collect())
}

fn main() {
    let start = Instant::now();
    while start.elapsed().as_secs() < 5 {
        std::hint::black_box(fill(100_000));
    }
}
