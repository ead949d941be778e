//! Arrow's own file format, also known as Feather.

use std::io::{self, Write};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow::ipc::CompressionType;
use arrow::ipc::writer::{FileWriter, IpcWriteOptions};

use super::portable::Portable;
use super::{Encoder, drain};

pub struct Ipc {
    columns: Portable,
    writer: FileWriter<Vec<u8>>,
}

impl Ipc {
    pub fn new(schema: &SchemaRef) -> io::Result<Self> {
        let columns = Portable::of(schema);
        let options = IpcWriteOptions::default().try_with_compression(Some(CompressionType::LZ4_FRAME));
        let writer =
            options.and_then(|options| FileWriter::try_new_with_options(Vec::new(), &columns.schema(), options));
        Ok(Self { writer: writer.map_err(io::Error::other)?, columns })
    }
}

impl Encoder for Ipc {
    fn write(&mut self, batch: &RecordBatch, out: &mut dyn Write) -> io::Result<()> {
        self.writer.write(&self.columns.convert(batch)?).map_err(io::Error::other)?;
        drain(self.writer.get_mut(), out)
    }

    fn finish(&mut self, out: &mut dyn Write) -> io::Result<()> {
        self.writer.finish().map_err(io::Error::other)?;
        drain(self.writer.get_mut(), out)
    }
}
