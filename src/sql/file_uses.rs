//! The files that a statement reads and writes, checked against each other before anything is measured.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::listing::ListingTable;
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::{DdlStatement, LogicalPlan};
use perfql_base::command::Stream;
use perfql_base::{Error, expand_home, failure};
use perfql_code::target::TargetSpelling;
use perfql_linux::files::{OutputFile, StagingFolder, resolve};
use perfql_tables::dataset::plain_files;

use crate::arguments::{Argument, Arguments};
use crate::declaration::{Effect, Source};
use crate::error::external;
use crate::provider::{CsvTable, DerivedTable, FilesTable, ListedTable, MeasuredTable, SampledListing, TwoPlans};
use crate::sources::common::launch;

#[derive(Clone, Debug, PartialEq)]
pub struct FileUse {
    path: PathBuf,
    kind: Kind,
    /// What messages call it: "stdin", "the program".
    role: &'static str,
}

impl FileUse {
    fn input(path: PathBuf) -> Self {
        Self { path, kind: Kind::Read, role: "an input" }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Read,
    /// Emptied when a program starts, and written while it runs.
    Overwritten,
    /// Replaced whole at the end, so the statement may read it too.
    Replaced,
    /// A folder that gets a new file.
    AddedTo,
}

/// The files that a call names in its arguments.
pub fn of_call(source: &Source, arguments: &Arguments) -> Result<Vec<FileUse>> {
    let mut uses = Vec::new();
    let mut add = |path: PathBuf, kind, role| uses.push(FileUse { path, kind, role });
    let texts = |name| arguments.read(name, Argument::texts).map(Option::unwrap_or_default);
    for target in texts("target")? {
        if let Ok(TargetSpelling::InFile { file, .. }) = TargetSpelling::parse(&target) {
            add(expand_home(file), Kind::Read, "the target");
        } else {
            add(expand_home(&target), Kind::Read, "the target");
        }
    }
    for file in texts("file")? {
        add(expand_home(&file), Kind::Read, "an input");
    }
    if source.effect != Effect::Runs {
        return Ok(uses);
    }
    let launch = launch(arguments)?;
    let mut words = launch.args.clone().unwrap_or_default();
    // A command that cannot be found is reported when it is run.
    for (program, argv) in texts("command")?.iter().filter_map(|command| launch.find(command).ok()) {
        add(program, Kind::Read, "the program");
        words.extend(argv.into_iter().skip(1));
    }
    for word in &words {
        // The path in `--input=PATH` too, and those in the script of `sh -c`.
        let value = word.split_once('=').map(|(_, value)| value);
        let parts = word.split(|c: char| c.is_whitespace() || "=<>|&;()'\"".contains(c));
        for path in parts.chain(value).chain([word.as_str()]) {
            add(launch.cwd.clone().unwrap_or_default().join(path), Kind::Read, "an argument of the program");
        }
    }
    if let Some(stdin) = &launch.stdin {
        add(stdin.clone(), Kind::Read, "stdin");
    }
    if let Stream::File(path) = &launch.stdout {
        add(path.clone(), Kind::Overwritten, "stdout");
    }
    // Where both name one file, they share it.
    if let Stream::File(path) = &launch.stderr
        && !launch.has_one_output()
    {
        add(path.clone(), Kind::Overwritten, "stderr");
    }
    if let Some(path) = arguments.read("save", Argument::path)? {
        add(path, if arguments.save_folder(source)?.is_some() { Kind::AddedTo } else { Kind::Replaced }, "save");
    }
    refuse_conflicts(&uses)?;
    Ok(uses)
}

/// Refuses a statement that would destroy one of its own inputs or results, or that has an output it cannot write.
pub fn check_statement(plan: &LogicalPlan) -> Result<()> {
    if matches!(plan, LogicalPlan::Explain(_) | LogicalPlan::Ddl(DdlStatement::CreateView(_))) {
        return Ok(());
    }
    let mut found = Found::default();
    found.search(plan)?;
    if found.uses.iter().any(|used| used.kind == Kind::Overwritten) {
        for table in std::mem::take(&mut found.file_tables) {
            for file in table.dataset.files().unwrap_or_default() {
                found.uses.push(FileUse::input(file.path));
            }
        }
        for pattern in &found.patterns {
            found.uses.extend(plain_files(pattern).unwrap_or_default().into_iter().map(FileUse::input));
        }
    }
    refuse_conflicts(&found.uses)?;
    for FileUse { path, kind, role } in &found.uses {
        let checked = match kind {
            // A COPY opens its output first of all.
            Kind::Replaced if *role == COPY => Ok(()),
            Kind::Replaced => OutputFile::check_recording(path),
            Kind::AddedTo => StagingFolder::create(path).map(drop),
            Kind::Read | Kind::Overwritten => Ok(()),
        };
        checked.map_err(|error| external(failure!("cannot save to {}: {error}", path.display())))?;
    }
    Ok(())
}

const COPY: &str = "the target of COPY";

#[derive(Default)]
struct Found {
    uses: Vec<FileUse>,
    /// Listing their files takes time, which is spent only if it could matter.
    file_tables: Vec<FilesTable>,
    patterns: Vec<String>,
    /// A call in a view or a WITH is in the plan once for each use, and runs once.
    calls: Vec<*const MeasuredTable>,
}

impl Found {
    fn search(&mut self, plan: &LogicalPlan) -> Result<()> {
        plan.apply_with_subqueries(|node| {
            if let LogicalPlan::Copy(copy) = node {
                self.uses.push(FileUse { path: expand_home(&copy.output_url), kind: Kind::Replaced, role: COPY });
            }
            let LogicalPlan::TableScan(scan) = node else { return Ok(TreeNodeRecursion::Continue) };
            let Ok(table) = source_as_provider(&scan.source) else { return Ok(TreeNodeRecursion::Continue) };
            if let Some(call) = table.downcast_ref::<MeasuredTable>() {
                if !self.calls.contains(&Arc::as_ptr(&table).cast()) {
                    self.calls.push(Arc::as_ptr(&table).cast());
                    self.uses.extend(call.file_uses.iter().cloned());
                }
            } else if let Some(SampledListing { listing, totals }) = table.downcast_ref() {
                if let Some(call) = listing.downcast_ref::<MeasuredTable>() {
                    self.uses.extend(call.file_uses.iter().cloned());
                }
                self.search(totals)?;
            } else if let Some(derived) = table.downcast_ref::<DerivedTable>() {
                self.search(derived.input())?;
            } else if let Some(TwoPlans { full, .. }) = table.downcast_ref() {
                self.search(full.input())?;
            } else if let Some(files) = table.downcast_ref::<FilesTable>() {
                self.file_tables.push(files.clone());
            } else if let Some(csv) = table.downcast_ref::<CsvTable>() {
                self.patterns.push(csv.pattern.clone());
            } else if let Some(listed) = table.downcast_ref::<ListedTable>() {
                self.patterns.push(listed.pattern.clone());
            } else if let Some(listing) = table.downcast_ref::<ListingTable>() {
                let paths = listing.table_paths().iter().filter_map(|url| url.get_url().to_file_path().ok());
                self.uses.extend(paths.map(FileUse::input));
            } else if let Some(view) = table.get_logical_plan() {
                self.search(&view)?;
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(())
    }
}

fn refuse_conflicts(uses: &[FileUse]) -> Result<()> {
    for (position, output) in uses.iter().enumerate() {
        for (other_position, other) in uses.iter().enumerate() {
            let is_at_risk = match (output.kind, other.kind) {
                (Kind::Overwritten, _) | (Kind::Replaced, Kind::Replaced) => position != other_position,
                _ => false,
            };
            // A path that does not exist yet holds nothing to lose, and an argument may be just a word.
            let can_be_lost = other.kind != Kind::Read || other.path.exists();
            if is_at_risk && can_be_lost && is_same_file(&output.path, &other.path) {
                let (path, first, second) = (output.path.display(), output.role, other.role);
                let problem = if first == second {
                    format!("{path} is given twice as {first}, and one result would be lost")
                } else {
                    format!("{path} is both {first} and {second}, and writing it would destroy the other")
                };
                return Err(external(Error::Refused(format!("{problem}; give each output a path of its own"))));
            }
        }
    }
    Ok(())
}

/// A device or a pipe holds nothing that could be lost, so it may be named any number of times.
fn is_same_file(first: &Path, second: &Path) -> bool {
    match (first.metadata(), second.metadata()) {
        (Ok(first), Ok(second)) => first.is_file() && (first.dev(), first.ino()) == (second.dev(), second.ino()),
        _ => matches!((resolve(first), resolve(second)), (Ok(first), Ok(second)) if first == second),
    }
}
