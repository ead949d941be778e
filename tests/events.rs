//! Event names and top-down, on sysfs trees that are built to match real machines, and against `perf stat -vv`.

use perfql_base::event_set::EventSet;
use perfql_linux::events::{Catalog, Encoding};
use perfql_linux::topology::Model;

use crate::support::{Sandbox, has_program};

const INTEL_FORMAT: &str = "event=config:0-7 umask=config:8-15,40-47 edge=config:18 any=config:21 inv=config:23 \
    cmask=config:24-31 ldlat=config1:0-15 offcore_rsp=config1:0-63 frontend=config1:0-23";
const AMD_FORMAT: &str = "event=config:0-7,32-35 umask=config:8-15 edge=config:18 inv=config:23 cmask=config:24-31";
const METRICS: &str = "slots=event=0x00,umask=0x4 topdown-retiring=event=0x00,umask=0x80 topdown-bad-spec=event=0x00,umask=0x81 \
    topdown-fe-bound=event=0x00,umask=0x82 topdown-be-bound=event=0x00,umask=0x83 topdown-heavy-ops=event=0x00,umask=0x84 \
    mem-loads=event=0xcd,umask=0x1,ldlat=3";
const ATOM: &str = "topdown-retiring=event=0xc2,umask=0x0 topdown-bad-spec=event=0x73,umask=0x6 \
    topdown-fe-bound=event=0x71,umask=0x0 topdown-be-bound=event=0x74,umask=0x0";
const BUBBLES: &str = "topdown-total-slots=event=0x3c,umask=0x0,any=1 topdown-total-slots.scale=2 \
    topdown-slots-issued=event=0xe,umask=0x1 topdown-slots-retired=event=0xc2,umask=0x2 topdown-fetch-bubbles=event=0x9c,umask=0x1 \
    topdown-recovery-bubbles=event=0xd,umask=0x3,cmask=1,any=1 topdown-recovery-bubbles.scale=2";

struct Machine {
    sysfs: Sandbox,
    cpu: Model,
}

impl Machine {
    fn new(vendor: &str, family: u32, model: u32) -> Self {
        let cpu = Model {
            vendor: Some(vendor.into()),
            family: Some(family),
            model: Some(model),
            stepping: Some(4),
            ..Model::default()
        };
        Self { sysfs: Sandbox::new(), cpu }
    }

    /// Each list holds `FILE=CONTENTS` words.
    fn with(self, pmu: &str, files: &str, format: &str, events: &str) -> Self {
        for (folder, files) in [("", files), ("format", format), ("events", events)] {
            let folder = format!("bus/event_source/devices/{pmu}/{folder}");
            std::fs::create_dir_all(self.sysfs.path(&folder)).unwrap();
            for (name, contents) in files.split_whitespace().filter_map(|file| file.split_once('=')) {
                self.sysfs.write(&format!("{folder}/{name}"), format!("{contents}\n"));
            }
        }
        self
    }

    fn intel(model: u32, events: &str) -> Self {
        Self::new("GenuineIntel", 6, model).with("cpu", "type=4", INTEL_FORMAT, events)
    }

    fn amd(family: u32, model: u32) -> Self {
        Self::new("AuthenticAMD", family, model).with("cpu", "type=4", AMD_FORMAT, "")
    }

    fn alder_lake() -> Self {
        let cores = Self::new("GenuineIntel", 6, 0x97).with("cpu_core", "type=4 cpus=0-7", INTEL_FORMAT, METRICS);
        cores.with("cpu_atom", "type=10 cpus=8-11", INTEL_FORMAT, ATOM)
    }

    fn catalog(&self) -> Catalog {
        Catalog::of_cpu(&self.sysfs.path(""), &self.cpu)
    }

    fn set(&self, events: &str) -> EventSet {
        EventSet::resolve(&self.catalog(), &[events]).unwrap()
    }

