//! What this kernel lets BPF programs do. Finding out reads its BTF, so that waits until it is needed.

use std::sync::OnceLock;

use cgperf_filter::{Filter, KernelLayout, Target};
use cgperf_kernel::Host;
use cgperf_kernel::bpf::ProgramKind;
use cgperf_programs::census::CensusTypes;
use cgperf_programs::{Capturer, Job, KernelTypes, Tallies, explain_failed_trial};
use cgperf_record::Attr;

#[derive(Default)]
pub struct Bpf {
    filters: OnceLock<Result<KernelLayout, String>>,
    capture: OnceLock<Result<KernelTypes, String>>,
    census: OnceLock<Result<CensusTypes, String>>,
}

fn read_btf() -> Result<Vec<u8>, String> {
    std::fs::read("/sys/kernel/btf/vmlinux").map_err(|_| "this kernel has no BTF".into())
}

fn probe_filters() -> Result<KernelLayout, String> {
    let layout = KernelLayout::from_btf(&read_btf()?)
        .ok_or("BPF programs see a whole sample only from Linux 6.3")?;
    let filter = Filter::parse("ip > 0").map_err(|error| error.to_string())?;
    let target = Target { layout: &layout, attr: &Attr::default(), cgroups: &[] };
    let loaded = Tallies::new(1, 1).and_then(|tallies| {
        let filter = Some((&filter, &target));
        Job { tallies: &tallies, layout: 0, cgroups: None, filter, copying: None }
            .load(ProgramKind::PerfEvent)
    });
    loaded.map(|_| layout).map_err(explain_failed_trial)
}

fn probe_capture(host: &Host) -> Result<KernelTypes, String> {
    if host.may_freeze_on_user_reads() {
        return Err(
            "a BPF program that reads a process can freeze Linux 5.19 to 6.3, before 6.1.36 \
                    and 6.3.10"
                .into(),
        );
    }
    // Until then, maps count as locked memory, even with CAP_IPC_LOCK.
    if !host.kernel_is_at_least(5, 11) {
        cgperf_kernel::raise_locked_memory_limit();
    }
    Capturer::probe(&read_btf()?, &host.architecture)
}

fn probe_census(host: &Host) -> Result<CensusTypes, String> {
    if !host.kernel_is_at_least(5, 18) {
        return Err("a BPF program can read another thread's stack only from Linux 5.18".into());
    }
    if host.has_own_pid_namespace {
        return Err("the daemon has its own pid namespace".into());
    }
    CensusTypes::probe(&read_btf()?, &host.architecture)
}

impl Bpf {
    /// The error says why a census must read /proc.
    pub fn census(&self, host: &Host) -> Result<&CensusTypes, &String> {
        self.census.get_or_init(|| probe_census(host)).as_ref()
    }

    /// The error says why filters cannot run in the kernel.
    pub fn filters(&self) -> Result<&KernelLayout, &String> {
        self.filters.get_or_init(probe_filters).as_ref()
    }

    /// The error says why programs cannot copy stacks.
    pub fn capture(&self, host: &Host) -> Result<&KernelTypes, &String> {
        self.capture.get_or_init(|| probe_capture(host)).as_ref()
    }
}
