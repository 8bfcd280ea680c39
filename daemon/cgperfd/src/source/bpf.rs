//! Filters that run in the kernel.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;

use cgperf_filter::{Ancestor, Filter, KernelLayout, Target};
use cgperf_kernel::bpf::{Counter, load_filter};
use cgperf_record::Attr;

/// A program for each event layout, and their common count of rejected samples.
pub struct KernelFilter {
    programs: Vec<OwnedFd>,
    rejections: Counter,
}

impl KernelFilter {
    fn load<'a>(
        layout: &KernelLayout,
        filter: &Filter,
        cgroups: &[Ancestor],
        attrs: impl IntoIterator<Item = &'a Attr>,
    ) -> io::Result<Self> {
        let rejections = Counter::new()?;
        let load = |attr| {
            load_filter(&filter.compile(&Target {
                layout,
                attr,
                cgroups,
                rejections: rejections.descriptor(),
            }))
        };
        Ok(Self { programs: attrs.into_iter().map(load).collect::<io::Result<_>>()?, rejections })
    }

    pub(super) fn program(&self, layout: usize) -> BorrowedFd<'_> {
        self.programs[layout].as_fd()
    }

    pub(super) fn rejected(&self) -> Option<u64> {
        self.rejections.total().ok()
    }
}

/// What this kernel lets filters do. Finding out reads its BTF, so that waits until it is needed.
#[derive(Default)]
pub struct Bpf(OnceLock<Result<KernelLayout, String>>);

impl Bpf {
    fn probe() -> Result<KernelLayout, String> {
        let btf = std::fs::read("/sys/kernel/btf/vmlinux").map_err(|_| "this kernel has no BTF")?;
        let layout = KernelLayout::from_btf(&btf)
            .ok_or("BPF programs see a whole sample only from Linux 6.3")?;
        let filter = Filter::parse("ip > 0").map_err(|error| error.to_string())?;
        match KernelFilter::load(&layout, &filter, &[], [&Attr::default()]) {
            Ok(_) => Ok(layout),
            Err(error) => Err(format!(
                "the daemon cannot load a BPF program, which needs CAP_BPF and CAP_PERFMON: \
                 {error}"
            )),
        }
    }

    pub fn obstacle(&self) -> Option<String> {
        self.0.get_or_init(Self::probe).as_ref().err().cloned()
    }

    pub fn load<'a>(
        &self,
        filter: &Filter,
        cgroups: &[Ancestor],
        attrs: impl IntoIterator<Item = &'a Attr>,
    ) -> Result<KernelFilter, String> {
        let layout = self.0.get_or_init(Self::probe).as_ref()?;
        KernelFilter::load(layout, filter, cgroups, attrs).map_err(|error| error.to_string())
    }
}
