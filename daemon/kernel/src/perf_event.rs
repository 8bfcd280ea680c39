//! One descriptor from `perf_event_open`.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use cgperf_record::{Attr, CounterRead, CpuId, EventId, ReadFormat, Tid, Timestamp};
use perf_event_open_sys::{bindings, ioctls, perf_event_open};

/// The clock that every event is opened on, so that their records can be compared.
pub const CLOCK: i32 = libc::CLOCK_MONOTONIC;

pub fn now() -> Timestamp {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    Timestamp(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// Whose work on a CPU an event watches.
#[derive(Clone, Copy, Debug)]
pub enum Scope<'a> {
    Host,
    /// A cgroup's directory. Its descendants are covered too.
    Cgroup(BorrowedFd<'a>),
    Thread(Tid),
}

#[derive(Debug)]
pub struct PerfEvent {
    fd: OwnedFd,
    read_format: ReadFormat,
}

impl PerfEvent {
    pub fn open(
        attr: &Attr,
        scope: Scope<'_>,
        cpu: CpuId,
        leader: Option<&Self>,
    ) -> io::Result<Self> {
        let (pid, flag) = match scope {
            Scope::Host => (-1, 0),
            Scope::Cgroup(directory) => (directory.as_raw_fd(), bindings::PERF_FLAG_PID_CGROUP),
            Scope::Thread(tid) => (tid.0 as i32, 0),
        };
        let flags = (flag | bindings::PERF_FLAG_FD_CLOEXEC).into();
        let leader = leader.map_or(-1, |leader| leader.fd.as_raw_fd());
        let mut raw = to_kernel(attr);
        // SAFETY: `raw` is a whole attr that states its own size. The only PMUs that read a config
        // word as a pointer (kprobe, uprobe) copy from it with fault handling, and never write.
        let fd = check(unsafe { perf_event_open(&mut raw, pid, cpu.0 as i32, leader, flags) })?;
        // SAFETY: the call just returned this descriptor, so nothing else owns it.
        Ok(Self { fd: unsafe { OwnedFd::from_raw_fd(fd) }, read_format: attr.read_format })
    }

    /// Members are opened enabled, so this starts a leader's whole group at one instant.
    pub fn enable(&self) -> io::Result<()> {
        // SAFETY: a live perf descriptor, and an argument that is no pointer.
        check(unsafe { ioctls::ENABLE(self.fd.as_raw_fd(), 0) }).map(drop)
    }

    /// The kernel disables it after so many samples.
    pub fn enable_for(&self, samples: u16) -> io::Result<()> {
        // SAFETY: a live perf descriptor, and an argument that is no pointer.
        check(unsafe { ioctls::REFRESH(self.fd.as_raw_fd(), samples.into()) }).map(drop)
    }

    pub fn disable(&self) -> io::Result<()> {
        // SAFETY: a live perf descriptor, and an argument that is no pointer.
        check(unsafe { ioctls::DISABLE(self.fd.as_raw_fd(), 0) }).map(drop)
    }

    /// Sends this event's records to the ring of `owner`, which must be on the same CPU.
    pub fn write_to(&self, owner: BorrowedFd<'_>) -> io::Result<()> {
        // SAFETY: two live descriptors, and no pointer.
        check(unsafe { ioctls::SET_OUTPUT(self.fd.as_raw_fd(), owner.as_raw_fd()) }).map(drop)
    }

    /// Samples for which `program` returns 0 never reach the ring. On a tracepoint, it runs for the
    /// whole host.
    pub fn set_program(&self, program: BorrowedFd<'_>) -> io::Result<()> {
        // SAFETY: two live descriptors, and no pointer.
        check(unsafe { ioctls::SET_BPF(self.fd.as_raw_fd(), program.as_raw_fd() as u32) }).map(drop)
    }

    pub fn id(&self) -> io::Result<EventId> {
        let mut id = 0;
        // SAFETY: the kernel writes one u64 through the pointer, which `id` outlives.
        check(unsafe { ioctls::ID(self.fd.as_raw_fd(), &mut id) })?;
        Ok(EventId(id))
    }

    /// `None` for a pinned group that the kernel could not keep on the PMU.
    pub fn read<'a>(&self, buffer: &'a mut [u8]) -> io::Result<Option<CounterRead<'a>>> {
        match rustix::io::read(&self.fd, &mut *buffer)? {
            0 => Ok(None),
            size => CounterRead::parse(&buffer[..size], self.read_format)
                .map(Some)
                .map_err(io::Error::other),
        }
    }
}

impl AsFd for PerfEvent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

fn check(result: i32) -> io::Result<i32> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

fn to_kernel(attr: &Attr) -> bindings::perf_event_attr {
    let mut raw = bindings::perf_event_attr {
        type_: attr.pmu.0,
        size: size_of::<bindings::perf_event_attr>() as u32,
        config: attr.config[0],
        config3: attr.config[3],
        config4: attr.config[4],
        sample_type: attr.fields.bits(),
        read_format: attr.read_format.bits(),
        _bitfield_1: bindings::__BindgenBitfieldUnit::new(attr.flag_word().to_le_bytes()),
        branch_sample_type: attr.branch_filter.bits(),
        sample_regs_user: attr.user_registers,
        sample_regs_intr: attr.interrupt_registers,
        sample_stack_user: attr.user_stack_bytes,
        sample_max_stack: attr.max_stack,
        clockid: attr.clock,
        ..Default::default()
    };
    if attr.pmu == cgperf_record::PmuType::BREAKPOINT {
        raw.bp_type = bindings::HW_BREAKPOINT_W;
    }
    raw.__bindgen_anon_1.sample_period = attr.rate_word();
    raw.__bindgen_anon_2.wakeup_watermark = attr.wakeup_watermark;
    raw.__bindgen_anon_3.config1 = attr.config[1];
    raw.__bindgen_anon_4.config2 = attr.config[2];
    raw
}
