//! pprof profiles, folded stacks and the text of `perf script`, against the tools that write and read them.

use perfql_base::pprof::{Function, Line, Location, Mapping, Message, Profile, Sample, ValueType};
use serde_json::json;

use crate::public_recordings::shared;
use crate::support::recording::{RECORD, assert_near, with_perf};
use crate::support::{Sandbox, Value, has_program};

#[test]
fn the_public_profiles_have_their_published_totals() {
    let Some(folder) = shared("profiles") else { return };
    let sandbox = Sandbox::new();
    for (file, rows, samples) in [
        ("vertx.folded", 199, 285),
        ("crlf.folded", 5, 14),
        ("forks.script.txt", 561, 561),
        ("header.script.txt", 136, 136),
        ("system-wide.script.txt", 556, 556),
    ] {
        let ran = sandbox.run(&format!("SELECT count(*) AS n, sum(merged) AS samples FROM '{folder}/{file}'"));
        assert_eq!((ran.rows(), ran.stderr.as_str()), (vec![json!({"n": rows, "samples": samples})], ""), "{file}");
        assert_eq!(sandbox.value(&format!("SELECT samples FROM recording('{folder}/{file}')")), samples, "{file}");
    }
    sandbox.run(&format!("SELECT count(*) FROM '{folder}/vertx.folded'")).says("count(*) does not count them");
    assert_eq!(sandbox.value(&format!("SELECT sum(self) FROM functions('{folder}/vertx.folded')")), 285);
    assert_eq!(
        sandbox.row(&format!(
            "SELECT event, time, period, tid, comm, cpu, dso, stack FROM '{folder}/forks.script.txt' ORDER BY time LIMIT 1"
        )),
        json!({"event": "cpu-clock", "time": 203_265_377_019_000_u64, "period": 1_001_001, "tid": 9, "comm": "forks",
               "cpu": 2, "dso": "forks", "stack": ["gamma()", "main", "__libc_start_main", null]})
    );

    let functions = format!("functions('{folder}/large.pprof', inline => true) WHERE event = 'cpu'");
    assert_eq!(sandbox.value(&format!("SELECT sum(self) FROM {functions}")), 240_290_000_000_u64);
    assert_eq!(sandbox.value(&format!("SELECT self FROM {functions} AND symbol = 'time.Now'")), 205_170_000_000_u64);
    assert_eq!(
        sandbox.row(&format!("SELECT self, total FROM {functions} AND symbol = 'main.next'")),
        json!({"self": 8_810_000_000_u64, "total": 217_070_000_000_u64})
    );
}

/// It writes a profile of its CPU time, in which `mix` is inlined, and one of its heap.
const GO: &str = r#"package main
    import ("os"; "runtime"; "runtime/pprof"; "time")
    var sink uint64
    var kept [][]byte
    func mix(x uint64) uint64 { x ^= x >> 29; return x*x + 1 }
    //go:noinline
    func churn() { for i := 0; i < 100000; i++ { sink = mix(sink) } }
    //go:noinline
    func allocate() { kept = append(kept, make([]byte, 4096)) }
    func main() {
        cpu, _ := os.Create("cpu.pprof")
        pprof.StartCPUProfile(cpu)
        for start := time.Now(); time.Since(start) < 400*time.Millisecond; { churn() }
        pprof.StopCPUProfile()
        for i := 0; i < 25600; i++ { allocate() }
        runtime.GC()
        heap, _ := os.Create("heap.pb.gz")
        pprof.WriteHeapProfile(heap)
    }"#;

