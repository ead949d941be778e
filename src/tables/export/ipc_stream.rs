//! Arrow's streaming format, which a reader can take from a pipe.

use std::io::{self, Write};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow::ipc::writer::StreamWriter;

use super::portable::Portable;
use super::{Encoder, drain};

pub struct IpcStream {
    columns: Portable,
    writer: StreamWriter<Vec<u8>>,
}

impl IpcStream {
    pub fn new(schema: &SchemaRef) -> io::Result<Self> {
        let columns = Portable::of(schema);
        Ok(Self { writer: StreamWriter::try_new(Vec::new(), &columns.schema()).map_err(io::Error::other)?, columns })
    }
}

impl Encoder for IpcStream {
    fn write(&mut self, batch: &RecordBatch, out: &mut dyn Write) -> io::Result<()> {
        self.writer.write(&self.columns.convert(batch)?).map_err(io::Error::other)?;
        drain(self.writer.get_mut(), out)
    }

    fn finish(&mut self, out: &mut dyn Write) -> io::Result<()> {
        self.writer.finish().map_err(io::Error::other)?;
        drain(self.writer.get_mut(), out)
    }
}
