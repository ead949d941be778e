//! Looks names up among the built-in events, the PMUs and the tracepoints of a machine.

use std::path::{Path, PathBuf};

use super::builtin::{self, Builtin};
use super::pmu::{Pmu, Selected, raw_code};
use super::spelling::{self, Spelled, Terms, column_name};
use super::tracefs;
use super::vendor::{self, Core};
use super::{Encoding, Event, EventError, EventKind, NO_PMU};
use crate::counter::bindings;
use crate::rdpmc::Rdpmc;
use crate::sysfs;
use crate::topology::Model;

/// The events of one machine.
#[derive(Debug)]
pub struct Catalog {
    pmus: Vec<Pmu>,
    /// Whether the kernel has a PMU for each of several kinds of core, even if only one kind is switched on.
    is_hybrid: bool,
    /// The `events` folder of tracefs, where it can be read.
    tracepoints: Option<PathBuf>,
    may_mount_tracefs: bool,
    /// Its vendor's events are listed even where there is no PMU.
    core: Option<Core>,
}

/// A row of `events()`.
#[derive(Debug)]
pub struct Listed {
    pub name: String,
    pub kind: EventKind,
    pub pmu: Option<String>,
    pub description: Option<String>,
}

impl Catalog {
    pub fn system() -> Self {
        let mut catalog = Self::of_cpu(Path::new("/sys"), Model::get());
        catalog.may_mount_tracefs = true;
        catalog
    }

    /// The machine whose sysfs is at `root`.
    pub fn of_cpu(root: &Path, cpu: &Model) -> Self {
        let folders = sysfs::entries(root.join("bus/event_source/devices"));
        let mut pmus: Vec<Pmu> =
            folders.into_iter().filter_map(|(name, folder)| Pmu::read(name, folder, cpu)).collect();
        pmus.sort_by_key(|pmu| (!pmu.is_core, pmu.name != "cpu_core"));
        let is_hybrid = pmus.iter().filter(|pmu| pmu.is_core).count() > 1;
        // Alder Lake has a `cpu_atom` even where it has no efficiency cores.
        pmus.retain(|pmu| !(pmu.is_core && pmu.cpus.as_ref().is_some_and(Vec::is_empty)));
        if let Some(online) = sysfs::list(root.join("devices/system/cpu/online")) {
            for pmu in pmus.iter_mut().filter(|pmu| pmu.is_core) {
                pmu.cpus.take_if(|cpus| online.iter().all(|cpu| cpus.contains(cpu)));
            }
        }
        let (core, tracepoints) = (Core::of(cpu, "cpu"), tracefs::mounted(root));
        Self { pmus, is_hybrid, core, tracepoints, may_mount_tracefs: false }
    }

    /// The PMU of each core type, performance cores first.
    pub fn core_pmus(&self) -> impl Iterator<Item = &Pmu> {
        self.pmus.iter().filter(|pmu| pmu.is_core)
    }

    pub fn tracepoint_folder(&self) -> Option<PathBuf> {
        self.tracepoints.clone().or_else(|| self.may_mount_tracefs.then(tracefs::private)?)
    }

    pub fn has_core_pmu(&self) -> bool {
        self.core_pmus().next().is_some()
    }

    /// Whether a program can read its own cycle counter cheaply enough to do so around every call.
    pub fn reads_cycles_quickly(&self) -> bool {
        self.rdpmc() == Some(Rdpmc::Fast)
    }

    /// How the cycle counter can be read. `None` if none can be had.
    pub fn rdpmc(&self) -> Option<Rdpmc> {
        let cycles = self.resolve(&["cycles:u"]).ok()?.pop()?;
        cycles
            .encodings
            .iter()
            .find_map(|encoding| Rdpmc::of(&cycles.probe(encoding).ok()?.attr, encoding.cpus.as_deref()))
    }

