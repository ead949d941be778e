//! The whole method, on a scripted machine.

use std::time::Duration;

use perfql_base::Job;
use perfql_base::event_set::EventSet;
use perfql_linux::events::Catalog;

use crate::calibrate::{calibrate, harmonize};
use crate::collect::{BestCanary, Collected, collect};
use crate::fake::{Fake, SLOTS_PER_CYCLE, TICKS_PER_NANOSECOND, Target};
use crate::reduce::{Reducer, Source};
use crate::{Design, Link, Machine, Method, Options, Plan, Renewal, Shape, Traits};

const STEADY: Target = Target { cycles: |_| 60.0, sensitivity: 1.0, linked_share: 1.0 };
const FUNCTION: Traits = Traits {
    is_region: false,
    inputs: 1,
    inline_instructions: None,
    is_chain: false,
    has_branches: true,
    links: Vec::new(),
    has_setup: false,
    renewal: Renewal::Never,
};

struct Measured {
    plans: Vec<Plan>,
    collected: Collected,
}

fn measure_as(machine: &Fake, traits: &Traits, keeps_state: bool, options: Options) -> Measured {
    let plan = |target| {
        let mut pilot = machine.start(target, 0, Design::of(Method::Fenced, Shape::ONE_CALL)).unwrap();
        Plan { keeps_state, ..calibrate(&mut *pilot, traits, options).unwrap() }
    };
    let mut plans: Vec<Plan> = (0..machine.targets.len()).map(plan).collect();
    harmonize(&mut plans);
    let collected = collect(machine, &mut plans, 1, options, 7, &mut BestCanary::default(), &Job::default()).unwrap();
    Measured { plans, collected }
}

fn measure(machine: &Fake, keeps_state: bool) -> Measured {
    measure_as(machine, &FUNCTION, keeps_state, Options::default())
}

impl Measured {
    /// Each row's operations, and its value for one of them.
    fn rows(&self, target: usize, source: Source) -> Vec<(u64, f64)> {
        let clock = EventSet::resolve(&Catalog::system(), &["ref-cycles"]).unwrap().shown.remove(0);
        let rounds: Vec<_> = self.collected.runs.iter().flatten().collect();
        let reducer = Reducer {
            plan: &self.plans[target],
            rounds: &rounds,
            target,
            same_baseline: vec![target],
            ticks_per_nanosecond: TICKS_PER_NANOSECOND,
            has_return: true,
            stepped: None,
        };
        let values = reducer.per_operation(&clock, source);
        rounds.iter().zip(values).map(|(round, value)| (reducer.operations(round), value.unwrap())).collect()
    }

    fn mean_cycles(&self, target: usize) -> f64 {
        let rows = self.rows(target, Source::Calibrated);
        rows.iter().map(|(calls, each)| *calls as f64 * each).sum::<f64>()
            / rows.iter().map(|row| row.0).sum::<u64>() as f64
    }
}

#[track_caller]
fn assert_near(value: f64, expected: f64, share: f64) {
    assert!((value / expected - 1.0).abs() <= share, "{value} is not within {share} of {expected}");
}

#[test]
fn a_quiet_machine_gives_a_hundred_exact_samples_from_ten_runs_at_once() {
    let machine = Fake::quiet(&[STEADY]);
    let measured = measure(&machine, false);
    assert_eq!(measured.collected.runs.iter().map(Vec::len).collect::<Vec<_>>(), [10; 10]);
    measured.rows(0, Source::Calibrated).iter().for_each(|(_, cycles)| assert_near(*cycles, 60.0, 1e-9));
    assert_eq!((measured.collected.rejected, measured.collected.likely_errors[0]), (0, 0.0));
    assert!(machine.now() < Duration::from_millis(30));
}

#[test]
fn a_noisy_spell_is_waited_out() {
    let mut machine = Fake::quiet(&[STEADY]);
    machine.busy = |_, seconds| if (0.006..0.016).contains(&seconds) { 1.7 } else { 1.0 };
    let measured = measure(&machine, false);
    assert!(measured.collected.rejected > 0);
    assert_near(measured.mean_cycles(0), 60.0, 1e-9);
    assert_eq!(measured.collected.likely_errors, [0.0]);
}

#[test]
fn a_core_that_is_always_busy_is_left_for_a_quiet_one() {
    let mut machine = Fake::quiet(&[STEADY]);
    machine.busy = |cpu, _| if cpu == 0 { 1.7 } else { 1.0 };
    assert_near(measure(&machine, false).mean_cycles(0), 60.0, 1e-9);
}

#[test]
fn noise_that_never_ends_is_reported_with_its_size_unless_the_target_does_not_feel_it() {
    let busy = |sensitivity| {
        let mut machine = Fake::quiet(&[Target { sensitivity, ..STEADY }]);
        machine.busy = |_, seconds| if seconds < 0.004 { 1.0 } else { 1.6 };
        let measured = measure(&machine, false);
        (measured.mean_cycles(0) / 60.0 - 1.0, measured.collected.likely_errors[0])
    };
    let (error, reported) = busy(1.0);
    assert!(error > 0.4);
    assert_near(reported, error, 0.3);
    let (error, reported) = busy(0.0);
    assert!(error.abs() < 1e-9 && reported.abs() < 1e-9);
}

#[test]
fn an_interrupt_is_dropped_from_a_target_without_state() {
    let mut machine = Fake::quiet(&[STEADY]);
    machine.interrupt = |window| if window % 17 == 0 { 30_000.0 } else { 0.0 };
    assert_near(measure(&machine, false).mean_cycles(0), 60.0, 1e-9);
}

