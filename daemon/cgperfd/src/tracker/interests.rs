//! Which processes are profiled, and so have their files opened while they still can be.
//!
//! A program can be gone in milliseconds. So the profiled cgroups have side-band events of their own,
//! on small rings that wake at once. Their records only say whose news to read from the host's.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use cgperf_kernel::cgroup::{Cgroup, CgroupPath};
use cgperf_kernel::{CLOCK, CpuList, Host, PerfEvent, Ring, Scope, present_cpus};
use cgperf_pipeline::gather::{CgroupSelection, TaskClaim};
use cgperf_process::{AddressSpace, Backing};
use cgperf_programs::{Capturer, KernelTypes};
use cgperf_record::companion::{NewFrames, output_attr};
use cgperf_record::{Attr, AttrFlags as A, CgroupId, CpuId, Pid, Record, RecordKind, Sample};
use hashbrown::{HashMap, HashSet};
use parking_lot::Mutex;
use rustix::event::epoll;
use rustix::io::Errno;

use super::Tracker;
use super::sideband::attr;
use crate::discovery::Membership;
use crate::loader::{EarlyOpener, IsProfiled};
use crate::plan::prompt_ring_bytes;

/// The scheduler switches each one's events in and out, so more are covered by one for the host.
const MAX_CGROUP_SCOPES: usize = 8;
const MAX_NEW_MAPPINGS: usize = 4096;

/// What one session samples.
pub struct Interest {
    pub cgroup: Arc<Cgroup>,
    /// It has events on that cgroup anyway, so the side-band's add next to nothing to a switch.
    pub has_cgroup_events: bool,
    pub membership: Option<Membership>,
    pub task: Option<TaskClaim>,
}

impl Interest {
    fn is_everything(&self) -> bool {
        self.cgroup.path.parent().is_none()
            && self.task.is_none()
            && self.membership.as_ref().is_none_or(Membership::is_everything)
    }

    fn includes(&self, pid: Pid, path: &CgroupPath) -> bool {
        let has_task = match &self.task {
            None => true,
            Some(TaskClaim::Process(family)) => family.contains(pid),
            Some(TaskClaim::Thread(tid)) => cgperf_kernel::thread_exists(pid, *tid),
        };
        has_task
            && self.cgroup.path.contains(path)
            && self.membership.as_ref().is_none_or(|it| it.includes(path) == Some(true))
    }

    /// `None` for the host.
    fn scope(&self) -> Option<CgroupId> {
        let is_whole = self.task.is_none() && self.membership.is_none();
        (self.has_cgroup_events && is_whole && self.cgroup.path.parent().is_some())
            .then_some(self.cgroup.id)
    }
}

/// The interest lasts until this is dropped.
pub struct InterestLease {
    tracker: Arc<Tracker>,
    interest: Arc<Interest>,
}

impl Drop for InterestLease {
    fn drop(&mut self) {
        let mut prompts = self.tracker.interests.prompts.lock();
        prompts.interests.retain(|it| !Arc::ptr_eq(it, &self.interest));
        // If this fails, files are opened when a sample needs them.
        let _ = prompts.follow_interests();
    }
}

struct NewMapping {
    space: Arc<AddressSpace>,
    backing: Arc<Backing>,
    /// The kernel writes to the two rings one after the other, so each gets a second look.
    was_passed_over: bool,
}

struct Prompts {
    rings: Vec<(CpuId, Ring)>,
    interests: Vec<Arc<Interest>>,
    /// By cgroup, or `None` for the host.
    events: HashMap<Option<CgroupId>, Vec<PerfEvent>>,
    /// Those that were heard of last time.
    earlier: HashSet<Pid>,
    /// With the events through which its programs tell of functions that they have not met before.
    capturer: Option<(Arc<Capturer>, Vec<PerfEvent>)>,
    new_frames: Vec<NewFrames>,
}

impl Prompts {
    fn open_events(&self, scope: Scope<'_>) -> io::Result<Vec<PerfEvent>> {
        let attr = attr(A::MMAP | A::MMAP2 | A::TASK | A::DISABLED);
        let mut events = Vec::new();
        for (cpu, ring) in &self.rings {
            let event = match PerfEvent::open(&attr, scope, *cpu, None) {
                // It has gone offline. If it comes back, everything is opened again.
                Err(error) if Errno::from_io_error(&error) == Some(Errno::NODEV) => continue,
                opened => opened?,
            };
            event.write_to(ring.as_fd())?;
            event.enable()?;
            events.push(event);
        }
        Ok(events)
    }

    fn follow_interests(&mut self) -> io::Result<()> {
        let mut scopes: HashSet<_> =
            self.interests.iter().map(|interest| interest.scope()).collect();
        if scopes.contains(&None) || scopes.len() > MAX_CGROUP_SCOPES {
            scopes = [None].into();
        }
        for &scope in &scopes {
            if !self.events.contains_key(&scope) {
                let of_cgroup = self.interests.iter().find(|it| Some(it.cgroup.id) == scope);
                let events = self.open_events(
                    of_cgroup.map_or(Scope::Host, |it| Scope::Cgroup(it.cgroup.as_fd())),
                )?;
                self.events.insert(scope, events);
            }
        }
        self.events.retain(|scope, _| scopes.contains(scope));
        Ok(())
    }