    /// Each group as `TYPE:CONFIG[/CONFIG1]` words, its leader first.
    fn opens(&self, events: &str) -> Vec<String> {
        let word = |Encoding { type_, config, .. }: &Encoding| match config[1] {
            0 => format!("{type_}:{:x}", config[0]),
            extra => format!("{type_}:{:x}/{extra:x}", config[0]),
        };
        self.set(events)
            .groups()
            .iter()
            .map(|group| group.iter().map(|(_, how)| word(how)).collect::<Vec<_>>().join(" "))
            .collect()
    }

    /// The four columns, from the counts of the events that serve them.
    fn topdown(&self, counts: &[Option<f64>]) -> Vec<Option<f64>> {
        let set = self.set("topdown-*");
        let columns: Vec<_> = set.shown.iter().map(|event| event.column.as_str()).collect();
        assert_eq!(columns, ["topdown_retiring", "topdown_bad_spec", "topdown_fe_bound", "topdown_be_bound"]);
        let counts = [&[None; 4], counts].concat();
        assert_eq!(counts.len(), set.counted.len());
        set.derive(
            &counts.iter().zip(&set.counted).map(|(count, event)| Some((*count)? * event.scale)).collect::<Vec<_>>(),
        )
    }

    fn topdown_percentages(&self, counts: &[u64]) -> Vec<f64> {
        let slots: Vec<f64> = self
            .topdown(&counts.iter().map(|&count| Some(count as f64)).collect::<Vec<_>>())
            .into_iter()
            .flatten()
            .collect();
        slots.iter().map(|part| (part / slots.iter().sum::<f64>() * 1000.0).round() / 10.0).collect()
    }
}

#[test]
fn split_fields_scales_and_numbered_pmus_come_from_sysfs() {
    assert_eq!(Machine::amd(0x19, 0x11).opens("cpu/event=0x1a0,umask=0x1e,cmask=2,inv/"), ["4:102801ea0"]);
    assert_eq!(
        Machine::intel(0x8f, METRICS).opens("cpu/event=1,umask=0x305/,cpu/mem-loads,ldlat=30/"),
        ["4:30000000501", "4:1cd/1e"]
    );
    let reads = "cas_count_read=event=0x04,umask=0x03 cas_count_read.scale=6.103515625e-5 cas_count_read.unit=MiB";
    let machine = Machine::intel(0x55, "").with("uncore_imc_0", "type=14 cpumask=0", INTEL_FORMAT, reads);
    let machine = machine.with("uncore_imc_1", "type=15 cpumask=0", INTEL_FORMAT, reads);
    assert_eq!(machine.opens("uncore_imc/cas_count_read/"), ["14:304", "15:304"]);
    let event = &machine.set("uncore_imc/cas_count_read/").shown[0];
    assert_eq!((event.scale, event.unit.as_deref()), (1.0 / 16384.0, Some("MiB")));
}

#[test]
fn a_count_is_never_asked_to_be_precise_and_a_term_is_never_a_path() {
    let machine = Machine::intel(0x8f, METRICS);
    let event = &machine.set("cycles:pp").shown[0];
    assert_eq!((event.modifiers.precise, event.attr(&event.encodings[0]).precise_ip()), (2, 0));
    let error = EventSet::resolve(&machine.catalog(), &["cpu/../format/event=1/"]).unwrap_err().to_string();
    assert!(error.contains("has no event or term '../format/event'"), "{error}");
}

#[test]
fn a_hybrid_cpu_has_each_group_once_for_each_kind_of_core() {
    let machine = Machine::alder_lake();
    assert_eq!(machine.opens("{cycles,instructions}"), ["0:400000000 0:400000001", "0:a00000000 0:a00000001"]);
    assert_eq!(machine.opens("cpu_atom/cycles/"), ["0:a00000000"]);
    assert_eq!(machine.opens("mem_load_retired.l1_miss,br_inst_retired.all_branches"), ["4:8d1", "4:c4", "10:c4"]);
}

