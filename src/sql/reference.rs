//! Help and the reference page, from the declarations.

use crate::declaration::{Function, Source};
use crate::registry::{self, FUNCTIONS, SOURCES};

fn usage(source: &Source) -> String {
    let required = source.parameters().filter(|parameter| parameter.required).map(|parameter| parameter.name);
    let more = source.parameters().any(|parameter| !parameter.required).then_some("...");
    format!("{}({})", source.name, required.chain(more).collect::<Vec<_>>().join(", "))
}

fn tables(source: &Source) -> [(&'static str, Vec<(&'static str, &'static str)>); 2] {
    [
        ("argument", source.parameters().map(|parameter| (parameter.name, parameter.description)).collect()),
        ("column", source.columns.iter().copied().flatten().copied().collect()),
    ]
}

/// Each function's usage, and the first sentence of its description.
pub fn function_summaries() -> Vec<(String, &'static str)> {
    let sentence = |text: &'static str| text.split_inclusive(". ").next().unwrap_or(text).trim_end();
    let sources = SOURCES.iter().map(|source| (usage(source), sentence(source.description)));
    sources.chain(FUNCTIONS.iter().map(|function| (function.usage.into(), sentence(function.description)))).collect()
}

/// All about one function, for a terminal.
pub fn describe_function(name: &str) -> Option<String> {
    let Some(source) = registry::source(name) else {
        let function = FUNCTIONS.iter().find(|function| function.name().eq_ignore_ascii_case(name))?;
        return Some(format!("{}\n  {}\n\n  {}\n", function.usage, function.description, function.example));
    };
    let mut text = format!("{}\n  {}\n", usage(source), source.description);
    for (heading, rows) in tables(source).into_iter().filter(|(_, rows)| !rows.is_empty()) {
        text += &format!("\n{heading}s\n");
        let width = rows.iter().map(|(name, _)| name.len()).max().unwrap_or(0).min(24);
        text.extend(rows.iter().map(|(name, description)| format!("  {name:<width$}  {description}\n")));
    }
    Some(format!("{text}\n  {}\n", source.example))
}

/// docs/reference.md.
pub fn reference_page() -> String {
    let mut page = String::from(
        "# Reference\n\n`perfql reference` writes this page from the functions' declarations. `.help NAME` shows the same in \
         the shell.\nDataFusion's own functions are available too.\n",
    );
    for source in SOURCES {
        page += &format!("\n## {}\n\n{}\n\n```sql\n{};\n```\n", usage(source), source.description, source.example);
        for (heading, rows) in tables(source).into_iter().filter(|(_, rows)| !rows.is_empty()) {
            page += &format!("\n| {heading} | meaning |\n|---|---|\n");
            let row = |(names, meaning): &(&str, &str)| format!("| `{}` | {meaning} |\n", names.replace(", ", "`, `"));
            page.extend(rows.iter().map(row));
        }
    }
    page += "\n## Scalar and aggregate functions\n\n| function | meaning | example |\n|---|---|---|\n";
    let row = |f: &&Function| format!("| `{}` | {} | `{}` |\n", f.usage, f.description, f.example);
    page.extend(FUNCTIONS.iter().map(row));
    page
}
