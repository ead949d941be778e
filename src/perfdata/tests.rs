//! Synthetic recordings, for what real ones cannot be made to hold on demand.

use std::io::Cursor;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use crate::attr::{branch, read};
use crate::record::misc;
use crate::writer::Fields;
use crate::*;

const BASIC: u64 = field::IP | field::TID | field::TIME | field::PERIOD;

fn attr(fields: u64, read_format: u64, branch_format: u64, registers: u64) -> Vec<u8> {
    const SAMPLE_ID_ALL: u64 = 1 << 18;
    Fields::default()
        .u32s(&[1, 96])
        .u64s(&[0, 1, fields, read_format, SAMPLE_ID_ALL, 0, 0, 0, branch_format, registers, 0])
        .0
}

fn record(kind: u32, misc: u16, body: Fields) -> Vec<u8> {
    let mut bytes = Vec::new();
    Record { kind, misc, body: &body.0 }.append_to(&mut bytes);
    bytes
}

fn sample(pid: u32, time: u64, ip: u64, rest: &[u64]) -> Vec<u8> {
    record(kind::SAMPLE, misc::USER, Fields::default().u64s(&[ip]).u32s(&[pid, pid]).u64s(&[time, 1]).u64s(rest))
}

fn sideband(kind: u32, misc: u16, time: u64, body: Fields) -> Vec<u8> {
    record(kind, misc, body.u64s(&[0, time]))
}

fn map(pid: u32, time: u64, path: &str) -> Vec<u8> {
    sideband(kind::MMAP, misc::USER, time, Fields::default().u32s(&[pid, pid]).u64s(&[0x1000, 0x1000, 0]).text(path))
}

fn exec(pid: u32, time: u64, name: &str) -> Vec<u8> {
    sideband(kind::COMM, misc::COMM_EXEC, time, Fields::default().u32s(&[pid, pid]).text(name))
}

fn fork(parent: u32, child: u32, time: u64, misc: u16) -> Vec<u8> {
    sideband(kind::FORK, misc, time, Fields::default().u32s(&[child, parent, child, parent]).u64s(&[time]))
}

fn file_of(events: &[(&str, &[u8], &[u64])], records: &[u8]) -> Vec<u8> {
    let mut writer = Writer::new(Cursor::new(Vec::new()), events).unwrap();
    writer.write_records(records).unwrap();
    let metadata = Metadata { host: Some("host".into()), command_line: vec!["perf".into()], ..Metadata::default() };
    let build_id = BuildId { path: "/a".into(), id: vec![7; 20], in_kernel: false };
    writer.finish(&metadata, &[build_id], &[], None).unwrap().into_inner()
}

fn file(attr: &[u8], records: &[Vec<u8>]) -> Vec<u8> {
    file_of(&[("event", attr, &[1])], &records.concat())
}

fn compressed(records: &[u8], piece: usize) -> Vec<Vec<u8>> {
    let stream = zstd::encode_all(records, 1).unwrap();
    let frame = |(number, bytes): (usize, &[u8])| match number % 2 {
        0 => record(kind::COMPRESSED, 0, Fields::default().bytes(bytes)),
        _ => record(kind::COMPRESSED2, 0, Fields::default().u64s(&[bytes.len() as u64]).bytes(bytes).bytes(&[0; 3])),
    };
    stream.chunks(piece).enumerate().map(frame).collect()
}

fn open(bytes: Vec<u8>) -> Result<Recording> {
    Recording::open(Arc::new(bytes), Vec::new(), &|| false)
}

/// Reads the chunks backwards, to show that none needs the one before it.
fn collect<T>(recording: &Recording, mut convert: impl FnMut(&Sample) -> T) -> Vec<T> {
    let mut chunks = Vec::new();
    for chunk in (0..recording.chunk_count()).rev() {
        let mut values = Vec::new();
        let visit = |sample: &Sample| {
            values.push(convert(sample));
            ControlFlow::Continue(())
        };
        recording.read_chunk(chunk).read(&recording.events, visit).unwrap();
        chunks.push(values);
    }
    chunks.into_iter().rev().flatten().collect()
}

/// As `comm:path`.
fn attribute(recording: &Recording, sample: &Sample) -> String {
    let (timeline, (pid, tid)) = (&recording.timeline, sample.task.unwrap_or_default());
    let space = timeline.process(pid, sample.moment).value;
    let mapping = space.and_then(|space| timeline.mapping(space, sample.moment, sample.ip?).value);
    let name = timeline.thread_name(tid, sample.moment).value.map_or("", |name| &timeline.names()[name as usize]);
    format!("{name}:{}", mapping.map_or("", |mapping| &timeline.images()[mapping.image as usize].path))
}

