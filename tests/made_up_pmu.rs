//! The real binary on the real kernel, over the sysfs trees of other x86 machines, as root and as ordinary users.
//!
//! `fixtures/fake_pmu.c` supplies the counters: `instructions` counts page faults, and `cycles` nanoseconds. On a hybrid,
//! CPU 0 is the performance core and CPU 1 the efficiency core.

use serde_json::json;

use crate::support::machines::{METRICS, Machine};
use crate::support::recording::{assert_near, with_programs};
use crate::support::{PERFQL, Ran, Sandbox, Value, has_program, number, skip, skip_on_this_machine};

const HYBRID: &str = "4@0 10@1";
/// Intel's two corrections to top-down count nothing.
const NO_CORRECTIONS: &str = "4:100d=9 4:104010d=9 4:10ad=9";
/// Alder Lake's efficiency cores lack `L1-dcache-load-misses`. On the others it counts page faults.
const L1_MISSES: &str = "3:400010000=2 3:a00010000=-1";
const BENCHMARK: &str = "benchmark('t:touches_pages', data => {arg0: 25}, samples => 4, runs => 1";

#[derive(Clone, Copy, Debug, PartialEq)]
enum User {
    Root,
    Ordinary,
    /// An ordinary user, whose perfql has been given the capability PERFMON by `setcap`.
    Perfmon,
}

struct Host {
    sandbox: Sandbox,
    machine: Machine,
    rules: String,
}

impl Host {
    fn new(machine: Machine, rules: &str) -> Option<Self> {
        let sandbox = with_programs()?;
        if !nix::unistd::geteuid().is_root() {
            skip("a made-up PMU needs root");
            return None;
        }
        let is_suitable = "taskset -c 0 true && taskset -c 1 true && cat /proc/sys/kernel/perf_event_paranoid || true";
        if sandbox.sh(is_suitable) != "2\n" {
            skip_on_this_machine("a made-up PMU needs CPUs 0 and 1, and a kernel.perf_event_paranoid of 2");
            return None;
        }
        let machine = machine.with("software", "type=1", "", "");
        let (vendor, family, model) = (machine.cpu.vendor.as_ref()?, machine.cpu.family?, machine.cpu.model?);
        sandbox.sh(&format!(
            "cc $FIXTURES/fake_pmu.c -o fake_pmu; cc -O2 -I$LIB $FIXTURES/targets.c -o t
             sed -E 's/^(vendor_id.*:).*/\\1 {vendor}/; s/^(cpu family.*:).*/\\1 {family}/; s/^(model\\s*:).*/\\1 {model}/' /proc/cpuinfo > cpuinfo
             echo 0-1 > online; echo {} > paranoid; touch perfql; chmod -R a+rwX .; chmod -R a+rX {1}
             for pmu in {1}/bus/event_source/devices/cpu*/; do [ ! -d $pmu ] || (umask 077; echo 1 > $pmu/rdpmc); done",
            if rules.contains("debian") { 3 } else { 2 },
            machine.sysfs.path("").display(),
        ));
        Some(Self { sandbox, machine, rules: rules.into() })
    }

    fn alder_lake() -> Option<Self> {
        Self::new(Machine::alder_lake("0", "1"), &format!("{HYBRID} {NO_CORRECTIONS} {L1_MISSES}"))
    }

    fn ice_lake() -> Option<Self> {
        Self::new(Machine::intel(0x6a, METRICS), NO_CORRECTIONS)
    }

    /// Runs perfql on these CPUs.
    fn perfql(&self, user: User, cpus: &str, args: &[&str]) -> Ran {
        if user == User::Perfmon && has_program("setcap") {
            self.sandbox.sh(&format!("[ -e capable ] || (cp '{PERFQL}' capable; setcap cap_perfmon=ep capable)"));
        }
        let script = format!(
            "mount --bind {}/bus/event_source/devices /sys/bus/event_source/devices
             mount --bind cpuinfo /proc/cpuinfo
             mount --bind online /sys/devices/system/cpu/online
             mount --bind paranoid /proc/sys/kernel/perf_event_paranoid
             mount --bind '{PERFQL}' perfql
             exec ./fake_pmu {} -- taskset -c {cpus} {} --format jsonl \"$@\"",
            self.machine.sysfs.path("").display(),
            self.rules,
            match user {
                User::Root => "./perfql",
                User::Ordinary => "setpriv --reuid 65534 --regid 65534 --clear-groups env ./perfql",
                User::Perfmon => "setpriv --reuid 65534 --regid 65534 --clear-groups env ./capable",
            },
        );
        let mut command = self.sandbox.command("unshare");
        Ran::of(command.args(["--mount", "sh", "-ec", &script, "sh"]).args(args).output().unwrap())
    }

