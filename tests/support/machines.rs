//! Trees like the sysfs of real x86 machines.

use perfql_linux::topology::Model;

use super::Sandbox;

pub const INTEL_FORMAT: &str = "event=config:0-7 umask=config:8-15,40-47 edge=config:18 any=config:21 inv=config:23 \
    cmask=config:24-31 ldlat=config1:0-15 offcore_rsp=config1:0-63 frontend=config1:0-23";
const AMD_FORMAT: &str = "event=config:0-7,32-35 umask=config:8-15 edge=config:18 inv=config:23 cmask=config:24-31";
const INTEL: &str = "cpu-cycles=event=0x3c instructions=event=0xc0 branch-instructions=event=0xc4 \
    bus-cycles=event=0x3c,umask=0x01 ref-cycles=event=0x00,umask=0x03";
const AMD: &str = "cpu-cycles=event=0x76 instructions=event=0xc0 branch-instructions=event=0xc2";
pub const METRICS: &str = "slots=event=0x00,umask=0x4 topdown-retiring=event=0x00,umask=0x80 topdown-bad-spec=event=0x00,umask=0x81 \
    topdown-fe-bound=event=0x00,umask=0x82 topdown-be-bound=event=0x00,umask=0x83 topdown-heavy-ops=event=0x00,umask=0x84 \
    mem-loads=event=0xcd,umask=0x1,ldlat=3";
const ATOM: &str = "topdown-retiring=event=0xc2,umask=0x0 topdown-bad-spec=event=0x73,umask=0x6 \
    topdown-fe-bound=event=0x71,umask=0x0 topdown-be-bound=event=0x74,umask=0x0";
pub const BUBBLES: &str = "topdown-total-slots=event=0x3c,umask=0x0,any=1 topdown-total-slots.scale=2 \
    topdown-slots-issued=event=0xe,umask=0x1 topdown-slots-retired=event=0xc2,umask=0x2 topdown-fetch-bubbles=event=0x9c,umask=0x1 \
    topdown-recovery-bubbles=event=0xd,umask=0x3,cmask=1,any=1 topdown-recovery-bubbles.scale=2";

pub struct Machine {
    pub sysfs: Sandbox,
    pub cpu: Model,
}

impl Machine {
    pub fn new(vendor: &str, family: u32, model: u32) -> Self {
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
    pub fn with(self, pmu: &str, files: &str, format: &str, events: &str) -> Self {
        for (folder, files) in [("", files), ("format", format), ("events", events)] {
            let folder = format!("bus/event_source/devices/{pmu}/{folder}");
            std::fs::create_dir_all(self.sysfs.path(&folder)).unwrap();
            for (name, contents) in files.split_whitespace().filter_map(|file| file.split_once('=')) {
                self.sysfs.write(&format!("{folder}/{name}"), format!("{contents}\n"));
            }
        }
        self
    }

    pub fn intel(model: u32, events: &str) -> Self {
        Self::new("GenuineIntel", 6, model).with("cpu", "type=4", INTEL_FORMAT, &format!("{INTEL} {events}"))
    }

    pub fn amd(family: u32, model: u32) -> Self {
        Self::new("AuthenticAMD", family, model).with("cpu", "type=4", AMD_FORMAT, AMD)
    }

    /// With these lists of CPUs for its two kinds of core.
    pub fn alder_lake(performance: &str, efficiency: &str) -> Self {
        let cores = Self::new("GenuineIntel", 6, 0x97).with(
            "cpu_core",
            &format!("type=4 cpus={performance}"),
            INTEL_FORMAT,
            &format!("{INTEL} {METRICS}"),
        );
        cores.with("cpu_atom", &format!("type=10 cpus={efficiency}"), INTEL_FORMAT, &format!("{INTEL} {ATOM}"))
    }
}
