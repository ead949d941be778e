//! Measures the series of a request: a scout process for each target settles how, then fresh ones give the samples.

mod arguments;
mod baseline;
mod calibrate;
mod collect;
mod copy;
mod dataflow;
mod disturbance;
#[cfg(test)]
mod emulated_pmu;
mod explored;
mod harness;
mod inspect;
mod memory;
mod meter;
mod placement;
mod pmu;
mod pool;
mod probes;
mod readings;
mod reduce;
mod rig;
mod state;
mod stepping;
mod subject;
mod values;

use std::time::Duration;

use perfql_base::{Job, Result};
use perfql_linux::launch::Program;

use self::calibrate::Plan;
use self::disturbance::Quietest;
use self::meter::Meter;
use self::subject::Subject;
use super::request::{Request, Setting};
use super::rows::Series;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// What all the processes of one series have in common.
struct Trial<'a> {
    request: &'a Request,
    setting: &'a Setting,
    meter: &'a Meter,
    template: &'a Program,
    seed: i64,
    job: &'a Job,
}

impl Trial<'_> {
    fn timeout(&self) -> Duration {
        self.request.launch.timeout.unwrap_or(DEFAULT_TIMEOUT)
    }
}

pub fn measure(request: &Request, job: &Job) -> Result<Vec<Series>> {
    measure_with(request, job, &|cpus| Meter::new(request, cpus, job))
}

fn measure_with(request: &Request, job: &Job, new_meter: &dyn Fn(Vec<usize>) -> Result<Meter>) -> Result<Vec<Series>> {
    let subjects = Subject::resolve_all(request, job)?;
    let mut template = request.launch.template()?;
    template.args = request.launch.args.iter().flatten().map(Into::into).collect();
    let settings = request.settings();
    let allowed = perfql_linux::placement::allowed_cpus();
    settings.iter().try_for_each(|setting| placement::check(&setting.state, &allowed))?;

    // One seed and one idea of a quiet machine for the whole call, so that its series can be set side by side.
    let seed = fastrand::i64(0..1 << 31);
    let mut quietest = Quietest::default();
    let mut meters: Vec<(Option<usize>, Meter)> = Vec::new();
    let mut all = Vec::new();
    for (number, setting) in settings.iter().enumerate() {
        job.progress("measuring series", number as u64, settings.len() as u64);
        let cpu = setting.state.cpu;
        let known = meters.iter().position(|(asked, _)| *asked == cpu);
        if known.is_none() {
            meters.push((cpu, new_meter(cpu.map_or_else(|| allowed.clone(), |cpu| vec![cpu]))?));
        }
        let meter = &meters[known.unwrap_or(meters.len() - 1)].1;
        placement::pin_this_thread(&meter.cpus)?;
        let trial =
            Trial { request, setting, meter, template: &template, seed: setting.state.seed.unwrap_or(seed), job };
        let mut plans: Vec<Plan> = Vec::new();
        for subject in &subjects {
            let shared = plans.iter().map(|plan| &plan.pool).find(|pool| pool.description.is_some());
            plans.push(calibrate::plan(&trial, subject, shared)?);
        }
        calibrate::harmonize(&mut plans);
        let collected = collect::collect(&trial, &plans, &mut quietest)?;
        for position in 0..plans.len() {
            all.push(reduce::series(&trial, &plans, position, &collected)?);
        }
    }
    Ok(all)
}
