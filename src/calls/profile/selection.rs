//! From the `functions` argument to the functions, regions and labels of the loaded binaries.

use perfql_base::{Result, fail, failure};
use perfql_binary::patch::Tracked;
use perfql_binary::{Elf, ElfAddress, LookupError, Symbol, SymbolKind, cold_parent, labelled_regions};
use perfql_code::target::{locate, region_bounds};
use perfql_inject::Module;
use rustc_hash::FxHashSet;

use super::pattern::Pattern;
use crate::patching::Limit;

/// In place of a file's name, it stands for every binary that has the function.
const EVERY_FILE: &str = "*";
/// Before an item, it leaves out what that names.
const BUT_NOT: char = '!';

/// Whether `file` names a module: by its path, its file's name, or the start of that. So `libz.so.1` and `libz` both
/// name `libz.so.1.2.13`.
fn is_named(module: &Module, file: &str) -> bool {
    let path = &module.binary.path;
    let rest = path.file_name().and_then(|name| name.to_str()?.strip_prefix(file));
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '-']))
        || locate(file).is_ok_and(|found| found == *path)
}

pub struct Selected {
    pub module: usize,
    pub name: String,
    pub tracked: Tracked,
    /// Its address is that of the code that picks the function.
    pub is_indirect: bool,
}

impl Selected {
    pub fn address(&self) -> ElfAddress {
        match &self.tracked {
            Tracked::Function(address) => *address,
            Tracked::Region(region) => region.begins[0],
            Tracked::Label(copies) => copies[0],
            Tracked::Callers { .. } | Tracked::Imports(_) => ElfAddress::default(),
        }
    }

    /// The same for all the names of one function.
    fn identity(&self) -> (usize, ElfAddress, Option<String>) {
        (self.module, self.address(), (!matches!(self.tracked, Tracked::Function(_))).then(|| self.name.clone()))
    }
}

fn function(module: usize, symbol: &Symbol) -> Selected {
    let is_indirect = symbol.kind == SymbolKind::IndirectFunction;
    Selected { module, name: symbol.readable_name().into(), tracked: Tracked::Function(symbol.address), is_indirect }
}

/// Every function, region and lone label whose name matches a pattern, or is `also_wanted`.
fn all_of(
    module: usize,
    elf: &Elf,
    pattern: &Pattern,
    also_wanted: &dyn Fn(&str) -> bool,
    limit: Limit,
) -> Vec<Selected> {
    let wanted = |name: &str| pattern.matches(name) || also_wanted(name);
    // The entry point and the signal return are never called; a cold part belongs to its function.
    let is_called = |symbol: &&Symbol| {
        symbol.address != elf.entry && symbol.name != "__restore_rt" && cold_parent(&symbol.name).is_none()
    };
    let is_function = |symbol: &&Symbol| {
        symbol.kind == SymbolKind::Function || symbol.kind == SymbolKind::IndirectFunction && module > 0
    };
    let functions = elf.symbols().iter().take_while(|_| !limit.is_reached()).filter(is_function).filter(is_called);
    let is_wanted = |symbol: &&Symbol| pattern.matches_symbol(symbol, wanted);
    // Of several names for one function, the one that samples have.
    let preferred = |symbol: &Symbol| {
        elf.function_at(symbol.address)
            .filter(|other| (other.address, other.kind) == (symbol.address, symbol.kind) && is_wanted(other))
    };
    let mut all: Vec<Selected> =
        functions.filter(is_wanted).map(|symbol| function(module, preferred(symbol).unwrap_or(symbol))).collect();
    let regions = labelled_regions(elf.labels());
    let mut named: FxHashSet<&str> =
        regions.iter().filter_map(|region| region_bounds(&region.name)).flat_map(<[&str; 2]>::from).collect();
    let lone = elf.labels().iter().map(|label| &label.name).filter(|name| named.insert(name));
    let names = regions.iter().map(|region| &region.name).chain(lone).filter(|name| wanted(name));
    all.extend(names.filter_map(|name| one_of(module, elf, name).ok()));
    all
}

fn one_of(module: usize, elf: &Elf, name: &str) -> Result<Selected, LookupError> {
    let tracked = match region_bounds(name) {
        Some((begin, end)) => Tracked::Region(elf.find_region(begin, end)?),
        None if elf.labels().iter().any(|label| label.name == name) => Tracked::Label(elf.find_places(name)?),
        None => return Ok(function(module, &elf.find_function(name)?)),
    };
    Ok(Selected { module, name: name.into(), tracked, is_indirect: false })
}

