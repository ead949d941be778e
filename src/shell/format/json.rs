//! JSON that is safe to show on a terminal. JSON itself escapes only the lowest control characters.

use std::io::{self, Write};

use arrow::array::RecordBatch;
use perfql_pictures::is_unprintable;
use perfql_tables::export::{Encoder, Json};

pub struct PrintableJson(pub Json);

impl Encoder for PrintableJson {
    fn write(&mut self, batch: &RecordBatch, out: &mut dyn Write) -> io::Result<()> {
        let mut bytes = Vec::new();
        self.0.write(batch, &mut bytes)?;
        let safe = |c: char| if c > ' ' && is_unprintable(c) { format!("\\u{:04x}", c as u32) } else { c.into() };
        out.write_all(String::from_utf8_lossy(&bytes).chars().map(safe).collect::<String>().as_bytes())
    }

    fn finish(&mut self, out: &mut dyn Write) -> io::Result<()> {
        self.0.finish(out)
    }
}
