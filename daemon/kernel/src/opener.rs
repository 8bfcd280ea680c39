//! The one place where groups of events are opened, for a session or for a trial.
//!
//! Sysfs says little of what a PMU accepts, so the rest is found by asking. Tests put a model of
//! another host's drivers in the kernel's place.

use std::io;
use std::time::{Duration, Instant};

use cgperf_record::{Attr, CpuId};
use rustix::io::Errno;

use crate::{PerfEvent, Scope};

/// Groups that do not fit together take turns of up to 10 ms.
const TIME_FOR_A_TURN: Duration = Duration::from_millis(40);

pub trait Opener {
    /// Dropping it closes it.
    type Event;

    fn open(
        &self,
        attr: &Attr,
        scope: Scope<'_>,
        cpu: CpuId,
        leader: Option<&Self::Event>,
    ) -> io::Result<Self::Event>;

    /// Starts a host-wide group that reads its running time, and says whether it gets on the PMU.
    fn gets_a_turn(&self, leader: &Self::Event) -> bool;
}

pub struct ThisKernel;

impl Opener for ThisKernel {
    type Event = PerfEvent;

    fn open(
        &self,
        attr: &Attr,
        scope: Scope<'_>,
        cpu: CpuId,
        leader: Option<&PerfEvent>,
    ) -> io::Result<PerfEvent> {
        PerfEvent::open(attr, scope, cpu, leader)
    }

    fn gets_a_turn(&self, leader: &PerfEvent) -> bool {
        if leader.enable().is_err() {
            return false;
        }
        let deadline = Instant::now() + TIME_FOR_A_TURN;
        loop {
            let is_last = Instant::now() >= deadline;
            if leader
                .read(&mut [0; 64])
                .is_ok_and(|read| read.is_some_and(|it| it.running_ns > Some(0)))
            {
                return true;
            }
            if is_last {
                return false;
            }
            std::thread::sleep(TIME_FOR_A_TURN / 10);
        }
    }
}

#[derive(Debug)]
pub struct Refused {
    /// The member's place in its group.
    pub position: usize,
    pub error: io::Error,
}

impl Refused {
    /// Whether it is the PMU's answer to the request, and not a want of privilege or resources.
    pub fn is_by_pmu(&self) -> bool {
        let errno = Errno::from_io_error(&self.error);
        matches!(errno, Some(Errno::NOENT | Errno::INVAL | Errno::OPNOTSUPP | Errno::NODATA))
    }
}

/// The first member leads.
pub fn open_group<'a, O: Opener>(
    opener: &O,
    members: impl IntoIterator<Item = (&'a Attr, Scope<'a>)>,
    cpu: CpuId,
) -> Result<Vec<O::Event>, Refused> {
    let mut events = Vec::new();
    for (position, (attr, scope)) in members.into_iter().enumerate() {
        let event = opener.open(attr, scope, cpu, events.first());
        events.push(event.map_err(|error| Refused { position, error })?);
    }
    Ok(events)
}

/// Questions that leave nothing open. Each group's leader must be disabled.
pub trait Trials {
    /// `None` also where the daemon may not ask, which a real attempt then reports.
    fn refusal(&self, group: &[Attr], scope: Scope<'_>, cpu: CpuId) -> Option<Refused>;

    /// As [`Opener::gets_a_turn`].
    fn runs(&self, group: &[Attr], cpu: CpuId) -> bool;
}

impl<O: Opener> Trials for O {
    fn refusal(&self, group: &[Attr], scope: Scope<'_>, cpu: CpuId) -> Option<Refused> {
        open_group(self, group.iter().map(|attr| (attr, scope)), cpu)
            .err()
            .filter(Refused::is_by_pmu)
    }

    fn runs(&self, group: &[Attr], cpu: CpuId) -> bool {
        let events = open_group(self, group.iter().map(|attr| (attr, Scope::Host)), cpu);
        events.is_ok_and(|events| events.first().is_some_and(|leader| self.gets_a_turn(leader)))
    }
}