fn process_tree() -> Vec<(Vec<u8>, Option<&'static str>)> {
    vec![
        (exec(1, 10, "shell"), None),
        (map(1, 11, "/a"), None),
        (fork(1, 2, 20, 0), None),
        (map(1, 30, "/b"), None),
        (exec(2, 40, "child"), None),
        (map(2, 50, "/c"), None),
        (fork(1, 2, 60, 0), None),
        (fork(1, 3, 12, misc::FORK_SYNTHESIZED), None),
        (sample(1, 29, 0x1800, &[]), Some("shell:/a")),
        (sample(1, 31, 0x1800, &[]), Some("shell:/b")),
        (sample(2, 35, 0x1800, &[]), Some("shell:/a")),
        (sample(2, 45, 0x1800, &[]), Some("child:")),
        (sample(2, 55, 0x1800, &[]), Some("child:/c")),
        (sample(2, 65, 0x1800, &[]), Some("shell:/b")),
        (sample(3, 65, 0x1800, &[]), Some("shell:")),
    ]
}

#[test]
fn maps_and_names_follow_time_whatever_the_order_of_records() {
    let (mut records, mut random) = (process_tree(), fastrand::Rng::with_seed(2));
    for _ in 0..50 {
        random.shuffle(&mut records);
        let (bytes, expected): (Vec<_>, Vec<_>) = records.iter().cloned().unzip();
        let recording = open(file(&attr(BASIC, 0, 0, 0), &bytes)).unwrap();
        let expected: Vec<_> = expected.into_iter().flatten().collect();
        assert_eq!(collect(&recording, |sample| attribute(&recording, sample)), expected);
    }
}

#[test]
fn without_times_the_order_in_the_file_counts() {
    let sample = || record(kind::SAMPLE, misc::USER, Fields::default().u64s(&[0x1800]).u32s(&[1, 1]));
    let records = [map(1, 9, "/a"), sample(), map(1, 5, "/b"), sample()];
    let recording = open(file(&attr(field::IP | field::TID, 0, 0, 0), &records)).unwrap();
    assert_eq!(collect(&recording, |sample| attribute(&recording, sample)), [":/a", ":/b"]);
}

#[test]
fn group_members_get_differences_across_chunks() {
    let attr = attr(BASIC | field::READ, read::GROUP | read::ID, 0, 0);
    let records: Vec<u8> = (1..=60_000).flat_map(|n| sample(1, n, 0, &[2, n * 10, 1, n / 2 * 3, 2])).collect();
    let recording = open(file_of(&[("leader", &attr, &[1]), ("member", &attr, &[2])], &records)).unwrap();
    assert!(recording.chunk_count() > 2);
    let samples = collect(&recording, |sample| (sample.event, sample.period));
    assert_eq!(samples, [(0, Some(10)), (0, Some(10)), (1, Some(3))].repeat(30_000));
}

#[test]
fn records_may_straddle_compressed_records() {
    let records: Vec<u8> = (0..20_000).flat_map(|time| sample(1, time, 0, &[])).collect();
    for piece in [7, 60_000] {
        let recording = open(file(&attr(BASIC, 0, 0, 0), &compressed(&records, piece))).unwrap();
        assert_eq!(recording.ending, Ending::Whole);
        assert!(collect(&recording, |sample| sample.moment).into_iter().eq(0..20_000));
    }
}

#[test]
fn decompression_is_bounded() {
    let filler = record(kind::FINISHED_ROUND, 0, Fields(vec![0; 65_000])).repeat(2_000);
    for bomb in [filler, exec(1, 1, "same").repeat(200_000)] {
        assert!(matches!(open(file(&attr(BASIC, 0, 0, 0), &compressed(&bomb, 60_000))), Err(Error::Expansion)));
    }
}

#[test]
fn a_file_cut_anywhere_gives_its_whole_records_and_says_so() {
    let records: Vec<_> = (0..5).map(|time| sample(1, time, 0, &[])).collect();
    let whole = file(&attr(BASIC, 0, 0, 0), &records);
    let records_start = whole.windows(40).position(|window| window == records[0]).unwrap();
    for length in 0..whole.len() {
        match open(whole[..length].to_vec()) {
            Ok(recording) => {
                assert_ne!(recording.ending, Ending::Whole, "{length}");
                assert_eq!(collect(&recording, |_| ()).len(), ((length - records_start) / 40).min(5));
            }
            Err(error) => assert!(length < records_start, "{length}: {error}"),
        }
    }
}

