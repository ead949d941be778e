//! Gathers the calls that have ended, adds them up by site, and takes out the times that the probes have swamped.

use perfql_base::Job;

use super::call::{Call, Ending, Sink, Spent};
use super::rows::{Ended, Summed, Total};
use super::some_of;
use crate::Site;

/// A function is worth leaving out if its calls take less than this many probes do.
const TINY_CALL_PROBES: f64 = 4.0;
/// The notice names the tiny functions that together have this share of all such calls.
const SHARE_NAMED: f64 = 0.9;

/// What has happened to any call of a site.
#[derive(Clone, Copy, Default)]
struct Mishaps {
    was_cut_short: bool,
    has_lost_result: bool,
    has_unseen_end: bool,
    was_swamped: bool,
    was_stopped: bool,
}

pub struct Collected<const N: usize> {
    /// Those that have yet to be emitted. For a summary none is kept.
    calls: Option<Vec<Ended<N>>>,
    totals: Vec<Total<N>>,
    mishaps: Vec<Mishaps>,
    /// Whether each channel counts time or cycles. The probes hardly disturb the others.
    is_time: [bool; N],
}

impl<const N: usize> Sink<N> for Collected<N> {
    #[inline(always)]
    fn end(&mut self, call: Call<N>, ending: Ending, thread: (i32, i32)) {
        if ending != Ending::Return {
            let mishaps = &mut self.mishaps[call.site as usize];
            mishaps.was_cut_short |= ending == Ending::Jump;
            mishaps.has_lost_result |=
                ending == Ending::Jump && call.values.as_ref().is_some_and(|it| it.result.is_none());
            mishaps.has_unseen_end |= ending == Ending::UnseenUnwind;
        }
        let total = &mut self.totals[call.site as usize];
        total.calls += 1;
        total.exclusive.add(&call.exclusive);
        if !call.is_recursive {
            total.inclusive.add(&call.inclusive);
        }
        if let Some(calls) = &mut self.calls {
            calls.push(Ended { call, ending, thread, caller: None });
        }
    }
}

impl<const N: usize> Collected<N> {
    pub fn new(sites: usize, summary: bool, is_time: [bool; N]) -> Self {
        let total = |site| Total { site, calls: 0, inclusive: Spent::NOTHING, exclusive: Spent::NOTHING };
        let (totals, mishaps) = ((0..sites as u32).map(total).collect(), vec![Mishaps::default(); sites]);
        Self { calls: (!summary).then(Vec::new), totals, mishaps, is_time }
    }

    pub fn waiting(&self) -> usize {
        self.calls.as_ref().map_or(0, Vec::len)
    }

    /// Takes the swamped times out of what so many calls of a site have spent.
    #[inline(always)]
    pub fn censor(&mut self, site: u32, calls: u64, spent: &mut Spent<N>, probe_cost: &[f64; N]) {
        for (channel, cost) in probe_cost.iter().enumerate() {
            if self.is_time[channel] && spent.is_swamped(calls, channel, *cost) {
                spent.channels[channel] = f64::NAN;
                let Mishaps { was_stopped, was_swamped, .. } = &mut self.mishaps[site as usize];
                *if spent.is_uncertain_by_stops() { was_stopped } else { was_swamped } = true;
            }
        }
    }

    /// The calls that have ended since the last time.
    pub fn take_calls(&mut self, probe_cost: &[f64; N]) -> Vec<Ended<N>> {
        let Some(waiting) = &mut self.calls else { return Vec::new() };
        let mut calls = std::mem::replace(waiting, Vec::with_capacity(waiting.len()));
        for Ended { call, ending, .. } in &mut calls {
            if *ending == Ending::Detach {
                (call.inclusive, call.exclusive) = (Spent::UNKNOWN, Spent::UNKNOWN);
            }
            self.censor(call.site, 1, &mut call.inclusive, probe_cost);
            self.censor(call.site, 1, &mut call.exclusive, probe_cost);
        }
        calls
    }

