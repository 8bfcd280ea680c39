//! A busy host that is made up: its services, their code and their deploys.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use cgperf_history::{Column, Entry, Place, SLOT, Span, UnixMs, WINDOW, Window};
use cgperf_profile::{Counts, Dso, Event, Frame, FrameKind, Key, Labels, LinkLayout, Stack, Value};
use fastrand::Rng;

pub const SERVICES: usize = 200;
/// 64 CPUs, each busy for 85% of the time, at 99 Hz.
pub const SAMPLES_A_SECOND: u64 = 64 * 99 * 85 / 100;
const PERIOD: u64 = 10_101_010;
/// How many draws stand for a longer window.
const DRAWS: u64 = 240_000;
const LIBRARIES: usize = 8;
const WORDS: &str = "account audit batch buffer cache cart channel client codec commit config conn cursor \
    decode dispatch encode entry event fetch filter flush frame handle header index invoice item ledger load \
    lock lookup merge message metric node order packet page parse payment plan poll pool price query queue \
    read record render request resolve response route row scan schema search segment session shard socket \
    sort span state stock store stream table task token trace update user validate value window write";

/// Functions in layers, each of which calls into the next.
struct Binary {
    width: usize,
    frames: Vec<Arc<Frame>>,
    callees: Vec<[usize; 4]>,
    /// The samples of each function as a leaf, by service.
    samples: Vec<Vec<u64>>,
}

fn name(random: &mut Rng, prefix: &str) -> String {
    let words: Vec<_> = WORDS.split_whitespace().collect();
    let mut word = || random.choice(&words).unwrap().to_string();
    let [module, kind, role, verb, noun] = [(); 5].map(|()| word());
    format!("{prefix}::{module}::{}{}_{role}::{verb}_{noun}", kind[..1].to_uppercase(), &kind[1..])
}

fn dso(random: &mut Rng, path: &str) -> Dso {
    let layout = Some(LinkLayout { bias: 0, code_start: 0x1000, image_start: 0 });
    let build_id = Some(format!("{:032x}{:08x}", random.u128(..), random.u32(..)).into());
    Dso { build_id, layout, ..Dso::named(path) }
}

impl Binary {
    fn new(random: &mut Rng, path: &str, layers: usize, width: usize, users: usize) -> Self {
        let (dso, kind) = (dso(random, path), FrameKind::of(path, path == "[kernel]"));
        let prefix = dso.file_name().trim_matches(['[', ']']).replace(".so", "");
        let frame = |index: usize| match index % 8 {
            // The C library is stripped.
            0 if path.ends_with("lib0.so") => {
                Frame::new(dso.clone(), 0x1000 + 512 * index as u64, None, kind)
            }
            _ => Frame::new(dso.clone(), 0, Some(name(random, &prefix).into()), kind),
        };
        let frames: Vec<_> = (0..layers * width).map(frame).map(Arc::new).collect();
        let callees = |index| [(); 4].map(|()| (index / width + 1) * width + random.usize(..width));
        Self {
            width,
            callees: (0..frames.len()).map(callees).collect(),
            samples: vec![vec![0; frames.len()]; users],
            frames,
        }
    }

    /// Adds a chain of calls, and returns its last function. Most calls go the usual way: the rest
    /// make some four million distinct stacks in an hour.
    fn descend(
        &self,
        random: &mut Rng,
        mut at: usize,
        is_rare: bool,
        stack: &mut Vec<Arc<Frame>>,
    ) -> usize {
        let layers = self.frames.len() / self.width;
        for _ in 1..random.usize(1..=layers).max(random.usize(1..=layers)) {
            stack.push(self.frames[at].clone());
            let turn = match random.u8(..100) {
                _ if is_rare => random.usize(..4),
                0..95 => 0,
                95..98 => 1,
                98 => 2,
                _ => 3,
            };
            at = self.callees[at][turn];
        }
        stack.push(self.frames[at].clone());
        at
    }
}

struct Service {
    name: String,
    code: Binary,
    tasks: Vec<Labels>,
    next_deploy: UnixMs,
}

/// Samples by service and function.
pub type Totals = HashMap<(String, String), u64>;

pub struct Host {
    random: Rng,
    services: Vec<Service>,
    /// The libraries, and then the kernel.
    shared: Vec<Binary>,
    /// The nth service has a share of 1/n. These are the running sums.
    shares: Vec<f64>,
    totals: Totals,
    pub deploys: usize,
}

fn take_totals(binary: &mut Binary, user: usize, service: &str, totals: &mut Totals) {
    for (frame, samples) in
        binary.frames.iter().zip(&mut binary.samples[user]).filter(|it| *it.1 > 0)
    {
        *totals.entry((service.to_owned(), frame.name.to_string())).or_default() +=
            std::mem::take(samples);
    }
}

