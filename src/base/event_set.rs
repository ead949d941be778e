//! From the events that a call names to those that must be opened, and from their counts back to the call's columns.
//!
//! The two differ for top-down, whose four columns each kind of core gives through other counters.

use std::collections::BTreeMap;
use std::ops::Range;

use perfql_linux::events::{Catalog, Encoding, Event, EventError, EventKind, Pmu};
use perfql_linux::sysfs;
use perfql_udf::topdown::{Formula, PARTS};

use crate::{Job, Result, fail, failure, nearest_names};

/// Cores whose back-end share Intel corrects for machine clears. These and the later ones correct the front end too.
const CORRECTED_FOR_CLEARS: [&str; 4] = ["icelake", "icelakex", "tigerlake", "rocketlake"];

/// How one kind of core gives the top-down columns.
#[derive(Clone, Debug)]
struct Recipe {
    formula: Formula,
    /// Positions in `EventSet::counted`.
    inputs: Range<usize>,
}

#[derive(Clone, Debug, Default)]
pub struct EventSet {
    /// One for each column.
    pub shown: Vec<Event>,
    /// What to open: `shown`, in its order, and then the events that serve it.
    pub counted: Vec<Event>,
    recipes: Vec<Recipe>,
}

/// An event of `EventSet::counted`, on one PMU.
pub type Member<'a> = (usize, &'a Encoding);

impl EventSet {
    pub fn resolve(catalog: &Catalog, lists: &[impl AsRef<str>]) -> Result<Self> {
        let shown = find_events(catalog, lists)?;
        let mut set = Self { counted: shown.clone(), shown, recipes: Vec::new() };
        let parts: Vec<Event> = set.shown.iter().filter(|event| event.kind == EventKind::Topdown).cloned().collect();
        if let Some(first) = parts.first() {
            if parts.iter().any(|part| part.modifiers != first.modifiers) {
                fail!("the top-down events must all have the same modifiers");
            }
            set.add_topdown(catalog, first)?;
        }
        set.lead_metrics_with_slots(catalog)?;
        set.copy_software_into_groups();
        Ok(set)
    }

    fn new_group(&self) -> Option<usize> {
        Some(self.counted.iter().filter_map(|event| event.group).max().map_or(0, |highest| highest + 1))
    }

    fn add_topdown(&mut self, catalog: &Catalog, part: &Event) -> Result<()> {
        let recipes: Option<Vec<_>> = catalog.core_pmus().map(|pmu| Some((pmu, recipe_for(pmu)?))).collect();
        let Some(recipes) = recipes.filter(|recipes| !recipes.is_empty()) else {
            let reason = if catalog.has_core_pmu() {
                "this CPU, or its hypervisor, lacks them"
            } else {
                "this machine has no PMU"
            };
            fail!(
                "top-down needs counters of pipeline slots, and {reason}. Where there is a PMU, use the raw counters \
                 cycles, instructions, stalled-cycles-frontend, stalled-cycles-backend, branch-misses and cache-misses"
            );
        };
        for (pmu, (formula, names)) in recipes {
            // Seven never fit together, nor five while the NMI watchdog holds a counter.
            let must_take_turns = formula == Formula::Bubbles
                && (names.len() > 5 || sysfs::number("/proc/sys/kernel/nmi_watchdog") == Some(1));
            let group = self.new_group().filter(|_| !must_take_turns);
            let events =
                catalog.resolve(&names.iter().map(|name| format!("{}/{name}/", pmu.name)).collect::<Vec<_>>())?;
            self.recipes.push(Recipe { formula, inputs: self.counted.len()..self.counted.len() + events.len() });
            self.counted.extend(events.into_iter().map(|event| Event { group, modifiers: part.modifiers, ..event }));
        }
        Ok(())
    }

    /// The kernel reads Intel's metrics register only for a group that `slots` leads.
    fn lead_metrics_with_slots(&mut self, catalog: &Catalog) -> Result<()> {
        let has = |event: &Event, test: fn(&Encoding) -> bool| event.encodings.iter().any(test);
        if self.counted.iter().any(|event| event.group.is_none() && has(event, Encoding::is_metric)) {
            let group = self.new_group();
            let loose = self.counted.iter_mut().filter(|event| event.group.is_none());
            loose
                .filter(|event| has(event, Encoding::is_metric) || has(event, Encoding::is_slots))
                .for_each(|event| event.group = group);
        }
        for position in 0..self.counted.len() {
            let Event { group, modifiers, ref encodings, .. } = self.counted[position];
            let is_led = self.counted.iter().any(|event| event.group == group && has(event, Encoding::is_slots));
            if let Some(metric) = encodings.iter().find(|encoding| encoding.is_metric() && !is_led) {
                let slots = catalog.resolve(&[format!("{}/slots/", metric.pmu)])?;
                self.counted.extend(slots.into_iter().map(|slots| Event { group, modifiers, ..slots }));
            }
        }
        Ok(())
    }

