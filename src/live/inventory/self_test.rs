//! `self_test()`: counts and samples known work in each way that perfql uses the hardware, and checks the answers.

use std::ops::RangeInclusive;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use arrow::datatypes::SchemaRef;
use perfql_base::columns::Columns;
use perfql_base::event_set::EventSet;
use perfql_base::{Error, Job, Measurement, Observer, Output, Result, fail, failure, lock};
use perfql_linux::busy_work::{counted_loop, independent_adds, touch_fresh_pages};
use perfql_linux::events::Catalog;
use perfql_linux::placement::{self, THIS_THREAD};
use perfql_linux::sysfs;
use perfql_linux::topology::Model;
use perfql_udf::robust;

use super::known_loops;
use crate::counting::{Counters, Estimate};
use crate::sampling::this_thread;
use crate::subject::{Ready, Subject};

/// Enough rounds of `counted_loop` that the instructions around it are a small part.
const ROUNDS: u32 = 10_000_000;
const LOOP_INSTRUCTIONS: f64 = 4.0 * ROUNDS as f64;
/// The machine code of `counted_loop` is shorter than this.
const LOOP_BYTES: u64 = 128;
/// More than any CPU can count at once.
const TOO_MANY_EVENTS: usize = 36;
/// Long enough for each of those to get a turn, even at 100 ticks of the scheduler a second.
const MULTIPLEXING_TIME: Duration = Duration::from_millis(600);
const SAMPLING_TIME: Duration = Duration::from_millis(100);

pub struct SelfTest;

struct Row {
    name: String,
    pmu: Option<String>,
    status: &'static str,
    detail: String,
}

/// One figure of a check, and the values that are right for it.
struct Figure {
    what: &'static str,
    value: f64,
    right: RangeInclusive<f64>,
}

fn figure(what: &'static str, value: f64, right: RangeInclusive<f64>) -> Figure {
    Figure { what, value, right }
}

fn columns(rows: &[Row]) -> Columns<'_, Row> {
    Columns::of(rows)
        .column("name", |row| row.name.as_str())
        .column("pmu", |row| row.pmu.as_deref())
        .column("status", |row| row.status)
        .column("detail", |row| row.detail.as_str())
}

/// An error says why it cannot be made here.
type Check = fn(&Probe) -> Result<Vec<Figure>>;

const HARDWARE_CHECKS: [(&str, Check); 9] = [
    #[cfg(target_arch = "x86_64")]
    ("rdpmc against read", Probe::rdpmc_against_read),
    #[cfg(not(target_arch = "x86_64"))]
    ("rdpmc against read", |_| fail!("only x86 has it")),
    ("user and kernel", Probe::user_and_kernel),
    ("group", Probe::group),
    ("oversized group", Probe::oversized_group),
    ("multiplexing", Probe::multiplexing),
    ("top-down", Probe::top_down),
    ("sampling by period", |probe| probe.sampling("cycles", "period=1000000", "u")),
    ("sampling by frequency", |probe| probe.sampling("cycles", "freq=2000", "u")),
    ("precise sampling", |probe| probe.sampling("cycles", "period=1000000", "P")),
];

impl Measurement for SelfTest {
    fn schema(&self) -> SchemaRef {
        columns(&[]).schema()
    }