impl Host {
    pub fn new() -> Self {
        let mut random = Rng::with_seed(1);
        let mut shared: Vec<_> = (0..LIBRARIES)
            .map(|number| {
                Binary::new(&mut random, &format!("/usr/lib/lib{number}.so"), 5, 50, SERVICES)
            })
            .collect();
        shared.push(Binary::new(&mut random, "[kernel]", 10, 50, SERVICES));
        let service = |number| Service {
            name: format!("prod/svc{number}"),
            code: Binary::new(&mut random, &format!("/app/svc{number}"), 24, 25, 1),
            tasks: Vec::new(),
            next_deploy: UnixMs(0),
        };
        let services = (0..SERVICES).map(service).collect();
        let shares = (1..=SERVICES).scan(0.0, |sum, rank| {
            *sum += 1.0 / rank as f64;
            Some(*sum)
        });
        Self {
            random,
            services,
            shared,
            shares: shares.collect(),
            totals: Totals::new(),
            deploys: 0,
        }
    }

    /// A new build in a new pod, in which one function in fifty is new.
    fn deploy(&mut self, number: usize, now: UnixMs) {
        let (random, service) = (&mut self.random, &mut self.services[number]);
        take_totals(&mut service.code, 0, &service.name, &mut self.totals);
        let (app, dso) = (format!("svc{number}"), dso(random, &format!("/app/svc{number}")));
        for frame in &mut service.code.frames {
            let name =
                if random.u8(..50) == 0 { name(random, &app).into() } else { frame.name.clone() };
            *frame = Frame::new(dso.clone(), 0, Some(name), FrameKind::Native).into();
        }
        let (id, pod) =
            (format!("{:032x}{:032x}", random.u128(..), random.u128(..)), random.u64(..));
        let labels = [
            ("cgroup", format!("/kubepods/burstable/pod{pod:x}/{id}")),
            ("service_name", service.name.clone()),
            ("container", app.clone()),
            ("container_id", id),
            ("image", format!("shop/{app}:{}", self.deploys)),
            ("pod", format!("{app}-{pod:x}")),
            ("namespace", "prod".into()),
            ("exe", app.clone()),
            ("exe_build_id", dso.build_id.unwrap().to_string()),
        ];
        let first_pid = random.u64(1000..4_000_000);
        let task = |thread: u64| {
            let comm = if thread.is_multiple_of(2) { app.as_str() } else { "worker" };
            let own = [(Key::COMM, comm.into()), (Key::PID, Value::Number(first_pid + thread / 2))];
            labels
                .iter()
                .map(|(key, value)| (Key::new(*key), value.as_str().into()))
                .chain(own)
                .collect()
        };
        service.tasks = (0..[1, 2, 2, 8][number % 4]).map(task).collect();
        service.next_deploy = now.plus(Duration::from_hours(random.u64(6..120)));
        self.deploys += 1;
    }

    fn sample(&mut self, samples: u64, is_rare: bool) -> Entry {
        let random = &mut self.random;
        let drawn = random.f64() * self.shares[SERVICES - 1];
        let number = if is_rare {
            random.usize(..SERVICES)
        } else {
            self.shares.partition_point(|sum| *sum < drawn)
        };
        let (service, mut frames) = (&mut self.services[number], Vec::with_capacity(40));
        let mut leaf = service.code.descend(random, 0, is_rare, &mut frames);
        let mut sums = &mut service.code.samples[0];
        let [library, kernel] =
            self.shared.get_disjoint_mut([(number % 4 + 1) * (leaf % 2), LIBRARIES]).unwrap();
        for (binary, percent) in [(library, 35), (kernel, 15)] {
            if random.u8(..100) < percent {
                leaf = binary.descend(random, leaf % binary.width, is_rare, &mut frames);
                sums = &mut binary.samples[number];
            }
        }
        sums[leaf] += samples;
        frames.reverse();
        Entry {
            task: random.choice(&service.tasks).unwrap().clone(),
            event: 0,
            stack: Stack::new(&frames),
            leaf: Place {
                offset: 0x1000 + 512 * leaf as u64 + 7 * random.u64(..16).min(random.u64(..16)),
                source: None,
            },
            slot: None,
            further_slots: 0,
            counts: Counts { samples, values: vec![samples * PERIOD] },
        }
    }

    /// One of ten seconds has each sample. A longer one has sums, with as many functions as so many
    /// samples would show.
    pub fn window(&mut self, span: Span) -> Window {
        for number in 0..SERVICES {
            if self.services[number].next_deploy <= span.start {
                self.deploy(number, span.start);
            }
        }
        let samples = SAMPLES_A_SECOND * span.length().as_secs();
        let entries = if span.length() == WINDOW {
            let slot = |index| Some(span.start.plus(SLOT * (index * 1000 / samples) as u32));
            (0..samples).map(|index| Entry { slot: slot(index), ..self.sample(1, false) }).collect()
        } else {
            let usual = samples / (DRAWS / 2) - 1;
            (0..DRAWS / 2).flat_map(|_| [self.sample(usual, false), self.sample(1, true)]).collect()
        };
        let event = Event { is_time: true, ..Event::counting("cpu-clock") };
        Window {
            span,
            columns: vec![Column { event, generic_name: "cpu-clock".into() }],
            entries,
            ..Window::default()
        }
    }

    pub fn into_totals(mut self) -> Totals {
        for (number, service) in self.services.iter_mut().enumerate() {
            take_totals(&mut service.code, 0, &service.name, &mut self.totals);
            for binary in &mut self.shared {
                take_totals(binary, number, &service.name, &mut self.totals);
            }
        }
        self.totals
    }
}
