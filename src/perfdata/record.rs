//! The frame that every record has.

/// `PERF_RECORD_*`. The kernel writes those below 64, and perf adds the rest.
pub mod kind {
    pub const MMAP: u32 = 1;
    pub const LOST: u32 = 2;
    pub const COMM: u32 = 3;
    pub const EXIT: u32 = 4;
    pub const THROTTLE: u32 = 5;
    pub const FORK: u32 = 7;
    pub const SAMPLE: u32 = 9;
    pub const MMAP2: u32 = 10;
    pub const LOST_SAMPLES: u32 = 13;
    pub const SWITCH: u32 = 14;
    pub const SWITCH_CPU_WIDE: u32 = 15;
    pub const KSYMBOL: u32 = 17;
    pub const ATTR: u32 = 64;
    pub const EVENT_TYPE: u32 = 65;
    pub const TRACING_DATA: u32 = 66;
    pub const BUILD_ID: u32 = 67;
    pub const FINISHED_ROUND: u32 = 68;
    pub const AUXTRACE: u32 = 71;
    pub const EVENT_UPDATE: u32 = 78;
    pub const FEATURE: u32 = 80;
    pub const COMPRESSED: u32 = 81;
    pub const COMPRESSED2: u32 = 83;
}

/// `PERF_RECORD_MISC_*`. A bit's meaning depends on the kind of record.
pub mod misc {
    pub const KERNEL: u16 = 1;
    pub const USER: u16 = 2;
    pub const MMAP_DATA: u16 = 1 << 13;
    pub const COMM_EXEC: u16 = 1 << 13;
    pub const FORK_SYNTHESIZED: u16 = 1 << 13;
    pub const SWITCH_OUT: u16 = 1 << 13;
    pub const SWITCH_OUT_PREEMPT: u16 = 1 << 14;
    pub const MMAP_BUILD_ID: u16 = 1 << 14;
    pub const BUILD_ID_SIZE: u16 = 1 << 15;
    pub const LOST_TO_FILTER: u16 = 1 << 15;
}

pub const HEADER_SIZE: usize = 8;

/// Whose address space an address belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Kernel,
    User,
    /// A guest or the hypervisor, whose maps are not followed.
    Other,
}

#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub kind: u32,
    pub misc: u16,
    pub body: &'a [u8],
}

impl<'a> Record<'a> {
    /// The record at the start of `bytes`, if it is all there.
    #[inline]
    pub fn first(bytes: &'a [u8]) -> Option<Self> {
        let &[k0, k1, k2, k3, m0, m1, s0, s1] = bytes.first_chunk()?;
        let body = bytes.get(HEADER_SIZE..u16::from_le_bytes([s0, s1]).into())?;
        Some(Self { kind: u32::from_le_bytes([k0, k1, k2, k3]), misc: u16::from_le_bytes([m0, m1]), body })
    }

    /// The whole records at the start of `bytes`.
    pub fn all(mut bytes: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let record = Self::first(bytes)?;
            bytes = &bytes[record.size()..];
            Some(record)
        })
    }

    #[inline]
    pub fn size(&self) -> usize {
        HEADER_SIZE + self.body.len()
    }

    #[inline]
    pub fn mode(&self) -> Mode {
        match self.misc & 7 {
            misc::KERNEL => Mode::Kernel,
            misc::USER => Mode::User,
            _ => Mode::Other,
        }
    }

    pub fn append_to(&self, bytes: &mut Vec<u8>) {
        bytes.extend(self.kind.to_le_bytes());
        bytes.extend(self.misc.to_le_bytes());
        bytes.extend((self.size() as u16).to_le_bytes());
        bytes.extend(self.body);
    }
}
