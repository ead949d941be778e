//! From a name as a user writes it to the code or variable that it means.

use crate::{Elf, ElfAddress, Symbol, SymbolKind, demangle, demangle_without_parameters};

#[derive(Debug, thiserror::Error)]
pub enum LookupError {
    #[error("no {what} is named '{name}'{}", hint(nearest, *stripped))]
    Unknown { what: &'static str, name: String, nearest: Vec<String>, stripped: bool },
    #[error("'{name}' is ambiguous; name one of these, or give its address: {}", candidates.join("; "))]
    Ambiguous { name: String, candidates: Vec<String> },
    #[error("{0} is not in the file's code")]
    NotCode(ElfAddress),
}

fn hint(nearest: &[String], stripped: bool) -> String {
    if stripped {
        ". The file is stripped: use a build that has symbols, or give an address".into()
    } else if nearest.is_empty() {
        ". It may have been inlined or removed; symbols(file) lists what is there".into()
    } else {
        format!(". Nearest names: {}", nearest.join(", "))
    }
}

/// The code between two places. A label that the compiler cloned gives several addresses, in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    pub begins: Vec<ElfAddress>,
    pub ends: Vec<ElfAddress>,
}

impl Elf {
    /// The function with this name (plain, mangled or demangled, with or without parameters), or at this hex address.
    pub fn find_function(&self, name: &str) -> Result<Symbol, LookupError> {
        let Some(address) = self.code_address(name)? else {
            return self.find_symbol("function", name, Symbol::is_code).cloned();
        };
        Ok(self.function_at(address).filter(|symbol| symbol.address == address).cloned().unwrap_or_else(|| Symbol {
            name: name.to_owned().into(),
            address,
            size: 0,
            kind: SymbolKind::CodeLabel,
            global: false,
            superseded: false,
        }))
    }

    /// All the functions that [`Self::find_function`] would choose among. It is far quicker to find none.
    pub fn functions_named(&self, name: &str) -> Vec<&Symbol> {
        self.symbols_named(name, Symbol::is_code)
    }

    pub fn find_variable(&self, name: &str) -> Result<&Symbol, LookupError> {
        self.find_symbol("variable", name, |symbol| !symbol.is_code())
    }

    /// The region between two labels, symbols or hex addresses.
    pub fn find_region(&self, begin: &str, end: &str) -> Result<Region, LookupError> {
        Ok(Region { begins: self.find_places(begin)?, ends: self.find_places(end)? })
    }

    /// Every copy of a label, or else the address of a symbol, or a hex address.
    pub fn find_places(&self, name: &str) -> Result<Vec<ElfAddress>, LookupError> {
        let copies: Vec<_> = self.labels().iter().filter(|label| label.name == name).map(|l| l.address).collect();
        if !copies.is_empty() {
            return Ok(copies);
        }
        match self.find_function(name) {
            Ok(symbol) => Ok(vec![symbol.address]),
            Err(LookupError::Unknown { name, mut nearest, stripped, .. }) => {
                nearest.splice(0..0, nearest_names(&name, self.labels().iter().map(|label| &label.name)));
                let stripped = stripped && self.labels().is_empty();
                Err(LookupError::Unknown { what: "label or function", name, nearest, stripped })
            }
            Err(error) => Err(error),
        }
    }

    fn code_address(&self, text: &str) -> Result<Option<ElfAddress>, LookupError> {
        let digits = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"));
        let Some(address) = digits.and_then(|digits| u64::from_str_radix(digits, 16).ok()) else { return Ok(None) };
        // A region may end just past the last instruction.
        let is_code = |address| self.segment_at(ElfAddress(address)).is_some_and(|segment| segment.executable);
        if is_code(address) || is_code(address.wrapping_sub(1)) {
            Ok(Some(ElfAddress(address)))
        } else {
            Err(LookupError::NotCode(ElfAddress(address)))
        }
    }

    fn symbols_named(&self, name: &str, wanted: fn(&Symbol) -> bool) -> Vec<&Symbol> {
        let symbols = || self.symbols().iter().filter(|symbol| wanted(symbol));
        let mut found: Vec<&Symbol> = symbols().filter(|symbol| symbol.name == name).collect();
        if found.is_empty() {
            found = by_readable_name(name, symbols());
        }
        if found.iter().any(|symbol| !symbol.superseded) {
            found.retain(|symbol| !symbol.superseded);
        }
        found.dedup_by_key(|symbol| symbol.address);
        found
    }

    fn find_symbol(&self, what: &'static str, name: &str, wanted: fn(&Symbol) -> bool) -> Result<&Symbol, LookupError> {
        let symbols = || self.symbols().iter().filter(|symbol| wanted(symbol));
        let found = self.symbols_named(name, wanted);
        match found[..] {
            [symbol] => Ok(symbol),
            [] => Err(LookupError::Unknown {
                what,
                name: name.to_owned(),
                nearest: nearest_names(name, symbols().map(|symbol| symbol.readable_name())),
                stripped: symbols().next().is_none(),
            }),
            _ => {
                let describe = |symbol: &&Symbol| format!("{} at {}", symbol.readable_name(), symbol.address);
                let mut candidates: Vec<String> = found.iter().take(20).map(describe).collect();
                if found.len() > candidates.len() {
                    candidates.push(format!("and {} more", found.len() - candidates.len()));
                }
                Err(LookupError::Ambiguous { name: name.to_owned(), candidates })
            }
        }
    }
}