#[test]
fn every_function_of_gos_profiles_has_the_cost_that_pprof_gives_it() {
    if !has_program("go") {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.write("app.go", GO.replace("\n    ", "\n"));
    sandbox.sh("HOME=$PWD go build -o app app.go; ./app");
    for (file, event, unit) in [
        ("cpu.pprof", "cpu", "ns"),
        ("cpu.pprof", "samples", "count"),
        ("heap.pb.gz", "inuse_space", "B"),
        ("heap.pb.gz", "alloc_objects", "count"),
    ] {
        for (inline, flag) in [(true, ""), (false, "-noinlines")] {
            let top = sandbox.sh(&format!(
                "HOME=$PWD go tool pprof -symbolize=none -top -nodefraction=0 -sample_index={event} -unit={unit} {flag} {file}"
            ));
            let row = |line: &str| {
                let words: Vec<&str> = line.split_whitespace().collect();
                let number = |word: &str| word.trim_end_matches(char::is_alphabetic).parse::<i64>().unwrap();
                (words[5].to_owned(), number(words[0]), number(words[3]))
            };
            let mut theirs: Vec<_> = top.lines().skip_while(|line| !line.contains("flat%")).skip(1).map(row).collect();
            theirs.sort();
            let ours = sandbox.rows(&format!(
                "SELECT [symbol, self::TEXT, total::TEXT] AS v FROM functions('{file}', inline => {inline})
                 WHERE event = '{event}' ORDER BY symbol"
            ));
            let theirs: Vec<Value> = theirs
                .iter()
                .map(|(name, own, total)| json!({"v": [name, own.to_string(), total.to_string()]}))
                .collect();
            assert!(theirs.len() > 1);
            assert_eq!(ours, theirs, "{event} {flag}");
        }
    }
    assert_eq!(sandbox.value("SELECT sum(period) / sum(merged) FROM 'cpu.pprof' WHERE event = 'cpu'"), 1e7);
    // The heap is sampled every 512 KiB.
    let heap = sandbox.row("SELECT sum(period) AS bytes, sum(merged) AS n FROM 'heap.pb.gz' WHERE event = 'inuse_space' AND symbol = 'main.allocate'");
    assert_near(heap["n"].as_f64().unwrap(), heap["bytes"].as_f64().unwrap() / f64::from(512 << 10), 0.05);

    sandbox.run("SELECT sum(period) FROM 'cpu.pprof'").says("2 different events (cpu, samples)");
    assert_eq!(sandbox.run("SELECT sum(period) FROM 'cpu.pprof' WHERE event = 'cpu'").stderr, "");
    let lines = sandbox.perfql(&["report", "lines", "--format", "jsonl", "--set", "data=cpu.pprof"]).rows();
    assert!(lines[0]["source_file"].as_str().unwrap().ends_with("app.go") && lines[0]["line"].is_i64(), "{lines:?}");
    sandbox.rows("COPY (FROM 'heap.pb.gz' WHERE event = 'inuse_space') TO 'heap.svg'");
    assert!(sandbox.sh("cat heap.svg").contains(" MiB"));
    if cfg!(target_arch = "x86_64") {
        sandbox
            .fails("FROM analyze('app:main.churn', recording => 'cpu.pprof')", &["holds a pprof profile", "perf.data"]);
    }
}

#[test]
fn the_text_of_perf_script_gives_the_rows_of_its_recording() {
    let Some(sandbox) = with_perf() else { return };
    // Each of these could be taken for one of the fields after it.
    sandbox.sh("mkdir 'my (old) build'; cp spin 'my (old) build/a: 12 [3] b'");
    let command = "'./my (old) build/a: 12 [3] b' both 0.05";
    for (recorded, printed) in [
        ("-e cpu-clock:u", "--ns"),
        ("-e cpu-clock:u -g --sample-cpu", "--ns --header -F +pid --show-mmap-events --show-task-events"),
        ("-e cpu-clock:u,page-faults:u -d", "--ns -F +addr"),
        ("-e cpu-clock:u,page-faults:u -d -g", "--ns -F +addr"),
    ] {
        sandbox.sh(&format!("{RECORD} {recorded} -- {command}; perf script {printed} > out.txt; gzip -kf out.txt"));
        let rows = |file: &str| {
            sandbox.run(&format!(
                "SELECT event, time, period, tid, comm, cpu, file, symbol, list_has(stack, 'main') AS has_main FROM '{file}'
                 WHERE dso LIKE 'a: %' AND symbol IN ('hot', 'warm') ORDER BY time"
            ))
        };
        let expected = rows("perf.data").rows();
        assert!(expected.len() > 100);
        for text in ["out.txt", "out.txt.gz"] {
            let ran = rows(text);
            assert_eq!((ran.rows(), ran.stderr.as_str()), (expected.clone(), ""), "{recorded} {printed}");
        }
        let totals =
            |file: &str| sandbox.rows(&format!("SELECT event, samples, period FROM recording('{file}') ORDER BY 1"));
        assert_eq!(totals("out.txt"), totals("perf.data"));
    }
    let text = std::fs::read(sandbox.path("out.txt")).unwrap();
    let piped = sandbox.perfql_with_input(&["--format", "jsonl", "-c", "SELECT count(*) AS n FROM '-'"], &text);
    assert_eq!(piped.rows(), sandbox.rows("SELECT count(*) AS n FROM 'perf.data'"));

    sandbox.sh("perf script -F comm,tid,ip,sym > timeless.txt");
    sandbox.fails("FROM samples('timeless.txt')", &["timeless.txt", "a thread, a time and an event"]);
}

#[test]
fn perf_script_keeps_inlined_calls_and_lines() {
    let Some(sandbox) = with_perf() else { return };
    if !has_program("c++") {
        return;
    }
    sandbox.sh("c++ -O2 -g $FIXTURES/inlined.cpp -o app");
    sandbox.record("-F 500 --call-graph dwarf,1024", "./app");
    for fields in ["", "-F +srcline"] {
        sandbox.sh(&format!("perf script --inline {fields} > out.txt"));
        // perf leaves out the parameters.
        let total = |file: &str, name: &str, inline: bool| {
            sandbox.value(&format!(
                "SELECT sum(total) FROM functions('{file}', inline => {inline}) WHERE symbol LIKE '{name}%'"
            ))
        };
        for (name, inline) in [("heavy", true), ("churn", true), ("outer", true), ("outer", false), ("heavy", false)] {
            assert_eq!(total("out.txt", name, inline), total("perf.data", name, inline), "{name} {inline} {fields}");
        }
    }
    assert_eq!(sandbox.commonest("line", "'out.txt'"), sandbox.commonest("line", "'perf.data'"));
}

#[test]
fn a_tracepoints_fields_are_not_taken_for_a_frame() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "out.txt",
        "  kworker/0:1    12 [000]  5.000001: raw_syscalls:sys_exit: NR 9 = 1401234567890123\n\
         \x20tmux: server 7/8 [001]  5.000002: sched:sched_switch: prev_comm=a 1 2.000000: b ==> c ffffffff81000010 __schedule+0x2f ([kernel.kallsyms])\n\
         \x20tmux: server 7/8 [001]  5.000003: PERF_RECORD_LOST lost 42\n",
    );
    let ran = sandbox.run("SELECT event, comm, pid, tid, period, symbol FROM 'out.txt' ORDER BY time");
    assert_eq!(
        ran.says("42 samples were lost").rows(),
        [
            json!({"event": "raw_syscalls:sys_exit", "comm": "kworker/0:1", "pid": null, "tid": 12, "period": null, "symbol": null}),
            json!({"event": "sched:sched_switch", "comm": "tmux: server", "pid": 7, "tid": 8, "period": null, "symbol": "__schedule"}),
        ]
    );
}

