//! Counts that each vendor's events would have, for a program whose shares are known.

use cgperf_profile::Counts;
use cgperfd::plan::TopDown;

use crate::bench::Bench;
use crate::models;

const CYCLES: f64 = 1e9;
/// Retiring, bad speculation, front end and back end.
const SHARES: [f64; 4] = [0.3, 0.1, 0.2, 0.4];
/// In each cycle. Each costs four cycles of recovery, which are part of bad speculation.
const MISPREDICTIONS: f64 = 0.01;

/// What the hardware counts for a host's event, before any scale.
fn count(host: &str, event: &str) -> f64 {
    let [retiring, bad, frontend, backend] = SHARES;
    let recovery = 4.0 * MISPREDICTIONS;
    let (slots, recovery_in_frontend, extra_stalls) = match host {
        // Half of a core's four.
        "Skylake-SP" => (2.0, 0.0, 0.0),
        "Zen 4" => (6.0, 0.0, 0.0),
        "Graviton 3" | "Small Graviton 3 VM" => (8.0, recovery, 0.0),
        "Neoverse N2" => (5.0, recovery / 4.0, 1.0),
        _ => (8.0, recovery / 4.0, 0.0),
    };
    let in_each_cycle = match event {
        "cycles" | "topdown-total-slots" => 1.0,
        "slots" => slots,
        "topdown-retiring" | "topdown-slots-retired" | "ex_ret_ops" | "op_retired" => {
            slots * retiring
        }
        "topdown-bad-spec" => slots * bad,
        "topdown-fe-bound"
        | "topdown-fetch-bubbles"
        | "de_no_dispatch_per_slot.no_ops_from_frontend" => slots * frontend,
        "topdown-be-bound" | "de_no_dispatch_per_slot.backend_stalls" => slots * backend,
        "de_src_op_disp.all" => slots * (retiring + bad),
        "topdown-slots-issued" | "op_spec" => slots * (retiring + bad - recovery),
        "topdown-recovery-bubbles" => recovery,
        "br_mis_pred" => MISPREDICTIONS,
        "stall_slot" => slots * (frontend + backend + recovery) + extra_stalls,
        "stall_slot_frontend" => slots * (frontend + recovery_in_frontend) + extra_stalls,
        "stall_slot_backend" => slots * (backend + recovery - recovery_in_frontend),
        other => panic!("{host} has no {other}"),
    };
    in_each_cycle * CYCLES
}

#[test]
fn each_cpus_events_give_the_programs_shares() {
    for model in models::all().into_iter().filter(|model| model.has_top_down) {
        for bench in model.kernels().map(Bench::new) {
            let events = bench.run("stat /db --topdown").unwrap().plan.schema.events;
            let values = events
                .iter()
                .map(|event| event.scaled(count(model.name, &event.name) as u64))
                .collect();
            let ratios = TopDown::of(&bench.host)
                .unwrap()
                .shares(|name| events.iter().position(|it| *it.name == *name))
                .unwrap();

            let counts = Counts { samples: 0, values };
            let expected = ["retiring", "bad_speculation", "frontend_bound", "backend_bound"]
                .into_iter()
                .zip(SHARES);
            assert!(ratios.len() >= SHARES.len());
            for (ratio, (name, share)) in
                ratios.iter().zip(expected.chain([("smt_contention", 0.0)]))
            {
                let found = ratio.of(&counts).unwrap();
                assert!(
                    *ratio.name == *name && (found - share).abs() < 1e-6,
                    "{}: {} is {found}",
                    bench.label(),
                    ratio.name
                );
            }
        }
    }
}