/// Text that the mangled form of a name is sure to hold, so that other symbols need not be demangled, which is slow.
pub fn mangled_part(name: &str) -> Option<&str> {
    // An identifier stands in the mangled name as it is. Operators and `std` names do not.
    let identifier = base_name(name).rsplit("::").next().unwrap_or(name);
    let is_plain = identifier.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    (is_plain && !name.contains("operator") && !name.contains("std::")).then_some(identifier)
}

/// The best matches among mangled symbols: a whole name beats one that lacks its leading scopes.
fn by_readable_name<'a>(name: &str, symbols: impl Iterator<Item = &'a Symbol>) -> Vec<&'a Symbol> {
    let squeeze = |text: &str| text.split_whitespace().collect::<String>();
    let wanted = squeeze(name);
    let in_scope = format!("::{wanted}");
    let identifier = mangled_part(name);
    let (mut whole, mut scoped) = (Vec::new(), Vec::new());
    for symbol in symbols.filter(|symbol| identifier.is_none_or(|part| symbol.name.contains(part))) {
        let full = demangle(&symbol.name);
        // A clone such as `f.isra.0` takes other arguments than `f`, so only its own name finds it.
        if full.contains("[clone ") && !name.contains("[clone ") {
            continue;
        }
        let short = demangle_without_parameters(&symbol.name);
        let without_result = full.find(&*short).map_or(&*full, |at| &full[at..]);
        let spellings = [&*full, without_result, without_result.trim_end_matches(" const"), &short, base_name(&short)];
        let spellings = spellings.map(squeeze);
        if spellings.contains(&wanted) {
            whole.push(symbol);
        } else if spellings.iter().any(|spelling| spelling.ends_with(&in_scope)) {
            scoped.push(symbol);
        }
    }
    if whole.is_empty() { scoped } else { whole }
}

/// The name without the parameter list, template arguments and ABI tag at its end.
fn base_name(name: &str) -> &str {
    let mut name = name.trim().trim_end_matches(" const");
    for (open, close) in [('(', ')'), ('<', '>'), ('[', ']')] {
        if name.ends_with(close) {
            let mut depth = 0;
            let opening = name.rfind(|c| {
                depth += i32::from(c == close) - i32::from(c == open);
                depth == 0
            });
            name = opening.map_or(name, |at| name[..at].trim_end_matches("::"));
        }
    }
    name
}

/// Up to five of `names` that `wanted` may be a mistake for, the likeliest first.
pub fn nearest_names(wanted: &str, names: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<String> {
    let wanted = base_name(wanted).to_lowercase();
    let likeness = |name: &str| {
        let whole = base_name(name).to_lowercase();
        let last = whole.rsplit("::").next().unwrap_or(&whole);
        let of = |part: &str| match part.len() > 2 * wanted.len() + 8 {
            true => 0.0,
            false => strsim::normalized_damerau_levenshtein(&wanted, part),
        };
        let holds_it = if wanted.len() > 2 && last.contains(&wanted) { 0.6 } else { 0.0 };
        of(&whole).max(of(last)).max(holds_it)
    };
    let mut scored: Vec<(f64, String)> = names
        .into_iter()
        .filter_map(|name| Some(likeness(name.as_ref())).filter(|l| *l >= 0.5).map(|l| (l, name.as_ref().to_owned())))
        .collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0).then_with(|| (a.1.len(), &a.1).cmp(&(b.1.len(), &b.1))));
    scored.dedup();
    scored.into_iter().take(5).map(|(_, name)| name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(name: &str) -> Vec<u64> {
        let mangled = ["_ZN2ns3addEii", "_ZN2ns3addEdd", "_ZNK3Box4sizeEv", "_Z5twiceIiET_S0_", "_ZN2ns3addEii.isra.0"];
        let symbol = |(address, name): (u64, &str)| Symbol {
            name: name.to_owned().into(),
            address: ElfAddress(address),
            size: 1,
            kind: SymbolKind::Function,
            global: true,
            superseded: false,
        };
        let symbols: Vec<Symbol> = (0..).zip(mangled).map(symbol).collect();
        by_readable_name(name, symbols.iter()).iter().map(|symbol| symbol.address.0).collect()
    }

    #[test]
    fn cpp_names_match_with_or_without_scope_and_parameters() {
        assert_eq!(matches("ns::add(int,int)"), [0]);
        assert_eq!(matches("add(double, double)"), [1]);
        assert_eq!(matches("add"), [0, 1]);
        for spelling in ["Box::size", "Box::size()", "Box::size() const", "size"] {
            assert_eq!(matches(spelling), [2], "{spelling}");
        }
        for spelling in ["twice", "twice<int>", "twice<int>(int)", "int twice<int>(int)"] {
            assert_eq!(matches(spelling), [3], "{spelling}");
        }
        assert!(matches("dd").is_empty());
    }

    #[test]
    fn nearest_names_put_the_closest_first() {
        assert_eq!(nearest_names("fiz_buzz", ["main", "demo::fizz_buzz", "buzz"]), ["demo::fizz_buzz", "buzz"]);
    }
}