#[test]
fn folded_stacks_read_the_same_however_they_were_saved() {
    let sandbox = Sandbox::new();
    let expected = [json!({"stack": ["b c", "a"], "period": 3}), json!({"stack": ["d", "a"], "period": 12})];
    let rows = || sandbox.run("SELECT stack, period FROM 'stacks.txt' ORDER BY period");
    for text in
        ["a;b c 3\na;d 12\n", "\u{feff}# made today\r\n\r\na;b c\t3 \r\n\r\na;d;  12.0", "a; b c 3\na;e 0\na;d 1.2e1\n"]
    {
        sandbox.write("stacks.txt", text);
        let ran = rows();
        assert_eq!((&ran.rows()[..], ran.stderr.as_str()), (&expected[..], ""), "{text:?}");
    }
    sandbox.write("stacks.txt", "My profile\na;b c 3\na;d 12\n");
    assert_eq!(rows().says("stacks.txt: line 1 is not a stack followed by a weight").rows(), expected);

    sandbox.write("stacks.txt", "a;b 3\na;c 0.25\n");
    sandbox.fails("FROM 'stacks.txt'", &["stacks.txt", "line 2 has the weight 0.25"]);
    sandbox.write("stacks.txt", "a;b 3 4\na;c 5 1\n");
    sandbox.fails("FROM 'stacks.txt'", &["two weights"]);
    sandbox.write("table.csv", "id;label\n1;run 1\n2;run 2\n3;run 3\n");
    assert_eq!(sandbox.value("SELECT max(label) FROM 'table.csv'"), "run 3");
}

