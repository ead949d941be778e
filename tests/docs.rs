//! The docs say what the program does, and their examples run.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use crate::support::{PERFQL, Sandbox, has_program, in_repository, may_trace, skip_on_this_machine};

#[test]
fn the_reference_page_is_current() {
    let page = std::fs::read_to_string(in_repository("docs/reference.md")).unwrap();
    let current = Sandbox::new().perfql(&["reference"]).stdout;
    assert!(page == current, "update it with: cargo run -- reference > docs/reference.md");
}

fn pages() -> Vec<(PathBuf, String)> {
    let docs = std::fs::read_dir(in_repository("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = docs.chain([in_repository("README.md")]).filter(|path| path.extension().is_some_and(|end| end == "md"));
    pages.map(|path| (path.clone(), std::fs::read_to_string(path).unwrap())).collect()
}

#[test]
fn links_lead_somewhere() {
    for (page, text) in pages() {
        for link in
            text.split("](").skip(1).filter_map(|rest| rest.split(')').next()).filter(|link| !link.contains("://"))
        {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let is_it =
                |heading: &str| heading.trim().to_lowercase().replace(' ', "-").replace([',', '`', '\''], "") == anchor;
            let has_anchor = || {
                let text = std::fs::read_to_string(&target).unwrap();
                text.lines().any(|line| line.starts_with('#') && is_it(line.trim_start_matches('#')))
            };
            assert!(target.exists() && (anchor.is_empty() || has_anchor()), "{}: {link}", page.display());
        }
    }
}

#[test]
fn the_contents_list_every_page() {
    let contents = std::fs::read_to_string(in_repository("docs/README.md")).unwrap();
    for (page, _) in pages() {
        let name = page.file_name().unwrap().to_string_lossy();
        assert!(name == "README.md" || contents.contains(&format!("]({name})")), "docs/README.md lacks {name}");
    }
}

/// The files that the examples speak of.
const FILES: &str = r#"
    cp -r $LIB lib; cp -r $LIB/../examples examples
    cc -O2 -g examples/fizz_buzz.c; cp a.out a.old; cp a.out a.new
    cc -O2 -g examples/decode.c -o slow; cc -O2 -g -DWITH_TABLE examples/decode.c -o fast
    cc -O2 -g -pthread examples/server.c -o server
    echo 'all: ; true' > Makefile
    perfql -c "SELECT count(*) FROM sampling('./a.out 20000000', call_graph => 'fp', save => 'perf.data');
               SELECT count(*) FROM benchmark('a.out:fizz_buzz', samples => 10, save => 'saved')"
    for name in before after old new from-server; do cp perf.data $name.data; done
    perfql -c "COPY (SELECT 'cpu' AS event, stack, period FROM 'perf.data') TO 'cpu.pprof'"
    mkdir server-root; cp a.out server-root
    for host in a b; do mkdir -p fleet/host=$host/day=2025-01-01; cp perf.data fleet/host=$host/day=2025-01-01; done
    run='{"name": "f", "run_type": "iteration", "iterations": 9, "real_time": 2, "cpu_time": 2, "time_unit": "ns"}'
    echo "{\"context\": {}, \"benchmarks\": [$run, $run, $run]}" | tee old.json > new.json
    for baseline in base new; do
        mkdir -p criterion/f/$baseline; echo '{"full_id": "f"}' > criterion/f/$baseline/benchmark.json
        echo '{"iters": [1, 2], "times": [5, 9]}' > criterion/f/$baseline/sample.json
    done
"#;

/// Each as a shell script: the SQL blocks, the shell blocks that only call perfql and the compiler, and the queries in tables.
fn examples(text: &str) -> Vec<String> {
    let as_script = |sql: &str| format!("cat > example.sql <<'END'\n{sql}\nEND\nperfql --set pid=$PID example.sql");
    let is_ours = |line: &str| ["perfql ", "cc ", "mkdir ", " ", "#"].iter().any(|start| line.starts_with(start));
    let blocks = text.split("```").skip(1).step_by(2).filter_map(|block| match block.split_once('\n')? {
        ("sql", sql) => Some(as_script(sql)),
        ("sh", script) if script.lines().all(is_ours) && !script.contains("worker") => Some(script.into()),
        _ => None,
    });
    let cells = text.lines().filter_map(|line| line.strip_suffix("` |")?.rsplit_once("| `").map(|(_, cell)| cell));
    blocks.chain(cells.filter(|cell| cell.starts_with("SELECT ")).map(as_script)).collect()
}

#[cfg(target_arch = "x86_64")]
#[test]
fn every_example_runs() {
    let files = Sandbox::new();
    let path = format!("export PATH='{}':$PATH HOME=$PWD", Path::new(PERFQL).parent().unwrap().display());
    files.sh(&format!("{path}\n{FILES}"));
    let has_top_down = files.row("SELECT can_count('topdown-*') AS it")["it"] == true;
    // It ends when this test does, however that is.
    let mut idle = files.command("cat").stdin(Stdio::piped()).spawn().unwrap();
    let mut count = 0;
    for (page, text) in pages() {
        let sandbox = Sandbox::new();
        sandbox.sh(&format!("cp -r '{}'/. .", files.path("").display()));
        for example in examples(&text) {
            if example.contains("events => 'topdown-*'") && !has_top_down {
                skip_on_this_machine(&format!("an example of {} needs top-down counters", page.display()));
            } else if ["sched:", "syscalls"].iter().any(|word| example.contains(word)) && !may_trace() {
                continue;
            } else if !example.contains("| llvm-mca") || has_program("llvm-mca") {
                sandbox.sh(&format!("{path} PID={}\n# {}\n{example}", idle.id(), page.display()));
                count += 1;
            }
        }
    }
    drop(idle.stdin.take());
    idle.wait().unwrap();
    assert!(count > 60, "only {count} examples were found");
}
