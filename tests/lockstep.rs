//! `lockstep` and `precision`, on whole programs.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::{Sandbox, kernel_allows, skip, skip_on_this_machine};

pub fn with_builds() -> Option<Sandbox> {
    if !kernel_allows("cpu-clock") {
        skip("perf events are not allowed");
        return None;
    }
    let sandbox = Sandbox::new();
    let compile = "cc -O1 -fno-omit-frame-pointer -pthread $FIXTURES/builds.c";
    sandbox.sh(&format!("{compile} -o old; {compile} -DSLOWER -DMOVED -o new; {compile} -DMOVED -o moved"));
    Some(sandbox)
}

fn number(row: &Value, column: &str) -> f64 {
    row[column].as_f64().unwrap_or_else(|| panic!("no {column} in {row}"))
}

/// It writes down each moment at which it has been given the CPU again, and the one at which it had lost it.
const DIARIST: &str = r#"
#include <stdio.h>
#include <time.h>
static long now(void) { struct timespec t; clock_gettime(CLOCK_MONOTONIC, &t); return t.tv_sec * 1000000000 + t.tv_nsec; }
int main(int count, char **words) {
    static long from[9999], to[9999];
    int spells = 0;
    from[0] = to[0] = now();
    for (long ran = 0, time; ran < 60000000; to[spells] = time)
        if ((time = now()) - to[spells] > 200000) from[++spells] = time; else ran += time - to[spells];
    FILE *file = fopen(words[1], "w");
    fprintf(file, "since,until\n");
    for (int spell = 0; spell <= spells; spell++) fprintf(file, "%ld,%ld\n", from[spell], to[spell]);
}"#;

#[test]
fn programs_take_turns_and_so_do_children_in_groups_of_their_own() {
    let Some(sandbox) = with_builds() else { return };
    sandbox.write("diarist.c", DIARIST);
    sandbox.sh("cc -O2 diarist.c -o diarist");
    let commands = "['./diarist a.csv', 'sh -c \"setsid -w ./diarist b.csv; true\"']";
    for source in ["counting", "sampling"] {
        sandbox.rows(&format!("SELECT count(*) FROM {source}({commands}, events => 'task-clock', lockstep => true)"));
        let row = sandbox.row(
            "SELECT count(DISTINCT a.since) AS spells, max(a.until) > min(b.since) AND max(b.until) > min(a.since) AS together,
                sum(greatest(least(a.until, b.until) - greatest(a.since, b.since), 0)) AS overlap
             FROM 'a.csv' a, 'b.csv' b",
        );
        assert!(row["together"] == true && number(&row, "spells") >= 5.0 && row["overlap"] == 0, "{source}: {row}");
    }
}

#[test]
fn a_program_is_charged_for_its_own_turns_only() {
    let Some(sandbox) = with_builds() else { return };
    let started = Instant::now();
    let rows = sandbox.rows("FROM counting(['./old', './old 2', './new'], runs => 3, lockstep => true)");
    let own: f64 = rows.iter().map(|row| number(row, "duration_time")).sum();
    assert!(rows.len() == 9 && own < started.elapsed().as_nanos() as f64, "{rows:?}");
    assert!(rows.iter().all(|row| row["context_switches"].is_null() && row["exit_code"] == 0), "{rows:?}");
    let verdict = "FROM compare(counting(['./old', './new'], runs => 5, lockstep => true), events => 'task-clock')";
    let row = sandbox.row(verdict);
    assert!(row["verdict"] == "higher" && (0.4..0.9).contains(&number(&row, "change")), "{row}");
}

#[test]
fn the_wall_time_of_a_program_that_sleeps_gets_no_verdict() {
    let Some(sandbox) = with_builds() else { return };
    let query = "SELECT event FROM compare(counting(['./old', './old 1 200'], events => 'task-clock', runs => 3, lockstep => true))";
    assert_eq!(sandbox.run(query).says("./old 1 200 slept or waited").rows(), [json!({"event": "task_clock"})]);
}

#[test]
fn a_sleep_beside_a_busy_process_is_seen() {
    let Some(sandbox) = with_builds() else { return };
    // Sleeps are looked for between turns, which a busy machine can hold up.
    sandbox.write("naps", "while :; do :; done & sleep 0.5; kill $!");
    let both = "counting(['./old', 'sh naps'], runs => 2, lockstep => true)";
    assert_eq!(sandbox.number(&format!("SELECT count(duration_time) FROM {both} WHERE name LIKE 'sh%'")), 0.0);
}