#[test]
fn a_rare_slow_call_counts_in_the_mean_whatever_its_period() {
    fn every<const PERIOD: u64>(call: u64) -> f64 {
        60.0 + if (call + 1).is_multiple_of(PERIOD) { 300.0 * PERIOD as f64 } else { 0.0 }
    }
    for cycles in [every::<100>, every::<20_000>, every::<65_536>, every::<100_000>] {
        let measured = measure(&Fake::quiet(&[Target { cycles, ..STEADY }]), true);
        assert_near(measured.mean_cycles(0), 360.0, 0.04);
        let rows = measured.rows(0, Source::Calibrated);
        let calls: u64 = rows.iter().map(|row| row.0).sum();
        assert!(rows.len() == 100 && calls >= 3_500_000, "{} rows of {calls} calls", rows.len());
    }
}

#[test]
fn a_target_with_state_is_paused_during_a_noisy_spell_and_loses_no_call() {
    let cycles = |call: u64| if call % 1000 == 999 { 60_060.0 } else { 60.0 };
    let mut machine = Fake::quiet(&[Target { cycles, ..STEADY }, STEADY]);
    machine.busy = |_, seconds| if seconds % 0.1 > 0.08 { 2.0 } else { 1.0 };
    let measured = measure(&machine, true);
    assert_eq!(measured.collected.rejected, 0);
    assert_near(measured.mean_cycles(0), 120.0, 0.05);
    assert_near(measured.mean_cycles(1), 60.0, 0.05);
}

#[test]
fn a_drifting_clock_moves_the_time_and_not_the_cycles() {
    let mut machine = Fake::quiet(&[STEADY]);
    machine.gigahertz = |seconds| 3.0 - 40.0 * seconds.min(0.025);
    let measured = measure(&machine, false);
    measured.rows(0, Source::Calibrated).iter().for_each(|(_, cycles)| assert_near(*cycles, 60.0, 1e-9));
    let times = measured.rows(0, Source::Duration);
    assert!(times[99].1 > 1.2 * times[0].1);
}

#[test]
fn calls_are_linked_only_where_the_result_waits_for_all_the_work() {
    let link = Link { is_vector: false, number: 0 };
    let method = |linked_shares: &[f64]| {
        let targets: Vec<Target> =
            linked_shares.iter().map(|share| Target { linked_share: *share, ..STEADY }).collect();
        let traits = Traits { links: vec![link], ..FUNCTION };
        measure_as(&Fake::quiet(&targets), &traits, false, Options::default()).plans[0].design.method
    };
    assert_eq!(
        [method(&[1.0]), method(&[0.5]), method(&[1.0, 0.5])],
        [Method::Linked(link), Method::Fenced, Method::Fenced]
    );
    // Code that is bound by the core's width reads about a fence's error less when it is linked.
    assert_eq!([0.85, 0.91, 0.925, 0.94].map(|share| method(&[share, 0.925])), [Method::Linked(link); 4]);
}

#[test]
fn busy_spells_do_not_decide_between_a_link_and_a_fence() {
    let link = Link { is_vector: false, number: 0 };
    let traits = Traits { links: vec![link], ..FUNCTION };
    for (linked_share, right) in [(0.75, Method::Fenced), (1.0, Method::Linked(link))] {
        let mut machine = Fake::quiet(&[Target { linked_share, ..STEADY }]);
        machine.busy = |_, seconds| if fastrand::Rng::with_seed((seconds * 5e3) as u64).bool() { 1.6 } else { 1.0 };
        for _ in 0..100 {
            let mut pilot = machine.start(0, 0, Design::of(Method::Fenced, Shape::ONE_CALL)).unwrap();
            assert_eq!(calibrate(&mut *pilot, &traits, Options::default()).unwrap().design.method, right);
        }
    }
}

#[test]
fn a_link_that_was_chosen_on_a_busy_core_is_checked_on_the_quiet_one() {
    let link = Link { is_vector: false, number: 0 };
    let traits = Traits { links: vec![link], ..FUNCTION };
    for (linked_share, right) in [(0.8, Method::Fenced), (1.0, Method::Linked(link))] {
        let mut machine = Fake::quiet(&[Target { linked_share, ..STEADY }]);
        machine.busy = |_, seconds| if seconds < 0.006 { 3.0 } else { 1.0 };
        let measured = measure_as(&machine, &traits, false, Options::default());
        assert_eq!(measured.plans[0].design.method, right);
        assert_near(measured.mean_cycles(0), 60.0, 1e-9);
    }
}

#[test]
fn a_target_whose_input_is_put_back_is_timed_call_by_call_even_in_a_batch() {
    let (traits, options) =
        (Traits { renewal: Renewal::EachCall, ..FUNCTION }, Options { operations: Some(50), ..Options::default() });
    let measured = measure_as(&Fake::quiet(&[STEADY]), &traits, false, options);
    assert_eq!(measured.plans[0].design.shape, Shape { windows: 50, ..Shape::ONE_CALL });
    assert!(
        measured.rows(0, Source::Calibrated).iter().all(|(calls, cycles)| *calls == 50 && (cycles - 60.0).abs() < 1e-6)
    );
}

#[test]
fn a_counter_that_advances_with_time_agrees_with_the_cycles() {
    let measured = measure(&Fake::quiet(&[STEADY]), false);
    assert!(measured.plans[0].design.method.has_chain_in_baseline());
    for (_, slots) in measured.rows(0, Source::Counter { pass: 0, slot: 0 }) {
        assert!((slots / SLOTS_PER_CYCLE - 60.0).abs() < 1e-6, "{slots}");
    }
}
