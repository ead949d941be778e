//! The syntax of an event list: commas, braces, `pmu/terms/` and modifiers.

use super::EventError;
use crate::counter::Attr;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Modifiers {
    pub user: bool,
    pub kernel: bool,
    pub hypervisor: bool,
    pub guest: bool,
    pub host: bool,
    pub not_idle: bool,
    pub pinned: bool,
    /// The number of `p`s.
    pub precise: u8,
    /// `P`: as precise as the CPU allows.
    pub most_precise: bool,
    /// `S`: a sample reads the whole group.
    pub sample_read: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rate {
    /// Samples a second.
    Frequency(u64),
    /// Events for each sample.
    Period(u64),
}

/// What is between the slashes of `cpu/event=0x3c,period=1000/` or `cpu-clock/freq=99/`.
#[derive(Default)]
pub(super) struct Terms<'a> {
    /// Those that say which event it is.
    pub selecting: Vec<&'a str>,
    pub label: Option<&'a str>,
    pub rate: Option<Rate>,
}

impl<'a> Terms<'a> {
    pub fn parse(text: &'a str) -> Result<Self, String> {
        let mut terms = Self::default();
        for term in text.split(',').map(str::trim).filter(|term| !term.is_empty()) {
            let count = |text: &str| {
                let number =
                    text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16));
                number
                    .ok()
                    .filter(|number| (1..1 << 62).contains(number))
                    .ok_or(format!("{term} needs a whole number above 0"))
            };
            match term.split_once('=').map(|(name, value)| (name.trim(), value.trim())) {
                Some(("name", label)) => terms.label = Some(label.trim_matches(['\'', '"'])),
                Some(("freq" | "period", _)) if terms.rate.is_some() => {
                    return Err("give one freq or one period".into());
                }
                Some(("freq", value)) => terms.rate = Some(Rate::Frequency(count(value)?)),
                Some(("period", value)) => terms.rate = Some(Rate::Period(count(value)?)),
                _ => terms.selecting.push(term),
            }
        }
        Ok(terms)
    }
}

const LETTERS: &str = "ukhGHIDpPS";

impl Modifiers {
    fn parse(letters: &str) -> Option<Self> {
        let precise = letters.matches('p').count();
        (letters.chars().all(|letter| LETTERS.contains(letter)) && precise <= 3).then(|| Self {
            user: letters.contains('u'),
            kernel: letters.contains('k'),
            hypervisor: letters.contains('h'),
            guest: letters.contains('G'),
            host: letters.contains('H'),
            not_idle: letters.contains('I'),
            pinned: letters.contains('D'),
            precise: precise as u8,
            most_precise: letters.contains('P'),
            sample_read: letters.contains('S'),
        })
    }

    pub fn names_a_level(&self) -> bool {
        self.user || self.kernel || self.hypervisor
    }

    pub(super) fn apply(&self, attr: &mut Attr) {
        if self.names_a_level() {
            attr.set_exclude_user((!self.user).into());
            attr.set_exclude_kernel((!self.kernel).into());
            attr.set_exclude_hv((!self.hypervisor).into());
        }
        if self.guest || self.host {
            attr.set_exclude_guest((!self.guest).into());
            attr.set_exclude_host((!self.host).into());
        }
        attr.set_exclude_idle(self.not_idle.into());
        attr.set_pinned(self.pinned.into());
    }
}

/// One event of a list, not yet looked up.
#[derive(Debug, PartialEq)]
pub(super) struct Spelled {
    /// A name, a pattern, or `pmu/terms/`.
    pub base: String,
    pub letters: String,
    pub modifiers: Modifiers,
}

impl Spelled {
    /// `base` with this event's modifiers.
    pub fn name(&self, base: &str) -> String {
        let colon = if self.letters.is_empty() || base.ends_with('/') { "" } else { ":" };
        format!("{base}{colon}{}", self.letters)
    }
}

/// The events of one item of a list, and whether they stood in braces.
pub(super) type Item = (Vec<Spelled>, bool);

