//! Attributed samples as Arrow columns.

use std::sync::{Arc, LazyLock};

use arrow::array::{
    ArrayRef, ArrowPrimitiveType, BooleanArray, DictionaryArray, ListArray, PrimitiveArray, RecordBatch, StructArray,
    UInt32Array, new_null_array,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{DataType, Int64Type, UInt64Type};
use arrow::error::ArrowError;
use perfql_base::columns::batch_of;
use perfql_perfdata::ThreadState;

use super::decoder::{Pending, Row, signed};
use super::location_table::{Frame, Location, LocationId, LocationTable};
use super::schema::{Column, FrameDetail, Selection, branch_fields, frame_fields, item};
use super::texts::{TextId, Texts};
use super::trace_fields::FieldSources;

type Built = Result<ArrayRef, ArrowError>;

pub(super) struct Batch<'a> {
    pending: &'a Pending,
    locations: &'a [Location],
    first_of_functions: &'a [LocationId],
    frames: &'a [Frame],
    texts: &'a mut Texts,
    recording: TextId,
    /// `None` for a file that has no tracepoints.
    pub field_sources: Option<&'a FieldSources>,
}

impl<'a> Batch<'a> {
    pub fn new(pending: &'a Pending, locations: &'a mut LocationTable, recording: TextId) -> Self {
        Self {
            pending,
            locations: &locations.list,
            first_of_functions: &locations.first_of_functions,
            frames: &locations.frames,
            texts: &mut locations.texts,
            recording,
            field_sources: None,
        }
    }

    pub fn build(mut self, selection: &Selection) -> Result<RecordBatch, ArrowError> {
        let columns = selection.columns.iter().map(|&column| self.column(column, selection));
        let columns = columns.collect::<Result<_, _>>()?;
        batch_of(selection.schema(), columns, self.pending.rows.len())
    }

    fn column(&mut self, column: Column, selection: &Selection) -> Built {
        let detail = selection.frames;
        let (rows, locations, frames, recording) =
            (self.pending.rows.iter(), self.locations, self.frames, self.recording);
        let extras = self.pending.extras.iter();
        let leaves = rows.clone().map(|row| &locations[row.leaf as usize]);
        let innermost = leaves.clone().map(|leaf| &frames[leaf.first_frame as usize]);
        match column {
            Column::Recording => self.texts.column(rows.map(|_| recording)),
            Column::Event => self.texts.column(rows.map(|row| row.event)),
            Column::Time => integers(extras.map(|row| row.time.map(signed))),
            Column::Period => integers(rows.map(|row| row.period)),
            Column::Pid => integers(extras.map(|row| row.pid.map(i64::from))),
            Column::Tid => integers(extras.map(|row| row.tid.map(i64::from))),
            Column::Comm => self.texts.column(rows.map(|row| row.comm)),
            Column::Cpu => integers(extras.map(|row| row.cpu.map(i64::from))),
            Column::Ip => addresses(extras.map(|row| row.ip)),
            Column::File => self.texts.column(leaves.map(|leaf| leaf.file)),
            Column::Dso => self.texts.column(leaves.map(|leaf| leaf.dso)),
            Column::BuildId => self.texts.column(leaves.map(|leaf| leaf.build_id)),
            Column::Address => addresses(innermost.map(|frame| frame.address)),
            Column::Symbol => self.texts.column(leaves.map(|leaf| leaf.symbol)),
            Column::SourceFile => self.texts.column(innermost.map(|frame| frame.source_file)),
            Column::Line => integers(innermost.map(|frame| frame.line.map(i64::from))),
            Column::Stack => {
                let symbols = self.texts.column(self.pending.stacks.iter().map(|&id| locations[id as usize].symbol))?;
                list(rows.map(|row| row.stack_end), symbols, None)
            }
            Column::Frames if detail == FrameDetail::Everything => self.frames(),
            Column::Frames => {
                let items = match selection.has_frame_dictionary {
                    true => self.frame_dictionary(detail)?,
                    false => self.frame_functions(&self.pending.stacks, detail)?,
                };
                list(rows.map(|row| row.stack_end), items, None)
            }
            Column::StackComplete => booleans(extras.map(|row| row.stack_complete)),
            Column::BranchStack => self.branches(),
            Column::DataAddress => addresses(extras.map(|row| row.data_address)),
            Column::Weight => integers(extras.map(|row| row.weight.map(signed))),
            Column::Merged if !self.pending.merged.is_empty() => integers(self.pending.merged.iter().copied()),
            Column::Merged | Column::Folded if self.pending.folded.is_empty() => integers(rows.map(|_| Some(1))),
            Column::Merged | Column::Folded => integers(self.pending.folded.iter().copied().map(Some)),
            Column::State => {
                let names = ThreadState::ALL.map(|state| self.texts.id(state.name()));
                self.texts.column(extras.map(|row| row.state.map_or(TextId::NULL, |state| names[state as usize])))
            }
            Column::Fields => match self.field_sources {
                Some(sources) => sources.column(&selection.trace_fields, &self.pending.payloads),
                None => Ok(new_null_array(&DataType::Struct(selection.trace_fields.clone()), rows.len())),
            },
        }
    }

