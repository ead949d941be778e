//! A sample's name depends neither on the columns that a query selects, nor on whether its rows are live or saved.

use std::io::Cursor;
use std::ops::Range;

use perfql_perfdata::{BuildId, Metadata, Record, Writer, field, kind};
use serde_json::json;

use super::CLOCK;
use crate::support::recording::{with_perf, with_programs};
use crate::support::{Sandbox, Value, has_program};

const PAGE: u64 = 4096;
/// Where a program that is not position-independent is linked.
const FIXED_BASE: u64 = 0x40_0000;
const USER_MODE: u16 = 2;

/// Each makes the decoder share locations between addresses in another way.
const OTHER_COLUMNS: [&str; 7] = ["1", "address", "line", "stack", "frames", "stack_complete", "dso, build_id"];

/// The values of an expression in order of time, which must be the same beside any other columns.
#[track_caller]
fn beside_any_columns(sandbox: &Sandbox, expression: &str, samples: &str) -> Vec<Value> {
    let beside = |columns: &str| {
        let rows = sandbox.rows(&format!("SELECT {expression} AS it, {columns} FROM {samples} ORDER BY time, tid"));
        rows.into_iter().map(|mut row| row["it"].take()).collect::<Vec<_>>()
    };
    let alone = beside(OTHER_COLUMNS[0]);
    for columns in &OTHER_COLUMNS[1..] {
        let other = beside(columns);
        assert_eq!(other.iter().zip(&alone).find(|(a, b)| a != b), None, "{expression} beside {columns}");
        assert_eq!(other.len(), alone.len());
    }
    alone
}

/// A program whose functions are spread over several pages, and where `nm` says that they are in the file.
struct Program {
    path: String,
    build_id: Vec<u8>,
    functions: Vec<(Range<u64>, String)>,
}

fn program(sandbox: &Sandbox, prefix: &str, base: u64, random: &mut fastrand::Rng) -> Program {
    // The second half lies so far after the first that its offsets in the file are the first half's fixed addresses.
    let padding = |n| if n == 12 { format!("__asm__(\".org {FIXED_BASE}\");\n") } else { String::new() };
    let function =
        |n| format!("{}void {prefix}{n}(void) {{\n__asm__(\".fill {}, 4, 0\");\n}}\n", padding(n), random.u32(1..900));
    sandbox.write("source.c", (0..24).map(function).collect::<String>() + "int main() {}");
    sandbox.sh(&format!("cc -g {} source.c -o {prefix}", if base == FIXED_BASE { "-no-pie" } else { "-pie" }));
    let hex = |digits| u64::from_str_radix(digits, 16).unwrap();
    let listing = sandbox.sh(&format!("nm -S {prefix} | grep ' T {prefix}'"));
    let functions = listing.lines().map(|line| line.split(' ').collect::<Vec<_>>());
    let functions = functions.map(|line| (hex(line[0]) - base..hex(line[0]) - base + hex(line[1]), line[3].to_owned()));
    let id = sandbox.sh(&format!("readelf -n {prefix} | sed -n 's/.*Build ID: //p'"));
    let build_id = (0..20).map(|byte| u8::from_str_radix(&id[2 * byte..][..2], 16).unwrap()).collect();
    Program { path: sandbox.path(prefix).to_str().unwrap().to_owned(), build_id, functions: functions.collect() }
}

fn append(records: &mut Vec<u8>, kind: u32, words: &[u64], text: &str, trailer: &[u64]) {
    let bytes = |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<u8>>();
    let mut body = [bytes(words), text.into()].concat();
    body.resize((body.len() + usize::from(!text.is_empty())).next_multiple_of(8), 0);
    body.extend(bytes(trailer));
    Record { kind, misc: USER_MODE, body: &body }.append_to(records);
}

/// Writes a recording in which two processes map pieces of the programs over each other. Gives each sample's stack.
fn generate(sandbox: &Sandbox, programs: &[Program], random: &mut fastrand::Rng) -> Vec<Value> {
    let (mut records, mut stacks) = (Vec::new(), Vec::new());
    // The process, the addresses, the offset in the file, and the program.
    let mut mappings: Vec<(u64, Range<u64>, u64, &Program)> = Vec::new();
    for time in 1..3000 {
        let pid = random.u64(1..=2);
        let task = pid << 32 | pid;
        if mappings.len() < 4 || random.u8(..20) == 0 {
            let (program, offset, length) = (
                random.choice(programs).unwrap(),
                random.u64(..2) * FIXED_BASE + random.u64(1..6) * PAGE,
                random.u64(1..5) * PAGE,
            );
            // An address that equals the offset of another function, or its ELF address, invites a mix-up.
            let start =
                [FIXED_BASE + offset, FIXED_BASE + random.u64(..9) * PAGE, random.u64(1..9) * PAGE][random.usize(..3)];
            append(&mut records, kind::MMAP, &[task, start, length, offset], &program.path, &[task, time]);
            mappings.push((pid, start..start + length, offset, program));
            continue;
        }
        let name_at = |address: u64| {
            let (_, range, offset, program) =
                mappings.iter().rfind(|(own, range, ..)| *own == pid && range.contains(&address))?;
            let offset = address - range.start + offset;
            program.functions.iter().find(|(range, _)| range.contains(&offset)).map(|(_, name)| name)
        };
        let [ip, caller] = [(); 2].map(|()| {
            let (_, addresses, ..) = random.choice(&mappings).unwrap();
            random.u64(addresses.clone())
        });
        if let (Some(leaf), Some(calling)) = (name_at(ip), name_at(caller - 1)) {
            append(&mut records, kind::SAMPLE, &[ip, task, time, 2, ip, caller], "", &[]);
            stacks.push(json!([leaf, calling]));
        }
    }
    const SAMPLE_ID_ALL: u64 = 1 << 18;
    let fields = field::IP | field::TID | field::TIME | field::CALLCHAIN;
    let attr = [1 | 64 << 32, 0, 1, fields, 0, SAMPLE_ID_ALL, 0, 0].map(u64::to_le_bytes).concat();
    let mut writer = Writer::new(Cursor::new(Vec::new()), &[("cpu-clock", &attr, &[1])]).unwrap();
    writer.write_records(&records).unwrap();
    let listed =
        |program: &Program| BuildId { path: program.path.clone(), id: program.build_id.clone(), in_kernel: false };
    let file = writer.finish(&Metadata::default(), &programs.iter().map(listed).collect::<Vec<_>>(), &[], None);
    sandbox.write("generated.data", file.unwrap().into_inner());
    stacks
}