#[test]
fn slots_leads_whatever_reads_the_metrics_register() {
    let machine = Machine::intel(0x8f, METRICS);
    assert_eq!(machine.opens("topdown-heavy-ops"), ["4:400 4:8400"]);
    assert_eq!(machine.opens("cpu/topdown-retiring/,cycles,slots"), ["4:400 4:8000", "0:0"]);
    assert_eq!(machine.opens("{cycles,topdown-heavy-ops}"), ["4:400 0:0 4:8400"]);
    assert_eq!(Machine::amd(0x17, 0x31).opens("{cycles,r400},r8000"), ["0:0 4:400", "4:8000"]);
}

#[test]
fn vendor_names_have_their_published_encodings() {
    let ice_lake = Machine::intel(0x6a, METRICS);
    let names =
        "MEM_LOAD_RETIRED.L1_MISS:u,int_misc.clears_count,inst_retired.any,mem_trans_retired.load_latency_gt_32";
    assert_eq!(ice_lake.opens(names), ["4:8d1", "4:104010d", "4:c0", "4:1cd/20"]);
    assert_eq!(
        Machine::amd(0x19, 0x61).opens("ls_not_halted_cyc,de_no_dispatch_per_slot.smt_contention"),
        ["4:76", "4:1000060a0"]
    );
    assert!(ice_lake.set("ex_ret_ops").shown[0].missing.as_ref().unwrap().contains("another CPU"));
    assert!(
        EventSet::resolve(&ice_lake.catalog(), &["mem_load_retired.l1_mis"])
            .unwrap_err()
            .to_string()
            .contains("mem_load_retired.l1_miss")
    );
    for machine in [
        Machine::intel(0x4e, BUBBLES),
        Machine::intel(0xad, METRICS),
        Machine::alder_lake(),
        Machine::amd(0x19, 1),
        Machine::amd(0x1a, 2),
    ] {
        let catalog = machine.catalog();
        let listed: Vec<_> = catalog.list().into_iter().filter(|event| event.name.contains('.')).collect();
        assert!(
            listed.len() > 150
                && listed.iter().all(|event| event.description.as_ref().is_some_and(|text| !text.is_empty()))
        );
        for event in listed.iter().step_by(5) {
            assert_eq!(catalog.resolve(&[&event.name]).unwrap()[0].missing, None, "{}", event.name);
        }
    }
}

#[test]
fn top_down_opens_each_cores_counters_and_gives_the_same_four_columns() {
    let ice_lake = Machine::intel(0x6a, METRICS);
    assert_eq!(ice_lake.opens("topdown-*"), ["4:400 4:8000 4:8100 4:8200 4:8300 4:100d 4:104010d"]);
    let counts = [4677067630, 476781750, 378991388, 2389693619, 1431602465, 3188888, 4934535];
    assert_eq!(ice_lake.topdown_percentages(&counts), [10.2, 7.6, 51.0, 31.1]);

    for zen in [Machine::amd(0x19, 0x11), Machine::amd(0x1a, 0x02)] {
        assert_eq!(zen.opens("topdown-*"), ["4:c1 4:7aa 4:1000001a0 4:100001ea0"]);
        assert_eq!(
            zen.topdown_percentages(&[214351198437, 219730483625, 5543991665, 39403115284]),
            [81.0, 2.0, 2.1, 14.9]
        );
    }

    let skylake = Machine::intel(0x55, BUBBLES);
    assert_eq!(skylake.opens("topdown-*"), ["4:3c", "4:10e", "4:2c2", "4:19c", "4:100030d", "4:23c", "4:13c"]);
    // With its sibling always busy, a thread has two slots a cycle; alone, it has four.
    assert_eq!(skylake.topdown_percentages(&[500, 350, 300, 200, 15, 0, 7]), [30.0, 8.0, 20.0, 42.0]);
    assert_eq!(skylake.topdown_percentages(&[500, 350, 300, 200, 15, 7, 7]), [15.0, 5.5, 10.0, 69.5]);
    let without_smt = Machine::intel(0x55, &BUBBLES.replace(",any=1", "").replace("scale=2", "scale=4"));
    assert_eq!(without_smt.topdown_percentages(&[500, 350, 300, 200, 15]), [15.0, 5.5, 10.0, 69.5]);

    let hybrid = Machine::alder_lake();
    assert_eq!(hybrid.opens("topdown-*"), ["4:400 4:8000 4:8100 4:8200 4:8300 4:10ad", "10:c2 10:673 10:71 10:74"]);
    let (core, atom) = ([100.0, 25.0, 25.0, 25.0, 25.0, 5.0].map(Some), [1.0, 2.0, 3.0, 4.0].map(Some));
    assert_eq!(hybrid.topdown(&[&core[..], &atom].concat()), [26.0, 32.0, 23.0, 29.0].map(Some));
    assert_eq!(hybrid.topdown(&[&[None; 6][..], &atom].concat()), atom);
    assert_eq!(hybrid.topdown(&[None; 10]), [None; 4]);
    let set = hybrid.set("cycles,topdown-*");
    let needed_on = |cpu| set.needed_on(cpu).iter().map(|(_, event)| event.name.as_str()).collect::<Vec<_>>();
    assert_eq!((needed_on(0)[0], needed_on(0).len()), ("cpu_core/slots/", 7));
    assert_eq!((needed_on(8)[1], needed_on(8).len()), ("cpu_atom/topdown-retiring/", 5));
}