    fn run(&self, user: User, cpus: &str, sql: &str) -> Ran {
        self.perfql(user, cpus, &["-c", sql])
    }

    fn row(&self, user: User, cpus: &str, sql: &str) -> Value {
        self.run(user, cpus, sql).rows().remove(0)
    }

    /// The events that the last run opened, one to a line.
    fn opened(&self) -> String {
        self.sandbox.sh("cat opened")
    }

    /// Goes through each way of measuring with `instructions`, and with top-down if there is any.
    fn measures_in_every_way(&self, user: User, has_top_down: bool) {
        let ran = self.run(user, "0,1", "FROM counting('./touch 3000', events => 'instructions,page-faults')");
        assert_near(number(&ran.rows()[0]["instructions"]), number(&ran.rows()[0]["page_faults"]), 0.001);
        assert_eq!(ran.stderr.contains("only user space"), user == User::Ordinary, "{user:?}: {}", ran.stderr);

        let sql = "SELECT event, symbol FROM sampling('./spin both 0.2') GROUP BY ALL ORDER BY count(*) DESC LIMIT 1";
        let ran = self.run(user, "0,1", sql);
        assert_eq!(ran.rows(), [json!({"event": "cycles", "symbol": "hot"})], "{user:?}: {}", ran.stderr);
        assert!(!ran.stderr.contains("cannot sample"), "{}", ran.stderr);

        // One more than the page faults, for the function's `ret`.
        let call = format!("{BENCHMARK}, events => '{{instructions,r00c0}}')");
        let columns =
            "median(instructions / operations) AS named, median(r00c0 / operations) AS raw, source.instructions";
        let row = self.row(user, "0,1", &format!("SELECT {columns} FROM {call} GROUP BY ALL"));
        assert_eq!(row, json!({"named": 26.0, "raw": 26.0, "instructions": "pmu"}), "{user:?}");
        assert_eq!(self.opened().contains("kernel=1 member=1"), user != User::Ordinary);

        let call = "profile('./touch 3000 2', functions => 'touch', events => '{instructions,page-faults}')";
        let ran = self.run(user, "0,1", &format!("SELECT instructions FROM {call}"));
        assert_eq!(ran.rows().len(), 2);
        ran.rows().iter().for_each(|row| assert_near(number(&row["instructions"]), 3000.0, 0.01));

        if has_top_down {
            let parts = "sum(topdown_retiring), sum(topdown_bad_spec), sum(topdown_fe_bound), sum(topdown_be_bound)";
            for call in ["counting('./touch 3000'", BENCHMARK, "profile('./touch 3000', functions => 'touch'"] {
                let sql = format!("SELECT topdown({parts}) AS shares FROM {call}, events => 'topdown-*')");
                let shares = &self.row(user, "0,1", &sql)["shares"];
                assert_near(number(&shares["fe_bound"]), number(&shares["be_bound"]), 0.2);
                assert!(number(&shares["retiring"]) > 0.15, "{user:?}, {call}: {shares}");
            }
        }
    }
}

fn measures_for_every_user(host: Option<Host>, has_top_down: bool) {
    let Some(host) = host else { return };
    for user in [User::Ordinary, User::Perfmon] {
        host.measures_in_every_way(user, has_top_down);
    }
}

#[test]
fn alder_lake() {
    measures_for_every_user(Host::alder_lake(), true);
}

#[test]
fn alder_lake_without_efficiency_cores() {
    // No CPU is of that type.
    measures_for_every_user(Host::new(Machine::alder_lake("0-1", ""), &format!("10@9 {NO_CORRECTIONS}")), true);
}

#[test]
fn ice_lake() {
    measures_for_every_user(Host::ice_lake(), true);
}

