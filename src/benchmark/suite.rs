//! Suites: a target such as `'FILE:bench_*'` stands for every function that matches.

use std::collections::BTreeMap;

use perfql_base::command::Stream;
use perfql_base::{Job, Result, fail, failure};
use perfql_binary::{SymbolKind, demangle_without_parameters};
use perfql_code::target::{BinaryFile, TargetSpelling, locate};
use perfql_udf::stacks::without_clone_suffix;

use crate::Request;

/// The correction for a suite's size widens every interval, and these make up for it.
const LIST_RUNS: u64 = 20;
const LIST_SAMPLES: u64 = 200;

/// One function of a suite, in each file of the list.
pub struct Member {
    pub symbol: String,
    pub request: Request,
}

/// The file and the pattern of a target that is a suite.
fn pattern_in(target: &str) -> Option<(&str, &str)> {
    let Ok(TargetSpelling::InFile { file, name }) = TargetSpelling::parse(target) else { return None };
    is_pattern(name).then_some((file, name))
}

/// A `*` among parameters or template arguments is a pointer's, and one after `operator` is its name.
fn is_pattern(name: &str) -> bool {
    let mut depth = 0;
    let is_wildcard = |letter: char| {
        depth += i32::from("(<".contains(letter)) - i32::from(")>".contains(letter));
        depth == 0 && "*?".contains(letter)
    };
    !name.contains("operator") && name.contains(is_wildcard)
}

impl Request {
    pub fn is_suite(&self) -> bool {
        self.targets.iter().any(|target| pattern_in(target).is_some())
    }

    pub(crate) fn check_suite(&self) -> Result<()> {
        if !self.is_suite() {
            return Ok(());
        }
        if let Some(single) = self.targets.iter().find(|target| pattern_in(target).is_none()) {
            fail!("a list holds suites or single targets, and not both; '{single}' has no pattern");
        }
        if [&self.launch.stdout, &self.launch.stderr].iter().any(|stream| matches!(stream, Stream::File(_))) {
            fail!("each function of a suite would replace the file of stdout or stderr; pass 'inherit' for those");
        }
        Ok(())
    }

    /// The functions that every file of the list has, in order of name.
    pub(crate) fn members(&self, job: &Job) -> Result<Vec<Member>> {
        let patterns: Vec<_> = self.targets.iter().filter_map(|target| pattern_in(target)).collect();
        let found = patterns.iter().map(|(file, pattern)| matching(file, pattern)).collect::<Result<Vec<_>>>()?;
        let is_shared = |symbol: &&String| found.iter().all(|functions| functions.contains_key(*symbol));
        for ((file, _), functions) in patterns.iter().zip(&found) {
            let unpaired: Vec<&str> = functions.keys().filter(|symbol| !is_shared(symbol)).map(|s| &**s).collect();
            if !unpaired.is_empty() {
                job.notice(format!("left out, since another file lacks them: {} of {file}", unpaired.join(", ")));
            }
        }
        let member = |symbol: &String| {
            let targets = patterns.iter().zip(&found).map(|((file, _), all)| format!("{file}:{}", all[symbol]));
            let name = |(position, (file, _)): (usize, &(&str, &str))| match patterns[..position]
                .iter()
                .filter(|(earlier, _)| earlier == file)
                .count()
            {
                _ if patterns.len() == 1 => symbol.clone(),
                0 => format!("{file}:{symbol}"),
                earlier => format!("{file}:{symbol}#{}", earlier + 1),
            };
            let names = self.names.clone().unwrap_or_else(|| patterns.iter().enumerate().map(name).collect());
            let mut request = Request { targets: targets.collect(), names: Some(names), ..self.clone() };
            if patterns.len() > 1 && self.calls.is_none() && (self.runs, self.samples) == (None, None) {
                (request.runs, request.samples) = (Some(LIST_RUNS), Some(LIST_SAMPLES));
            }
            Member { symbol: symbol.clone(), request }
        };
        let members: Vec<Member> = found[0].keys().filter(is_shared).map(member).collect();
        if members.is_empty() {
            fail!("the suites have no function in common, and functions pair by name");
        }
        Ok(members)
    }
}

/// From the name of each function that matches to the linker's name for it. Only overloads keep their parameters.
fn matching(file: &str, pattern: &str) -> Result<BTreeMap<String, String>> {
    let wanted = glob::Pattern::new(pattern).map_err(|error| failure!("'{pattern}' is no pattern: {}", error.msg))?;
    let mut by_name = BTreeMap::<String, BTreeMap<String, String>>::new();
    for elf in BinaryFile::read_unlinked(&locate(file)?)? {
        let is_function = |kind| matches!(kind, SymbolKind::Function | SymbolKind::IndirectFunction);
        // A compiler's clone takes other arguments than its source says.
        let is_clone = |name: &str| without_clone_suffix(name, |_| true) != name;
        for symbol in elf.symbols().iter().filter(|symbol| is_function(symbol.kind) && !is_clone(&symbol.name)) {
            let name = demangle_without_parameters(&symbol.name);
            if wanted.matches(&name) {
                by_name.entry(name.into()).or_default().insert(symbol.readable_name().into(), symbol.name.to_string());
            }
        }
    }
    if by_name.is_empty() {
        fail!("no function of {file} matches '{pattern}'; symbols('{file}') lists them");
    }
    let mut functions = BTreeMap::new();
    for (name, overloads) in by_name {
        match overloads.len() {
            1 => functions.extend(overloads.into_values().map(|linked| (name.clone(), linked))),
            _ => functions.extend(overloads),
        }
    }
    Ok(functions)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_star_in_a_cpp_name_is_no_wildcard() {
        for name in ["bench_*", "*::bench_?", "<T as Bench>::run_*"] {
            assert!(super::is_pattern(name), "{name}");
        }
        for name in ["parse(char const*)", "sort<int*>", "Matrix::operator*", "plain"] {
            assert!(!super::is_pattern(name), "{name}");
        }
    }
}
