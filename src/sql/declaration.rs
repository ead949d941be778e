//! How a SQL function is declared. Validation, `.help`, completion and the reference page all come from here.

use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::common::Result;
use datafusion::logical_expr::{AggregateUDF, ScalarUDF};
use perfql_base::Measurement;
use perfql_base::units::Unit;

use crate::arguments::Arguments;

/// A table function.
pub struct Source {
    pub name: &'static str,
    /// Its first sentence stands in lists.
    pub description: &'static str,
    /// In the order in which they can be given without names. Slices let functions share some.
    pub parameters: &'static [&'static [Parameter]],
    /// Names, separated by commas where they share a description. A name in capitals stands for several columns.
    pub columns: &'static [&'static [(&'static str, &'static str)]],
    /// The unit of a column that holds numbers. A struct's field has a dotted name.
    pub units: fn(&str) -> Option<Unit>,
    pub example: &'static str,
    pub effect: Effect,
    /// Checks the arguments. It runs while planning, so it must not start or measure anything.
    pub bind: fn(&Arguments) -> Result<Bound>,
}

impl Source {
    pub fn parameters(&self) -> impl Iterator<Item = &'static Parameter> + use<> {
        self.parameters.iter().copied().flatten()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Reads,
    /// It times something in perfql's own process, so no other measurement may overlap it.
    Times,
    /// It launches or attaches to programs. No other measurement may overlap it, and `--no-run` refuses it.
    Runs,
}

pub struct Parameter {
    pub name: &'static str,
    pub description: &'static str,
    pub required: bool,
    /// A table, subquery, source call or path, not a constant.
    pub takes_rows: bool,
    /// A struct or a list may also be written out in a text, which is how a report gets one from `--set`.
    pub takes_literal_as_text: bool,
    pub offer: Offer,
}

/// What completion offers for a parameter's value.
#[derive(Clone, Copy)]
pub enum Offer {
    Paths,
    /// A path, and after its colon the file's symbols.
    Target,
    Events,
    Boolean,
    Choices(fn() -> Choices),
    /// The keys of a struct, each with its named values.
    Keys(fn() -> Vec<(&'static str, Choices)>),
}

pub type Choices = Vec<&'static str>;

pub fn names_of<T>(choices: &[(&'static str, T)]) -> Choices {
    choices.iter().map(|(name, _)| *name).collect()
}

impl Parameter {
    pub const fn optional(name: &'static str, description: &'static str) -> Self {
        Self {
            name,
            description,
            required: false,
            takes_rows: false,
            takes_literal_as_text: false,
            offer: Offer::Paths,
        }
    }

    pub const fn required(name: &'static str, description: &'static str) -> Self {
        Self { required: true, ..Self::optional(name, description) }
    }

    pub const fn offering(self, offer: Offer) -> Self {
        Self { offer, ..self }
    }

    pub const fn or_as_text(self) -> Self {
        Self { takes_literal_as_text: true, ..self }
    }

    pub const fn rows(self) -> Self {
        Self { takes_rows: true, ..self }
    }
}

/// What a call stands for.
pub enum Bound {
    /// Run once in each statement, when its first row is asked for.
    Measurement(Box<dyn Measurement>),
    Table(Arc<dyn TableProvider>),
}

impl Bound {
    pub fn measurement(measurement: impl Measurement + 'static) -> Result<Self> {
        Ok(Self::Measurement(Box::new(measurement)))
    }
}

/// A scalar or aggregate function.
pub struct Function {
    /// Its name, and its arguments in parentheses.
    pub usage: &'static str,
    pub description: &'static str,
    pub example: &'static str,
    pub implementation: Implementation,
}

impl Function {
    pub fn name(&self) -> &'static str {
        self.usage.split('(').next().unwrap_or(self.usage)
    }
}

/// It is built from the declared name.
pub enum Implementation {
    Scalar(fn(&'static str) -> ScalarUDF),
    Aggregate(fn(&'static str) -> AggregateUDF),
}
