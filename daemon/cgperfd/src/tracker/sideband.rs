//! The host-wide side-band rings, merged into time order.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};

use cgperf_kernel::event::Software;
use cgperf_kernel::{CLOCK, CpuList, PerfEvent, Ring, Scope, now};
use cgperf_process::Span;
use cgperf_record::{
    Attr, AttrFlags as A, CpuId, Rate, RawRecord, Record, RecordKind, SampleFields, Timestamp,
};
use rustix::event::epoll;

use crate::plan::sideband_ring_bytes;

/// A path of PATH_MAX and the rest of its record.
const LARGEST_RECORD: usize = 4096 + 128;

/// More than this is not kept from one read to the next.
const USUAL_BYTES: usize = 256 << 10;

pub enum News<'a> {
    Record(Record<'a>, Timestamp),
    /// Records may be missing from this span.
    Gap(Span),
}

struct CpuRing {
    cpu: CpuId,
    ring: Ring,
    /// Nothing before this time is missing, or else its gap has been reported.
    whole_until: Timestamp,
    /// The kernel's own notice of a reported gap is still to come.
    awaits_notice: bool,
}

pub struct Sideband {
    rings: Vec<CpuRing>,
    /// Events that add mappings of data, while a session needs them.
    data_events: Vec<PerfEvent>,
    /// Read, but later than the time up to which every ring has been.
    waiting: Vec<(Timestamp, Range<usize>)>,
    /// Those records, and the ones that are being read.
    bytes: Vec<u8>,
    pub lost: u64,
}

pub fn attr(reports: A) -> Attr {
    Attr {
        rate: Rate::Period(1),
        fields: SampleFields::TID | SampleFields::TIME,
        flags: reports | A::SAMPLE_ID_ALL | A::USE_CLOCKID | A::WATERMARK,

        clock: CLOCK,
        ..Software::Dummy.attr()
    }
}

/// With the fields of [`attr`], a record ends in its time.
fn time_of(raw: RawRecord<'_>) -> Option<Timestamp> {
    raw.body().last_chunk().map(|word| Timestamp(u64::from_le_bytes(*word)))
}

impl Sideband {
    /// `wakeups` is an epoll instance that is to report new records.
    pub fn open(cpus: &CpuList, wakeups: &OwnedFd) -> io::Result<Self> {
        let reports =
            A::MMAP | A::MMAP2 | A::COMM | A::COMM_EXEC | A::TASK | A::CGROUP | A::KSYMBOL;
        // Whoever needs the news reads it first, so this is only to keep the ring from filling up.
        let attr = Attr { wakeup_watermark: sideband_ring_bytes(cpus) as u32 / 8, ..attr(reports) };
        let open = |cpu| {
            let ring = Ring::map(
                PerfEvent::open(&attr, Scope::Host, cpu, None)?,
                sideband_ring_bytes(cpus),
            )?;
            epoll::add(wakeups, &ring, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
            Ok(CpuRing { cpu, ring, whole_until: now(), awaits_notice: false })
        };
        let rings = cpus.iter().map(open).collect::<io::Result<_>>()?;
        Ok(Self { rings, data_events: Vec::new(), waiting: Vec::new(), bytes: Vec::new(), lost: 0 })
    }

    pub fn follow_data(&mut self, wanted: bool) -> io::Result<()> {
        // With `mmap2` it reports mappings of code a second time, which is harmless.
        let attr = attr(A::MMAP_DATA | A::MMAP2 | A::DISABLED);
        let open = |CpuRing { cpu, ring, .. }: &CpuRing| {
            let event = PerfEvent::open(&attr, Scope::Host, *cpu, None)?;
            event.write_to(ring.as_fd())?;
            event.enable().map(|()| event)
        };
        self.data_events =
            self.rings.iter().filter(|_| wanted).map(open).collect::<io::Result<_>>()?;
        Ok(())
    }

    fn keep_only_waiting(&mut self) {
        let read = self.bytes.len();
        for (_, place) in &mut self.waiting {
            let start = self.bytes.len() - read;
            self.bytes.extend_from_within(place.clone());
            *place = start..self.bytes.len() - read;
        }
        self.bytes.drain(..read);
        self.bytes.shrink_to(USUAL_BYTES);
    }

    /// Tells of all that happened before this call. What a record depends on was published
    /// before its time, so holding back the later ones keeps causes before their effects.
    pub fn read(&mut self, mut hear: impl FnMut(News<'_>)) {
        let (horizon, attr) = (now(), attr(A::empty()));
        let mut gap_start = None;
        for CpuRing { ring, whole_until, awaits_notice, .. } in &mut self.rings {
            // The kernel says what it lost only with its next record, which may be long in coming.
            let overflowed = ring.free_bytes() < LARGEST_RECORD;
            let framed = ring.drain(ring.head(), |raw| {
                if raw.kind != RecordKind::LOST {
                    (*whole_until, *awaits_notice) = (time_of(raw).unwrap_or(horizon), false);
                    let start = self.bytes.len();
                    self.bytes.extend_from_slice(raw.bytes());
                    self.waiting.push((*whole_until, start..self.bytes.len()));
                } else if let Ok((Record::Lost { count }, _)) = Record::parse(raw, &attr) {
                    self.lost += count;
                    if !std::mem::take(awaits_notice) {
                        gap_start = Some(gap_start.unwrap_or(horizon).min(*whole_until));
                    }
                }
            });
            if overflowed || framed.is_err() {
                gap_start = Some(gap_start.unwrap_or(horizon).min(*whole_until));
                (*whole_until, *awaits_notice) = (now(), true);
            }
        }
        self.waiting.sort_by_key(|(time, _)| *time);
        let ready = self.waiting.partition_point(|(time, _)| *time <= horizon);
        for (time, place) in self.waiting.drain(..ready) {
            match RawRecord::split(&self.bytes[place])
                .and_then(|(raw, _)| Record::parse(raw, &attr))
            {
                Ok((record, _)) => hear(News::Record(record, time)),
                Err(_) => self.lost += 1,
            }
        }
        self.keep_only_waiting();
        if let Some(from) = gap_start {
            hear(News::Gap(Span { from, until: now() }));
        }
    }
}