#[test]
fn zen_4() {
    measures_for_every_user(Host::new(Machine::amd(0x19, 0x11), "ibs"), true);
}

#[test]
fn a_guest_with_counters_but_no_top_down() {
    let Some(host) = Host::new(Machine::intel(0x8f, ""), "") else { return };
    assert!(
        host.run(User::Ordinary, "0", "FROM counting('true', events => 'topdown-*')").stderr.contains("hypervisor")
    );
    measures_for_every_user(Some(host), false);
}

#[test]
fn an_event_that_one_kind_of_core_refuses_is_null_only_where_the_program_ran_there() {
    let Some(host) = Host::alder_lake() else { return };
    let count = |cpus, more| {
        let events = "'{L1-dcache-load-misses,page-faults}'";
        host.run(User::Root, cpus, &format!("FROM counting('./touch 3000', events => {events}{more})"))
    };
    let ran = count("0", "");
    assert_near(number(&ran.rows()[0]["l1_dcache_load_misses"]), 3050.0, 0.03);
    assert_eq!((&ran.rows()[0]["page_faults"], &*ran.stderr), (&ran.rows()[0]["l1_dcache_load_misses"], ""));

    let ran = count("1", "");
    assert!(ran.says("NULL where time was spent on cpu_atom").rows()[0]["l1_dcache_load_misses"].is_null());
    assert_near(number(&ran.rows()[0]["page_faults"]), 3050.0, 0.03);

    let by_cpu = count("0", ", per => 'cpu'").rows();
    assert!(by_cpu[0]["l1_dcache_load_misses"].as_i64() > Some(3000) && by_cpu[1]["l1_dcache_load_misses"].is_null());
    host.run(User::Root, "0", "FROM sampling('true', events => 'L1-dcache-load-misses')").says("misses on cpu_atom");
}

#[test]
fn the_kinds_of_core_add_up_and_neither_is_scaled_for_the_time_on_the_other() {
    let Some(host) = Host::alder_lake() else { return };
    let command = "sh -c \"taskset -c 0 ./touch 9000; taskset -c 1 ./touch 3000\"";
    let events = "{instructions,page-faults},cpu_core/instructions/,cpu_atom/instructions/";
    let row = host.row(User::Ordinary, "0,1", &format!("FROM counting('{command}', events => '{events}')"));
    let (core, atom) = (number(&row["cpu_core_instructions"]), number(&row["cpu_atom_instructions"]));
    assert!((9000.0..9500.0).contains(&core) && (3000.0..3500.0).contains(&atom), "{row}");
    assert_eq!([number(&row["instructions"]), number(&row["page_faults"])], [core + atom; 2]);
    let running = |column: &str| number(&row["running"][column]);
    assert_near(running("cpu_core_instructions") + running("cpu_atom_instructions"), running("instructions"), 0.01);
    assert_eq!(host.opened().lines().filter(|line| line.starts_with("1:2 ") && line.ends_with("member=1")).count(), 2);

    let ran = host.run(User::Ordinary, "0", "FROM counting('./touch 10', events => 'cpu_atom/cycles/')");
    assert!(ran.says("another kind of core").rows()[0]["cpu_atom_cycles"].is_null());
}

#[test]
fn profile_stays_within_the_cpus_that_the_user_allows() {
    let Some(host) = Host::alder_lake() else { return };
    let sql = "SELECT instructions FROM profile('./touch 3000', functions => 'touch', events => 'instructions')";
    for (cpus, opened, is_kept) in
        [("0", "0:400000001", false), ("1", "0:a00000001", false), ("0,1", "0:400000001", true)]
    {
        let ran = host.run(User::Root, cpus, sql);
        assert_near(number(&ran.rows()[0]["instructions"]), 3000.0, 0.01);
        assert!(host.opened().lines().last().unwrap().starts_with(opened), "{cpus}: {}", host.opened());
        assert_eq!(ran.stderr.contains("kept on CPUs 0,"), is_kept, "{cpus}: {}", ran.stderr);
    }
    let ran = host.run(User::Root, "1", &sql.replace("'instructions'", "'cpu_core/instructions,name=instructions/'"));
    assert!(ran.says("another kind of core").rows()[0]["instructions"].is_null());

    let mut sleeper = host.sandbox.command("taskset").args(["-c", "0,1", "sleep", "30"]).spawn().unwrap();
    let ran = host.run(User::Root, "0", &format!("FROM profile(pid => {}, events => 'cycles')", sleeper.id()));
    sleeper.kill().and_then(|()| sleeper.wait()).unwrap();
    ran.says("`taskset -acp 0 ");
}

