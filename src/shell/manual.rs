//! The manual page, from the same declarations as `--help` and `.help`.

use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};
use perfql_sql::function_summaries;

use super::commands::COMMANDS;
use super::reports;

const ENVIRONMENT: [(&str, &str); 3] = [
    ("NO_COLOR", "Turns colour off."),
    ("PERFQL_PAGER, PAGER", "Shows a tall result in the shell; less by default."),
    ("XDG_STATE_HOME", "The shell's history is perfql/history in this folder, by default ~/.local/state."),
];

fn section<'a>(title: &str, entries: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let mut roff = Roff::new();
    roff.control("SH", [title]);
    for (term, meaning) in entries {
        roff.control("TP", []).text([bold(term)]).text([roman(meaning)]);
    }
    roff.to_roff()
}

pub fn page(mut cli: clap::Command) -> String {
    cli = cli.disable_help_subcommand(true);
    let usage = |action: &mut clap::Command| {
        let usage = action.render_usage().to_string();
        (usage.replace("Usage:", "perfql"), action.get_about().map(ToString::to_string).unwrap_or_default())
    };
    let actions: Vec<(String, String)> = cli.clone().get_subcommands_mut().map(usage).collect();
    let (man, mut top, mut end) = (Man::new(cli), Vec::new(), Vec::new());
    let parts = [Man::render_title, Man::render_name_section, Man::render_synopsis_section];
    // Writing to memory cannot fail.
    for render in parts.into_iter().chain([Man::render_description_section, Man::render_options_section]) {
        let _ = render(&man, &mut top);
    }
    let _ = man.render_extra_section(&mut end);
    let functions = function_summaries();
    let scripts: Vec<_> = reports::names().filter_map(|name| Some((name, reports::built_in(name)?))).collect();
    [
        String::from_utf8_lossy(&top).into(),
        section("SUBCOMMANDS", actions.iter().map(|(usage, meaning)| (usage.as_str(), meaning.as_str()))),
        section("REPORTS", scripts.iter().filter_map(|(name, script)| Some((*name, script.heading().next()?)))),
        section("FUNCTIONS", functions.iter().map(|(usage, meaning)| (usage.as_str(), *meaning))),
        section("SHELL", COMMANDS),
        section("ENVIRONMENT", ENVIRONMENT),
        String::from_utf8_lossy(&end).replace(".SH EXTRA", ".SH NOTES"),
    ]
    .concat()
}
