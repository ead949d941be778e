//! Event names and top-down, on sysfs trees that are built to match real machines, and against `perf stat -vv`.

use perfql_base::event_set::EventSet;
use perfql_linux::events::{Basic, Catalog, Encoding};

use crate::support::machines::{BUBBLES, INTEL_FORMAT, METRICS, Machine};
use crate::support::{Sandbox, has_program};

impl Machine {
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
    let machine = Machine::alder_lake("0-7", "8-11");
    assert_eq!(machine.opens("{cycles,instructions}"), ["0:400000000 0:400000001", "0:a00000000 0:a00000001"]);
    assert_eq!(machine.opens("cpu_atom/cycles/"), ["0:a00000000"]);
    assert_eq!(machine.opens("mem_load_retired.l1_miss,br_inst_retired.all_branches"), ["4:8d1", "4:c4", "10:c4"]);
}

#[test]
fn software_events_stay_in_their_braces_on_every_kind_of_core() {
    let hybrid = Machine::alder_lake("0-7", "8-11");
    assert_eq!(hybrid.opens("{cycles,page-faults},cs"), ["0:400000000 1:2", "0:a00000000 1:2", "1:3"]);
    assert_eq!(hybrid.opens("{page-faults,cpu_atom/cycles/}"), ["1:2 0:a00000000"]);
    let arm = Machine::new("", 0, 0).with("armv8_pmuv3_0", "type=8 cpus=0-3", "event=config:0-15", "");
    assert_eq!(arm.opens("{cycles,page-faults}"), ["0:0 1:2"]);
}

#[test]
fn a_program_is_kept_to_the_allowed_cores_that_have_its_events() {
    let machine = Machine::alder_lake("0-7", "8-11");
    let best = |events: &str, allowed: &[usize]| machine.set(events).best_core_type(allowed);
    assert_eq!(best("cycles", &[6, 7, 8]), Some(vec![6, 7]));
    assert_eq!(best("topdown-*", &[6, 7, 8]), Some(vec![6, 7]));
    assert_eq!(best("cycles", &[8, 9]), Some(vec![8, 9]));
    assert_eq!(best("cycles,cpu_atom/instructions/", &[6, 7, 8]), Some(vec![8]));
    assert_eq!((best("cpu_atom/cycles/", &[0]), best("page-faults", &[0, 8])), (None, None));
    let set = machine.set("{cycles,page-faults},cs");
    let pmus = |cpu| set.groups_on(cpu).iter().map(|group| group[0].1.pmu.as_str()).collect::<Vec<_>>();
    assert_eq!([pmus(0), pmus(8)], [["cpu_core", "software"], ["cpu_atom", "software"]]);
}

#[test]
fn cycles_and_clocks_are_known_under_any_spelling() {
    let kind = |machine: &Machine, name: &str| {
        let event = &machine.set(name).shown[0];
        (event.basic, event.is_clock)
    };
    let (intel, amd) = (Machine::intel(0x6a, METRICS), Machine::amd(0x19, 0x11));
    for (machine, name) in [(&intel, "cpu_clk_unhalted.thread"), (&intel, "r3c"), (&amd, "ls_not_halted_cyc")] {
        assert_eq!(kind(machine, name), (Some(Basic::Cycles), false), "{name}");
    }
    for name in ["ref-cycles", "bus-cycles", "slots", "topdown.slots_p", "cpu_clk_unhalted.ref_tsc"] {
        assert_eq!(kind(&intel, name), (None, true), "{name}");
    }
    assert_eq!(kind(&intel, "inst_retired.any"), (Some(Basic::Instructions), false));
    assert_eq!(kind(&amd, "ex_ret_brn"), (Some(Basic::Branches), false));
    assert_eq!([kind(&intel, "cpu/event=0x3c,cmask=1,edge/"), kind(&amd, "r3c")], [(None, false); 2]);
}

#[test]
fn lunar_lakes_fixed_counters_have_the_codes_that_the_kernel_knows_them_by() {
    let machine = Machine::new("GenuineIntel", 6, 0xbd).with("cpu_atom", "type=10 cpus=4-7", INTEL_FORMAT, "");
    let names = "topdown_bad_speculation.all,topdown_fe_bound.all,topdown_retiring.all";
    assert_eq!(machine.opens(names), ["10:73", "10:19c", "10:2c2"]);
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
        Machine::alder_lake("0-7", "8-11"),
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

    let hybrid = Machine::alder_lake("0-7", "8-11");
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