    fn run(&self, job: &Job, output: &mut dyn Output) -> Result<()> {
        let catalog = &Rc::new(Catalog::system());
        let mut rows = about_the_machine(catalog);
        rows.extend(known_loops::counts(catalog).into_iter().map(|count| Row {
            status: if count.is_right() { "ok" } else { "failed" },
            detail: format!("{} of {}", count.counted, count.expected),
            name: count.what,
            pmu: Some(count.pmu),
        }));
        let probe = |pmu: &str| Probe { catalog: Rc::clone(catalog), pmu: pmu.into(), last_notice: Arc::default() };
        rows.push(probe("software").check("sampling by timer", |probe| probe.sampling("cpu-clock", "freq=2000", "u")));
        if !catalog.has_core_pmu() {
            let detail = perfql_linux::events::NO_PMU.into();
            rows.push(Row { name: "hardware counters".into(), pmu: None, status: "skipped", detail });
        }
        let allowed = placement::allowed_cpus();
        for pmu in catalog.core_pmus() {
            let is_placed = placement::set_cpus(THIS_THREAD, pmu.cpus.as_ref().unwrap_or(&allowed)).is_ok();
            for (name, check) in HARDWARE_CHECKS {
                job.check_cancelled()?;
                let check = if is_placed { check } else { |_: &Probe| fail!("perfql may not run on these cores") };
                rows.push(probe(&pmu.name).check(name, check));
            }
        }
        output.emit(columns(&rows).into_batch()?)
    }
}

/// What a bug report needs to know. It names neither the host nor the user.
fn about_the_machine(catalog: &Catalog) -> Vec<Row> {
    let model = Model::get();
    let mut cpu = model.name.clone().unwrap_or("unknown".into());
    if let (Some(family), Some(number), Some(stepping)) = (model.family, model.model, model.stepping) {
        cpu += &format!(", family {family:#x}, model {number:#x}, stepping {stepping}");
    }
    if model.has("hypervisor") {
        cpu += ", in a virtual machine";
    }
    let setting = |name| sysfs::text(format!("/proc/sys/kernel/{name}")).unwrap_or("absent".into());
    let status = sysfs::text("/proc/self/status").unwrap_or_default();
    let mut facts = vec![
        ("perfql", format!("{} for {}", env!("CARGO_PKG_VERSION"), std::env::consts::ARCH)),
        ("kernel", format!("{}, nmi_watchdog {}", setting("osrelease"), setting("nmi_watchdog"))),
        ("cpu", cpu),
        (
            "permissions",
            format!(
                "perf_event_paranoid {}, capabilities {}",
                setting("perf_event_paranoid"),
                sysfs::field(&status, "CapEff").unwrap_or("unknown")
            ),
        ),
    ];
    facts.extend(catalog.rdpmc().map(|rdpmc| ("rdpmc", format!("{rdpmc:?}").to_lowercase())));
    facts.into_iter().map(|(name, detail)| Row { name: name.into(), pmu: None, status: "info", detail }).collect()
}

/// Makes checks on the calling thread, which is on the cores of one PMU.
struct Probe {
    catalog: Rc<Catalog>,
    pmu: String,
    last_notice: Arc<LastNotice>,
}

/// Keeps the reason why an event is NULL, which is not for the user's screen here.
#[derive(Default)]
struct LastNotice(Mutex<String>);

impl Observer for LastNotice {
    fn notice(&self, message: &str) {
        *lock(&self.0) = message.split_once(" NULL: ").map_or(message, |(_, cause)| cause).into();
    }

    fn progress(&self, _: &str, _: u64, _: u64) {}
}

impl Probe {
    fn check(&self, name: &str, check: Check) -> Row {
        let (status, detail) = match check(self) {
            Ok(figures) => {
                let is_right = figures.iter().all(|figure| figure.right.contains(&figure.value));
                let described = |Figure { what, value, right }: &Figure| {
                    format!("{what} {} ({} to {})", (value * 1e3).round() / 1e3, right.start(), right.end())
                };
                (if is_right { "ok" } else { "failed" }, figures.iter().map(described).collect::<Vec<_>>().join("; "))
            }
            Err(cause) => ("skipped", cause.to_string()),
        };
        Row { name: name.into(), pmu: Some(self.pmu.clone()), status, detail }
    }

    fn job(&self) -> Job {
        Job { observer: Some(self.last_notice.clone()), ..Job::default() }
    }

    fn refusal(&self) -> Error {
        failure!("{}", lock(&self.last_notice.0))
    }

