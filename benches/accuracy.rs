//! `benchmark` against published latencies, plain C loops and Google Benchmark.

mod support;

use std::process::ExitCode;

use support::{Bench, PERFQL, median, medians};

/// Latencies in cycles on Zen 3 and on Alder Lake's performance cores, from InstLatx64, and on Ice Lake, from llvm-mca.
const PUBLISHED: [(&str, [f64; 3]); 11] = [
    ("add rax, rbx", [1.0, 1.0, 1.0]),
    ("imul rax, rax", [3.0, 3.0, 3.0]),
    ("popcnt rax, rax", [1.0, 3.0, 3.0]),
    ("lzcnt rax, rax", [1.0, 3.0, 3.0]),
    ("crc32 eax, eax", [3.0, 3.0, 3.0]),
    ("pdep rax, rax, rbx", [3.0, 3.0, 3.0]),
    ("mov rax, [rax]", [4.0, 5.0, 5.0]),
    ("addsd xmm0, xmm1", [3.0, 2.0, 4.0]),
    ("mulsd xmm0, xmm1", [3.0, 4.0, 4.0]),
    ("divsd xmm0, xmm1", [13.5, 14.0, 14.0]),
    ("vpmulld ymm0, ymm0, ymm1", [3.0, 10.0, 10.0]),
];

fn main() -> ExitCode {
    let mut bench = Bench::new();
    bench.sh("cc -O2 -fcf-protection=none -I$REPOSITORY/lib $REPOSITORY/benches/programs/peers.c -o peers");
    snippets(&mut bench);
    functions(&mut bench);
    speed(&mut bench);
    bench.finish()
}

fn snippets(bench: &mut Bench) {
    let cpu = bench.sh("awk -F ': ' '/^(cpu family|model)\t/ { printf \"%s \", $2 } /^$/ { exit }' /proc/cpuinfo");
    let known = [&["25 1 ", "25 33 ", "25 80 "][..], &["6 151 ", "6 154 ", "6 183 "], &["6 106 ", "6 108 "]]
        .iter()
        .position(|cpus| cpus.contains(&cpu.as_str()));
    let mut close = 0;
    for (snippet, latencies) in PUBLISHED {
        let cycles = bench.each("cycles", &format!("'{snippet}', mode => 'latency'"));
        let Some(published) = known.map(|column| latencies[column]) else {
            println!("{snippet:<58}{cycles:.2}; there is no published figure here for this CPU");
            continue;
        };
        let error = cycles / published - 1.0;
        println!("{snippet:<58}{cycles:.2} against {published:.2}: {:+.1}%", 100.0 * error);
        close += usize::from(error.abs() <= 0.02);
    }
    if known.is_some() {
        let figure = format!("{close} of {} (at least 10)", PUBLISHED.len());
        bench.target("instructions within 2% of their published latency", figure, close >= 10);
    }
}

fn functions(bench: &mut Bench) {
    let call = |links: u32, mode: &str| format!("'peers:chain{links}', data => {{arg0: 3}}, mode => '{mode}'");
    for links in [15, 17, 30, 60] {
        bench.within(
            &format!("{links} multiplies, latency"),
            bench.each("cycles", &call(links, "latency")),
            f64::from(3 * links),
            0.05,
        );
    }
    for links in [17, 30] {
        let in_c = (0..5)
            .map(|_| bench.sh(&format!("./peers calls {links}")).trim().parse().unwrap())
            .fold(f64::MAX, f64::min);
        let cycles = median((0..5).map(|_| bench.each("cycles", &call(links, "throughput"))).collect());
        bench.within(&format!("{links} multiplies, throughput, against a C loop"), cycles, in_c, 0.1);
    }
    let listed = bench.sh("objdump -d --disassemble=chain17 peers | grep -c '^ .*:'").trim().parse().unwrap();
    let counted = bench.each("instructions", &format!("{}, events => 'instructions'", call(17, "latency")));
    bench.within("17 multiplies, instructions, against objdump", counted, listed, 0.0);

    let medians: Vec<f64> = (0..20).map(|_| bench.each("cycles", &call(17, "latency"))).collect();
    let mean = medians.iter().sum::<f64>() / 20.0;
    let variation = (medians.iter().map(|median| (median - mean).powi(2)).sum::<f64>() / 19.0).sqrt() / mean;
    bench.target(
        "variation of the median over 20 runs",
        format!("{:.3}% (at most 0.5%)", 100.0 * variation),
        variation <= 0.005,
    );
}

fn speed(bench: &mut Bench) {
    bench.sh("cc -O2 -DNO_MAIN -c $REPOSITORY/benches/programs/peers.c
              c++ -O2 $REPOSITORY/benches/programs/google_benchmark.cpp peers.o -lbenchmark -pthread -o google");
    let series =
        "SELECT name, median(cycles / operations) FROM benchmark('peers:chain17', mode => 'latency') GROUP BY ALL";
    let [ours, google] =
        medians(11, [&|| 1e3 * bench.seconds(&[PERFQL, "-c", series]), &|| 1e3 * bench.seconds(&["./google"])]);
    let figure = format!("{ours:.0} ms against {google:.0}: {:.1} times quicker (5)", google / ours);
    bench.target("one series, against Google Benchmark", figure, google >= 5.0 * ours);
}
