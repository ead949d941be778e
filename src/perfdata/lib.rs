//! Internal to perfql: perf.data records, process maps and unwinding, read from bytes.
//!
//! A file is read twice. [`Recording::open`] walks it once, to learn what was mapped where and when, and to cut it into
//! chunks. Any number of threads then decode the chunks' samples, in any order, against that [`Timeline`].

mod address_space;
mod attr;
mod brief;
mod call_frames;
mod cursor;
mod error;
mod events;
mod features;
mod frames;
mod header;
mod image;
mod kept;
mod losses;
mod record;
mod recording;
mod sample;
mod sideband;
mod stream;
#[cfg(test)]
mod tests;
mod timeline;
mod tracepoints;
mod unwind;
mod wall_clock;
mod writer;

pub use address_space::{Extent, Mapping, SpaceId};
pub use attr::{Attr, Clock, field};
pub use brief::Brief;
pub use call_frames::{CallFrames, FrameRule, Section};
pub use cursor::Words;
pub use error::{Error, Result};
pub use events::{Event, Events};
pub use features::Metadata;
pub use frames::{CodeAddress, is_address};
pub use header::has_magic;
pub use image::{FileId, Image, ImageId, ImageKind, KERNEL_NAME, jit_map_path};
pub use kept::{CacheKey, KeptFile};
pub use losses::Losses;
pub use record::{Mode, Record, kind};
pub use recording::{ChunkReader, Recording};
pub use sample::{Branch, Details, Sample, SampleDecoder, translate_addresses};
pub use sideband::Change;
pub use stream::{Ending, Source};
pub use timeline::{During, NameId, Timeline};
pub use tracepoints::{FieldKind, IntegerType, TraceField, fields_in_format};
pub use unwind::{Architecture, Step, Unwinder};
pub use wall_clock::{Switch, ThreadState, WALL_CLOCK, WallClock};
pub use writer::{BuildId, Sleeper, Synthesizer, Tracepoint, Writer, tracing_data};