    /// Counts `work` as `counting` would.
    fn estimates(&self, events: &str, work: impl FnOnce()) -> Result<Vec<Estimate>> {
        let (set, subject, job) = (EventSet::resolve(&self.catalog, &[events])?, Subject::default(), self.job());
        let mut counters = Counters::open(&set, &Ready::this_thread(&subject), None, &job)?;
        if (0..set.shown.len()).all(|column| counters.refusal_of(column).is_some()) {
            return Err(self.refusal());
        }
        counters.enable()?;
        work();
        counters.disable();
        Ok(counters.read(&job)?.into_values().next().unwrap_or_default())
    }

    /// The same for events that must all be counted.
    fn counts<const N: usize>(&self, events: &str, work: impl FnOnce()) -> Result<[f64; N]> {
        let counts: Option<Vec<f64>> = self.estimates(events, work)?.iter().map(|estimate| estimate.count).collect();
        counts.and_then(|counts| counts.try_into().ok()).ok_or_else(|| self.refusal())
    }

    /// Copies of one event under names of their own.
    fn too_many_events(&self) -> String {
        let copies = (0..TOO_MANY_EVENTS).map(|copy| format!("{}/instructions,name=copy{copy}/u", self.pmu));
        copies.collect::<Vec<_>>().join(",")
    }

    /// A count by `rdpmc` must lie between those by `read` just before and after it.
    #[cfg(target_arch = "x86_64")]
    fn rdpmc_against_read(&self) -> Result<Vec<Figure>> {
        use perfql_linux::counter::Counter;
        use perfql_linux::rdpmc::ControlPage;

        const READS: u32 = 1000;
        let set = EventSet::resolve(&self.catalog, &[format!("{}/cycles/uD", self.pmu)])?;
        let cycles = &set.shown[0];
        let attr = cycles.probe(&cycles.encodings[0]).map_err(Error::Failed)?.attr;
        let counter = Counter::open(&attr, Some(THIS_THREAD), None, None).map_err(|errno| failure!("{errno}"))?;
        let page = ControlPage::of(&counter).map_err(|error| failure!("cannot map the counter's page: {error}"))?;
        let read = || counter.read().ok()?.first().copied();
        let mut in_order = 0;
        for _ in 0..READS {
            counted_loop(ROUNDS / READS);
            let (Some(before), Some(count), Some(after)) = (read(), page.count(), read()) else {
                fail!("rdpmc is off, or no counter is free")
            };
            in_order += u32::from(before < count && count < after);
        }
        Ok(vec![figure("share of readings in order", f64::from(in_order) / f64::from(READS), 1.0..=1.0)])
    }

    fn user_and_kernel(&self) -> Result<Vec<Figure>> {
        const PAGES: u32 = 2000;
        let work = || (counted_loop(ROUNDS), touch_fresh_pages(PAGES)).0;
        let [user, kernel, both] = self.counts("{instructions:u,instructions:k,instructions:uk}", work)?;
        Ok(vec![
            figure("user over the loop's instructions", user / LOOP_INSTRUCTIONS, 1.0..=1.05),
            figure("kernel per page fault", kernel / f64::from(PAGES), 100.0..=100_000.0),
            figure("their sum over the total", (user + kernel) / both, 0.99..=1.01),
        ])
    }

    fn group(&self) -> Result<Vec<Figure>> {
        const PAGES: u32 = 500;
        let work = || (counted_loop(ROUNDS), touch_fresh_pages(PAGES)).0;
        let [cycles, instructions, faults] = self.counts("{cycles,instructions,page-faults}:u", work)?;
        Ok(vec![
            figure("instructions over the loop's", instructions / LOOP_INSTRUCTIONS, 1.0..=1.02),
            figure("page faults per page", faults / f64::from(PAGES), 1.0..=1.05),
            figure("instructions per cycle", instructions / cycles, 0.25..=10.0),
        ])
    }