#[test]
fn generated_mappings_give_the_names_of_nm_whatever_is_selected() {
    let (sandbox, mut random) = (Sandbox::new(), fastrand::Rng::with_seed(19));
    let programs = [program(&sandbox, "fixed", FIXED_BASE, &mut random), program(&sandbox, "moved", 0, &mut random)];
    for _ in 0..2 {
        let stacks = generate(&sandbox, &programs, &mut random);
        assert!(stacks.len() > 500);
        let leaves: Vec<Value> = stacks.iter().map(|stack| stack[0].clone()).collect();
        assert_eq!(beside_any_columns(&sandbox, "symbol", "'generated.data'"), leaves);
        assert_eq!(beside_any_columns(&sandbox, "stack[1:2]", "'generated.data'"), stacks);
        beside_any_columns(&sandbox, "line + 0", "'generated.data'");
    }
}

#[test]
fn code_that_is_mapped_at_random_has_its_own_name_live_and_saved() {
    let Some(sandbox) = with_programs() else { return };
    sandbox.sh("cc -O1 $FIXTURES/remapper.c -o remapper; cc -O1 -shared -fPIC -DLIBRARY=a $FIXTURES/remapper.c -o a.so
         cc -O1 -shared -fPIC -DLIBRARY=b -Wl,--build-id=none $FIXTURES/remapper.c -o b.so");
    for seed in 1..=2 {
        let call =
            format!("sampling('./remapper {seed} ./a.so ./b.so', {CLOCK}, stdout => 'ran.csv', save => 'x.data')");
        let live = sandbox.rows(&format!("SELECT symbol, file FROM {call} ORDER BY time"));
        std::fs::remove_file(format!("/tmp/perf-{}.map", sandbox.commonest("pid", "'x.data'"))).unwrap();
        assert_eq!(sandbox.rows("SELECT symbol, file FROM 'x.data' ORDER BY time"), live);
        beside_any_columns(&sandbox, "symbol", "'x.data'");
        let tally = sandbox.rows(
            "SELECT dso LIKE 'perf-%' AS is_generated, count(*) FILTER (WHERE symbol <> name) AS wrong,
                    avg((symbol IS NOT NULL)::INT) AS named
             FROM 'x.data' JOIN 'ran.csv' ON time BETWEEN start AND \"end\"
             WHERE dso IN ('a.so', 'b.so') OR dso LIKE 'perf-%' GROUP BY 1 ORDER BY 1",
        );
        assert_eq!(tally[0], json!({"is_generated": false, "wrong": 0, "named": 1.0}));
        // Between two readings of the map, an address that was reused has no name.
        assert!(tally[1]["wrong"] == 0 && tally[1]["named"].as_f64() > Some(0.1), "{tally:?}");
    }
}

/// node runs V8's built-in functions through a second mapping of its own file.
#[test]
fn the_functions_of_node_are_those_that_perf_names() {
    let Some(sandbox) = with_perf().filter(|_| has_program("node")) else { return };
    sandbox.write("work.js", "const m = new Map; for (const end = Date.now() + 300; Date.now() < end;) m.set(('' + m.size % 999).split(''), 1)");
    sandbox.record("-g", "node --jitless work.js");
    let ours = beside_any_columns(&sandbox, "symbol", "'perf.data' WHERE dso = 'node'");
    let printed = sandbox.sh("perf script -G -F ip,sym,dso | grep '/node)$'");
    let theirs: Vec<_> = printed.lines().map(|line| line.split_whitespace().nth(1).unwrap()).collect();
    assert_eq!(ours.len(), theirs.len());
    let built_in: Vec<_> = ours.iter().zip(theirs).filter(|(_, theirs)| theirs.starts_with("Builtins_")).collect();
    assert!(built_in.len() > 20 || !printed.contains("Builtins_"));
    built_in.iter().for_each(|(ours, theirs)| assert_eq!(ours, &theirs));
    beside_any_columns(&sandbox, "[stack, [stack_complete::TEXT]]", "'perf.data' WHERE time % 8 = 0");
}
