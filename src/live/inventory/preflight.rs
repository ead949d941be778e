//! `preflight()`: what about this machine helps or hurts a measurement.

use std::collections::BTreeSet;

use arrow::datatypes::SchemaRef;
use perfql_base::columns::Columns;
use perfql_base::{Job, Measurement, Output, Result};
use perfql_linux::events::Catalog;
use perfql_linux::rdpmc::Rdpmc;
use perfql_linux::topology::{Cpu, Model, online_cpus};
use perfql_linux::{sysfs, tsc};

use super::known_loops::{self, Count};

pub struct Preflight;

struct Check {
    name: &'static str,
    status: &'static str,
    detail: String,
    remedy: Option<String>,
}

/// What a check found: `ok`, `warn` with a remedy, or `unknown` where the machine does not say.
enum Finding {
    Fine(String),
    Warning(String, String),
    Unknown(&'static str),
}
use Finding::{Fine, Unknown};

fn warning(detail: impl Into<String>, remedy: impl Into<String>) -> Finding {
    Finding::Warning(detail.into(), remedy.into())
}

fn columns(checks: &[Check]) -> Columns<'_, Check> {
    Columns::of(checks)
        .column("name", |check| check.name)
        .column("status", |check| check.status)
        .column("detail", |check| check.detail.as_str())
        .column("remedy", |check| check.remedy.as_deref())
}

impl Measurement for Preflight {
    fn schema(&self) -> SchemaRef {
        columns(&[]).schema()
    }

    fn run(&self, _: &Job, output: &mut dyn Output) -> Result<()> {
        let catalog = Catalog::system();
        let cpus: Vec<Cpu> = online_cpus().into_iter().map(Cpu::read).collect();
        let findings = [
            ("kernel", kernel()),
            ("pmu", pmu(&catalog)),
            ("rdpmc", rdpmc(&catalog)),
            ("paranoid", paranoid(&catalog)),
            ("ptrace", ptrace()),
            ("tsc", timer()),
            ("governor", governor(&cpus)),
            ("turbo", turbo()),
            ("smt", smt(&cpus)),
            ("hypervisor", hypervisor()),
            ("noise", noise()),
            ("self_test", self_test(&catalog)),
        ];
        let checks = findings.map(|(name, finding)| match finding {
            Fine(detail) => Check { name, status: "ok", detail, remedy: None },
            Finding::Warning(detail, remedy) => Check { name, status: "warn", detail, remedy: Some(remedy) },
            Unknown(detail) => Check { name, status: "unknown", detail: detail.into(), remedy: None },
        });
        output.emit(columns(&checks).into_batch()?)
    }
}

fn kernel() -> Finding {
    let Some(release) = sysfs::kernel_release() else { return Unknown("/proc is not mounted") };
    if sysfs::is_kernel_before(5, 6) {
        warning(release, "some features need Linux 5.6 or later")
    } else {
        Fine(release)
    }
}

fn pmu(catalog: &Catalog) -> Finding {
    let cycles = catalog.resolve(&["cycles"]).unwrap_or_default();
    let names: Vec<&str> = catalog.core_pmus().map(|pmu| pmu.name.as_str()).collect();
    match cycles.first().and_then(|event| Some(event.probe(event.encodings.first()?))) {
        Some(Ok(_)) => Fine(format!("hardware counters on {}", names.join(", "))),
        Some(Err(reason)) => warning("the hardware counters cannot be used", reason),
        None => warning(
            "none: benchmark calibrates cycles and steps instructions; other hardware events are NULL",
            "use bare metal, or a VM that exposes the hardware counters",
        ),
    }
}

fn rdpmc(catalog: &Catalog) -> Finding {
    let Some(pmu) = catalog.core_pmus().next().filter(|_| cfg!(target_arch = "x86_64")) else {
        return Unknown("there is no x86 PMU to read");
    };
    match catalog.rdpmc() {
        Some(Rdpmc::Fast) => Fine("counters are read without a system call".into()),
        Some(Rdpmc::Slow) => warning(
            "the hypervisor intercepts it, so counters are read apart from the time, and are less exact for short code",
            "compare duration_time, or use bare metal",
        ),
        Some(Rdpmc::Forbidden) => warning(
            "off, so counters are read by a system call, which is less exact for short code",
            format!("as root, echo 1 > /sys/bus/event_source/devices/{}/rdpmc", pmu.name),
        ),
        None => Unknown("no hardware counter could be had"),
    }
}