    /// What does not fit must be NULL, and what does must be right.
    fn oversized_group(&self) -> Result<Vec<Figure>> {
        let estimates = self.estimates(&format!("{{{}}}", self.too_many_events()), || counted_loop(ROUNDS))?;
        let counts: Vec<f64> = estimates.iter().filter_map(|estimate| estimate.count).collect();
        let wrong = counts.iter().filter(|count| (*count / LOOP_INSTRUCTIONS - 1.0).abs() > 0.01).count();
        Ok(vec![
            figure("members counted", counts.len() as f64, 0.0..=(TOO_MANY_EVENTS - 1) as f64),
            figure("counted wrongly", wrong as f64, 0.0..=0.0),
        ])
    }

    fn multiplexing(&self) -> Result<Vec<Figure>> {
        let mut loops = 0.0;
        let estimates = self.estimates(&self.too_many_events(), || loops = loop_for(MULTIPLEXING_TIME))?;
        let mean = |part: fn(&Estimate) -> Option<f64>| {
            robust::mean(&estimates.iter().filter_map(part).collect::<Vec<_>>()).unwrap_or(f64::NAN)
        };
        Ok(vec![
            figure("share of the time counted", mean(|estimate| estimate.running), 0.01..=0.95),
            figure("scaled count over the true one", mean(|it| it.count) / (loops * LOOP_INSTRUCTIONS), 0.95..=1.05),
        ])
    }

    /// Each add takes one slot, and the four parts add up to the slots that the thread had: the core's width, or half of
    /// it beside a busy sibling.
    fn top_down(&self) -> Result<Vec<Figure>> {
        let work = || {
            let started = Instant::now();
            while started.elapsed() < SAMPLING_TIME {
                independent_adds(10_000);
            }
        };
        if EventSet::resolve(&self.catalog, &["topdown-*"]).is_err() {
            fail!("this CPU, or its hypervisor, has no counters of pipeline slots");
        }
        let [cycles, instructions, retiring, bad_spec, fe_bound, be_bound] =
            self.counts("cycles:u,instructions:u,topdown-*:u", work)?;
        let slots = retiring + bad_spec + fe_bound + be_bound;
        Ok(vec![
            figure("slots per cycle", slots / cycles, 1.8..=10.5),
            figure("retiring slots per instruction", retiring / instructions, 0.85..=1.15),
            figure("share lost to speculation", bad_spec / slots, 0.0..=0.1),
        ])
    }

    /// The periods must add up to the event's count, and the samples must fall in the loop.
    fn sampling(&self, event: &str, rate: &str, modifiers: &str) -> Result<Vec<Figure>> {
        let set = EventSet::resolve(&self.catalog, &[format!("{event}/{rate}/{modifiers}")])?;
        let mut count = Ok([0.0]);
        let work = || count = self.counts(event, || _ = loop_for(SAMPLING_TIME));
        let sampled = this_thread::sample(&set, work, &self.job())?;
        let [count] = count?;
        if sampled.was_throttled {
            fail!("the kernel throttled the samples; raise kernel.perf_event_max_sample_rate");
        }
        let start = counted_loop as fn(u32) as usize as u64;
        let (mut periods, mut in_loop) = (0.0, 0.0);
        for &(ip, period) in &sampled.samples {
            periods += period as f64;
            if (start..start + LOOP_BYTES).contains(&ip) {
                in_loop += period as f64;
            }
        }
        let mut figures = vec![
            figure("sum of periods over the count", periods / count, 0.85..=1.15),
            figure("share in the loop", in_loop / periods, 0.85..=1.0),
        ];
        if set.shown[0].modifiers.most_precise {
            figures.push(figure("precision", sampled.precision as f64, 0.0..=3.0));
        }
        Ok(figures)
    }
}

/// Gives how many times it ran `counted_loop`.
fn loop_for(time: Duration) -> f64 {
    let (started, mut loops) = (Instant::now(), 0.0);
    while started.elapsed() < time {
        counted_loop(ROUNDS);
        loops += 1.0;
    }
    loops
}
