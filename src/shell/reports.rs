//! Scripts: the built-in reports and users' files, with the parameters that their first comment declares.
//!
//! The comment's first line is the description. A line `-- $name = default  meaning` declares a parameter; two spaces
//! end the default, and without `= default` the parameter is required.

use std::path::Path;

use perfql::Parameters;
use perfql_sql::assist::{Kind, did_you_mean, lexemes};
use perfql_sql::expand_home;

use super::{live, messages};

/// As a parameter's default, this is true where a person reads the results, and false for a script.
const FOR_PEOPLE: &str = "$for_people";

macro_rules! built_in {
    ($($name:literal,)*) => { &[$(($name, include_str!(concat!("../../queries/", $name, ".sql")))),*] };
}

#[rustfmt::skip]
const BUILT_IN: &[(&str, &str)] = built_in![
    "overview",
    "top",
    "machine",
    "preflight",
    "self_test",
    "diagnose",
    "compare",
    "regression",
    "compare_commands",
    "regression_commands",
    "latency_throughput",
    "cache_ladder",
    "branch_penalty",
    "alignment",
    "hotspots",
    "flame",
    "lines",
    "callers",
    "annotate",
    "model",
    "diff",
    "waits",
    "syscalls",
    "slow_calls",
    "allocations",
    "stat",
    "topdown",
];

pub struct Script {
    pub name: String,
    pub text: String,
}

pub struct Declared<'a> {
    pub name: &'a str,
    default: Option<&'a str>,
    meaning: &'a str,
}

pub fn names<'a>() -> impl Iterator<Item = &'a str> {
    BUILT_IN.iter().map(|(name, _)| *name)
}

pub fn built_in(name: &str) -> Option<Script> {
    let (name, text) = BUILT_IN.iter().find(|(known, _)| known.eq_ignore_ascii_case(&name.replace('-', "_")))?;
    Some(Script { name: format!("{name}.sql"), text: (*text).into() })
}

/// A built-in report, or else a user's file.
pub fn named(name: &str) -> Result<Script, String> {
    match built_in(name) {
        Some(script) => Ok(script),
        None if name.contains(['/', '.']) => from_file(&expand_home(name)),
        None => {
            let all = names().collect::<Vec<_>>().join(", ");
            Err(format!("there is no report '{name}'{}. The reports are: {all}", did_you_mean(name, names())))
        }
    }
}

pub fn from_file(path: &Path) -> Result<Script, String> {
    const MAX_BYTES: u64 = 256 << 20;
    let text = std::fs::File::open(path)
        .and_then(|file| std::io::read_to_string(std::io::Read::take(file, MAX_BYTES + 1)))
        .map_err(|error| match error.kind() {
            std::io::ErrorKind::InvalidData => {
                format!("{} is not SQL in UTF-8. To query a file, use -c \"FROM 'FILE'\"", path.display())
            }
            _ => format!("cannot read {}: {error}", path.display()),
        })?;
    if text.len() as u64 > MAX_BYTES {
        return Err(format!(
            "{} is over the limit of {} MiB for a script; pipe it in",
            path.display(),
            MAX_BYTES >> 20
        ));
    }
    Ok(Script { name: path.display().to_string(), text })
}

pub fn listing() -> String {
    names().filter_map(|name| Some(built_in(name)?.summary(name))).collect()
}

impl Script {
    /// The lines of the comment that it starts with.
    pub fn heading(&self) -> impl Iterator<Item = &str> {
        let lines = self.text.trim_start_matches('\u{feff}').trim_start().lines();
        lines.map_while(|line| Some(line.strip_prefix("--")?.trim()))
    }

    pub fn declared(&self) -> impl Iterator<Item = Declared<'_>> {
        self.heading().filter_map(|line| {
            let line = line.strip_prefix('$')?;
            let (name, rest) =
                line.split_at(line.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(line.len()));
            let Some(rest) = rest.trim_start().strip_prefix('=').map(str::trim_start) else {
                return Some(Declared { name, default: None, meaning: rest.trim() });
            };
            let (default, meaning) = rest.split_once("  ").unwrap_or((rest, ""));
            Some(Declared { name, default: Some(if default == "''" { "" } else { default }), meaning: meaning.trim() })
        })
    }

    pub fn declares(&self, name: &str) -> bool {
        self.declared().any(|declared| declared.name == name)
    }

    fn used_parameters(&self) -> Vec<&str> {
        lexemes(&self.text).iter().filter(|word| word.kind == Kind::Parameter).map(|word| &word.text[1..]).collect()
    }

    /// Whether it reads a parameter, or runs another script that may.
    pub fn uses(&self, name: &str) -> bool {
        self.used_parameters().contains(&name) || self.text.lines().any(|line| line.trim_start().starts_with(".re"))
    }

    /// Its description and parameters.
    pub fn summary(&self, name: &str) -> String {
        let mut text = format!("{name:<18}  {}\n", self.heading().next().unwrap_or_default());
        for Declared { name, default, meaning } in self.declared() {
            let setting = format!("--set {name}={}", perfql_pictures::fitted(default.unwrap_or("..."), 16));
            text += &format!("    {setting:<28}  {meaning}\n");
        }
        if let [first, others @ ..] = &live::subjects(self)[..] {
            let (setting, others) = (format!("--set {first}=..."), others.join(" or "));
            text += &format!("    {setting:<28}  or {others}, to sample now; then also {}\n", live::OPTIONS.join(", "));
        }
        text
    }

    /// `compare` and `regression` are about whole programs when they are given commands and no targets.
    pub fn suited_to<'a>(self, given: impl Iterator<Item = &'a String>) -> Self {
        let given: Vec<&str> = given.map(String::as_str).collect();
        let name = self.name.trim_end_matches(".sql");
        let is_built_in = built_in(name).is_some_and(|own| own.text == self.text);
        if is_built_in
            && !given.contains(&"old")
            && given.iter().any(|name| ["old_command", "new_command"].contains(name))
        {
            return built_in(&format!("{name}_commands")).unwrap_or(self);
        }
        self
    }

    /// The given parameters, and the defaults of the rest.
    pub fn bind(&self, mut parameters: Parameters, is_for_people: bool) -> Result<Parameters, String> {
        for Declared { name, default, meaning } in self.declared() {
            if !parameters.contains_key(name) {
                let default = default.ok_or_else(|| format!("{} needs --set {name}=VALUE: {meaning}", self.name))?;
                let value = if default == FOR_PEOPLE { is_for_people.to_string() } else { default.into() };
                parameters.insert(name.into(), value);
            }
        }
        Ok(parameters)
    }

    /// With a mistyped name, a report would quietly answer for its default.
    pub fn note_unused<'a>(&self, given: impl Iterator<Item = &'a String>) {
        for name in given.filter(|name| !self.uses(name)) {
            let used = [self.used_parameters(), live::subjects(self)].concat();
            messages::say("notice", &format!("{} does not use ${name}{}", self.name, did_you_mean(name, &used)));
        }
    }
}