/// What one item of `functions` names in one binary. A name that several functions share selects them all.
fn matching(module: usize, elf: &Elf, name: &str, limit: Limit) -> Vec<Selected> {
    let is_place = region_bounds(name).is_some()
        || name.to_lowercase().starts_with("0x")
        || elf.labels().iter().any(|label| label.name == name);
    if is_place && let Ok(place) = one_of(module, elf, name) {
        return vec![place];
    }
    // Of the names with such characters, only these are not patterns. Looking for one takes demangling every symbol.
    let may_be_name =
        !Pattern::is_one(name) || name.contains(['(', '<', '[']) || name.contains("operator") || name.contains("::{");
    let named = if may_be_name { elf.functions_named(name) } else { Vec::new() };
    let is_in_scope =
        |candidate: &str| candidate.strip_suffix(name).is_some_and(|scope| scope.is_empty() || scope.ends_with("::"));
    match named[..] {
        [symbol] => vec![function(module, symbol)],
        [] if !Pattern::is_one(name) => Vec::new(),
        _ => all_of(module, elf, &Pattern::new(name), &|candidate| !named.is_empty() && is_in_scope(candidate), limit),
    }
}

/// The file and the name in `FILE:name`. The colons of a C++ or Rust scope divide nothing.
fn split_file(item: &str) -> Option<(&str, &str)> {
    item.split_once(':').filter(|(_, name)| !name.starts_with(':'))
}

/// What one item names among `modules`. A bare name is looked for in them in order.
fn named_by(item: &str, modules: &[Module], limit: Limit) -> Result<Vec<Selected>> {
    let (file, name) = split_file(item).map_or((None, item), |(file, name)| (Some(file), name));
    let is_candidate = |(at, module): &(usize, &Module)| match file {
        Some(EVERY_FILE) | None => *at == 0 || !name.starts_with("0x"),
        Some(file) => is_named(module, file),
    };
    let mut found = Vec::new();
    for (at, module) in modules.iter().enumerate().filter(is_candidate) {
        if found.is_empty() || file == Some(EVERY_FILE) {
            found.extend(matching(at, module.elf(), name, limit));
        }
    }
    if !found.is_empty() {
        return Ok(found);
    }
    limit.check()?;
    let Some((at, first)) = modules.iter().enumerate().find(is_candidate) else {
        let loaded: Vec<_> = modules.iter().filter_map(|module| module.binary.path.file_name()?.to_str()).collect();
        fail!("the program does not load {} at start-up; it loads {}", file.unwrap_or_default(), loaded.join(", "));
    };
    let found =
        one_of(at, first.elf(), name).map_err(|error| failure!("in {}, {error}", first.binary.path.display()))?;
    Ok(vec![found])
}

/// Whether some items may name something outside the executable.
pub fn needs_libraries(items: &[String], executable: &Module, limit: Limit) -> bool {
    let is_outside = |item: &str| match split_file(item) {
        Some((file, _)) => !is_named(executable, file),
        None => item != "*" && matching(0, executable.elf(), item, limit).is_empty(),
    };
    items.iter().any(|item| is_outside(item.strip_prefix(BUT_NOT).unwrap_or(item)))
}

/// Selects from `modules`, of which the first is the executable. Unless the items say what, that is all of the executable.
pub fn select(items: &[String], modules: &[Module], limit: Limit) -> Result<Vec<Selected>> {
    let (mut selected, mut left_out) = (Vec::new(), FxHashSet::default());
    for item in items {
        match item.strip_prefix(BUT_NOT) {
            Some(item) => left_out.extend(named_by(item, modules, limit)?.iter().map(Selected::identity)),
            None => selected.extend(named_by(item, modules, limit)?),
        }
    }
    if selected.is_empty() {
        selected = all_of(0, modules[0].elf(), &Pattern::new("*"), &|_| false, limit);
    }
    if selected.is_empty() {
        fail!(
            "{} has no function symbols; it is stripped. Use a build that has them, or name addresses or library \
             functions: functions => ['0x1140', 'malloc']",
            modules[0].binary.path.display()
        );
    }
    selected.retain(|item| !left_out.contains(&item.identity()));
    if selected.is_empty() {
        fail!("every function that was named is also left out");
    }
    Ok(selected)
}

/// Keeps the first name of each function, and one copy of anything that was named twice.
pub fn drop_repeats(selected: &mut Vec<Selected>) {
    let mut seen = FxHashSet::default();
    selected.retain(|item| seen.insert(item.identity()));
}
