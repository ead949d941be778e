//! Scripts: the built-in reports and users' files, with the parameters that their first comment declares.
//!
//! The comment's first line is the description. A line `-- $name = default  meaning` declares a parameter; two spaces
//! end the default, and without `= default` the parameter is required.

use std::path::Path;

use perfql_sql::Parameters;

macro_rules! built_in {
    ($($name:literal,)*) => { &[$(($name, include_str!(concat!("../../queries/", $name, ".sql")))),*] };
}

#[rustfmt::skip]
const BUILT_IN: &[(&str, &str)] = built_in![
    "machine",
    "preflight",
    "compare",
    "regression",
    "latency_throughput",
    "cache_ladder",
    "branch_penalty",
    "alignment",
    "hotspots",
    "lines",
    "callers",
    "annotate",
    "model",
    "diff",
    "stat",
    "topdown",
];

pub struct Script {
    pub name: String,
    pub text: String,
}

struct Declared<'a> {
    name: &'a str,
    default: Option<&'a str>,
    meaning: &'a str,
}

pub fn built_in(name: &str) -> Result<Script, String> {
    let found =
        BUILT_IN.iter().find(|(known, _)| known.replace('_', "-").eq_ignore_ascii_case(&name.replace('_', "-")));
    found.map(|(name, text)| Script { name: format!("{name}.sql"), text: (*text).into() }).ok_or_else(|| {
        let names: Vec<_> = BUILT_IN.iter().map(|(name, _)| *name).collect();
        format!("there is no report '{name}'. The reports are: {}", names.join(", "))
    })
}

pub fn from_file(path: &Path) -> Result<Script, String> {
    let text = std::fs::read_to_string(path).map_err(|error| match error.kind() {
        std::io::ErrorKind::InvalidData => {
            format!("{} is not SQL in UTF-8. To query a file, use -c \"FROM 'FILE'\"", path.display())
        }
        _ => format!("cannot read {}: {error}", path.display()),
    })?;
    Ok(Script { name: path.display().to_string(), text })
}

pub fn listing() -> String {
    let mut listing = String::new();
    for (name, text) in BUILT_IN {
        listing += &format!("{name:<22}{}\n", heading(text).next().unwrap_or_default());
        for Declared { name, default, meaning } in declared(text) {
            let setting = format!("--set {name}={}", default.unwrap_or("..."));
            listing += &format!("{:24}{setting:<32}  {meaning}\n", "");
        }
    }
    listing
}

/// The lines of the comment that a script starts with.
fn heading(text: &str) -> impl Iterator<Item = &str> {
    text.trim_start_matches('\u{feff}').trim_start().lines().map_while(|line| Some(line.strip_prefix("--")?.trim()))
}

fn declared(text: &str) -> impl Iterator<Item = Declared<'_>> {
    heading(text).filter_map(|line| {
        let line = line.strip_prefix('$')?;
        let (name, rest) = line.split_at(line.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(line.len()));
        let (default, meaning) = match rest.trim_start().strip_prefix('=').map(str::trim_start) {
            Some(rest) => rest.split_once("  ").map_or((Some(rest), ""), |(default, meaning)| (Some(default), meaning)),
            None => (None, rest),
        };
        Some(Declared { name, default, meaning: meaning.trim() })
    })
}

impl Script {
    /// The given parameters, and the defaults of the rest.
    pub fn bind(&self, given: &Parameters) -> Result<Parameters, String> {
        let mut all = given.clone();
        for Declared { name, default, meaning } in
            declared(&self.text).filter(|declared| !given.contains_key(declared.name))
        {
            let default = default.ok_or_else(|| format!("{} needs --set {name}=VALUE: {meaning}", self.name))?;
            all.insert(name.into(), default.into());
        }
        Ok(all)
    }
}
