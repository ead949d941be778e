//! Patterns for names, as a shell has them: `*`, `?`, `[abc]` and `{this,that}`.

use perfql_binary::{Symbol, demangle_without_parameters, mangled_part};

/// Braces stand for themselves past this many alternatives.
const MAX_ALTERNATIVES: usize = 4096;

pub struct Pattern {
    alternatives: Vec<glob::Pattern>,
    /// Text of which a matching symbol's mangled name has some, if that is known.
    mangled_parts: Option<Vec<String>>,
}

/// The positions of the commas and the closing brace that go with the brace at the start of `text`.
fn ends_of_choices(text: &str) -> Option<Vec<usize>> {
    let (mut depth, mut ends) = (0, Vec::new());
    for (at, character) in text.char_indices() {
        depth += i32::from(character == '{') - i32::from(character == '}');
        if depth == 0 || depth == 1 && character == ',' {
            ends.push(at);
        }
        if depth == 0 {
            return Some(ends);
        }
    }
    None
}

/// Adds what a pattern gives for each choice in its braces. Those without a comma, as in `{{closure}}`, stand for themselves.
fn expand(pattern: &str, all: &mut Vec<String>) {
    let with_choices = |(open, _)| Some((open, ends_of_choices(&pattern[open..]).filter(|ends| ends.len() > 1)?));
    match pattern.match_indices('{').find_map(with_choices) {
        Some((open, ends)) if all.len() < MAX_ALTERNATIVES => {
            let (before, group) = pattern.split_at(open);
            let (after, mut start) = (&group[ends[ends.len() - 1] + 1..], 1);
            for end in ends {
                expand(&format!("{before}{}{after}", &group[start..end]), all);
                start = end + 1;
            }
        }
        _ => all.push(pattern.to_owned()),
    }
}

impl Pattern {
    pub fn is_one(text: &str) -> bool {
        text.contains(['*', '?', '[', '{'])
    }

    pub fn new(text: &str) -> Self {
        let mut texts = Vec::new();
        expand(text, &mut texts);
        let part = |text: &String| if Self::is_one(text) { None } else { mangled_part(text).map(String::from) };
        let mut mangled_parts: Option<Vec<String>> = texts.iter().map(part).collect();
        if let Some(parts) = &mut mangled_parts {
            let all = parts.clone();
            parts.retain(|part| !all.iter().any(|shorter| shorter != part && part.contains(shorter)));
        }
        // A lambda's name may have a comma in braces.
        if mangled_parts.is_none() && texts.len() > 1 {
            texts.push(text.to_owned());
        }
        Self { alternatives: texts.iter().filter_map(|text| glob::Pattern::new(text).ok()).collect(), mangled_parts }
    }

    pub fn matches(&self, name: &str) -> bool {
        self.alternatives.iter().any(|pattern| pattern.as_str() == "*" || pattern.matches(name))
    }

    /// Whether `is_match` holds for any spelling of a symbol's name. Demangling is slow, so it is spared where it can be.
    pub fn matches_symbol(&self, symbol: &Symbol, is_match: impl Fn(&str) -> bool) -> bool {
        let name = &*symbol.name;
        self.mangled_parts.as_ref().is_none_or(|parts| parts.iter().any(|part| name.contains(part)))
            && (is_match(name) || is_match(&symbol.readable_name()) || is_match(&demangle_without_parameters(name)))
    }
}

#[cfg(test)]
mod tests {
    use super::Pattern;

    #[test]
    fn braces_give_choices_and_those_of_closures_stand_for_themselves() {
        let allocators = Pattern::new("{{,je_}{malloc,free},new}");
        assert!(["malloc", "je_free", "new"].iter().all(|name| allocators.matches(name)) && !allocators.matches("je_"));
        assert!(Pattern::new("main::{{closure}}*").matches("main::{{closure}}"));
        assert!(Pattern::new("*{lambda(int, int)#1}*").matches("f()::{lambda(int, int)#1}::operator()"));
    }
}
