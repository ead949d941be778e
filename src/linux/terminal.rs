//! The size of a terminal.

use std::os::fd::{AsFd, AsRawFd};

#[derive(Clone, Copy, Debug)]
pub struct Size {
    pub columns: usize,
    pub lines: usize,
}

/// `None` if the stream is no terminal, or one that was never told its size.
pub fn size_of(stream: impl AsFd) -> Option<Size> {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the descriptor is open for the call, and TIOCGWINSZ writes one `winsize`.
    let is_known = unsafe { libc::ioctl(stream.as_fd().as_raw_fd(), libc::TIOCGWINSZ, &mut size) } == 0;
    (is_known && size.ws_col > 0 && size.ws_row > 0)
        .then_some(Size { columns: size.ws_col.into(), lines: size.ws_row.into() })
}
