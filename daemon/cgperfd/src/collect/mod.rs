//! The threads that drain rings. They sleep until a ring reaches its watermark, allocate nothing
//! and take no lock for a sample, and never wait for a file, a disk or a client.

mod ring_reader;
mod traced_cpu;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use cgperf_pipeline::Schema;
use hashbrown::HashMap;
use parking_lot::Mutex;
use rustix::event::epoll;

pub use ring_reader::{CpuRing, RingReader};
pub use traced_cpu::TracedCpu;

use crate::tracker::Tracker;

const CPUS_PER_COLLECTOR: usize = 16;

struct Collector {
    wakeups: OwnedFd,
    readers: Mutex<HashMap<u64, Weak<Mutex<RingReader>>>>,
    cpu_ns: AtomicU64,
}

pub struct Collectors {
    threads: Vec<Arc<Collector>>,
    next_token: AtomicU64,
}

impl Collectors {
    pub fn start(cpus: usize) -> io::Result<Self> {
        let start = |_| {
            let wakeups = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            let collector = Arc::new(Collector {
                wakeups,
                readers: Mutex::default(),
                cpu_ns: AtomicU64::new(0),
            });
            let own = collector.clone();
            std::thread::Builder::new().name("cgperf-collect".into()).spawn(move || own.run())?;
            Ok(collector)
        };
        let threads =
            (0..cpus.div_ceil(CPUS_PER_COLLECTOR).max(1)).map(start).collect::<io::Result<_>>()?;
        Ok(Self { threads, next_token: AtomicU64::new(0) })
    }

    /// Shares the rings out. They are drained for as long as the returned readers exist.
    pub fn add_rings(
        &self,
        rings: Vec<CpuRing>,
        schema: &Arc<Schema>,
        tracker: &Arc<Tracker>,
    ) -> io::Result<Vec<Arc<Mutex<RingReader>>>> {
        let mut shares: Vec<Vec<_>> = self.threads.iter().map(|_| Vec::new()).collect();
        for ring in rings {
            shares[ring.cpu().0 as usize / CPUS_PER_COLLECTOR % self.threads.len()].push(ring);
        }
        let register = |(collector, rings): (&Arc<Collector>, Vec<CpuRing>)| {
            let token = self.next_token.fetch_add(1, Ordering::Relaxed);
            for ring in &rings {
                epoll::add(
                    &collector.wakeups,
                    ring.records(),
                    epoll::EventData::new_u64(token),
                    epoll::EventFlags::IN,
                )?;
            }
            let reader = Arc::new(Mutex::new(RingReader::new(rings, schema, tracker)));
            tracker.add_sample_rings(Arc::downgrade(&reader) as _);
            let mut readers = collector.readers.lock();
            readers.retain(|_, reader| reader.strong_count() > 0);
            readers.insert(token, Arc::downgrade(&reader));
            Ok(reader)
        };
        self.threads
            .iter()
            .zip(shares)
            .filter(|(_, rings)| !rings.is_empty())
            .map(register)
            .collect()
    }

    pub fn cpu_time(&self) -> std::time::Duration {
        std::time::Duration::from_nanos(
            self.threads.iter().map(|it| it.cpu_ns.load(Ordering::Relaxed)).sum(),
        )
    }
}

impl Collector {
    fn run(&self) {
        let mut ready = Vec::<epoll::Event>::with_capacity(64);
        loop {
            ready.clear();
            let _ = epoll::wait(&self.wakeups, rustix::buffer::spare_capacity(&mut ready), None);
            for event in &ready {
                let reader = self.readers.lock().get(&event.data.u64()).and_then(Weak::upgrade);
                if let Some(reader) = reader {
                    reader.lock().drain();
                }
            }
            self.cpu_ns
                .store(cgperf_kernel::thread_cpu_time().as_nanos() as u64, Ordering::Relaxed);
        }
    }
}