pub(super) fn parse_list(text: &str) -> Result<Vec<Item>, EventError> {
    let item = |item: &str| match item.strip_prefix('{').and_then(|inner| inner.rsplit_once('}')) {
        Some((members, letters)) => {
            let letters = letters.trim().trim_start_matches(':');
            Ok((split(members)?.into_iter().map(|member| parse_one(member, letters)).collect::<Result<_, _>>()?, true))
        }
        None => Ok((vec![parse_one(item, "")?], false)),
    };
    split(text)?.into_iter().map(item).collect()
}

/// The names of the events in a list. A text that is no such list is one name.
pub fn names_in(list: &str) -> Vec<String> {
    let Ok(items) = parse_list(list) else { return vec![list.into()] };
    items.into_iter().flat_map(|(events, _)| events).map(|event| event.name(&event.base)).collect()
}

fn bad(name: &str, problem: impl Into<String>) -> EventError {
    EventError::Bad { name: name.into(), problem: problem.into() }
}

/// Splits at the commas that are in no braces and between no slashes.
fn split(text: &str) -> Result<Vec<&str>, EventError> {
    let (mut depth, mut in_terms) = (0, false);
    let is_separator = |c| {
        depth += i32::from(c == '{') - i32::from(c == '}');
        in_terms ^= c == '/';
        c == ',' && depth == 0 && !in_terms
    };
    let parts: Vec<&str> = text.split(is_separator).map(str::trim).collect();
    match (depth, in_terms) {
        (0, false) if parts.contains(&"") => Err(bad(text, "a name is empty")),
        (0, false) => Ok(parts),
        (_, true) => Err(bad(text, "the closing / is missing; the form is pmu/term=value,.../")),
        _ => Err(bad(text, "its braces do not match")),
    }
}

fn parse_one(text: &str, group_letters: &str) -> Result<Spelled, EventError> {
    if text.contains(['{', '}']) {
        return Err(bad(text, "a group is written {a,b}, and cannot hold another"));
    }
    let (base, letters) = match (text.rfind('/'), text.rsplit_once(':')) {
        (Some(slash), _) => (&text[..=slash], text[slash + 1..].trim_start_matches(':')),
        (None, Some((base, letters))) if Modifiers::parse(letters).is_some() => (base, letters),
        _ => (text, ""),
    };
    let letters = format!("{letters}{group_letters}");
    let modifiers = Modifiers::parse(&letters).ok_or_else(|| bad_modifiers(text))?;
    Ok(Spelled { base: base.into(), letters, modifiers })
}

pub(super) fn bad_modifiers(name: &str) -> EventError {
    bad(name, format!("the modifiers are the letters {LETTERS}, with at most three p"))
}

/// An event's name in snake case: `branch-misses` is `branch_misses`, and `cycles:u` is `cycles_u`.
pub fn column_name(event: &str) -> String {
    let words = event.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("_").to_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_splits_outside_braces_and_slashes() {
        let items = parse_list("cycles:u, {cpu/event=1,umask=2/k,sched:sched_switch}:p").unwrap();
        let names: Vec<Vec<String>> =
            items.iter().map(|(all, _)| all.iter().map(|e| e.name(&e.base)).collect()).collect();
        assert_eq!(names, [vec!["cycles:u"], vec!["cpu/event=1,umask=2/kp", "sched:sched_switch:p"]]);
        for (text, cause) in [
            ("", "a name is empty"),
            ("a,,b", "a name is empty"),
            ("{a", "braces"),
            ("a}", "braces"),
            ("cpu/event=1", "closing /"),
            ("{a,{b}}", "cannot hold another"),
            ("cpu/x/z", "the modifiers"),
            ("{a}:pppp", "the modifiers"),
        ] {
            assert!(parse_list(text).err().is_some_and(|error| error.to_string().contains(cause)), "{text}");
        }
    }

    #[test]
    fn columns_are_snake_case() {
        let columns = ["L1-dcache-loads", "cycles:u", "cpu/event=0x3c/"].map(column_name);
        assert_eq!(columns, ["l1_dcache_loads", "cycles_u", "cpu_event_0x3c"]);
    }
}