    /// Resolves event lists, and expands their patterns. An event that is named twice comes once.
    pub fn resolve(&self, lists: &[impl AsRef<str>]) -> Result<Vec<Event>, EventError> {
        let mut events: Vec<Event> = Vec::new();
        let items = lists.iter().map(|list| spelling::parse_list(list.as_ref())).collect::<Result<Vec<_>, _>>()?;
        for (number, (members, in_braces)) in items.into_iter().flatten().enumerate() {
            for spelled in members {
                for base in self.expand(&spelled.base)? {
                    let event = Event { group: in_braces.then_some(number), ..self.find(&base, &spelled)? };
                    add_once(&mut events, event);
                }
            }
        }
        Ok(events)
    }

    pub fn list(&self) -> Vec<Listed> {
        let core = self.core_pmus().map(|pmu| pmu.name.as_str()).collect::<Vec<_>>().join(",");
        let built_in = builtin::all(false).into_iter().map(|event| Listed {
            pmu: match event.kind {
                EventKind::Tool => None,
                EventKind::Software => Some("software".into()),
                _ => Some(core.clone()).filter(|names| !names.is_empty()),
            },
            name: event.name,
            kind: event.kind,
            description: Some(event.description),
        });
        let mut all: Vec<Listed> = built_in.collect();
        for pmu in &self.pmus {
            for name in pmu.event_names().into_iter().filter(|name| !pmu.is_core || find_builtin(name).is_none()) {
                let description = pmu.definition(&name);
                let name = if pmu.is_core { name } else { format!("{}/{name}/", pmu.name) };
                all.push(Listed { name, kind: EventKind::Pmu, pmu: Some(pmu.name.clone()), description });
            }
        }
        let cores = self.core_pmus().filter_map(|pmu| Some((Some(pmu.name.clone()), pmu.core.as_ref()?)));
        for (pmu, core) in cores.chain(self.core.iter().filter(|_| !self.has_core_pmu()).map(|core| (None, core))) {
            all.extend(core.events().map(|event| Listed {
                name: event.name.into(),
                kind: EventKind::Pmu,
                pmu: pmu.clone(),
                description: Some(event.description.into()),
            }));
        }
        for (system, folder) in self.tracepoint_folder().into_iter().flat_map(sysfs::entries) {
            all.extend(sysfs::entries(folder).into_iter().filter(|(_, path)| path.is_dir()).map(|(name, _)| Listed {
                name: format!("{system}:{name}"),
                kind: EventKind::Tracepoint,
                pmu: Some("tracepoint".into()),
                description: None,
            }));
        }
        all
    }

    fn expand(&self, base: &str) -> Result<Vec<String>, EventError> {
        if base.contains('/') || !base.contains(['*', '?']) {
            return Ok(vec![base.to_owned()]);
        }
        // Not the finer events that some CPUs have under the same prefix.
        if base.replace('_', "-").eq_ignore_ascii_case("topdown-*") {
            return Ok(builtin::TOPDOWN.map(|(name, _)| name.to_owned()).into());
        }
        let bad = |problem: String| EventError::Bad { name: base.into(), problem };
        let pattern = glob::Pattern::new(&base.to_lowercase()).map_err(|error| bad(error.msg.into()))?;
        let names = self.list().into_iter().map(|listed| listed.name);
        let is_match =
            |name: &String| pattern.matches(&name.to_lowercase()) && name.contains(':') == base.contains(':');
        match names.filter(is_match).collect::<Vec<_>>() {
            none if none.is_empty() => Err(bad("no event of this machine matches it; events() lists them".into())),
            names => Ok(names),
        }
    }