#[test]
fn a_file_that_shrinks_is_an_error() {
    struct Shrinking(Mutex<Vec<u8>>);
    impl Source for Shrinking {
        fn size(&self) -> u64 {
            self.0.lock().unwrap().size()
        }

        fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> std::io::Result<()> {
            self.0.lock().unwrap().read_exact_at(buffer, offset)
        }
    }
    let source = Arc::new(Shrinking(Mutex::new(file(&attr(BASIC, 0, 0, 0), &[sample(1, 1, 0, &[])]))));
    let recording = Recording::open(source.clone(), Vec::new(), &|| false).unwrap();
    source.0.lock().unwrap().truncate(120);
    let read = recording.read_chunk(0).read(&recording.events, |_| ControlFlow::Continue(()));
    assert!(matches!(read, Err(Error::Changed)));
}

#[test]
fn other_files_are_refused_by_name() {
    assert!(matches!(open(b"2ELIFREP\0\0\0\0\0\0\0\x68".to_vec()), Err(Error::BigEndian)));
    assert!(matches!(open(b"name,value\n".to_vec()), Err(Error::NotPerfData)));
    assert!(matches!(open(Vec::new()), Err(Error::Empty)));
}

#[test]
fn a_loss_that_is_written_twice_counts_once() {
    let overflow = sideband(kind::LOST, 0, 5, Fields::default().u64s(&[1, 100]));
    let at_end = sideband(kind::LOST_SAMPLES, 0, 0, Fields::default().u64s(&[120]));
    let by_hardware = sideband(kind::LOST_SAMPLES, 0, 6, Fields::default().u64s(&[3]));
    let lost = |records: &[Vec<u8>]| open(file(&attr(BASIC, 0, 0, 0), records)).unwrap().losses.lost(0);
    assert_eq!(lost(&[overflow.clone(), by_hardware.clone()]), 103);
    assert_eq!(lost(&[overflow, by_hardware, at_end]), 123);
}

const USER_CONTEXT: u64 = -512i64 as u64;

#[test]
fn lbr_entries_are_the_callers() {
    let attr = attr(BASIC | field::CALLCHAIN | field::BRANCH_STACK, 0, branch::CALL_STACK, 0);
    let rest = [3, USER_CONTEXT, 0x10, 0xbad, 2, 0x20, 0x8, 0, 0x30, 0x18, 0];
    let recording = open(file(&attr, &[sample(1, 1, 0x10, &rest)])).unwrap();
    let mut addresses = Vec::new();
    collect(&recording, |sample| {
        sample.details().recorded_frames(sample.mode).for_each(|frame| addresses.push(frame.address))
    });
    assert_eq!(addresses, [0x10, 0x20, 0x30]);
}

/// Three functions at 0x100, 0x200 and 0x300: a leaf, one that signs and saves its return address, and a thread's entry.
fn arm64_call_frames() -> CallFrames {
    let entry = |id: u32, body: Fields| Fields::default().u32s(&[body.0.len() as u32 + 4, id]).bytes(&body.0).0;
    let function = |start, code: &[u8]| entry(0, Fields::default().u64s(&[start, 0x100]).bytes(code));
    let common = entry(u32::MAX, Fields(vec![1, 0, 4, 0x78, 30, 0x0c, 31, 0]));
    let functions =
        [function(0x100, &[]), function(0x200, &[0x2d, 0x0e, 32, 0x9d, 4, 0x9e, 3]), function(0x300, &[7, 30])];
    CallFrames::new(Section::default(), Section { address: 0, bytes: [common, functions.concat()].concat() })
}

fn arm64_file(stack: &[u64]) -> Vec<u8> {
    let mut registers = [0; 33];
    registers[30..].copy_from_slice(&[0x210, 0x7000, 0x104]);
    let size = stack.len() as u64 * 8;
    let attr = attr(BASIC | field::REGS_USER | field::STACK_USER, 0, 0, Architecture::Arm64.register_mask());
    file(&attr, &[sample(1, 1, 0x104, &[&[2], &registers[..], &[size], stack, &[size]].concat())])
}

fn unwind(call_frames: &CallFrames, sample: &Sample) -> Option<(Vec<u64>, Step)> {
    let (mut unwinder, mut addresses) = (Unwinder::new(None, &sample.details())?, Vec::new());
    loop {
        let frame = unwinder.frame();
        addresses.push(frame.address);
        match unwinder.step(call_frames.rule(frame.address - u64::from(frame.is_return)).as_ref()) {
            Step::Caller => {}
            end => return Some((addresses, end)),
        }
    }
}

