//! Real worker processes on loopback, each with a folder of its own.

use std::process::Stdio;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;

use crate::fleet::with_fleet;
use crate::support::recording::{Background, wait_until};
use crate::support::workers::{Relay, Worker};
use crate::support::{PERFQL, Ran, Sandbox, has_program};

impl Sandbox {
    fn worker(&self, arguments: &[&str]) -> Worker {
        Worker::start(self.command(PERFQL).arg("worker").args(arguments))
    }

    /// One for each host of `with_fleet`.
    fn two_workers(&self) -> [Worker; 2] {
        ["a", "b"].map(|host| {
            self.sh(&format!(
                "mkdir -p {host}/saved; cp -r all/host={host} {host}; cp -r all/saved/host={host} {host}/saved"
            ));
            self.worker(&["--root", host, "--symbols", "bin", "--symbols", "/usr", "--symbols", "/lib"])
        })
    }

    fn across(&self, workers: &str, sql: &str) -> Ran {
        self.perfql(&["--workers", workers, "--format", "jsonl", "-c", sql])
    }
}

fn addresses(workers: &[Worker]) -> String {
    workers.iter().map(|worker| worker.address.as_str()).collect::<Vec<_>>().join(",")
}

#[track_caller]
fn assert_fails(ran: &Ran, parts: &[&str]) {
    assert!(ran.status != Some(0) && ran.stdout.is_empty(), "{ran:?}");
    parts.iter().for_each(|part| assert!(ran.stderr.contains(part), "no '{part}' in: {}", ran.stderr));
}

const QUERIES: &[&str] = &[
    "SELECT count(*) FROM 'host=*'",
    "FROM 'host=*' ORDER BY time, host",
    "SELECT host, day, dso, symbol, sum(period), avg(period / 3)::bigint FROM 'host=*/*/*.data' GROUP BY ALL ORDER BY 1, 2, 3, 4",
    "SELECT host, symbol, count(*) FROM 'host=*' GROUP BY ROLLUP (host, symbol) ORDER BY 1, 2, 3",
    "SELECT count(DISTINCT symbol), count(DISTINCT pid), median(time), count(*) FILTER (WHERE day = '1') FROM 'host=*'",
    "SELECT host, p50(time), p99(address), round(geomean(time), -3) AS g FROM 'host=*' GROUP BY ALL ORDER BY 1",
    "SELECT round(z_test(time % 1000, host = 'b').p_mean, 6) AS p, array_agg(time ORDER BY time)[2], last_value(symbol ORDER BY time) FROM 'host=*'",
    "SELECT time, hex(address), caller_of(stack, 'warm') FROM 'host=*' ORDER BY time DESC LIMIT 7 OFFSET 2",
    "SELECT count(*) FROM (FROM 'host=*' LIMIT 5)",
    "SELECT name, count(*) FROM (SELECT unnest(stack) AS name FROM 'host=*') GROUP BY ALL ORDER BY 1",
    "SELECT stack, sum(period) FROM 'host=*' WHERE host = 'a' AND day > 1 GROUP BY ALL ORDER BY 2, 1",
    "SELECT DISTINCT recording FROM samples(['host=a/day=2', 'host=b']) ORDER BY 1 LIMIT 5",
    "SELECT count(*), sum(period) FROM 'host=*' WHERE host = 'nowhere'",
    "SELECT count(*) FROM 'host=*' WHERE time > (SELECT min(time) FROM 'host=b')",
    "SELECT host, max(rank) FROM (SELECT host, row_number() OVER (PARTITION BY host ORDER BY time) AS rank FROM 'host=*') GROUP BY 1 ORDER BY 1",
    "SELECT r.host, r.samples, count(*) FROM recording('host=*') r JOIN 'host=*' s USING (recording) GROUP BY ALL ORDER BY 1, 2",
    "WITH RECURSIVE r AS (SELECT 1 AS n UNION ALL SELECT n + c FROM r, (SELECT count(DISTINCT day) AS c FROM 'host=*') WHERE n < 5) FROM r ORDER BY 1",
    "CREATE VIEW v AS FROM 'host=*'; CREATE TABLE t AS FROM v WHERE host = 'b'; FROM diff(v, t)",
    "FROM functions('host=*')",
    "FROM call_tree('host=*')",
    "COPY (SELECT stack, period FROM 'host=*') TO '/dev/stdout' STORED AS folded",
    "FROM diff('host=a', 'host=b')",
    "FROM recording('host=*') ORDER BY recording",
    "FROM runs('saved') ORDER BY measured_at, run",
    "SELECT day, count(*) FROM 'saved' WHERE host = 'a' GROUP BY 1 ORDER BY 1",
    "FROM summary('saved') ORDER BY name, event",
    "SET datafusion.execution.target_partitions = 1; SELECT symbol, count(*) FROM 'host=*' GROUP BY ALL ORDER BY 1",
    "SELECT time FROM 'host=*' ORDER BY 1 LIMIT 3",
    "SET datafusion.execution.target_partitions = 7; FROM diff('host=a', 'host=b')",
];