    fn find(&self, base: &str, spelled: &Spelled) -> Result<Event, EventError> {
        let name = spelled.name(base);
        let mut event = Event {
            column: column_name(&name),
            name,
            kind: EventKind::Pmu,
            encodings: Vec::new(),
            missing: None,
            modifiers: spelled.modifiers,
            group: None,
            scale: 1.0,
            unit: None,
            basic: None,
            is_clock: false,
            rate: None,
            trace_folder: None,
        };
        match base.strip_suffix('/').and_then(|base| base.split_once('/')) {
            Some((head, terms)) => self.with_terms(&mut event, head, terms)?,
            None => self.by_name(&mut event, base)?,
        }
        if matches!(event.kind, EventKind::Pmu | EventKind::Raw)
            && let Some(encoding) = event.encodings.first()
            && let Some(pmu) = self.pmus.iter().find(|pmu| pmu.name == encoding.pmu)
        {
            (event.basic, event.is_clock) = (pmu.basic(encoding), pmu.is_clock(encoding));
        }
        if event.encodings.is_empty() && event.kind != EventKind::Tool {
            event.missing.get_or_insert_with(|| NO_PMU.into());
        }
        Ok(event)
    }

    /// `head` is a PMU, or else an event whose terms only name it or say how to sample it.
    fn with_terms(&self, event: &mut Event, head: &str, terms: &str) -> Result<(), EventError> {
        let spelling = event.name.clone();
        let bad = |problem| EventError::Bad { name: spelling.clone(), problem };
        let Terms { selecting, label, rate } = Terms::parse(terms).map_err(bad)?;
        let is_event =
            find_builtin(head).is_some() || head.contains(':') || vendor::is_known(head) || raw_code(head).is_some();
        match selecting.first() {
            Some(term) if is_event => {
                return Err(bad(format!("{head} takes the terms freq, period and name, not {term}")));
            }
            None if is_event => self.by_name(event, head)?,
            _ => self.on_pmu(event, head, &selecting.join(","))?,
        }
        event.rate = rate;
        if let Some(label) = label {
            (event.name, event.column) = (label.into(), column_name(label));
        }
        if event.column.is_empty() { Err(bad("its name= is empty".into())) } else { Ok(()) }
    }

    fn by_name(&self, event: &mut Event, base: &str) -> Result<(), EventError> {
        if let Some(builtin) = find_builtin(base) {
            self.as_builtin(event, &builtin, None);
        } else if let Some((system, point)) = base.split_once(':') {
            self.as_tracepoint(event, system, point)?;
        } else if let Some(code) = raw_code(base) {
            event.kind = EventKind::Raw;
            event.encodings = self.core_pmus().map(|pmu| pmu.encoding(pmu.type_, code)).collect();
        } else {
            let spellings = [base.to_owned(), base.to_lowercase(), base.to_lowercase().replace('_', "-")];
            let select = |pmu: &Pmu| pmu.select(spellings.iter().find(|name| pmu.definition(name).is_some())?).ok();
            self.pmus.iter().filter_map(select).for_each(|selected| add(event, selected));
            if event.encodings.is_empty() && !vendor::is_known(base) {
                return Err(EventError::Unknown(base.into()));
            }
            if event.encodings.is_empty() && self.has_core_pmu() {
                event.missing = Some("it is an event of another CPU; events() lists those of this one".into());
            }
        }
        Ok(())
    }

    fn as_builtin(&self, event: &mut Event, builtin: &Builtin, only: Option<&Pmu>) {
        (event.kind, event.basic, event.is_clock) = (builtin.kind, builtin.basic(), builtin.is_clock());
        let on_cores = |type_| {
            // The high half of `config` says which core type a generic event is for.
            let config = |pmu: &Pmu| builtin.config | if self.is_hybrid { u64::from(pmu.type_) << 32 } else { 0 };
            let pmus = self.core_pmus().filter(|pmu| only.is_none_or(|only| only.name == pmu.name));
            pmus.map(|pmu| pmu.encoding(type_, config(pmu))).collect()
        };
        event.encodings = match builtin.kind {
            EventKind::Hardware => on_cores(bindings::PERF_TYPE_HARDWARE),
            EventKind::Cache => on_cores(bindings::PERF_TYPE_HW_CACHE),
            EventKind::Software => vec![in_kernel("software", bindings::PERF_TYPE_SOFTWARE, builtin.config)],
            _ => Vec::new(),
        };
        if builtin.kind == EventKind::Tool || builtin.name.ends_with("-clock") {
            event.unit = Some("ns".into());
        }
    }