#[test]
fn without_slot_counters_top_down_names_the_raw_ones() {
    for machine in [Machine::amd(0x19, 0x01), Machine::intel(0x8f, ""), Machine::new("GenuineIntel", 6, 0x8f)] {
        let error = EventSet::resolve(&machine.catalog(), &["topdown-*"]).unwrap_err().to_string();
        assert!(error.contains("stalled-cycles-frontend"), "{error}");
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn top_down_is_slots_or_an_error_but_never_zeros() {
    for call in ["counting('ls /'", "benchmark('imul rax, rax'"] {
        let slots = "topdown_retiring + topdown_bad_spec + topdown_fe_bound + topdown_be_bound";
        let ran = Sandbox::new().run(&format!("SELECT sum({slots}) AS slots FROM {call}, events => 'topdown-*')"));
        let is_explained = ran.stderr.contains("raw counters") || ran.stderr.contains("NULL");
        assert!(is_explained || ran.rows()[0]["slots"].as_f64() > Some(0.0), "{ran:?}");
    }
}

#[test]
fn attributes_are_those_that_perf_stat_opens() {
    if !has_program("perf") {
        return;
    }
    let (sandbox, machine) = (Sandbox::new(), Machine::intel(0x8f, ""));
    for name in [
        "cycles:u",
        "branch-misses:k",
        "ref-cycles:u",
        "LLC-load-misses:u",
        "dTLB-stores:u",
        "r1a8:u",
        "minor-faults:uD",
        "cs:uH",
    ] {
        let printed = sandbox.sh(&format!("perf stat -vv -e {name} true 2>&1 | sed '/sys_perf_event_open/q'"));
        let theirs = |field: &str| {
            let value = printed
                .lines()
                .find_map(|line| line.trim().strip_prefix(field)?.strip_prefix(' ')?.split_whitespace().next());
            value.map_or(0, |value| {
                value.strip_prefix("0x").map_or_else(|| value.parse(), |hex| u64::from_str_radix(hex, 16)).unwrap()
            })
        };
        let event = &machine.set(name).shown[0];
        let attr = event.attr(&event.encodings[0]);
        let ours = [
            attr.type_.into(),
            attr.config,
            attr.exclude_user(),
            attr.exclude_kernel(),
            attr.exclude_hv(),
            attr.precise_ip(),
            attr.pinned(),
        ];
        assert_eq!(
            ours,
            ["type", "config", "exclude_user", "exclude_kernel", "exclude_hv", "precise_ip", "pinned"].map(theirs),
            "{name}"
        );
    }
}