#[test]
fn results_equal_those_of_one_process() {
    let Some(sandbox) = with_fleet() else { return };
    let workers = sandbox.two_workers();
    sandbox.write("teams.csv", "host,team\na,red\nb,blue\n");
    let teams = sandbox.path("teams.csv").display().to_string();
    let mut queries: Vec<String> = QUERIES.iter().map(|&sql| sql.into()).collect();
    queries.push(format!("SELECT team, sum(period) FROM 'host=*' JOIN '{teams}' USING (host) GROUP BY 1 ORDER BY 1"));
    #[cfg(target_arch = "x86_64")]
    queries.push(format!(
        "SELECT index, samples FROM analyze('{}:warm', recording => 'host=*')",
        sandbox.path("bin/spin").display()
    ));
    let whole = sandbox.worker(&["--root", "all", "--symbols", "/"]);
    let script = queries.join("; SELECT 'next' AS next; ");
    sandbox.write("queries.sql", &script);
    let alone = sandbox.sh(&format!("cd all; {PERFQL} --format jsonl ../queries.sql"));
    for workers in [addresses(&workers), whole.address.clone()] {
        let across = sandbox.across(&workers, &script);
        assert_eq!(across.status, Some(0), "{}", across.stderr);
        for ((across, alone), sql) in across.stdout.split("\"next\"}").zip(alone.split("\"next\"}")).zip(&queries) {
            assert!(alone.lines().filter(|line| line.len() > 1 && !line.contains("\"next\"")).count() > 0, "{sql}");
            assert_eq!(across, alone, "{sql}");
        }
    }
}

#[test]
fn aggregates_send_their_answer_and_not_their_input() {
    let Some(sandbox) = with_fleet() else { return };
    sandbox.sh("cd all; for n in $(seq 100); do mkdir -p many/n=$n; ln host=a/day=1/perf.data many/n=$n; done");
    let worker = sandbox.worker(&["--root", "all", "--symbols", "bin"]);
    let relay = Relay::to(&worker, |_| {});
    for sql in [
        "SELECT symbol, sum(period / 2), geomean(time), z_test(time, pid % 2 = 0) FROM 'PATH' GROUP BY ALL",
        "FROM functions('PATH')",
        "FROM call_tree('PATH')",
        "FROM diff('PATH', 'PATH')",
        "SELECT time, symbol FROM 'PATH' ORDER BY time LIMIT 3",
        "FROM 'PATH' LIMIT 3",
        "COPY (SELECT stack, period FROM 'PATH') TO 'flame.svg'",
    ] {
        let [one, hundred] = ["many/n=1", "many"].map(|path| {
            sandbox.across(&relay.address, &sql.replace("PATH", path)).rows();
            relay.bytes()
        });
        assert!(hundred < one * 5 / 4, "{sql}: {one} bytes for one recording, and {hundred} for a hundred");
    }
}

#[test]
fn notices_and_errors_come_back_with_the_workers_name() {
    let Some(sandbox) = with_fleet() else { return };
    let workers = sandbox.two_workers();
    let (both, b) = (addresses(&workers), format!("worker {}: ", workers[1].address));
    sandbox.sh("truncate -s -8 b/host=b/day=1/perf.data; mkdir b/host=c; echo junk > b/host=c/perf.data");
    sandbox
        .across(&both, "SELECT count(*) FROM 'host=*' WHERE host < 'c'")
        .says(&format!("{b}host=b/day=1/perf.data is truncated"))
        .rows();
    assert_fails(
        &sandbox.across(&both, "SELECT count(*) FROM 'host=*'"),
        &[&format!("{b}samples: cannot read host=c/perf.data")],
    );
    assert_fails(&sandbox.across(&both, "FROM samples(['host=a', 'typo'])"), &["no worker has", "typo"]);
    assert_fails(&sandbox.across(&both, "FROM 'all/host=a'"), &["no worker has", "local => true"]);
    assert_eq!(sandbox.across(&both, "FROM samples('all/host=a', local => true) LIMIT 1").rows().len(), 1);

    sandbox.rows("SELECT count(*) FROM sampling('./touch 1000', events => 'page-faults:u', period => 1, save => 'b/faults.data')");
    sandbox
        .across(&both, "SELECT sum(period) FROM samples(['host=a', 'faults.data'])")
        .says("2 different events")
        .rows();
}

