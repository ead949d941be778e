//! This machine's CPUs and caches.

use std::path::PathBuf;
use std::sync::OnceLock;

use crate::sysfs;

#[derive(Clone, Debug)]
pub struct Cpu {
    pub id: usize,
    pub core: Option<i64>,
    pub socket: Option<i64>,
    pub node: Option<i64>,
    /// The hardware threads of its core, itself included.
    pub siblings: Vec<usize>,
    /// `performance` or `efficiency`, on a hybrid CPU.
    pub core_type: Option<&'static str>,
    pub max_frequency_hz: Option<f64>,
    pub governor: Option<String>,
    pub caches: Caches,
}

/// Sizes in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Caches {
    pub l1d: Option<u64>,
    pub l1i: Option<u64>,
    pub l2: Option<u64>,
    pub l3: Option<u64>,
    pub line: Option<u64>,
}

pub fn online_cpus() -> Vec<usize> {
    sysfs::list("/sys/devices/system/cpu/online").unwrap_or_else(|| vec![0])
}

/// The CPUs of each core type, performance cores first. Empty unless the CPU is hybrid.
pub fn core_types() -> Vec<(&'static str, Vec<usize>)> {
    [("performance", "cpu_core"), ("efficiency", "cpu_atom"), ("efficiency", "cpu_lowpower")]
        .into_iter()
        .filter_map(|(kind, pmu)| Some((kind, sysfs::list(format!("/sys/bus/event_source/devices/{pmu}/cpus"))?)))
        .collect()
}

fn folder(cpu: usize) -> PathBuf {
    format!("/sys/devices/system/cpu/cpu{cpu}").into()
}

impl Cpu {
    pub fn read(id: usize) -> Self {
        let folder = folder(id);
        let known = |name| sysfs::number::<i64>(folder.join(name)).filter(|number| *number >= 0);
        Self {
            id,
            core: known("topology/core_id"),
            socket: known("topology/physical_package_id"),
            node: sysfs::entries(&folder).iter().find_map(|(name, _)| name.strip_prefix("node")?.parse().ok()),
            siblings: sysfs::list(folder.join("topology/thread_siblings_list")).unwrap_or_else(|| vec![id]),
            core_type: core_types().into_iter().find(|(_, cpus)| cpus.contains(&id)).map(|(kind, _)| kind),
            max_frequency_hz: sysfs::number::<f64>(folder.join("cpufreq/cpuinfo_max_freq")).map(|khz| khz * 1e3),
            governor: sysfs::text(folder.join("cpufreq/scaling_governor")),
            caches: Caches::of(id),
        }
    }
}

impl Caches {
    pub fn of(cpu: usize) -> Self {
        let mut caches = Self::default();
        for (_, index) in sysfs::entries(folder(cpu).join("cache")) {
            let size = match (sysfs::number(index.join("level")), sysfs::text(index.join("type")).as_deref()) {
                (Some(1), Some("Instruction")) => &mut caches.l1i,
                (Some(1), _) => &mut caches.l1d,
                (Some(2), _) => &mut caches.l2,
                (Some(3), _) => &mut caches.l3,
                _ => continue,
            };
            let kibibytes = sysfs::text(index.join("size")).and_then(|s| s.strip_suffix('K')?.parse::<u64>().ok());
            *size = kibibytes.map(|size| size * 1024);
            caches.line = caches.line.or(sysfs::number(index.join("coherency_line_size")));
        }
        caches
    }
}

/// What /proc/cpuinfo says of the first CPU.
#[derive(Debug, Default)]
pub struct Model {
    pub name: Option<String>,
    pub vendor: Option<String>,
    pub family: Option<u32>,
    pub model: Option<u32>,
    pub stepping: Option<u32>,
    pub flags: Vec<String>,
}

impl Model {
    pub fn get() -> &'static Self {
        static MODEL: OnceLock<Model> = OnceLock::new();
        MODEL.get_or_init(|| {
            let info = sysfs::text("/proc/cpuinfo").unwrap_or_default();
            let text = |key| sysfs::field(&info, key).map(str::to_owned);
            let number = |key| sysfs::field(&info, key)?.parse().ok();
            let arm_name = || Some(format!("Arm implementer {} part {}", text("CPU implementer")?, text("CPU part")?));
            let flags = text("flags").or_else(|| text("Features")).unwrap_or_default();
            Self {
                name: text("model name").or_else(arm_name),
                vendor: text("vendor_id"),
                family: number("cpu family"),
                model: number("model"),
                stepping: number("stepping"),
                flags: flags.split_whitespace().map(str::to_owned).collect(),
            }
        })
    }

    pub fn has(&self, flag: &str) -> bool {
        self.flags.iter().any(|present| present == flag)
    }
}