#[test]
fn folded_frames_of_java_and_python_are_functions() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "java.folded",
        "Main.run_[j];List.get_[i];Index.check_[i] 5\nMain.run_[0];write;vfs_write_[k] 2\n[unknown] 1\n",
    );
    let costs = |call: &str| {
        sandbox.value(&format!(
            "SELECT string_agg(concat_ws(' ', dso, symbol, self, total), ', ' ORDER BY symbol) FROM {call}"
        ))
    };
    assert_eq!(costs("functions('java.folded')"), "Main.run 5 7, [kernel.kallsyms] vfs_write 2 2, write 0 2, 1 1");
    assert!(
        costs("functions('java.folded', inline => true)")
            .as_str()
            .unwrap()
            .starts_with("Index.check 5 5, List.get 0 5, Main.run 0 7")
    );
    sandbox.write("rust.folded", "main;<[u8; 32] as Hash>::hash 3\n");
    assert_eq!(costs("functions('rust.folded')"), "<[u8; 32] as Hash>::hash 3 3, main 0 3");

    sandbox.write(
        "python.folded",
        "<module> (a.py:9);load (a.py:3) 4\n<module> (a.py:9);load (a.py:4) 2\n<module> (a.py:10);load (b.py:3) 1\n",
    );
    assert_eq!(
        sandbox.rows("SELECT self FROM functions('python.folded') WHERE symbol = 'load'"),
        [json!({"self": 6}), json!({"self": 1})]
    );
    assert_eq!(
        sandbox.row("SELECT source_file, line FROM 'python.folded' WHERE period = 2"),
        json!({"source_file": "a.py", "line": 4})
    );
}

#[test]
fn diff_has_the_interval_of_the_samples_behind_the_weights_or_none() {
    let sandbox = Sandbox::new();
    let write = |weights: [[i64; 3]; 2]| {
        for (file, [f, g, h]) in ["before.folded", "after.folded"].into_iter().zip(weights) {
            sandbox.write(file, format!("main;f {f}\nmain;g {g}\nmain;h {h}\n"));
        }
    };
    let report = || {
        sandbox.perfql(&[
            "report",
            "diff",
            "--format",
            "jsonl",
            "--set",
            "before=before.folded",
            "--set",
            "after=after.folded",
        ])
    };
    for period in [1, 250_000] {
        write([[144, 100, 1], [256, 103, 1]].map(|side| side.map(|samples| samples * period)));
        let rows = report().rows();
        assert!(rows.len() == 1 && rows[0]["symbol"] == "f" && rows[0]["delta"] == 112 * period, "{rows:?}");
        assert_near(rows[0]["ci_low"].as_f64().unwrap(), 72.8 * period as f64, 0.001);
        assert_eq!(sandbox.value("SELECT samples FROM callers('before.folded', 'f')"), 144);
    }
    // Sums of unequal periods, as of cycles.
    write([[144_000_017, 100_000_003, 5], [256_000_001, 100_000_003, 5]]);
    let rows = report().says("have no interval").rows();
    assert!(rows.len() == 1 && rows[0]["delta"] == 111_999_984 && rows[0]["ci_low"].is_null(), "{rows:?}");
    assert_eq!(
        sandbox.row("SELECT samples, cost FROM callers('before.folded', 'f')"),
        json!({"samples": null, "cost": 144_000_017})
    );
}

#[test]
fn exported_profiles_read_back_and_are_not_counted_twice_in_a_folder() {
    let Some(sandbox) = with_perf() else { return };
    sandbox.record("-g", "./spin both 0.05");
    sandbox.sh("mkdir -p all/host=a all/host=b; cp perf.data all/host=a; perf script > all/host=a/out.txt");
    sandbox.rows("COPY (FROM 'perf.data') TO 'all/host=a/x.folded'; COPY (FROM 'perf.data') TO 'all/host=b/x.pprof'");
    let costs = |file: &str| {
        sandbox.rows(&format!(
            "SELECT symbol, self, total FROM functions('{file}') WHERE symbol IN ('hot', 'warm', 'main') ORDER BY 1"
        ))
    };
    for file in ["all/host=a/x.folded", "all/host=b/x.pprof"] {
        assert_eq!(costs(file), costs("perf.data"), "{file}");
    }
    let period = sandbox.value("SELECT sum(period) FROM 'perf.data'");
    let ran = sandbox.run("SELECT host, event, sum(period) AS period FROM 'all' GROUP BY ALL ORDER BY 1");
    assert_eq!(
        ran.says("all/host=a/out.txt and 1 more were passed over").rows(),
        ["a", "b"].map(|host| json!({"host": host, "event": "cpu-clock:u", "period": period}))
    );
    sandbox.sh("rm all/host=a/perf.data");
    sandbox.fails("FROM 'all'", &["all/host=a/x.folded is in a folder with the text of perf script", "Name the files"]);
}

/// One sample of 3 ms in `work`, of the binary `app`.
fn small_profile() -> Profile {
    Profile {
        string_table: ["", "wall", "milliseconds", "work", "/bin/app", "cpu", "count"].map(Into::into).into(),
        sample_type: vec![ValueType { name: 1, unit: 2 }, ValueType { name: 5, unit: 6 }],
        sample: vec![Sample { location_id: vec![1], value: vec![3, -2], label: Vec::new() }],
        mapping: vec![Mapping { id: 1, filename: 4, ..Mapping::default() }],
        location: vec![Location { id: 1, mapping_id: 1, address: 16, line: vec![Line { function_id: 1, line: 7 }] }],
        function: vec![Function { id: 1, name: 3, ..Function::default() }],
        ..Profile::default()
    }
}

