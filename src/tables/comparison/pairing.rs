//! Which series of `compare`'s input is set against which.

use std::collections::{BTreeMap, BTreeSet};

use perfql_base::columns::LIST_POSITION;
use perfql_base::{Job, Result, fail};

use super::observations::{Group, Numbers, Observations, Texts};
use super::rows::IN_ONE_LIST;

/// Each candidate, after its baseline. The functions of a suite pair with their namesakes.
pub fn pairs(observations: &Observations, baseline: Option<&str>, job: &Job) -> Result<Vec<[Group; 2]>> {
    let (all, by_measurement) = (observations.groups("name")?, observations.groups("measurement_id")?);
    let mut by_symbol = BTreeMap::<_, [Vec<Group>; 2]>::new();
    for (kind, groups) in [&all, &by_measurement].into_iter().enumerate() {
        groups.iter().for_each(|group| by_symbol.entry(group.symbol.clone()).or_default()[kind].push(group.clone()));
    }
    let order = Order::of(observations);
    let mut sets: Vec<_> = by_symbol.into_values().map(|[own, split]| order.candidates(own, split, job)).collect();
    // One suite alone has its functions compared with each other.
    if sets.iter().all(|groups| has_one_name(groups)) {
        sets = vec![order.sorted(all)];
    }
    let mut pairs = Vec::new();
    for groups in sets {
        pairs.extend(pair_up(&groups, baseline, job)?);
    }
    Ok(pairs)
}

fn has_one_name(groups: &[Group]) -> bool {
    groups.iter().all(|group| group.name == groups[0].name)
}

fn pair_up(groups: &[Group], baseline: Option<&str>, job: &Job) -> Result<Vec<[Group; 2]>> {
    let Some(first) = groups.first() else {
        job.notice("there is nothing to compare: the input has no rows");
        return Ok(Vec::new());
    };
    // In a suite, a file stands for each of its functions.
    let is_named = |group: &&Group, name: &str| {
        group.name == name || group.symbol.as_ref().is_some_and(|symbol| group.name == format!("{name}:{symbol}"))
    };
    let baseline = match baseline.map(|name| groups.iter().find(|group| is_named(group, name)).ok_or(name)) {
        None => &first.name,
        Some(Ok(group)) => &group.name,
        Some(Err(name)) => {
            let names = BTreeSet::from_iter(groups.iter().map(|group| group.name.as_str()));
            fail!("no rows are named '{name}'. The names are: {}", Vec::from_iter(names).join(", "));
        }
    };
    if has_one_name(groups) {
        job.notice(format!("there is nothing to compare: all rows have the one name '{baseline}'. {IN_ONE_LIST}"));
    }
    let mut pairs = Vec::new();
    for candidate in groups.iter().filter(|group| group.name != *baseline) {
        let mut of_baseline = groups.iter().filter(|group| group.name == *baseline);
        match of_baseline.clone().find(|group| group.setting == candidate.setting) {
            Some(base) => pairs.push([base.clone(), candidate.clone()]),
            None => job.notice(unmatched(candidate, of_baseline.next())),
        }
    }
    Ok(pairs)
}

/// That of the list which the rows are from, and then of time.
struct Order {
    places_in_list: Numbers,
    times: Texts,
    positions: Numbers,
    measurements: Texts,
}

impl Order {
    fn of(observations: &Observations) -> Self {
        Self {
            places_in_list: observations.numbers(LIST_POSITION),
            times: observations.texts("measured_at"),
            positions: observations.numbers("harness.position"),
            measurements: observations.texts("measurement_id"),
        }
    }

    fn sorted(&self, mut groups: Vec<Group>) -> Vec<Group> {
        let place = |numbers: &Numbers, row: usize| numbers.at(row).map(|number| number as i64);
        let key = |&row: &usize| (place(&self.places_in_list, row), self.times.at(row), place(&self.positions, row));
        groups.sort_by_cached_key(|group| group.rows.iter().map(key).min());
        groups
    }

    /// If all rows share one name but not one measurement, as after a rebuild, the measurements are the candidates.
    fn candidates(&self, groups: Vec<Group>, by_measurement: Vec<Group>, job: &Job) -> Vec<Group> {
        if by_measurement.len() == groups.len() || !has_one_name(&groups) {
            return self.sorted(groups);
        }
        job.notice(format!(
            "all rows are named '{}', so its measurements are numbered in order and compared",
            groups[0].name
        ));
        let (mut seen, mut groups) = (Vec::new(), self.sorted(by_measurement));
        for group in &mut groups {
            let id = self.measurements.at(group.rows[0]);
            seen.extend((!seen.contains(&id)).then_some(id));
            group.name += &format!("#{}", seen.iter().take_while(|earlier| **earlier != id).count() + 1);
        }
        groups
    }
}

fn unmatched(candidate: &Group, baseline: Option<&Group>) -> String {
    let (name, setting) = baseline.map_or(("", ""), |baseline| (&baseline.name, &baseline.setting));
    let only_in = |own: &str, other: &str| {
        let parts: Vec<&str> = own.split(' ').filter(|part| !other.split(' ').any(|theirs| theirs == *part)).collect();
        if parts.concat().is_empty() { "none of that".into() } else { parts.join(" ") }
    };
    format!(
        "a series of '{}' matches none of '{name}' in mode, config, data and call: it has {}, and the baseline's first has {}",
        candidate.name,
        only_in(&candidate.setting, setting),
        only_in(setting, &candidate.setting)
    )
}
