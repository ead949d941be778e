use super::ThreadState::{Blocked, Preempted, Running};
use super::*;
use crate::writer::Fields;

const PERIOD: u64 = 10;
const CLOCK_ID: u64 = 1;
const LEAVING_ID: u64 = 2;

fn events() -> Events {
    let mut events = Events::default();
    let fields = field::IDENTIFIER | field::IP | field::TID | field::TIME | field::CPU;
    // Inherited, with trailers and switch records.
    let flags = 1 << 1 | 1 << 18 | 1 << 26;
    for (config, period, id) in [(0, PERIOD, CLOCK_ID), (3, 1, LEAVING_ID)] {
        events.add(Attr::parse(&Fields::default().u64s(&[1, config, period, fields, 0, flags]).0), None, [id]);
    }
    events
}

/// Records of the threads of process 7.
#[derive(Default)]
struct Script(Vec<u8>);

impl Script {
    fn other(mut self, kind: u32, misc: u16, body: &[u64], tid: u64, time: u64, cpu: u64) -> Self {
        let body = Fields::default().u64s(body).u64s(&[7 | tid << 32, time, cpu, CLOCK_ID]);
        Record { kind, misc, body: &body.0 }.append_to(&mut self.0);
        self
    }

    fn switch(self, tid: u64, time: u64, to: ThreadState) -> Self {
        let misc = [0, misc::SWITCH_OUT, misc::SWITCH_OUT | misc::SWITCH_OUT_PREEMPT][to as usize];
        self.other(kind::SWITCH, misc, &[], tid, time, tid)
    }

    fn task(self, kind: u32, tid: u64, time: u64) -> Self {
        self.other(kind, 0, &[7 | 7 << 32, tid | 7 << 32, time], 7, time, tid)
    }

    fn sample(mut self, id: u64, ip: u64, tid: u64, time: u64) -> Self {
        let body = Fields::default().u64s(&[id, ip, 7 | tid << 32, time, tid]);
        Record { kind: kind::SAMPLE, misc: misc::USER, body: &body.0 }.append_to(&mut self.0);
        self
    }

    /// Each as its thread, state, start, length and address.
    fn rows(self) -> Vec<String> {
        let (events, mut rows) = (events(), Vec::new());
        let mut wall_clock = WallClock::new(&events, &Metadata::default()).unwrap();
        wall_clock.foresee(&events, &self.0);
        wall_clock.add(&events, &Arc::new(self.0));
        let mut visit = |sample: &Sample, _: Option<Record>| {
            let Sample { task: Some((_, tid)), state, time: Some(time), period: Some(period), ip, .. } = sample else {
                panic!()
            };
            let place = ip.map(|ip| format!(" at {ip}")).unwrap_or_default();
            rows.push(format!("{tid} {} {time}+{period}{place}", state.map_or("unknown", ThreadState::name)));
        };
        while wall_clock.step(&events, u64::MAX, &mut visit) {}
        wall_clock.finish(&events, &mut visit);
        rows
    }
}

#[test]
fn a_life_is_its_waits_its_samples_and_the_rest() {
    let script = Script::default()
        .switch(8, 150, Running)
        .switch(8, 154, Preempted)
        .switch(8, 160, Running)
        .task(kind::EXIT, 8, 161)
        // Another CPU's buffer was read later.
        .task(kind::FORK, 8, 100)
        .switch(8, 103, Running)
        .sample(CLOCK_ID, 1, 8, 118)
        .sample(LEAVING_ID, 2, 8, 119)
        .switch(8, 120, Blocked);
    let expected = [
        "8 preempted 100+3",
        "8 running 108+10 at 1",
        "8 blocked 120+30 at 2",
        "8 preempted 154+6",
        "8 running 149+12",
    ];
    assert_eq!(script.rows(), expected);
}

#[test]
fn threads_that_were_there_at_the_start_are_followed_to_the_end() {
    let listed = |script: Script, tid: u64| script.other(kind::COMM, 0, &[7 | tid << 32, 0], 0, 0, 0);
    let script = [7, 8, 9, 10].into_iter().fold(Script::default(), listed);
    let rows = script.switch(7, 100, Blocked).switch(8, 130, Running).switch(9, 140, Blocked).rows();
    assert_eq!(
        rows,
        ["8 blocked 100+30", "7 blocked 100+40", "8 running 130+10", "9 running 100+40", "10 blocked 100+40"]
    );
}

#[test]
fn no_state_is_claimed_where_records_were_lost() {
    let script = Script::default().switch(7, 100, Blocked).switch(8, 120, Running);
    let rows =
        script.other(kind::LOST, 0, &[CLOCK_ID, 5], 8, 150, 8).switch(8, 155, Blocked).switch(7, 170, Running).rows();
    let expected = [
        "8 unknown 120+30",
        "7 blocked 100+20",
        "7 unknown 120+30",
        "7 unknown 150+20",
        "8 blocked 155+15",
        "8 running 165+5",
    ];
    assert_eq!(rows, expected);
}
