//! The first level of a top-down analysis: what became of the slots in which a CPU could have
//! started an operation. Each family of CPUs has its own events and arithmetic.

use cgperf_kernel::{Host, Processor};
use cgperf_profile::{Ratio, Term};

use super::Planner;
use crate::error::{Cause, Error};

/// Stands for this host's events.
pub(super) const TOP_DOWN: &str = "topdown";

const SLOT_KINDS: [&str; 4] =
    ["topdown-retiring", "topdown-bad-spec", "topdown-fe-bound", "topdown-be-bound"];
/// Where a group is split, neighbours stay together. So those that are subtracted from each other are neighbours.
const SKYLAKE: [&str; 5] = [
    "topdown-total-slots",
    "topdown-slots-issued",
    "topdown-slots-retired",
    "topdown-recovery-bubbles",
    "topdown-fetch-bubbles",
];
const NEOVERSE: [&str; 7] = [
    "cycles",
    "op_retired",
    "op_spec",
    "stall_slot",
    "br_mis_pred",
    "stall_slot_frontend",
    "stall_slot_backend",
];
/// The slots that went to the core's other thread are what these leave, so five counters suffice.
const ZEN: [(&str, &str); 5] = [
    ("cycles", "cycles"),
    ("ex_ret_ops", "event=0xc1"),
    ("de_src_op_disp.all", "event=0xaa,umask=0x07"),
    ("de_no_dispatch_per_slot.no_ops_from_frontend", "event=0x1a0,umask=0x01"),
    ("de_no_dispatch_per_slot.backend_stalls", "event=0x1a0,umask=0x1e"),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TopDown {
    /// Intel from Ice Lake on, E-cores too, counts each kind of slot.
    SlotKinds,
    Skylake,
    Zen {
        slots: f64,
    },
    Neoverse(Neoverse),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Neoverse {
    slots: f64,
    /// Of the four cycles that a mispredicted branch costs, those that count as the front end's stalls.
    frontend_recovery: f64,
    /// N2 before r0p3 counts one stalled slot too many in each cycle.
    extra_stalls: f64,
}

fn neoverse(host: &Host) -> Option<Neoverse> {
    let Processor::Arm { implementer: 0x41, part, variant, revision } = host.processor else {
        return None;
    };
    let (slots, frontend_recovery) = match part {
        0xd40 => (8, 4.0),
        0xd4f => (8, 1.0),
        0xd49 => (5, 1.0),
        _ => return None,
    };
    let stated = host.core_pmus().find_map(|pmu| pmu.cap("slots")).filter(|&slots| slots > 0);
    let has_erratum = part == 0xd49 && (variant, revision) < (0, 3);
    Some(Neoverse {
        slots: stated.unwrap_or(slots) as f64,
        frontend_recovery,
        extra_stalls: f64::from(has_erratum),
    })
}

fn share(name: &str, numerator: Vec<Term>, denominator: &[Term]) -> Ratio {
    Ratio { name: name.into(), numerator, denominator: denominator.into(), is_share: true }
}

/// A sum of columns, each with its factor.
fn sum(terms: &[(f64, usize)]) -> Vec<Term> {
    terms.iter().map(|&(factor, column)| Term::new(factor, &[column], &[])).collect()
}

impl Neoverse {
    fn shares(
        self,
        [cycles, retired, speculated, stalled, mispredicted, frontend, backend]: [usize; 7],
    ) -> Vec<Ratio> {
        let Self { slots, frontend_recovery, extra_stalls } = self;
        // Of the slots that did not stall, the same share retires as of the operations.
        let used = [(slots + extra_stalls, cycles), (-1.0, stalled)];
        let retiring = |sign: f64| {
            used.map(|(factor, column)| Term::new(sign * factor, &[column, retired], &[speculated]))
        };
        let wasted =
            [sum(&used), retiring(-1.0).into(), sum(&[(4.0 * slots, mispredicted)])].concat();
        let all = sum(&[(slots, cycles)]);
        vec![
            share(Ratio::RETIRING, retiring(1.0).into(), &all),
            share(Ratio::BAD_SPECULATION, wasted, &all),
            share(
                Ratio::FRONTEND_BOUND,
                sum(&[
                    (1.0, frontend),
                    (-extra_stalls, cycles),
                    (-frontend_recovery * slots, mispredicted),
                ]),
                &all,
            ),
            share(
                Ratio::BACKEND_BOUND,
                sum(&[(1.0, backend), ((frontend_recovery - 4.0) * slots, mispredicted)]),
                &all,
            ),
        ]
    }
}

impl TopDown {
    pub fn of(host: &Host) -> Result<Self, Error> {
        let has_pmu = host.core_pmus().next().is_some();
        let has = |aliases: &[&str]| {
            has_pmu
                && host
                    .core_pmus()
                    .all(|pmu| aliases.iter().all(|&alias| pmu.aliases.contains_key(alias)))
        };
        let found = match host.processor {
            _ if has(&SLOT_KINDS) => Some(Self::SlotKinds),
            _ if has(&SKYLAKE) => Some(Self::Skylake),
            Processor::Amd { family: 0x19, model: 0x10..=0x1f | 0x60..=0xaf } if has_pmu => {
                Some(Self::Zen { slots: 6.0 })
            }
            Processor::Amd { family: 0x1a.., .. } if has_pmu => Some(Self::Zen { slots: 8.0 }),
            _ => neoverse(host)
                .filter(|_| has(&NEOVERSE[1..]) && host.core_pmus().count() == 1)
                .map(Self::Neoverse),
        };
        found.ok_or_else(|| {
            let message = if has_pmu {
                format!(
                    "the PMU of this host ({}) lacks the events for a top-down analysis, which Intel has from Skylake on, AMD from \
                     Zen 4 on, and Neoverse V1, V2 and N2, unless a virtual machine hides them; use --preset ipc",
                    host.processor
                )
            } else {
                "a top-down analysis needs hardware counters, and this host has no PMU (most virtual machines hide it); use a \
                 bare-metal host, or `cpu-clock` for where the time goes"
                    .into()
            };
            Cause::Precondition.at("spec.events", message)
        })
    }

    /// The first samples.
    fn events(self) -> Vec<String> {
        match self {
            Self::SlotKinds => {
                ["cycles"].iter().chain(&SLOT_KINDS).map(ToString::to_string).collect()
            }
            Self::Skylake => SKYLAKE.map(String::from).into(),
            Self::Zen { .. } => ZEN.map(|(name, terms)| format!("cpu/{terms},name={name}/")).into(),
            Self::Neoverse(_) => NEOVERSE.map(String::from).into(),
        }
    }

    /// `None` unless `find` has a column for each event.
    pub fn shares(self, find: impl Fn(&str) -> Option<usize>) -> Option<Vec<Ratio>> {
        fn columns<const N: usize>(
            names: [&str; N],
            find: impl Fn(&str) -> Option<usize>,
        ) -> Option<[usize; N]> {
            names.into_iter().map(find).collect::<Option<Vec<_>>>()?.try_into().ok()
        }

        Some(match self {
            Self::SlotKinds => {
                let kinds = columns(SLOT_KINDS, find)?.map(|column| (1.0, column));
                let names = [
                    Ratio::RETIRING,
                    Ratio::BAD_SPECULATION,
                    Ratio::FRONTEND_BOUND,
                    Ratio::BACKEND_BOUND,
                ];
                names
                    .into_iter()
                    .zip(kinds)
                    .map(|(name, kind)| share(name, sum(&[kind]), &sum(&kinds)))
                    .collect()
            }
            Self::Skylake => {
                let [slots, issued, retired, recovery, bubbles] = columns(SKYLAKE, find)?;
                let all = sum(&[(1.0, slots)]);
                vec![
                    share(Ratio::RETIRING, sum(&[(1.0, retired)]), &all),
                    share(
                        Ratio::BAD_SPECULATION,
                        sum(&[(1.0, issued), (-1.0, retired), (1.0, recovery)]),
                        &all,
                    ),
                    share(Ratio::FRONTEND_BOUND, sum(&[(1.0, bubbles)]), &all),
                    share(
                        Ratio::BACKEND_BOUND,
                        sum(&[(1.0, slots), (-1.0, issued), (-1.0, recovery), (-1.0, bubbles)]),
                        &all,
                    ),
                ]
            }
            Self::Zen { slots } => {
                let [cycles, retired, dispatched, frontend, backend] =
                    columns(ZEN.map(|(name, _)| name), find)?;
                let all = sum(&[(slots, cycles)]);
                vec![
                    share(Ratio::RETIRING, sum(&[(1.0, retired)]), &all),
                    share(Ratio::BAD_SPECULATION, sum(&[(1.0, dispatched), (-1.0, retired)]), &all),
                    share(Ratio::FRONTEND_BOUND, sum(&[(1.0, frontend)]), &all),
                    share(Ratio::BACKEND_BOUND, sum(&[(1.0, backend)]), &all),
                    share(
                        Ratio::SMT_CONTENTION,
                        sum(&[
                            (slots, cycles),
                            (-1.0, dispatched),
                            (-1.0, frontend),
                            (-1.0, backend),
                        ]),
                        &all,
                    ),
                ]
            }
            Self::Neoverse(core) => core.shares(columns(NEOVERSE, find)?),
        })
    }
}

impl Planner<'_> {
    pub(super) fn top_down_events(&mut self) -> Result<String, Error> {
        let host = self.context.host;
        let method = TopDown::of(host)?;
        let counts_both_threads = host
            .core_pmus()
            .any(|pmu| pmu.aliases.get(SKYLAKE[0]).is_some_and(|terms| terms.contains("any=1")));
        if method == TopDown::Skylake && counts_both_threads {
            self.note(
                "This CPU gives each of a core's two threads half of its slots. While the other thread is idle, `backend_bound` \
                 is too low and the other shares are too high.",
            );
        }
        Ok(format!("{{{}}}:S", method.events().join(",")))
    }
}