#[test]
fn a_sample_type_keeps_its_sign_and_never_has_the_wrong_unit() {
    let sandbox = Sandbox::new();
    let mut profile = small_profile();
    sandbox.write("profile", profile.encode_to_vec());
    assert_eq!(
        sandbox.rows("SELECT event, period, dso, symbol, line, ip FROM 'profile' ORDER BY 1"),
        [("cpu_count", -2), ("wall", 3_000_000)]
            .map(|(event, period)| json!({"event": event, "period": period, "dso": "app", "symbol": "work", "line": 7, "ip": 16}))
    );
    profile.location[0].line.clear();
    sandbox.write("profile", profile.encode_to_vec());
    sandbox.run("FROM functions('profile')").says("it has no names for /bin/app");
}

#[test]
fn a_damaged_profile_is_named() {
    let sandbox = Sandbox::new();
    type Damage = fn(&mut Profile);
    let damages: [(Damage, &str); 6] = [
        (|profile| profile.location.clear(), "location 1 is missing"),
        (|profile| profile.function.clear(), "function 1 is missing"),
        (|profile| profile.string_table.truncate(4), "is missing"),
        (|profile| profile.string_table.clear(), "table of strings is missing"),
        (|profile| profile.sample[0].value.push(1), "one value for each sample type"),
        (|profile| profile.sample[0].value[0] = i64::MAX, "too large for its unit"),
    ];
    for (damage, message) in damages {
        let mut profile = small_profile();
        damage(&mut profile);
        sandbox.write("bad", profile.encode_to_vec());
        sandbox.fails("FROM 'bad'", &["cannot read bad: it is a truncated or damaged pprof profile", message]);
    }
    sandbox.write("whole", small_profile().encode_to_vec());
    sandbox.sh("mkdir all; gzip < whole > all/a.pprof; head -c -9 all/a.pprof > all/b.pprof; head -c -3 whole > cut");
    sandbox.fails("FROM functions('all')", &["cannot read all/b.pprof", "gzip stream is truncated or damaged"]);
    sandbox.fails("FROM 'cut'", &["cannot read cut", "truncated or damaged pprof profile"]);
    sandbox.sh("echo '<html>404</html>' > all/b.pprof");
    sandbox.fails("FROM functions('all')", &["cannot read all/b.pprof", "pprof profile"]);

    let sample = "app 7 5.000001: 100 cpu-clock:\n\t10 leaf+0x1 (/app)\n\t20 main+0x2 (/app)\n\n";
    sandbox.write("cut.txt", format!("{sample}{}", &sample[..sample.find("af+").unwrap()]));
    assert_eq!(
        sandbox.run("SELECT stack FROM 'cut.txt'").says("cut.txt: it is truncated").rows(),
        [json!({"stack": ["leaf", "main"]})]
    );
    sandbox.write("torn.txt", format!("{sample}{}", sample.replace("10 leaf", "??")));
    let ran = sandbox.run("SELECT count(symbol) AS named, count(*) AS n FROM 'torn.txt'");
    assert_eq!(ran.says("torn.txt: line 6 is not part of a sample").rows(), [json!({"named": 1, "n": 2})]);
}

#[test]
fn decompression_and_depth_are_bounded() {
    let sandbox = Sandbox::new();
    sandbox.write("whole", small_profile().encode_to_vec());
    sandbox.sh("(cat whole; head -c 40M /dev/zero) | gzip > bomb.pprof
         (yes 'a;b 1' | head -100000; head -c 70M /dev/zero) | gzip -1 > bomb.folded.gz");
    sandbox.fails("FROM 'bomb.pprof'", &["bomb.pprof", "expands to over 100 times its size"]);
    sandbox.fails("FROM 'bomb.folded.gz'", &["bomb.folded.gz", "line 100001 is longer than 64 MiB"]);

    let mut profile = small_profile();
    profile.location[0].line = (0..2000).map(|line| Line { function_id: 1, line }).collect();
    profile.sample[0].location_id = vec![1; 2000];
    sandbox.write("deep.pprof", profile.encode_to_vec());
    sandbox.fails("FROM 'deep.pprof'", &["deep.pprof", "more than 1048576 frames"]);
}