    fn frames(&mut self) -> Built {
        let (mut frames, mut ends, mut start) = (Vec::<&Frame>::new(), Vec::new(), 0);
        for &Row { stack_end, .. } in &self.pending.rows {
            for &id in &self.pending.stacks[start..stack_end as usize] {
                let Location { first_frame, last_frame, .. } = self.locations[id as usize];
                frames.extend(&self.frames[first_frame as usize..=last_frame as usize]);
            }
            ends.push(frames.len() as u32);
            start = stack_end as usize;
        }
        let columns = vec![
            self.texts.column(frames.iter().map(|frame| frame.file))?,
            addresses(frames.iter().map(|frame| frame.address))?,
            self.texts.column(frames.iter().map(|frame| frame.symbol))?,
            self.texts.column(frames.iter().map(|frame| frame.source_file))?,
            integers(frames.iter().map(|frame| frame.line.map(i64::from)))?,
            booleans(frames.iter().map(|frame| Some(frame.inlined)))?,
            self.texts.column(frames.iter().map(|frame| frame.build_id))?,
            addresses(frames.iter().map(|frame| frame.function_address))?,
            self.texts.column(frames.iter().map(|frame| frame.function_file))?,
        ];
        list(ends.into_iter(), Arc::new(StructArray::try_new(frame_fields(), columns, None)?), None)
    }

    /// The items of all the stacks, as keys into their distinct functions.
    fn frame_dictionary(&mut self, detail: FrameDetail) -> Built {
        const UNSEEN: u32 = u32::MAX;
        let (mut key_of_location, mut distinct) = (vec![UNSEEN; self.locations.len()], Vec::new());
        let mut keys = self.pending.stacks.clone();
        for key in &mut keys {
            let location = *key as usize;
            *key = key_of_location[location];
            if *key == UNSEEN {
                let first = self.first_of_functions[location];
                if key_of_location[first as usize] == UNSEEN {
                    key_of_location[first as usize] = distinct.len() as u32;
                    distinct.push(first);
                }
                *key = key_of_location[first as usize];
                key_of_location[location] = *key;
            }
        }
        let keys = UInt32Array::from(keys);
        Ok(Arc::new(DictionaryArray::try_new(keys, self.frame_functions(&distinct, detail)?)?))
    }

    fn frame_functions(&mut self, frames: &[LocationId], detail: FrameDetail) -> Built {
        let locations = frames.iter().map(|&id| &self.locations[id as usize]);
        // Nobody reads these, so every batch shares one set.
        static UNUSED: LazyLock<[ArrayRef; 4]> = LazyLock::new(|| {
            [DataType::UInt64, DataType::Utf8View, DataType::Int64, DataType::Boolean]
                .map(|kind| new_null_array(&kind, 1 << 16))
        });
        let count = frames.len();
        let [address, source_file, line, inlined] = UNUSED.each_ref().map(|nulls| {
            if count <= nulls.len() { nulls.slice(0, count) } else { new_null_array(nulls.data_type(), count) }
        });
        let function_file = match detail {
            FrameDetail::Functions => Arc::clone(&source_file),
            _ => self.texts.column(locations.clone().map(|location| location.function_file))?,
        };
        let columns = vec![
            self.texts.column(locations.clone().map(|location| location.file))?,
            address,
            self.texts.column(locations.clone().map(|location| location.symbol))?,
            source_file,
            line,
            inlined,
            self.texts.column(locations.clone().map(|location| location.build_id))?,
            addresses(locations.map(|location| location.function_address))?,
            function_file,
        ];
        Ok(Arc::new(StructArray::try_new(frame_fields(), columns, None)?))
    }

    fn branches(&mut self) -> Built {
        let (rows, branches) = (self.pending.extras.iter(), self.pending.branches.iter());
        let columns = vec![
            addresses(branches.clone().map(|(branch, _)| Some(branch.from)))?,
            addresses(branches.clone().map(|(branch, _)| Some(branch.to)))?,
            self.texts.column(branches.clone().map(|(_, [from, _])| *from))?,
            self.texts.column(branches.clone().map(|(_, [_, to])| *to))?,
            booleans(branches.clone().map(|(branch, _)| branch.mispredicted))?,
            integers(branches.map(|(branch, _)| branch.cycles.map(i64::from)))?,
        ];
        let present = rows.clone().map(|row| row.has_branches).collect();
        list(
            rows.map(|row| row.branches_end),
            Arc::new(StructArray::try_new(branch_fields(), columns, None)?),
            Some(present),
        )
    }
}

/// Most columns have no null, and then need no bit set for each row.
fn numbers<T: ArrowPrimitiveType>(values: impl Iterator<Item = Option<T::Native>> + Clone) -> Built {
    let mut has_null = false;
    let filled: Vec<_> =
        values.clone().inspect(|value| has_null |= value.is_none()).map(Option::unwrap_or_default).collect();
    let nulls = has_null.then(|| values.map(|value| value.is_some()).collect());
    Ok(Arc::new(PrimitiveArray::<T>::try_new(filled.into(), nulls)?))
}

fn integers(values: impl Iterator<Item = Option<i64>> + Clone) -> Built {
    numbers::<Int64Type>(values)
}

fn addresses(values: impl Iterator<Item = Option<u64>> + Clone) -> Built {
    numbers::<UInt64Type>(values)
}

fn booleans(values: impl Iterator<Item = Option<bool>>) -> Built {
    Ok(Arc::new(values.collect::<BooleanArray>()))
}

fn list(ends: impl Iterator<Item = u32>, values: ArrayRef, present: Option<NullBuffer>) -> Built {
    let offsets = OffsetBuffer::new(std::iter::once(0).chain(ends.map(|end| end as i32)).collect());
    Ok(Arc::new(ListArray::try_new(item(values.data_type().clone()), offsets, values, present)?))
}
