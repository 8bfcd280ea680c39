//! A session's kept samples on disk, as perf.data records, under a size cap.
//!
//! It is a queue of segments that each stand alone, so that the oldest can go.

use std::collections::VecDeque;

use std::sync::Arc;

use cgperf_pipeline::{NamedSample, Resolver, Schema, Sink};
use cgperf_record::perf_data::Header;
use cgperf_record::perf_data::write::{Bytes, Stamp};
use cgperf_record::{Pid, Tid, Timestamp};

use super::announcer::{Announcer, Files};
use super::kept::{Chunk, Kept};
use crate::disk::{Disk, StateFile, Write};
use crate::error::Error;
use crate::io_pool::Stalled;
use crate::loader::{Lookup, RecordedFiles};
use crate::source::recorded::KernelMap;
use crate::source::recorded::header::{header_for, id_of};

/// For a spool that nobody waits for.
const LONGEST_WRITE: std::time::Duration = std::time::Duration::from_secs(60);
const SEGMENTS: u64 = 8;
const CHUNK_BYTES: u64 = 1 << 20;

#[derive(Default)]
struct Segment {
    file: Option<StateFile>,
    chunks: Vec<Chunk>,
    bytes: u64,
    samples: u64,
}

struct InFlight {
    write: Write,
    chunk: Chunk,
    samples: u64,
}

pub struct Spool {
    /// It waits for a slow disk, where a live session's drops samples.
    pub is_patient: bool,
    /// Kept by the session, but not here.
    pub dropped: u64,
    /// Why the last write failed, if one has.
    pub trouble: Option<String>,
    /// `None` for the running kernel.
    pub kernel: Option<Vec<KernelMap>>,
    header: Arc<Header>,
    /// A reader takes an event's samples to have the same members, whatever their core type.
    members_read: Vec<Vec<usize>>,
    files: Files,
    disk: Arc<Disk>,
    cap: u64,
    full: VecDeque<Segment>,
    current: Segment,
    announcer: Announcer,
    buffer: Bytes,
    buffered_samples: u64,
    in_flight: Option<InFlight>,
    /// A write that was given up on. No other starts before it ends.
    stalled: Option<Write>,
    last_time: Timestamp,
}

impl Spool {
    pub fn new(
        schema: &Schema,
        lookup: Arc<Lookup>,
        kept: Arc<RecordedFiles>,
        disk: &Arc<Disk>,
        cap: u64,
    ) -> Result<Self, Error> {
        Ok(Self {
            is_patient: false,
            dropped: 0,
            trouble: None,
            kernel: None,
            header: Arc::new(header_for(schema)),
            members_read: schema.members_read(),
            files: Files { lookup, kept },
            disk: disk.clone(),
            cap,
            full: VecDeque::new(),
            current: Segment { file: Some(disk.create()?), ..Segment::default() },
            announcer: Announcer::default(),
            buffer: Bytes::default(),
            buffered_samples: 0,
            in_flight: None,
            stalled: None,
            last_time: Timestamp(0),
        })
    }

    fn stamp(&self, task: (Pid, Tid)) -> Stamp {
        let fields = self.header.events.first().map(|event| event.attr.fields).unwrap_or_default();
        Stamp { fields, id: id_of(0), task, time: self.last_time }
    }

    /// Returns its buffer. After a failure, what is buffered lacks its side-band and goes too.
    fn finish_write(&mut self) -> Vec<u8> {
        let Some(InFlight { write, chunk, samples }) = self.in_flight.take() else {
            return Vec::new();
        };
        let outcome = if self.is_patient {
            write.wait(LONGEST_WRITE)
        } else {
            write.wait_briefly().unwrap_or_else(|| {
                self.stalled = Some(write);
                Err(Stalled.into())
            })
        };
        match outcome {
            Ok(buffer) => {
                self.current.bytes += chunk.bytes;
                self.current.samples += samples;
                self.current.chunks.push(chunk);
                buffer
            }
            Err(error) => {
                self.dropped += samples;
                self.discard_buffer(self.disk.error(&error));
                Vec::new()
            }
        }
    }

    fn discard_buffer(&mut self, why: Error) {
        self.dropped += std::mem::take(&mut self.buffered_samples);
        (self.buffer, self.announcer, self.trouble) =
            (Bytes::default(), Announcer::default(), Some(why.message));
    }

    fn write_buffer(&mut self) {
        let spare = self.finish_write();
        if self.buffer.0.is_empty() {
            return;
        }
        self.stalled.take_if(|write| write.wait_briefly().is_some());
        if self.stalled.is_some() {
            return self.discard_buffer(self.disk.error(&Stalled.into()));
        }
        let file = match self.current.file.clone().map_or_else(|| self.disk.create(), Ok) {
            Ok(file) => self.current.file.insert(file).clone(),
            Err(why) => return self.discard_buffer(why),
        };
        self.buffer.end_round();
        let bytes = std::mem::replace(&mut self.buffer.0, spare);
        let chunk = Chunk { file, offset: self.current.bytes, bytes: bytes.len() as u64 };
        let end = chunk.offset + chunk.bytes;
        while end + self.full.iter().map(|segment| segment.bytes).sum::<u64>() > self.cap
            && let Some(oldest) = self.full.pop_front()
        {
            self.dropped += oldest.samples;
        }
        let write = self.disk.write(&chunk.file, chunk.offset, bytes);
        self.in_flight =
            Some(InFlight { write, chunk, samples: std::mem::take(&mut self.buffered_samples) });
        if end >= self.cap / SEGMENTS {
            self.buffer.0 = self.finish_write();
            self.full.push_back(std::mem::take(&mut self.current));
            self.announcer = Announcer::default();
        }
    }

    /// Returns once everything so far is on disk.
    pub fn flush(&mut self) {
        self.write_buffer();
        self.finish_write();
        self.buffer = Bytes::default();
    }

    /// What is on disk now. It stays readable whatever the spool does next.
    pub fn kept(&mut self) -> Kept {
        self.flush();
        let chunks = self
            .full
            .iter()
            .chain([&self.current])
            .flat_map(|segment| segment.chunks.clone())
            .collect();
        let stamp = self.stamp((Pid(u32::MAX), Tid(0)));
        Kept {
            header: self.header.clone(),
            files: self.files.kept.clone(),
            dropped: self.dropped,
            kernel: self.kernel.clone(),
            chunks,
            stamp,
        }
    }
}

impl Sink for Spool {
    fn is_open(&self) -> bool {
        true
    }

    fn sample(&mut self, named: &NamedSample<'_>, resolver: &mut Resolver) {
        // A precise sample's instruction need not be the first of its call chain.
        if let Some(ip) = named.sample.ip {
            resolver.touch(named.image, ip, named.time);
        }
        self.last_time = named.time;
        let task = named.sample.task.unwrap_or((Pid(u32::MAX), Tid::RELEASED));
        self.announcer.announce(named, self.stamp(task), resolver, &self.files, &mut self.buffer);
        let rise =
            |event| named.counters.iter().find(|it| it.event == event).map_or(0, |it| it.value);
        let members = self.members_read.get(named.event).map_or(&[][..], Vec::as_slice);
        let rises = members.iter().map(|&event| (id_of(event), rise(event)));
        match self.buffer.sample(named.raw, &named.layout.kept_attr(), id_of(named.event), rises) {
            true => self.buffered_samples += 1,
            false => self.dropped += 1,
        }
        if self.buffer.0.len() as u64 >= CHUNK_BYTES.min(self.cap / SEGMENTS) {
            self.write_buffer();
        }
    }

    fn missed(&mut self, samples: u64) {
        self.dropped += samples;
    }
}