    /// Braces give a group for each kind of core, and each of those needs its own copy of the software events in them.
    fn copy_software_into_groups(&mut self) {
        for position in 0..self.counted.len() {
            let event = &self.counted[position];
            let ([software], Some(_)) = (&event.encodings[..], event.group) else { continue };
            if software.on_core || software.is_shared {
                continue;
            }
            let members = self.counted.iter().filter(|member| member.group == event.group);
            let mut copies = Vec::new();
            for hardware in members.flat_map(|member| &member.encodings).filter(|it| it.core_type().is_some()) {
                let copy = software.in_group_of(hardware);
                if !copies.contains(&copy) {
                    copies.push(copy);
                }
            }
            if !copies.is_empty() {
                self.counted[position].encodings = copies;
            }
        }
    }

    /// The groups to open, each with its leader first. One that spans kinds of core is split, as the kernel demands.
    pub fn groups(&self) -> Vec<Vec<Member<'_>>> {
        let spans_pmus = |group| {
            let mut members = self.counted.iter().filter(|event| event.group == Some(group));
            members.any(|event| event.encodings.iter().any(|encoding| encoding.cpus.is_some()))
        };
        let mut groups: Vec<(_, Vec<Member>)> = Vec::new();
        for (position, event) in self.counted.iter().enumerate() {
            for encoding in &event.encodings {
                let key = event.group.map(|group| (group, spans_pmus(group).then_some(&encoding.pmu)));
                match groups.iter_mut().find(|(other, _)| key.is_some() && *other == key) {
                    Some((_, members)) if encoding.is_slots() => members.insert(0, (position, encoding)),
                    Some((_, members)) => members.push((position, encoding)),
                    None => groups.push((key, vec![(position, encoding)])),
                }
            }
        }
        groups.into_iter().map(|(_, members)| members).collect()
    }

    /// The same for a program that stays on the kind of core of one CPU.
    pub fn groups_on(&self, cpu: usize) -> Vec<Vec<Member<'_>>> {
        let mut groups = self.groups();
        groups.retain(|group| group[0].1.core_type().is_none_or(|cpus| cpus.contains(&cpu)));
        groups
    }

    /// Those of the `allowed` CPUs to keep a program on, so that its counters always count: the ones of the kind of
    /// core that has the most of the events, or among equals the first. `None` if there is no need to choose.
    pub fn best_core_type(&self, allowed: &[usize]) -> Option<Vec<usize>> {
        let encodings = self.counted.iter().flat_map(|event| &event.encodings);
        let mut types: Vec<&[usize]> = encodings.filter_map(Encoding::core_type).collect();
        // `max_by_key` takes the last of equals, and an event's first encoding is for the performance cores.
        types.reverse();
        let usable =
            types.into_iter().map(|cpus| Vec::from_iter(cpus.iter().copied().filter(|cpu| allowed.contains(cpu))));
        let has_column = |column: &usize, cpu: usize| {
            let has_all =
                |inputs: Range<usize>| self.counted[inputs].iter().all(|input| input.encoding_on(cpu).is_some());
            self.inputs_of(*column).into_iter().any(has_all)
        };
        let columns = |cpus: &Vec<usize>| (0..self.shown.len()).filter(|column| has_column(column, cpus[0])).count();
        usable.filter(|cpus| !cpus.is_empty()).max_by_key(columns)
    }

    /// For a program that stays on one CPU: the events to open, with their positions in `counted`, leaders first.
    pub fn needed_on(&self, cpu: usize) -> Vec<(usize, &Event)> {
        let is_needed = |(position, event): &(usize, &Event)| {
            if *position < self.shown.len() {
                event.kind != EventKind::Topdown
            } else {
                event.encoding_on(cpu).is_some()
            }
        };
        let mut events: Vec<_> = self.counted.iter().enumerate().filter(is_needed).collect();
        events.sort_by_key(|(_, event)| !event.encoding_on(cpu).is_some_and(Encoding::is_slots));
        events
    }

    /// The positions in `counted` that a column's value comes from: one range for each kind of core.
    pub fn inputs_of(&self, column: usize) -> Vec<Range<usize>> {
        match self.shown[column].kind {
            EventKind::Topdown => self.recipes.iter().map(|recipe| recipe.inputs.clone()).collect(),
            _ => std::iter::once(column..column + 1).collect(),
        }
    }

    /// The value of each of `shown`, from that of each of `counted`, already scaled to its unit.
    pub fn derive(&self, counts: &[Option<f64>]) -> Vec<Option<f64>> {
        (0..self.shown.len()).map(|column| self.derive_column(column, counts)).collect()
    }

    /// The value of one of `shown`. A kind of core that has no counts, because the program never ran there, adds nothing.
    pub fn derive_column(&self, column: usize, counts: &[Option<f64>]) -> Option<f64> {
        let event = &self.shown[column];
        if event.kind != EventKind::Topdown {
            return counts[column];
        }
        let slots_of = |recipe: &Recipe| {
            recipe.formula.slots(&counts[recipe.inputs.clone()].iter().copied().collect::<Option<Vec<_>>>()?)
        };
        let part = PARTS.iter().position(|part| event.column.contains(part))?;
        self.recipes.iter().filter_map(slots_of).map(|slots| slots[part]).reduce(|sum, more| sum + more)
    }
}

