//! The records that change what is mapped, which threads there are, and what they are called.

use std::ops::Range;

use crate::cursor::Cursor;
use crate::image::{FileId, Image, ImageKind};
use crate::record::{Mode, Record, kind, misc};

pub struct Change(pub(crate) Effect);

pub(crate) enum Effect {
    /// `pid` is `None` for the kernel.
    Map {
        pid: Option<i32>,
        start: u64,
        length: u64,
        offset: u64,
        image: Box<Image>,
    },
    Name {
        pid: i32,
        tid: i32,
        name: String,
        is_exec: bool,
    },
    /// A task that `already_ran` when the recording began has its own maps listed, and inherits none.
    Fork {
        pid: i32,
        tid: i32,
        parent_pid: i32,
        parent_tid: i32,
        already_ran: bool,
    },
    Exit {
        pid: i32,
        tid: i32,
    },
}

impl Change {
    /// The process, the addresses and the image, if it is a mapping in user space.
    pub fn mapping(&self) -> Option<(i32, Range<u64>, &Image)> {
        match &self.0 {
            Effect::Map { pid, start, length, image, .. } => {
                Some(((*pid)?, *start..start.saturating_add(*length), image))
            }
            _ => None,
        }
    }

    /// `None` for other kinds of record, and for damaged ones.
    pub fn parse(record: Record) -> Option<Self> {
        let mut cursor = Cursor(record.body);
        Some(Self(match record.kind {
            kind::MMAP | kind::MMAP2 => parse_map(record)?,
            kind::COMM => Effect::Name {
                pid: cursor.i32()?,
                tid: cursor.i32()?,
                name: cursor.text(),
                is_exec: record.misc & misc::COMM_EXEC != 0,
            },
            kind::FORK => {
                let (pid, parent_pid, tid, parent_tid) = (cursor.i32()?, cursor.i32()?, cursor.i32()?, cursor.i32()?);
                let already_ran = record.misc & misc::FORK_SYNTHESIZED != 0 || cursor.u64()? == 0;
                Effect::Fork { pid, tid, parent_pid, parent_tid, already_ran }
            }
            kind::EXIT => {
                let (pid, _parent_pid, tid) = (cursor.i32()?, cursor.i32()?, cursor.i32()?);
                Effect::Exit { pid, tid }
            }
            kind::KSYMBOL => {
                const UNREGISTER: u32 = 1 << 16;
                let (start, length, type_and_flags) = (cursor.u64()?, cursor.u32()?.into(), cursor.u32()?);
                if type_and_flags & UNREGISTER != 0 {
                    return None;
                }
                let image = Box::new(Image::new(ImageKind::KernelFunction, cursor.text()));
                Effect::Map { pid: None, start, length, offset: 0, image }
            }
            _ => return None,
        }))
    }
}

fn parse_map(record: Record) -> Option<Effect> {
    let mut cursor = Cursor(record.body);
    let (pid, _tid) = (cursor.i32()?, cursor.i32()?);
    let (start, mut length, offset) = (cursor.u64()?, cursor.u64()?, cursor.u64()?);
    let (mut build_id, mut file_id) = (None, None);
    if record.kind == kind::MMAP2 {
        let mut identity = Cursor(cursor.bytes(24)?);
        if record.misc & misc::MMAP_BUILD_ID != 0 {
            let size = identity.u32()? & 0xff;
            build_id = identity.bytes(size.into()).filter(|id| !id.is_empty()).map(<[u8]>::to_vec);
        } else {
            let device = [identity.u32()?, identity.u32()?];
            file_id = Some(FileId { device, inode: identity.u64()?, generation: identity.u64()? });
        }
        let _protection_and_flags = cursor.u64()?;
    }
    let (pid, mut image) = match record.mode() {
        Mode::Kernel => (None, Image::in_kernel(cursor.text(), offset)),
        Mode::User => {
            let executable = record.misc & misc::MMAP_DATA == 0;
            (Some(pid), Image::in_process(cursor.text(), pid, executable, build_id.is_some()))
        }
        Mode::Other => return None,
    };
    if matches!(image.kind, ImageKind::Kernel { .. }) && (start, length) == (0, 0) {
        // The user who recorded was not allowed to see kernel addresses.
        length = u64::MAX;
    }
    image.build_id = build_id;
    if let ImageKind::File | ImageKind::JitDump = image.kind {
        image.file_id = file_id.filter(|file_id| file_id.inode != 0);
    }
    Some(Effect::Map { pid, start, length, offset, image: Box::new(image) })
}