#[test]
fn arm64_stacks_unwind_through_the_link_register_and_signed_addresses() {
    let stack = [0, 0x0055_0000_0000_0220, 0, 0, 0, 0x0033_0000_0000_0310, 0, 0];
    let unwound = |stack| collect(&open(arm64_file(stack)).unwrap(), |sample| unwind(&arm64_call_frames(), sample));
    assert_eq!(unwound(&stack), [Some((vec![0x104, 0x210, 0x220, 0x310], Step::Outermost))]);
    assert_eq!(unwound(&stack[..4]), [Some((vec![0x104, 0x210, 0x220], Step::Lost))]);
}

#[test]
fn no_damage_causes_a_panic_or_a_loop() {
    let tree: Vec<_> = process_tree().into_iter().map(|(bytes, _)| bytes).collect();
    let basic = attr(BASIC, 0, 0, 0);
    let fields = BASIC | field::READ | field::CALLCHAIN | field::RAW | field::BRANCH_STACK | field::WEIGHT;
    let rich = sample(1, 1, 0x1800, &[1, 5, 1, 2, USER_CONTEXT, 0x1800, 4, 1, 0, 0x10, 0x20, 1, 9]);
    let pipe = [
        Fields::default().bytes(b"PERFILE2").u64s(&[16]).0,
        record(kind::ATTR, 0, Fields(basic.clone()).u64s(&[1])),
        record(kind::FEATURE, 0, Fields::default().u64s(&[11]).u32s(&[1]).counted_text("perf")),
        record(kind::AUXTRACE, 0, Fields::default().u64s(&[8])),
        vec![0; 8],
        tree.concat(),
    ];
    let seeds = [
        file(&basic, &tree),
        file(&basic, &compressed(&tree.concat(), 50)),
        file(&attr(fields, read::GROUP | read::ID, branch::HW_INDEX, 0), &[rich]),
        arm64_file(&[0x7000, 0x220, 0, 0]),
        pipe.concat(),
    ];
    let (mut random, call_frames, mut samples) = (fastrand::Rng::with_seed(3), arm64_call_frames(), 0);
    for seed in seeds.iter().cycle().take(20_000) {
        let mut bytes = seed.clone();
        for _ in 0..random.usize(1..4) {
            let extremes =
                [0, 1, 8, u64::MAX, u64::MAX - 7, 1 << 63, 1 << 61, 1 << 31, random.u64(..), random.u64(..256)];
            let (value, width) = (random.choice(extremes).unwrap(), 1 << random.usize(..4));
            let at = random.usize(..bytes.len() / width) * width;
            bytes[at..at + width].copy_from_slice(&value.to_le_bytes()[..width]);
        }
        let Ok(recording) = open(bytes) else { continue };
        let use_every_field = |sample: &Sample| {
            sample.details().recorded_frames(sample.mode).for_each(|_| {});
            (
                attribute(&recording, sample),
                sample.details().branches().map(Iterator::count),
                unwind(&call_frames, sample),
            )
        };
        samples += collect(&recording, use_every_field).len();
    }
    assert!(samples > 20_000, "most damage leaves samples to read, but there were {samples}");
}

#[test]
fn both_layouts_of_time_off_the_cpu_give_the_thread_the_period_and_the_stack() {
    const USER: u64 = -512i64 as u64;
    let (task, chain, at_end) = (7 | 8 << 32, [3, USER, 0x1100, 0x1200], u64::MAX << 32);
    let old = |time| Fields::default().u64s(&[0x1100, task, time, 5000]).u64s(&chain);
    let new = |time| {
        Fields::default().u64s(&[0, 0, time, 0]).u32s(&[60]).u64s(&[task, 5000]).u64s(&chain).u64s(&[0]).u32s(&[0])
    };
    for (fields, bodies) in [(field::CALLCHAIN, [old(9), old(at_end)]), (field::RAW, [new(9), new(at_end)])] {
        let mut attr = attr(BASIC | fields, 0, 0, 0);
        attr[8] = crate::attr::software::BPF_OUTPUT as u8;
        let records = bodies.map(|body| record(kind::SAMPLE, misc::USER, body)).concat();
        let recording = open(file_of(&[("offcpu-time", &attr, &[1])], &records)).unwrap();
        let read = collect(&recording, |sample| {
            let mut frames = Vec::new();
            sample.details().recorded_frames(sample.mode).for_each(|frame| frames.push(frame.address));
            assert_eq!((sample.task, sample.period, sample.ip), (Some((7, 8)), Some(5000), Some(0x1100)));
            assert_eq!(frames, [0x1100, 0x1200]);
            sample.time
        });
        assert_eq!(read, [Some(9), None]);
    }
}