/// The events that a user named. An unknown name gets the nearest ones.
pub fn find_events(catalog: &Catalog, lists: &[impl AsRef<str>]) -> Result<Vec<Event>> {
    catalog.resolve(lists).map_err(|error| {
        let EventError::Unknown(name) = &error else { return error.into() };
        if name.eq_ignore_ascii_case("wall-clock") {
            return failure!(
                "wall-clock is for sampling, where it takes no modifiers; the elapsed time is duration_time"
            );
        }
        let nearest = nearest_names(name, catalog.list().into_iter().map(|event| event.name)).join(", ");
        let hint = if nearest.is_empty() { nearest } else { format!(" (nearest names: {nearest})") };
        failure!("{error}{hint}; events() lists them all")
    })
}

/// Says which events are NULL, given each with its cause. There is one notice for each cause.
pub fn report_missing<'a>(job: &Job, events: impl IntoIterator<Item = (&'a Event, String)>) {
    report_by_cause(job, "NULL", events);
}

/// Says which events are estimated although the machine has a counter for them, given each with its cause.
pub fn report_fallbacks<'a>(job: &Job, events: impl IntoIterator<Item = (&'a Event, String)>) {
    let countable = events.into_iter().filter(|(event, _)| !event.encodings.is_empty());
    report_by_cause(job, "measured without the PMU", countable);
}

fn report_by_cause<'a>(job: &Job, state: &str, events: impl IntoIterator<Item = (&'a Event, String)>) {
    let mut by_cause = BTreeMap::<String, Vec<&str>>::new();
    events.into_iter().for_each(|(event, cause)| by_cause.entry(cause).or_default().push(&event.name));
    for (cause, names) in by_cause {
        job.notice(format!("{} {} {state}: {cause}", names.join(", "), if names.len() == 1 { "is" } else { "are" }));
    }
}

pub fn report_narrowing(job: &Job) {
    job.notice(format!(
        "only user space is measured, because kernel.perf_event_paranoid is {}. To include the kernel, run \
         `sysctl kernel.perf_event_paranoid=1`",
        sysfs::paranoid_level().unwrap_or(2)
    ));
}

/// The formula for a kind of core, and the names of the events that it takes.
fn recipe_for(pmu: &Pmu) -> Option<(Formula, Vec<&'static str>)> {
    let parts = ["topdown-retiring", "topdown-bad-spec", "topdown-fe-bound", "topdown-be-bound"];
    let has_dropping = pmu.definition("int_misc.uop_dropping").is_some();
    let has_clears = pmu.core.as_ref().is_some_and(|core| CORRECTED_FOR_CLEARS.contains(&core.name()));
    let corrections =
        &["int_misc.uop_dropping", "int_misc.clears_count"][..usize::from(has_dropping) + usize::from(has_clears)];
    let bubbles = [
        "topdown-total-slots",
        "topdown-slots-issued",
        "topdown-slots-retired",
        "topdown-fetch-bubbles",
        "topdown-recovery-bubbles",
    ];
    let dispatch = [
        "ex_ret_ops",
        "de_src_op_disp.all",
        "de_no_dispatch_per_slot.no_ops_from_frontend",
        "de_no_dispatch_per_slot.backend_stalls",
    ];
    let recipes = [
        (Formula::Metrics, [&["slots"][..], &parts, corrections].concat()),
        (Formula::Direct, parts.into()),
        (Formula::Bubbles, bubbles.into()),
        (Formula::Dispatch, dispatch.into()),
    ];
    let (formula, mut names) =
        recipes.into_iter().find(|(_, names)| names.iter().all(|name| pmu.definition(name).is_some()))?;
    // With SMT, the kernel's events count both threads of a core, which says nothing about one program.
    if formula == Formula::Bubbles && pmu.definition(names[0])?.contains("any=1") {
        (names[0], names[4]) = ("topdown-total-slots,any=0", "topdown-recovery-bubbles,any=0");
        names.extend(["event=0x3c,umask=2", "event=0x3c,umask=1"]);
    }
    Some((formula, names))
}
