//! A short burst of work in a quiet service, and finding it again as a user would.

use rustix::process::Signal;
use serde_json::Value;

use crate::{Rig, Scratch, Workload, number};

/// It works for a millisecond in every thirty, but for 400 ms in the middle.
const SOURCE: &str = "#include <time.h>
#include <unistd.h>
static long used_ms(void) { struct timespec t; clock_gettime(CLOCK_THREAD_CPUTIME_ID, &t); return t.tv_sec * 1000 + t.tv_nsec / 1000000; }
#define SPIN(ms) for (long end = used_ms() + ms; used_ms() < end;) for (volatile int i = 0; i < 200000; i++)
__attribute__((noipa)) void routine(void) { for (int n = 0; n < 30; n++) { SPIN(1); usleep(29000); } }
static inline __attribute__((always_inline)) void burst(void) { SPIN(400); }
__attribute__((noipa)) void incident(void) { burst(); }
int main(void) { routine(); incident(); routine(); }
";

/// The heaviest row of the steps in which the service was busiest.
pub struct Spike {
    pub function: String,
    pub line: String,
    pub share: f64,
    pub length_ms: u64,
}

impl Spike {
    /// Where the burst is.
    pub const LINE: &str = "spike.c:6";

    pub fn find_after_restart(rig: &mut Rig, cgroup: &Scratch) -> Self {
        std::fs::write(rig.file("spike.c"), SOURCE).unwrap();
        rig.shell("cc -O1 -g -Wl,--build-id spike.c -o spike");
        let session =
            format!("{{cgroup: {cgroup}, events: 'cpu-clock:u', frequency: 99, history: true}}");
        assert!(rig.reload(&format!("sessions:\n  spike: {session}\n")));
        Workload::spawn(cgroup.shell("exec ./spike").current_dir(rig.file(""))).finish();
        rig.restart(Signal::TERM);

        let rows = |line: &str| rig.json(line)["rows"].as_array().unwrap().clone();
        let samples = |row: &Value| number(&row["samples"]);
        let steps = rows("report spike --by time --step 100ms");
        let most = steps.iter().map(samples).max().unwrap();
        let busy = || {
            steps.iter().filter(|row| samples(row) > most * 3 / 4).map(|row| number(&row["time"]))
        };
        let (start, end) = (busy().min().unwrap(), busy().max().unwrap() + 100);

        let [since, until] = [start, end].map(|ms| format!("{}.{:03}", ms / 1000, ms % 1000));
        let lines =
            rows(&format!("report spike --by function,line --since {since} --until {until}"));
        let text = |key: &str| lines[0][key].as_str().unwrap().to_owned();
        Self {
            function: text("function"),
            line: text("line").rsplit('/').next().unwrap().to_owned(),
            share: samples(&lines[0]) as f64 / lines.iter().map(samples).sum::<u64>() as f64,
            length_ms: end - start,
        }
    }
}