    /// The processes that have mapped something in a profiled cgroup, or `None` if any may have.
    fn read(&mut self) -> Option<HashSet<Pid>> {
        let attr = attr(A::empty());
        let mut is_exact = !self.events.contains_key(&None);
        let mut pids = HashSet::new();
        for (_, ring) in &mut self.rings {
            is_exact &= ring.free_bytes() > ring.size() / 4;
            let _ = ring.drain(ring.head(), |raw| {
                if raw.kind == RecordKind::SAMPLE {
                    let payload =
                        Sample::parse(raw, &output_attr(CLOCK)).ok().and_then(|it| it.raw);
                    self.new_frames.extend(payload.and_then(NewFrames::parse));
                } else if is_exact
                    && let Ok((Record::Mapping(mapping), _)) = Record::parse(raw, &attr)
                {
                    pids.insert(mapping.pid);
                }
            });
        }
        let mut both = std::mem::replace(&mut self.earlier, pids);
        both.extend(&self.earlier);
        is_exact.then_some(both)
    }
}

pub struct Interests {
    prompts: Mutex<Prompts>,
    new_mappings: Mutex<Vec<NewMapping>>,
}

impl Interests {
    /// `wakeups` is an epoll instance that is to report new records.
    pub fn open(cpus: &CpuList, wakeups: &OwnedFd) -> io::Result<Self> {
        // A new cgroup may be one that a session is waiting for.
        let attr = Attr { wakeup_watermark: 1, ..attr(A::CGROUP) };
        let mut rings = Vec::new();
        for cpu in cpus.iter() {
            let ring =
                Ring::map(PerfEvent::open(&attr, Scope::Host, cpu, None)?, prompt_ring_bytes())?;
            epoll::add(wakeups, &ring, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
            rings.push((cpu, ring));
        }
        let prompts = Prompts {
            rings,
            interests: Vec::new(),
            events: HashMap::new(),
            earlier: HashSet::new(),
            capturer: None,
            new_frames: Vec::new(),
        };
        Ok(Self { prompts: Mutex::new(prompts), new_mappings: Mutex::default() })
    }

    pub fn note_mapping(&self, space: Arc<AddressSpace>, backing: Arc<Backing>) {
        let mut new = self.new_mappings.lock();
        // A file that misses its turn is opened when a sample needs it.
        if new.len() < MAX_NEW_MAPPINGS {
            new.push(NewMapping { space, backing, was_passed_over: false });
        }
    }

    /// Whether every exit is heard at once, wherever its process is by then.
    pub fn is_host_wide(&self) -> bool {
        self.prompts.lock().events.contains_key(&None)
    }
}

/// Tells whether processes are profiled, without keeping the tracker alive.
#[derive(Clone)]
pub struct Judge(Vec<Arc<Interest>>);

impl Judge {
    pub fn is_profiled(&self, pid: Pid) -> bool {
        if self.0.iter().any(|interest| interest.is_everything()) {
            return true;
        }
        let path = self.0.first().and_then(|interest| interest.cgroup.hierarchy.path_of(pid).ok());
        path.is_some_and(|path| self.0.iter().any(|interest| interest.includes(pid, &path)))
    }
}

impl Tracker {
    pub fn follow(self: &Arc<Self>, interest: Interest) -> io::Result<InterestLease> {
        let lease = InterestLease { tracker: self.clone(), interest: Arc::new(interest) };
        let mut prompts = self.interests.prompts.lock();
        prompts.interests.push(lease.interest.clone());
        let outcome = prompts.follow_interests();
        drop(prompts);
        outcome.map(|()| lease)
    }

    /// What programs know of processes lasts as long as what the tracker does.
    pub fn capturer(&self, types: KernelTypes, host: &Host) -> io::Result<Arc<Capturer>> {
        let mut prompts = self.interests.prompts.lock();
        if let Some((capturer, _)) = &prompts.capturer {
            return Ok(capturer.clone());
        }
        let (capturer, mut outputs) =
            (Arc::new(Capturer::new(types, present_cpus().end())?), Vec::new());
        // Programs name threads by the host's numbers.
        for (cpu, ring) in prompts.rings.iter().filter(|_| !host.has_own_pid_namespace) {
            let event = PerfEvent::open(&output_attr(CLOCK), Scope::Host, *cpu, None)?;
            event.write_to(ring.as_fd())?;
            capturer.new_frames.set(cpu.0, event.as_fd())?;
            outputs.push(event);
        }
        self.holds.runtimes.register_in(&capturer.interpreters);
        prompts.capturer = Some((capturer.clone(), outputs));
        Ok(capturer)
    }

    fn learn_new_frames(&self) {
        let all = std::mem::take(&mut self.interests.prompts.lock().new_frames);
        for new in all {
            let space = self.processes.table().task(new.pid, new.tid, cgperf_kernel::now()).space;
            self.holds.learn(&space, new);
        }
    }

    pub(super) fn judge(&self) -> Judge {
        Judge(self.interests.prompts.lock().interests.clone())
    }

    /// Has the pool open what profiled processes have mapped. Returns whether to look again soon.
    pub(super) fn open_new_files(&self, opener: &mut EarlyOpener) -> bool {
        let heard = self.interests.prompts.lock().read();
        self.catch_up();
        self.learn_new_frames();
        let mut new = self.interests.new_mappings.lock();
        let is_heard =
            |it: &NewMapping| heard.as_ref().is_none_or(|pids| pids.contains(&it.space.pid));
        let of_profiled: Vec<_> = new.extract_if(.., |it| is_heard(it)).collect();
        new.retain_mut(|it| !std::mem::replace(&mut it.was_passed_over, true));
        drop(new);
        for NewMapping { space, backing, .. } in of_profiled {
            opener.add(&self.holds, space, backing);
        }
        opener.start(&self.holds, || -> IsProfiled {
            let judge = heard.is_none().then(|| self.judge());
            Arc::new(move |pid| judge.as_ref().is_none_or(|judge| judge.is_profiled(pid)))
        });
        !self.interests.prompts.lock().earlier.is_empty()
    }
}
