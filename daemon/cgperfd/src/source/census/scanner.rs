//! One pass over the threads.

use std::io::{self, Read};
use std::time::{Duration, Instant};

use cgperf_programs::census::{CensusProgram, HEADER_BYTES, KernelCopy, Sighting};
use cgperf_record::WaitKind;

use super::Shift;
use super::proc_scanner::ProcScanner;

/// A read ends after so many threads or one copy, so that little time passes before the rest of that
/// thread is looked at.
const THREADS_IN_A_READ: usize = 64;
/// The census keeps a CPU from others for this long, and then rests as long.
const SLICE: Duration = Duration::from_micros(300);

pub trait Observer {
    /// The program does not ask, and goes by its marks.
    fn wants_copy(&mut self, sighting: &Sighting) -> bool;
    fn observe(&mut self, sighting: &Sighting, copy: Option<KernelCopy>);
    /// /proc tells of a wait for a CPU only once that is over.
    fn observe_past(&mut self, sighting: &Sighting, kind: WaitKind, nanoseconds: u64);
}

pub struct Slices<'a> {
    shift: &'a Shift,
    began: Instant,
}

impl Slices<'_> {
    pub fn rest_if_due(&mut self) {
        if self.began.elapsed() >= SLICE {
            self.shift.note_progress(SLICE);
            std::thread::sleep(SLICE);
            self.began = Instant::now();
        }
    }
}

pub enum Scanner<'a> {
    Bpf(&'a Shift, &'a CensusProgram),
    Proc(&'a Shift, Box<ProcScanner<'a>>),
}

fn read_records(
    mut records: impl Read,
    program: &CensusProgram,
    slices: &mut Slices<'_>,
    observer: &mut impl Observer,
) -> io::Result<()> {
    let (mut buffer, mut copy) = ([0; THREADS_IN_A_READ * HEADER_BYTES], Vec::new());
    loop {
        let length = match records.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            read => read?,
        };
        let mut rest = &buffer[..length];
        while !rest.is_empty() {
            // What the buffer lacks of its last record is waiting in the kernel.
            let mut header = [0; HEADER_BYTES];
            (&mut rest).chain(&mut records).read_exact(&mut header)?;
            let (sighting, size) = Sighting::parse(&header).ok_or(io::ErrorKind::InvalidData)?;
            copy.resize(size, 0);
            (&mut rest).chain(&mut records).read_exact(&mut copy)?;
            observer.observe(
                &sighting,
                (size > 0).then(|| program.parse_copy(&copy).unwrap_or_default()),
            );
        }
        slices.rest_if_due();
    }
}

impl<'a> Scanner<'a> {
    pub fn new(shift: &'a Shift) -> Self {
        match &shift.program {
            Some(program) => Self::Bpf(shift, program),
            None => Self::Proc(shift, Box::new(ProcScanner::new(shift))),
        }
    }

    /// `chance` and `copies_displaced` are as the program takes them.
    pub fn scan(
        &mut self,
        chance: f32,
        copies_displaced: bool,
        observer: &mut impl Observer,
    ) -> io::Result<()> {
        let (Self::Bpf(shift, _) | Self::Proc(shift, _)) = *self;
        let slices = &mut Slices { shift, began: Instant::now() };
        match self {
            Self::Bpf(_, program) => read_records(
                program.begin_scan(chance, copies_displaced)?,
                program,
                slices,
                observer,
            ),
            Self::Proc(_, scanner) => {
                scanner.scan(slices, observer);
                Ok(())
            }
        }
    }
}