    /// The sites that were called, the costliest first.
    pub fn summary(&mut self, probe_cost: &[f64; N]) -> Vec<Summed<N>> {
        let (is_time, mut rows) = (self.is_time, Vec::new());
        let uncertainty = |spent: Spent<N>| {
            let is_known = |channel: usize| is_time[channel] && !spent.channels[channel].is_nan();
            std::array::from_fn(|at| if is_known(at) { spent.uncertainty(probe_cost[at]) } else { f64::NAN })
        };
        for mut total in Vec::from_iter(self.totals.iter().filter(|total| total.calls > 0).copied()) {
            let uncertainties = [total.inclusive, total.exclusive].map(uncertainty);
            self.censor(total.site, total.calls, &mut total.inclusive, probe_cost);
            self.censor(total.site, total.calls, &mut total.exclusive, probe_cost);
            rows.push(Summed { total, uncertainties });
        }
        let cost = |row: &Summed<N>| row.total.exclusive.channels[0].max(0.0);
        rows.sort_by(|a, b| cost(b).total_cmp(&cost(a)));
        rows
    }

    /// The functions with the most calls, most first: the short ones, if there are any.
    fn tiny_functions<'a>(&self, sites: &'a [Site], probe_cost: f64) -> Vec<&'a str> {
        let is_tiny = |total: &&Total<N>| {
            let stretches = total.exclusive.stretches as f64;
            total.calls > 1 && total.exclusive.channels[0] < TINY_CALL_PROBES * probe_cost * stretches
        };
        let mut tiny: Vec<&Total<N>> = self.totals.iter().filter(is_tiny).collect();
        if tiny.is_empty() {
            tiny.extend(self.totals.iter().filter(|total| total.calls > 1));
        }
        tiny.sort_by_key(|total| std::cmp::Reverse(total.calls));
        let mut left = SHARE_NAMED * tiny.iter().map(|total| total.calls as f64).sum::<f64>();
        let mut names = Vec::new();
        for total in tiny {
            if left > 0.0 {
                names.push(sites[total.site as usize].name.as_str());
            }
            left -= total.calls as f64;
        }
        names
    }

    fn names_with(&self, sites: &[Site], mishap: fn(&Mishaps) -> bool) -> Option<String> {
        let found = sites.iter().zip(&self.mishaps).filter(|(_, mishaps)| mishap(mishaps));
        let names: Vec<&str> = found.map(|(site, _)| site.name.as_str()).collect();
        (!names.is_empty()).then(|| some_of(&names))
    }

    pub fn report_results(&self, sites: &[Site], job: &Job) {
        if let Some(names) = self.names_with(sites, |mishaps| mishaps.has_lost_result) {
            job.notice(format!(
                "result is NULL for calls that end in a tail call whose return cannot be seen: {names}"
            ));
        }
    }

    /// Says which times are missing or partial, and why. `argument` is the one that selects the functions.
    pub fn report_times(&self, sites: &[Site], probe_cost: f64, argument: &str, job: &Job) {
        if let Some(names) = self.names_with(sites, |mishaps| mishaps.was_cut_short) {
            job.notice(format!(
                "some calls are measured only up to a tail call whose return cannot be seen (ended_by = 'jump'); \
                 -fno-optimize-sibling-calls avoids that: {names}"
            ));
        }
        if let Some(names) = self.names_with(sites, |mishaps| mishaps.has_unseen_end) {
            job.notice(format!(
                "times are NULL for calls that were left for code without probes, by an exception, longjmp or a switch \
                 of stacks; track the function that catches it too: {names}"
            ));
        }
        if let Some(names) = self.names_with(sites, |mishaps| mishaps.was_stopped) {
            job.notice(format!(
                "times are NULL for short calls that got a signal or started a thread, since the program then stops \
                 for perfql; sampling() does not stop it: {names}"
            ));
        }
        if let Some(names) = self.names_with(sites, |mishaps| mishaps.was_swamped) {
            let tiny = self.tiny_functions(sites, probe_cost);
            job.notice(format!(
                "times are NULL where the probes of short callees leave them more uncertain than they are large: in \
                 {names}. Add '!NAME' to {argument} to leave out each of these: {}",
                some_of(&tiny)
            ));
        }
    }
}
