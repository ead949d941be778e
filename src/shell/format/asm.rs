//! The `assembly` column as an assembler's input, for llvm-mca.

use std::io::{self, Write};

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, SchemaRef};
use perfql_pictures::printable;

use super::Encoder;

pub struct Asm {
    column: usize,
    started: bool,
}

impl Asm {
    pub fn new(schema: &SchemaRef) -> Result<Self, String> {
        let column = schema
            .index_of("assembly")
            .map_err(|_| "the asm format needs a column named assembly, as analyze() gives")?;
        Ok(Self { column, started: false })
    }
}

impl Encoder for Asm {
    fn write(&mut self, batch: &RecordBatch, out: &mut dyn Write) -> io::Result<()> {
        self.finish(out)?;
        let lines = cast(batch.column(self.column), &DataType::Utf8).map_err(io::Error::other)?;
        lines.as_string::<i32>().iter().flatten().try_for_each(|line| writeln!(out, "{}", printable(line)))
    }

    fn finish(&mut self, out: &mut dyn Write) -> io::Result<()> {
        if std::mem::replace(&mut self.started, true) { Ok(()) } else { writeln!(out, ".intel_syntax noprefix") }
    }
}