    fn on_pmu(&self, event: &mut Event, name: &str, terms: &str) -> Result<(), EventError> {
        // `cpu` stands for every core type, and `uncore_imc` for `uncore_imc_0` and its like.
        let is_numbered =
            |pmu: &Pmu| pmu.name.rsplit_once('_').is_some_and(|(stem, n)| stem == name && n.parse::<u32>().is_ok());
        let pmus: Vec<&Pmu> =
            self.pmus.iter().filter(|p| p.name == name || name == "cpu" && p.is_core || is_numbered(p)).collect();
        let spelling = event.name.clone();
        let bad = |problem| EventError::Bad { name: spelling.clone(), problem };
        match (&pmus[..], find_builtin(terms)) {
            ([], _) if ["cpu", "cpu_core", "cpu_atom"].contains(&name) => {
                event.missing = self.has_core_pmu().then(|| format!("this CPU has no {name} PMU; write cpu/.../"));
            }
            ([], _) => {
                let names: Vec<&str> = self.pmus.iter().map(|pmu| pmu.name.as_str()).collect();
                return Err(bad(format!("there is no PMU '{name}'; this machine has: {}", names.join(", "))));
            }
            ([first, rest @ ..], Some(builtin)) if first.is_core && builtin.kind != EventKind::Topdown => {
                self.as_builtin(event, &builtin, rest.is_empty().then_some(first));
            }
            _ => {
                for pmu in pmus {
                    add(event, pmu.select(terms).map_err(bad)?);
                }
            }
        }
        Ok(())
    }

    fn as_tracepoint(&self, event: &mut Event, system: &str, point: &str) -> Result<(), EventError> {
        if find_builtin(system).is_some() || vendor::is_known(system) || raw_code(system).is_some() {
            return Err(spelling::bad_modifiers(&event.name));
        }
        event.kind = EventKind::Tracepoint;
        let folder = self.tracepoint_folder().map(|events| events.join(system).join(point));
        let is_named = [system, point].iter().all(|name| name.contains(char::is_alphanumeric));
        if !is_named || folder.as_ref().is_some_and(|folder| !folder.is_dir()) {
            return Err(EventError::Unknown(event.name.clone()));
        }
        event.trace_folder.clone_from(&folder);
        match folder.and_then(|folder| sysfs::number(folder.join("id"))) {
            Some(id) => event.encodings.push(in_kernel("tracepoint", bindings::PERF_TYPE_TRACEPOINT, id)),
            None => {
                event.missing = Some(
                    "tracefs cannot be read; run as root, or mount it at /sys/kernel/tracing and allow access".into(),
                )
            }
        }
        Ok(())
    }
}

/// Unlike events may have one column name, as `cycles:h` and `cycles:H` do. The later one gets a number.
fn add_once(events: &mut Vec<Event>, mut event: Event) {
    let (plain, mut copies) = (event.column.clone(), 1);
    while let Some(earlier) = events.iter().find(|earlier| earlier.column == event.column) {
        if (&earlier.encodings, earlier.modifiers) == (&event.encodings, event.modifiers) {
            return;
        }
        copies += 1;
        event.column = format!("{plain}_{copies}");
    }
    events.push(event);
}

/// An event's column name finds it too, so `branch_misses` is `branch-misses`.
fn find_builtin(name: &str) -> Option<Builtin> {
    let wanted = name.trim().replace('_', "-");
    builtin::all(true).into_iter().find(|builtin| builtin.name.replace('_', "-").eq_ignore_ascii_case(&wanted))
}

fn in_kernel(pmu: &str, type_: u32, config: u64) -> Encoding {
    Encoding { pmu: pmu.into(), type_, config: [config, 0, 0, 0], ..Encoding::default() }
}

fn add(event: &mut Event, selected: Selected) {
    (event.scale, event.unit) = (selected.scale, selected.unit);
    event.encodings.push(selected.encoding);
}