#[test]
fn a_shell_that_waits_only_for_its_children_keeps_its_wall_time() {
    let Some(sandbox) = with_builds() else { return };
    sandbox.write("loop", "for n in $(seq 300); do (:); done");
    let both = "counting(['sh loop', 'sh loop'], name => ['a', 'b'], runs => 10, lockstep => true)";
    assert!(sandbox.number(&format!("SELECT count(duration_time) FROM {both}")) >= 10.0);
}

#[test]
fn a_shell_with_job_control_does_not_see_its_job_stop() {
    let Some(sandbox) = with_builds() else { return };
    let command = "'bash -c \"set -m; ./old && true\"'";
    let both = format!("counting([{command}, {command}], runs => 8, lockstep => true)");
    assert_eq!(sandbox.number(&format!("SELECT count(*) FROM {both} WHERE exit_code = 0")), 16.0);
}

#[test]
fn a_failure_names_the_likely_collision() {
    let Some(sandbox) = with_builds() else { return };
    let locker = "sh -c \"mkdir lock && ./old && rmdir lock\"";
    for source in ["counting", "sampling"] {
        sandbox.rows(&format!("SELECT count(*) FROM {source}(['{locker}', '{locker}'])"));
        let together = format!("FROM {source}(['{locker}', '{locker}'], lockstep => true)");
        sandbox.fails(&together, &["exited with status 1", "may have collided"]);
    }
}

#[test]
fn no_program_is_left_stopped_when_perfql_is_killed() {
    let Some(sandbox) = with_builds() else { return };
    sandbox.write("spin", "echo $$ > $1; while [ -e go ]; do :; done");
    sandbox.write("go", "");
    let query = "FROM counting(['sh spin a', 'sh -c \"setsid -w sh spin b; true\"', 'sh spin c'], lockstep => true)";
    let mut perfql = sandbox.command(env!("CARGO_BIN_EXE_perfql")).args(["-c", query]).spawn().unwrap();
    let states = || {
        let stat = |file| {
            std::fs::read_to_string(format!(
                "/proc/{}/stat",
                std::fs::read_to_string(sandbox.path(file)).ok()?.trim().parse::<u32>().ok()?
            ))
            .ok()
        };
        ["a", "b", "c"].map(|file| stat(file).and_then(|line| line.rsplit_once(") ")?.1.chars().next()))
    };
    let eventually = |condition: &dyn Fn([Option<char>; 3]) -> bool| {
        let deadline = Instant::now() + Duration::from_secs(30);
        while !condition(states()) {
            assert!(Instant::now() < deadline, "{:?}", states());
            std::thread::sleep(Duration::from_millis(1));
        }
    };
    eventually(&|states| states.iter().all(Option::is_some) && states[1] == Some('T'));
    perfql.kill().unwrap();
    perfql.wait().unwrap();
    eventually(&|states| !states.contains(&Some('T')));
    std::fs::remove_file(sandbox.path("go")).unwrap();
    eventually(&|states| states.iter().all(|state| matches!(state, None | Some('Z'))));
}

#[test]
fn precision_adds_runs_until_the_interval_is_narrow_or_the_time_is_up() {
    let Some(sandbox) = with_builds() else { return };
    let compared = |arguments: &str| {
        sandbox.run(&format!("FROM compare(counting(['./old', './moved'], events => 'task-clock', lockstep => true, {arguments}), events => 'task-clock')"))
    };
    let row = &compared("precision => 0.2").rows()[0];
    assert!(row["n_baseline"] == 15 && number(row, "ci_high") - number(row, "ci_low") <= 0.4, "{row}");
    let late = compared("precision => 0.000001, timeout => '2s'");
    assert!(number(&late.says("the precision was not reached in 2s").rows()[0], "n_baseline") >= 3.0);
}

#[test]
fn a_wide_interval_is_inconclusive() {
    let rows = "SELECT name, 'm' AS measurement_id, value AS run, 100 + spread * (value % 2 * 2 - 1) AS cycles
                FROM range(10), (VALUES ('base', 0), ('noisy', 15), ('steady', 0.1)) v(name, spread)";
    let ran = Sandbox::new().run(&format!("SELECT verdict FROM compare(({rows}), 'base') ORDER BY candidate"));
    let expected = [json!({"verdict": "inconclusive"}), json!({"verdict": "no measurable difference"})];
    assert_eq!(ran.says("far fewer with lockstep => true").rows(), expected);
}