fn paranoid(catalog: &Catalog) -> Finding {
    let Some(level) = sysfs::paranoid_level() else { return Unknown("this kernel has no perf events") };
    let clock = catalog.resolve(&["task-clock"]).unwrap_or_default();
    match clock.first().and_then(|event| Some(event.probe(event.encodings.first()?))) {
        Some(Ok(accepted)) if accepted.narrowed_to_user => {
            warning(format!("level {level}: only user space is counted"), "sysctl kernel.perf_event_paranoid=1")
        }
        Some(Err(reason)) => warning(format!("level {level}: no event can be opened"), reason),
        _ => Fine(format!("level {level}: this user can count the kernel too")),
    }
}

fn ptrace() -> Finding {
    match sysfs::number::<u32>("/proc/sys/kernel/yama/ptrace_scope") {
        Some(scope @ 2..) => warning(
            format!("scope {scope}: benchmark and profile cannot trace their children without privilege"),
            "sysctl kernel.yama.ptrace_scope=1",
        ),
        _ => Fine("children may be traced".into()),
    }
}

fn timer() -> Finding {
    match tsc::frequency() {
        Some(hertz) if Model::get().has("constant_tsc") => Fine(format!("constant, at {:.3} GHz", hertz / 1e9)),
        Some(_) => {
            warning("its rate may follow the core's", "fix the clock rate, or in a VM, pass the invtsc flag through")
        }
        None => Unknown("only x86 has one"),
    }
}

fn governor(cpus: &[Cpu]) -> Finding {
    let governors: BTreeSet<&str> = cpus.iter().filter_map(|cpu| cpu.governor.as_deref()).collect();
    match Vec::from_iter(governors).join(", ") {
        none if none.is_empty() => Unknown("the clock rate is not under this kernel's control"),
        one if one == "performance" => Fine(one),
        others => warning(format!("{others}: times vary with the clock rate"), "cpupower frequency-set -g performance"),
    }
}

fn turbo() -> Finding {
    let switches = [("/sys/devices/system/cpu/intel_pstate/no_turbo", 1), ("/sys/devices/system/cpu/cpufreq/boost", 0)];
    match switches.into_iter().find_map(|(file, off)| Some((file, off, sysfs::number::<u8>(file)?))) {
        Some((_, off, setting)) if setting == off => Fine("off".into()),
        Some((file, off, _)) => {
            warning("on: times vary with temperature and load", format!("compare cycles, or echo {off} > {file}"))
        }
        None => Unknown("this kernel has no switch for it"),
    }
}

fn smt(cpus: &[Cpu]) -> Finding {
    match cpus.iter().any(|cpu| cpu.siblings.len() > 1) {
        true => warning(
            "on: a busy sibling slows its core",
            "keep siblings idle, or echo off > /sys/devices/system/cpu/smt/control",
        ),
        false if Model::get().has("hypervisor") => Unknown("none is visible, but the host may share cores; see noise"),
        false => Fine("each core runs one thread".into()),
    }
}

fn hypervisor() -> Finding {
    match Model::get().has("hypervisor") {
        true => warning(
            "this is a virtual machine, whose neighbours can disturb it",
            "compare in lockstep: benchmark([a, b])",
        ),
        false if cfg!(target_arch = "x86_64") => Fine("none".into()),
        false => Unknown("only x86 says"),
    }
}

fn noise() -> Finding {
    let share = super::noise::disturbed_share();
    let detail = format!("{:.0}% of short timings were disturbed", 100.0 * share);
    if share < 0.1 {
        Fine(detail)
    } else {
        warning(detail, "stop other work; benchmark drops disturbed samples, but takes longer")
    }
}

fn self_test(catalog: &Catalog) -> Finding {
    let counts = known_loops::counts(catalog);
    let is_hybrid = catalog.core_pmus().count() > 1;
    let described = |Count { what, pmu, counted, expected }: &Count| match is_hybrid && pmu != "software" {
        true => format!("{what} on {pmu}: {counted} of {expected}"),
        false => format!("{what}: {counted} of {expected}"),
    };
    let each: Vec<String> = counts.iter().map(described).collect();
    let detail = format!("a known loop counted as {}", each.join(", "));
    match counts.len() {
        0 => Unknown("no event can be counted"),
        _ if !counts.iter().all(|count| count.is_right()) => warning(
            detail,
            "do not trust these counters; a hypervisor may be emulating them. On bare metal, please report it, with the output of `perfql report self_test`",
        ),
        1 if catalog.has_core_pmu() => warning(
            format!("{detail}; no hardware counter could be had"),
            "see the pmu row, stop other profilers, or try sysctl kernel.nmi_watchdog=0",
        ),
        1 => Fine(format!("{detail}; there is no hardware counter to test")),
        _ => Fine(detail),
    }
}