#[test]
fn a_worker_serves_nothing_outside_its_folders() {
    let Some(sandbox) = with_fleet() else { return };
    sandbox.sh("mkdir -p root/walked root/deep; cp all/host=b/day=1/perf.data root; cp root/perf.data secret.data
                ln -s perf.data root/inside; ln -s ../secret.data root/link; ln -s ../../secret.data root/walked/x
                ln -s ../../all root/deep/out; ln -s ../absent root/dangling; mkfifo root/pipe
                mkdir root/threads; cp root/perf.data root/threads/data; ln -s ../../secret.data root/threads/data.0");
    let worker = sandbox.worker(&["--root", "root"]);
    let run = |sql: &str| sandbox.across(&worker.address, sql);
    let secret = sandbox.path("secret.data").display().to_string();
    let paths = [
        "../secret.data",
        "deep/../../secret.data",
        &secret,
        "~/x",
        "-",
        "link",
        "l*",
        "dangling",
        "walked",
        "threads",
    ];
    for path in
        paths.into_iter().chain(["deep/out", "deep/out/saved", "deep/out/absent", "deep/*/h*", "deep/**/*.data"])
    {
        for function in ["samples", "recording", "runs"] {
            let ran = run(&format!("SELECT count(*) FROM {function}('{path}')"));
            assert_fails(&ran, &[&worker.address, "outside"]);
            assert!(!ran.stderr.contains("host="), "it tells a name from outside: {}", ran.stderr);
        }
    }
    assert_fails(&run("FROM samples('pipe')"), &["not a regular file"]);
    for symfs in ["../bin", sandbox.path("bin").to_str().unwrap(), "deep/out"] {
        assert_fails(&run(&format!("FROM samples('perf.data', symfs => '{symfs}')")), &["outside"]);
    }

    // The recording names bin/spin, which is outside.
    let named =
        |source: &str| format!("SELECT count(symbol) + count(line) > 0 AS named FROM {source} WHERE dso = 'spin'");
    assert_eq!(run(&named("'inside'")).says("bin/spin: it is outside").rows(), [json!({"named": false})]);
    sandbox.sh("mkdir root/linked root/copied elsewhere; ln -s ../../bin/spin root/linked; cp bin/spin root/copied; cp bin/spin elsewhere");
    assert_eq!(run(&named("samples('inside', symfs => 'linked')")).rows(), [json!({"named": false})]);
    assert_eq!(run(&named("samples('inside', symfs => 'copied')")).rows(), [json!({"named": true})]);
    let allowed = sandbox.worker(&["--root", "root", "--symbols", "elsewhere"]);
    assert_eq!(sandbox.across(&allowed.address, &named("'inside'")).rows(), [json!({"named": true})]);
}

#[test]
fn programs_run_and_files_are_written_only_where_the_query_is() {
    let Some(sandbox) = with_fleet() else { return };
    let workers = sandbox.two_workers();
    let roots = sandbox.sh("find a b");
    let sql = "COPY (FROM 'host=*') TO 'kept' STORED AS PARQUET PARTITIONED BY (host);
               SELECT count(*) FROM counting('sh', args => ['-c', 'cat /proc/$PPID/cmdline > parent']), 'host=b';
               SELECT count(DISTINCT host) AS hosts FROM 'kept'";
    assert_eq!(sandbox.across(&addresses(&workers), sql).rows()[1], json!({"hosts": 2}));
    assert!(sandbox.sh("cat parent").contains("--workers"));
    assert_eq!(sandbox.sh("find a b"), roots);
}

#[test]
fn a_token_and_tls_keep_others_out() {
    let Some(sandbox) = with_fleet() else { return };
    assert_fails(&sandbox.perfql(&["worker", "--root", "absent", "--listen", "0.0.0.0:0"]), &["needs a token"]);
    sandbox.sh("echo right > right; echo wrong > wrong");
    let ask = |worker: &Worker, options: &[&str]| {
        let query =
            ["--workers", &worker.address, "--format", "jsonl", "-c", "SELECT count(DISTINCT host) AS n FROM 'host=*'"];
        sandbox.perfql(&[options, &query].concat())
    };
    let worker = Worker::start(sandbox.command(PERFQL).args(["worker", "--root", "all"]).env("PERFQL_TOKEN", "right"));
    assert_eq!(ask(&worker, &["--token-file", "right"]).rows(), [json!({"n": 2})]);
    assert_fails(&ask(&worker, &["--token-file", "wrong"]), &[&worker.address, "token"]);
    assert_fails(&ask(&worker, &[]), &[&worker.address, "token"]);

    if !has_program("openssl") {
        return;
    }
    sandbox.sh("for name in ours other; do
                  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout $name.key -out $name.pem \
                    -subj /CN=$name -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE
                done");
    assert_fails(&ask(&worker, &["--tls-ca", "ours.pem"]), &[&worker.address, "TLS"]);
    let worker =
        sandbox.worker(&["--root", "all", "--token-file", "right", "--tls-cert", "ours.pem", "--tls-key", "ours.key"]);
    assert_eq!(ask(&worker, &["--token-file", "right", "--tls-ca", "ours.pem"]).rows(), [json!({"n": 2})]);
    assert_fails(&ask(&worker, &["--token-file", "right", "--tls-ca", "other.pem"]), &[&worker.address, "certificate"]);
    assert_fails(&ask(&worker, &["--token-file", "right"]), &[&worker.address, "TLS"]);
    assert_fails(&ask(&worker, &["--tls-ca", "ours.pem"]), &[&worker.address, "token"]);
}

#[test]
fn a_worker_that_is_down_has_anothers_files_or_is_of_another_version_fails_the_query() {
    let Some(sandbox) = with_fleet() else { return };
    let [a, b] = sandbox.two_workers();
    let with = |other: &str| sandbox.across(&format!("{},{other}", a.address), "SELECT count(*) FROM 'host=a'");
    assert_fails(&with(&Relay::to(&a, |_| {}).address), &[&a.address, "count twice"]);
    sandbox.sh("cp -a a mirror");
    for root in ["a", "mirror"] {
        assert_fails(&with(&sandbox.worker(&["--root", root]).address), &[&a.address, "count twice"]);
    }
    sandbox.sh("mkdir -p stray/host=a/day=1; cp -a a/host=a/day=1/perf.data stray/host=a/day=1
                for n in $(seq 200); do ln b/host=b/day=1/perf.data stray/host=a/own$n.data; done");
    assert_fails(&with(&sandbox.worker(&["--root", "stray"]).address), &[&a.address, "count twice"]);
    let other_version = Relay::to(&b, |bytes| {
        let version = env!("CARGO_PKG_VERSION").as_bytes();
        if let Some(at) = bytes.windows(version.len()).position(|window| window == version) {
            bytes[at] = b'9';
        }
    });
    assert_fails(&with(&other_version.address), &[&other_version.address, "has version 9"]);
    let gone = b.address.clone();
    drop(b);
    assert_fails(&with(&gone), &[&gone, "is down"]);
}

fn cpu_ticks(worker: &Worker) -> u64 {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", worker.process.id())).unwrap();
    stat.rsplit(") ").next().unwrap().split(' ').skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
}

#[test]
fn a_worker_that_dies_or_freezes_in_mid_query_fails_it_and_the_others_stop() {
    let Some(sandbox) = with_fleet() else { return };
    for root in ["survivor", "victim"] {
        sandbox.sh(&format!(
            "mkdir -p {root}/many; for n in $(seq 200); do ln all/host=a/day=2/perf.data {root}/many/{root}$n.data; done"
        ));
    }
    // Minutes of work, of which planning is a small part.
    let endless = "SELECT sum(length(reverse(repeat(symbol, 20000)))) FROM samples('many')";
    let survivor = sandbox.worker(&["--root", "survivor", "--symbols", "bin"]);
    for signal in [Signal::SIGKILL, Signal::SIGSTOP] {
        let victim = sandbox.worker(&["--root", "victim", "--symbols", "bin"]);
        let mut query = sandbox.command(PERFQL);
        query.args(["--workers", &format!("{},{}", survivor.address, victim.address), "-c", endless]);
        let mut query = Background(query.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap());
        wait_until(|| cpu_ticks(&victim) > 60);
        kill(Pid::from_raw(victim.process.id() as i32), signal).unwrap();
        wait_until(|| query.0.try_wait().unwrap().is_some());
        let ran = Ran {
            status: query.0.wait().unwrap().code(),
            stdout: std::io::read_to_string(query.0.stdout.take().unwrap()).unwrap(),
            stderr: std::io::read_to_string(query.0.stderr.take().unwrap()).unwrap(),
        };
        assert_fails(&ran, &[&format!("worker {}: it is down", victim.address)]);
    }
    let mut last = (Instant::now(), cpu_ticks(&survivor));
    wait_until(|| {
        last = Some((Instant::now(), cpu_ticks(&survivor))).filter(|now| now.1 != last.1).unwrap_or(last);
        last.0.elapsed() > Duration::from_millis(300)
    });
    assert_eq!(
        sandbox.across(&survivor.address, "SELECT count(*) AS n FROM recording('many')").rows(),
        [json!({"n": 200})]
    );
}