#[test]
fn what_cannot_take_turns_is_refused() {
    let sandbox = Sandbox::new();
    for (call, cause) in [
        ("counting('true', lockstep => true)", "two or more programs"),
        ("sampling('true', precision => 0.01)", "two or more programs"),
        ("counting(['true', 'true'], precision => 5)", "between 0 and 1"),
        ("counting(['true', 'true'], lockstep => true, interval => '1s')", "takes no interval"),
        ("counting(['true', 'true'], lockstep => true, all_cpus => true)", "for the others too"),
        ("sampling(['true', 'true'], lockstep => true, events => 'context-switches')", "cause context-switches too"),
        ("sampling(['true', 'true'], save => 'x.data')", "COPY them"),
        ("sampling(pid => 1, runs => 2)", "only with a command"),
        ("benchmark(['nop', 'nop'], precision => 0.01)", "needs call => 'all'"),
    ] {
        sandbox.fails(&format!("FROM {call}"), &[cause]);
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn real_calls_take_turns_too() {
    let Some(sandbox) = with_builds() else { return };
    let call = |function: &str, arguments: &str| {
        format!(
            "benchmark(['old:{function}', 'new:{function}'], call => 'all', lockstep => true, runs => 3, args => {arguments})"
        )
    };
    let rows = sandbox.rows(&format!("FROM compare({})", call("changed", "['2']")));
    assert!(rows.len() == 2 && rows.iter().all(|row| (0.7..1.3).contains(&number(row, "change"))), "{rows:?}");
    // This call waits for its threads, through the turns of the other program too.
    let started = Instant::now();
    let total = sandbox.row(&format!("SELECT sum(duration_time) AS own FROM {}", call("share_work", "['2']")));
    assert!(number(&total, "own") < started.elapsed().as_nanos() as f64, "{total}");
    let napped = sandbox.run(&format!("SELECT count(duration_time) AS n FROM {}", call("nap", "['1', '200']")));
    assert_eq!(napped.says("the calls sleep or wait").rows(), [json!({"n": 0})]);
}

#[test]
fn the_regression_report_takes_commands_and_names_the_functions() {
    let Some(sandbox) = with_builds() else { return };
    let report = |old: &str, new: &str| {
        let settings =
            [format!("old_command={old}"), format!("new_command={new}"), "lockstep=true".into(), "runs=10".into()];
        let settings = settings.iter().flat_map(|setting| ["--set", setting]);
        sandbox
            .perfql(&["report", "regression", "--format", "markdown"].into_iter().chain(settings).collect::<Vec<_>>())
    };
    let slower = report("./old 1", "./new 1");
    assert!(
        slower.status == Some(1) && slower.stderr.contains("regression: ") && slower.stderr.contains("called_more"),
        "{slower:?}"
    );
    for line in ["| ./old 1 | ./new 1 | 10 | true |", "| task-clock |", "| changed | self |"] {
        assert!(slower.stdout.contains(line), "{line}: {slower:?}");
    }
    let faster = report("./new", "./old");
    assert_eq!(faster.status, Some(0), "{faster:?}");
    for old in ["./new 1", "./old 1 50"] {
        let sleepier = report(old, "./old 1 400");
        assert!(sleepier.status == Some(1) && sleepier.stderr.contains("duration_time rose by"), "{sleepier:?}");
    }
}

#[test]
fn commands_run_a_third_time_only_if_they_wait() {
    let Some(sandbox) = with_builds() else { return };
    let runs = |script: &str| {
        sandbox.write("script", format!("echo >> runs; {script}"));
        let settings = ["old_command=sh script", "new_command=./old", "lockstep=true", "runs=5"];
        let settings = settings.iter().flat_map(|setting| ["--set", setting]);
        let ran = sandbox.perfql(&["report", "compare"].into_iter().chain(settings).collect::<Vec<_>>());
        assert!(ran.status == Some(0) && !ran.stderr.contains("nothing to compare"), "{ran:?}");
        sandbox.sh("wc -l < runs; rm runs")
    };
    assert_eq!([runs("exec ./old"), runs("sleep 0.05")], ["10\n", "15\n"]);
}

#[test]
fn compare_takes_events_as_counting_does() {
    let sandbox = Sandbox::new();
    let rows = "SELECT value % 2 AS name, value // 2 AS run, 1 AS task_clock, 2 AS page_faults, 3 AS \"time, ms\" FROM range(6)";
    let events =
        |events: &str| sandbox.rows(&format!("SELECT event FROM compare(({rows}), events => {events}) ORDER BY 1"));
    assert_eq!(events("'task-clock, page-faults'"), [json!({"event": "page_faults"}), json!({"event": "task_clock"})]);
    assert_eq!(events("'time, ms'"), [json!({"event": "time, ms"})]);
}

/// It starts a thread for each CPU that it may use, up to a limit, and writes down how many, and its CPUs at its end.
const POOL: &str = r#"
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
static int cpus(void) { cpu_set_t set; sched_getaffinity(0, sizeof set, &set); return CPU_COUNT(&set); }
static void spin(long ms) { struct timespec t; do clock_gettime(CLOCK_THREAD_CPUTIME_ID, &t); while (t.tv_nsec < ms * 1000000); }
static void *idle(void *unused) { for (;;) spin(999); }
int main(int count, char **words) {
    spin(20);
    int threads = cpus() < atoi(words[2]) ? cpus() : atoi(words[2]);
    for (pthread_t more = 1, id; more < threads; more++) pthread_create(&id, 0, idle, 0);
    spin(100);
    fprintf(fopen(words[1], "a"), "%d %d\n", threads, cpus());
}"#;

#[test]
fn later_runs_share_their_cpus_and_start_as_many_threads() {
    let Some(sandbox) = with_builds() else { return };
    let cpus = sandbox.sh("nproc").trim().to_owned();
    if cpus == "1" {
        return skip_on_this_machine("it has one CPU");
    }
    sandbox.write("pool.c", POOL);
    sandbox.sh("cc -O2 -pthread pool.c -o pool");
    let logs = |a: u32, b: u32| {
        sandbox.rows(&format!("FROM counting(['./pool a {a}', './pool b {b}'], runs => 2, lockstep => true)"));
        sandbox.sh("cat a b; rm a b")
    };
    assert_eq!(logs(1, 1), format!("1 {cpus}\n1 1\n").repeat(2));
    assert_eq!(logs(2, 2), format!("2 {cpus}\n2 1\n").repeat(2));
    assert_eq!(logs(1, 2), [1, 1, 2, 2].map(|threads| format!("{threads} {cpus}\n")).concat());
}

#[test]
fn the_kernel_functions_that_turns_run_are_not_blamed() {
    let Some(sandbox) = with_builds() else { return };
    // The second sleeps, so it has many more turns.
    let rows = "sampling(['./old', './old 1 200'], events => 'cpu-clock', runs => 5, lockstep => true)";
    let symbols = |rows: &str| sandbox.rows(&format!("SELECT symbol FROM {rows} WHERE symbol = 'finish_task_switch'"));
    assert_eq!(symbols(&format!("compare({rows})")), Vec::<Value>::new());
    assert_eq!(sandbox.row(&format!("SELECT bool_and(lockstep) AS took FROM {rows}")), json!({"took": true}));
}

/// After some turns, it writes down whether the page cache still holds its own code, and its C library's.
const LODGER: &str = r#"
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
__asm__(".pushsection .text; .balign 65536; block: .fill 2 << 20, 1, 7; .popsection");
extern const char block[];
static const char *holder(const void *code) {
    unsigned long entry = 0;
    pread(open("/proc/self/pagemap", O_RDONLY), &entry, sizeof entry, (unsigned long)code / getpagesize() * sizeof entry);
    return entry >> 61 & 1 ? "cache" : "private";
}
int main(int count, char **words) {
    if (count > 2 && *words[2] == 'h' && madvise((void *)block, 2 << 20, MADV_HUGEPAGE)) return 1;
    for (struct timespec t = {0}; t.tv_nsec < 200000000 && *(volatile char *)block == 7;) clock_gettime(CLOCK_THREAD_CPUTIME_ID, &t);
    if (count > 2 && *words[2] == 'f') {
        if (!fork()) _exit(0);
        wait(0);
        for (struct timespec t = {0}; t.tv_nsec < 250000000;) clock_gettime(CLOCK_THREAD_CPUTIME_ID, &t);
    }
    fprintf(fopen(words[1], "w"), "%s %s\n", holder(block), holder(clock_gettime));
    return *block != 7;
}"#;

#[test]
fn code_that_only_some_programs_load_gets_new_pages() {
    let Some(sandbox) = with_builds() else { return };
    sandbox.write("lodger.c", LODGER);
    sandbox.sh("cc -O1 lodger.c -o lodger; cp lodger copy; cp lodger original");
    let holders = |first: &str, second: &str| {
        sandbox.rows(&format!("FROM counting(['{first}', '{second}'], runs => 2, lockstep => true)"));
        sandbox.sh("cat a b; cmp lodger original")
    };
    assert_eq!(holders("./lodger a", "sh -c \"./copy b; true\""), "private cache\n".repeat(2));
    assert_eq!(holders("./lodger a", "./lodger b"), "cache cache\n".repeat(2));
    assert_eq!(holders("./lodger a forks", "./copy b"), "cache cache\nprivate cache\n");
    if std::path::Path::new("/sys/kernel/mm/transparent_hugepage").exists() {
        assert_eq!(holders("./lodger a huge", "./copy b"), "cache cache\nprivate cache\n");
    }
}
