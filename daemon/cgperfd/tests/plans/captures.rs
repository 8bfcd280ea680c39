//! Each recording holds an attr that real hardware accepted.

use cgperf_record::perf_data::Reader;
use cgperf_record::{Attr, AttrFlags as A, ReadFormat, SampleFields as F};

use crate::{AMD, COUNTERS, HYBRID, INTEL, host_with, plan_on};

/// Clears the differences that are meant.
fn comparable(attr: &Attr) -> Attr {
    // We tell events apart by IDENTIFIER or not at all, and always want the CPU and the cgroup.
    let identifying = F::ID | F::IDENTIFIER | F::STREAM_ID | F::CPU | F::CGROUP;
    // Side-band records come from an event of their own.
    let sideband = A::MMAP
        | A::MMAP2
        | A::MMAP_DATA
        | A::COMM
        | A::COMM_EXEC
        | A::TASK
        | A::KSYMBOL
        | A::BPF_EVENT;
    // perf followed a command from its exec, on its own clock. We follow a cgroup from now on.
    let lifetime = A::INHERIT | A::ENABLE_ON_EXEC | A::USE_CLOCKID;
    // perf's default for this has changed over its versions, and with the modifiers given.
    let guests = A::EXCLUDE_GUEST;
    Attr {
        fields: attr.fields - identifying,
        flags: attr.flags - sideband - lifetime - guests,
        // We always read the times and the losses too.
        read_format: ReadFormat::empty(),
        clock: 0,
        ..attr.clone()
    }
}

#[test]
fn the_plan_yields_the_attr_that_each_recent_capture_holds() {
    let Some(directory) = cgperf_tests::captures() else { return };
    let with_counters = format!("{INTEL} {COUNTERS}");
    let captures = [
        ("lbr-amd-zen4", AMD, "events: rc4, period: 50, branch_filter: any"),
        ("lbr-skylake-server", INTEL, "events: cycles, frequency: 250, branch_filter: any"),
        (
            "pebs-load-latency",
            INTEL,
            "events: 'cpu/mem-loads,ldlat=64/ppD', period: 10009, data: true, weight: true",
        ),
        ("hybrid", HYBRID, "events: 'cpu_core/cycles/ppp', frequency: 4000"),
        ("pipe-features", INTEL, "events: 'cycles:u', frequency: 4000"),
        ("zstd", INTEL, "events: 'cycles:P', frequency: 4000"),
        ("zstd-pipe", INTEL, "events: 'cycles:ppp', frequency: 4000"),
        (
            "dwarf-zstd-pipe",
            INTEL,
            "events: 'cycles/call-graph=fp/P', frequency: 997, data: true, user_stack_bytes: 8192",
        ),
        (
            "testpmu-counters-group",
            &with_counters,
            "events: '{r00c4,r00c5}:S', period: 100000, branch_filter: 'any,save_type,counter'",
        ),
        (
            "testpmu-counters-sibling",
            &with_counters,
            "events: '{cpu/event=0xc0,branch_type=any/,cpu/event=0xc5,branch_type=counter/}', period: 100000",
        ),
    ];
    for (name, sysfs, spec) in captures {
        let file = std::io::BufReader::new(
            std::fs::File::open(directory.join(format!("{name}.data"))).unwrap(),
        );
        let recorded = Reader::open(file).unwrap().header.events.remove(0).attr;
        let plan = plan_on(&host_with(sysfs), &format!("{spec}, call_graph: none")).unwrap();
        let mut expected = comparable(&recorded);
        // perf's DWARF mode leaves the user's frames out of the call chain. A plain stack copy does not.
        // That recording also left out the kernel's.
        expected.flags -= A::EXCLUDE_CALLCHAIN_USER | A::EXCLUDE_CALLCHAIN_KERNEL;
        expected.fields.set(F::SPARE_WORD, expected.fields.contains(F::STACK_USER));
        assert_eq!(comparable(&plan.event_set.groups[0].members[0].attr), expected, "{name}");
    }
}