/// The made-up counters cannot be read by `rdpmc`.
#[test]
fn profile_leaves_out_cycles_that_are_slow_to_read() {
    let Some(host) = Host::ice_lake() else { return };
    let row = host.row(User::Root, "0,1", "FROM profile('./touch 10', functions => 'touch')");
    assert!(row.get("cycles").is_none() && row["duration_time"].is_number(), "{row}");
}

#[test]
fn the_most_precise_sampling_on_amd_is_by_ibs_where_that_is_allowed() {
    let Some(host) = Host::new(Machine::amd(0x19, 0x11), "ibs") else { return };
    for (user, opened) in [(User::Root, "0:0 precise=2 kernel=1"), (User::Ordinary, "0:0 precise=0 kernel=0")] {
        let row = host.row(user, "0,1", "SELECT count(*) AS n FROM sampling('./spin both 0.05', events => 'cycles:P')");
        assert!(number(&row["n"]) > 10.0 && host.opened().contains(opened), "{user:?}: {}", host.opened());
    }
}

/// The PMU's `rdpmc` file says yes, to root alone. The page of a software event says no, to everyone.
#[test]
fn the_counters_own_page_decides_about_rdpmc() {
    let Some(host) = Host::ice_lake() else { return };
    for user in [User::Root, User::Ordinary] {
        let row = host.row(user, "0,1", "FROM preflight() WHERE name = 'rdpmc'");
        assert!(row["detail"].as_str().unwrap().starts_with("off"), "{user:?}: {row}");
    }
}

#[test]
fn at_debians_level_every_source_names_the_sysctl() {
    let Some(host) = Host::new(Machine::intel(0x6a, METRICS), "debian") else { return };
    for call in ["counting('true', events => 'cycles')", "sampling('true')", &format!("{BENCHMARK})")] {
        let ran = host.run(User::Perfmon, "0,1", &format!("SELECT count(*) FROM {call}"));
        ran.says("`sysctl kernel.perf_event_paranoid=2`").says("PERFMON");
    }
    host.run(User::Perfmon, "0,1", "FROM counting('true', all_cpus => true)").says("a level of at most 2");
}

#[test]
fn max_rss_is_the_programs_with_a_capability_too() {
    let Some(host) = Host::ice_lake() else { return };
    let peak = |user| number(&host.row(user, "0,1", "SELECT max_rss FROM counting('./touch 0')")["max_rss"]);
    assert!(peak(User::Perfmon) < 2.0 * peak(User::Root));
}

#[test]
fn stat_has_top_down_where_the_machine_has() {
    let Some(host) = Host::alder_lake() else { return };
    let row =
        host.perfql(User::Ordinary, "0", &["report", "stat", "--set", "command=./spin both 0.02"]).rows().remove(0);
    assert_near(number(&row["ghz"]), 1.0, 0.02);
    assert_near(number(&row["topdown"]["retiring"]), 0.25, 0.02);
    assert_eq!([&row["running"]["cycles"], &row["running"]["topdown"]], [1.0; 2], "{row}");
}

/// Page faults in place of instructions are as wrong as a counter can be.
#[test]
fn the_self_tests_see_counters_that_lie() {
    let Some(host) = Host::ice_lake() else { return };
    let rows = host.run(User::Ordinary, "0,1", "FROM self_test()").rows();
    let status = |name: &str| rows.iter().find(|row| row["name"] == name).unwrap()["status"].as_str().unwrap();
    for name in ["instructions", "group", "oversized group", "multiplexing", "top-down"] {
        assert_eq!(status(name), "failed", "{name}");
    }
    assert_eq!(["user and kernel", "rdpmc against read"].map(status), ["skipped"; 2], "{rows:#?}");
    assert_eq!(host.row(User::Ordinary, "0,1", "FROM preflight() WHERE name = 'self_test'")["status"], "warn");
}
