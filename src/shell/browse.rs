//! `.browse`: samples as an interactive profile on a page.

use arrow::array::RecordBatch;
use perfql::Rows;
use perfql_pictures::{Browser, Queries};

use super::engine::{Outcome, Sink};
use super::last_result::Keeper;
use super::{Failed, Shell, messages};

/// While the page is made, this table holds the functions whose instructions it wants.
const WANTED: &str = "functions_to_browse";

impl Sink for Browser {
    fn begin(&mut self, _: &Rows) -> Result<(), Outcome> {
        Ok(())
    }

    fn rows(&mut self, batch: &RecordBatch) -> Result<(), Outcome> {
        self.add(batch).map_err(failed)
    }
}

fn failed(error: perfql_pictures::Error) -> Outcome {
    Outcome::failed(format!(".browse: {error}"))
}

impl Shell {
    /// `samples` is whatever can follow FROM.
    pub(super) fn browse(&mut self, samples: &str) -> Result<(), Failed> {
        if samples.is_empty() {
            return self.fail(".browse needs samples: a table's name, a quoted path or a call");
        }
        if !self.output.is_page() {
            if self.output.screen().is_some() {
                messages::say(
                    "hint",
                    "--format html gives a page with the flame graph, callers, source and instructions",
                );
            }
            return Ok(());
        }
        // The empty row supplies the columns that not all samples have.
        let query = format!(
            "SELECT event, period, frames, state, recording FROM (FROM {samples} \
             UNION ALL BY NAME SELECT NULL::text AS state, NULL::text AS recording WHERE false)"
        );
        let mut browser = Browser::default();
        let ran = self.engine.run(&query, &self.settings.parameters, &mut [&mut browser]);
        self.settle(ran, &query)?;
        self.output.page.collect_notices();
        let added = self.instructions_for(&browser).and_then(|instructions| {
            let queries = Queries {
                definitions: self.output.page.definitions().into(),
                samples: super::page::with_values(samples, &self.settings.parameters),
            };
            let html = browser.html_fragment(&instructions, &queries).map_err(failed)?;
            Ok(self.output.add_to_page(&html)?)
        });
        self.settle(added, "")
    }

    fn instructions_for(&self, browser: &Browser) -> Result<Vec<RecordBatch>, Outcome> {
        let (count, wanted) = browser.functions_to_list().map_err(failed)?;
        if count == 0 {
            return Ok(Vec::new());
        }
        let query = format!(
            "SELECT {} FROM analyze(recording => {WANTED}, top => {count}, max_instructions => {})",
            Browser::INSTRUCTION_COLUMNS,
            Browser::MAX_INSTRUCTIONS
        );
        let mut keeper = Keeper::unbounded();
        // The page itself says which functions have no instructions.
        messages::hold_notices(true);
        let ran =
            self.engine.with_table(WANTED, wanted, || self.engine.run(&query, &Default::default(), &mut [&mut keeper]));
        messages::hold_notices(false);
        messages::take_notices();
        ran?;
        Ok(keeper.into_result().and_then(|result| result.batches).unwrap_or_default())
    }
}
