//! The right name for each sample, or none: across rebuilds, containers, stripping and generated code.

mod builds;
mod containers;
mod debuginfod;
mod functions;
mod generated;
mod properties;
mod stacks;
mod stripped;

use std::collections::BTreeMap;

use crate::support::Sandbox;

const CLOCK: &str = "events => 'cpu-clock:u'";

impl Sandbox {
    /// Builds a program that spends a tenth of a second in a function of this name.
    fn build_spinner(&self, program: &str, function: &str, flags: &str) {
        self.sh(&format!("cc -O1 -g -DWORK={function} $FIXTURES/spinner.c {flags} -o {program}"));
    }

    /// How many of some samples have each symbol. Those without one are under `NULL`.
    fn symbol_counts(&self, samples: &str) -> BTreeMap<String, f64> {
        let rows =
            self.rows(&format!("SELECT coalesce(symbol, 'NULL') AS name, count(*) AS n FROM {samples} GROUP BY 1"));
        rows.iter().map(|row| (row["name"].as_str().unwrap().to_owned(), row["n"].as_f64().unwrap())).collect()
    }

    /// For each process that has many of some samples, in order of time, the commonest symbol.
    fn symbols_by_process(&self, samples: &str) -> Vec<String> {
        let rows = self.rows(&format!(
            "SELECT coalesce(symbol, 'NULL') AS name FROM {samples} GROUP BY pid, name HAVING count(*) > 100 ORDER BY min(time)"
        ));
        rows.iter().map(|row| row["name"].as_str().unwrap().to_owned()).collect()
    }
}
