//! From the `functions` argument to the functions, regions and labels of the loaded binaries.

use perfql_base::{Result, fail, failure};
use perfql_binary::patch::Tracked;
use perfql_binary::{
    Elf, ElfAddress, LookupError, Symbol, SymbolKind, cold_parent, demangle_without_parameters, labelled_regions,
};
use perfql_code::target::{locate, region_bounds};
use perfql_inject::Module;
use rustc_hash::FxHashSet;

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
            Tracked::Callers { .. } => ElfAddress::default(),
        }
    }
}

fn function(module: usize, symbol: &Symbol) -> Selected {
    let is_indirect = symbol.kind == SymbolKind::IndirectFunction;
    Selected { module, name: symbol.readable_name().into(), tracked: Tracked::Function(symbol.address), is_indirect }
}

/// Every function, region and lone label whose name is wanted.
fn all_of(module: usize, elf: &Elf, wanted: &dyn Fn(&str) -> bool) -> Vec<Selected> {
    // The entry point and the signal return are never called; a cold part belongs to its function.
    let is_called = |symbol: &&Symbol| {
        symbol.address != elf.entry && symbol.name != "__restore_rt" && cold_parent(&symbol.name).is_none()
    };
    let is_function = |symbol: &&Symbol| {
        symbol.kind == SymbolKind::Function || symbol.kind == SymbolKind::IndirectFunction && module > 0
    };
    let functions = elf.symbols().iter().filter(is_function).filter(is_called);
    let is_wanted = |symbol: &&Symbol| {
        wanted(&symbol.name) || wanted(&symbol.readable_name()) || wanted(&demangle_without_parameters(&symbol.name))
    };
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
fn matching(module: usize, elf: &Elf, name: &str) -> Result<Vec<Selected>, LookupError> {
    let error = match one_of(module, elf, name) {
        Ok(found) => return Ok(vec![found]),
        Err(error) => error,
    };
    let pattern = glob::Pattern::new(name).ok();
    let is_shared = matches!(error, LookupError::Ambiguous { .. });
    let wanted = |candidate: &str| {
        pattern.as_ref().is_some_and(|pattern| pattern.matches(candidate))
            || is_shared && candidate.strip_suffix(name).is_some_and(|scope| scope.is_empty() || scope.ends_with("::"))
    };
    let found = all_of(module, elf, &wanted);
    if found.is_empty() { Err(error) } else { Ok(found) }
}

/// The file and the name in `FILE:name`. The colons of a C++ or Rust scope divide nothing.
fn split_file(item: &str) -> Option<(&str, &str)> {
    item.split_once(':').filter(|(_, name)| !name.starts_with(':'))
}

/// Selects from `modules`, of which the first is the executable. A bare name is looked for in them in order.
pub fn select(items: Option<&[String]>, modules: &[Module]) -> Result<Vec<Selected>> {
    let mut selected = if items.is_none() { all_of(0, modules[0].elf(), &|_| true) } else { Vec::new() };
    if items.is_none() && selected.is_empty() {
        fail!(
            "{} has no function symbols; it is stripped. Use a build that has them, or name addresses or library \
             functions: functions => ['0x1140', 'malloc']",
            modules[0].binary.path.display()
        );
    }
    for item in items.unwrap_or_default() {
        let (file, name) = split_file(item).map_or((None, item.as_str()), |(file, name)| (Some(file), name));
        let is_candidate =
            |at: usize, module: &Module| file.map_or(at == 0 || !name.starts_with("0x"), |file| is_named(module, file));
        let candidates = modules.iter().enumerate().filter(|(at, module)| is_candidate(*at, module));
        let mut results =
            candidates.map(|(at, module)| matching(at, module.elf(), name).map_err(|error| (module, error)));
        let Some(first) = results.next() else {
            let loaded: Vec<_> = modules.iter().filter_map(|module| module.binary.path.file_name()?.to_str()).collect();
            fail!("the program does not load {} at start-up; it loads {}", file.unwrap_or_default(), loaded.join(", "));
        };
        let found = first.or_else(|error| results.find_map(Result::ok).ok_or(error));
        selected.extend(found.map_err(|(module, error)| failure!("in {}, {error}", module.binary.path.display()))?);
    }
    Ok(selected)
}

/// Keeps the first name of each function, and one copy of anything that was named twice.
pub fn drop_repeats(selected: &mut Vec<Selected>) {
    let mut seen = FxHashSet::default();
    let name = |item: &Selected| (!matches!(item.tracked, Tracked::Function(_))).then(|| item.name.clone());
    selected.retain(|item| seen.insert((item.module, item.address(), name(item))));
}
