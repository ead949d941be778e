//! perfql on a pseudo-terminal, typed at as a user would.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use nix::pty::{Winsize, openpty};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

pub const COLUMNS: u16 = 80;
const LINES: u16 = 40;

pub struct Terminal {
    child: Child,
    keyboard: File,
    output: Receiver<Vec<u8>>,
    emulator: vt100::Parser,
    /// All that it has written, with the escapes.
    pub written: Vec<u8>,
}

impl Terminal {
    /// It returns at the first prompt.
    pub fn start(command: &mut Command) -> Self {
        let size = Winsize { ws_row: LINES, ws_col: COLUMNS, ws_xpixel: 0, ws_ypixel: 0 };
        let pty = openpty(&size, None).unwrap();
        let side = || Stdio::from(pty.slave.try_clone().unwrap());
        let child = command.env("TERM", "xterm").stdin(side()).stdout(side()).stderr(side()).spawn().unwrap();
        let keyboard = File::from(pty.master);
        let (mut screen, (sender, output)) = (keyboard.try_clone().unwrap(), channel());
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while screen.read(&mut bytes).is_ok_and(|count| count > 0 && sender.send(bytes[..count].to_vec()).is_ok()) {
            }
        });
        let mut terminal =
            Self { child, keyboard, output, emulator: vt100::Parser::new(LINES, COLUMNS, 0), written: Vec::new() };
        terminal.prompt();
        terminal
    }

    #[track_caller]
    pub fn wait_until(&mut self, is_there: impl Fn(&str) -> bool) -> String {
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            let screen = self.emulator.screen().contents();
            if is_there(screen.trim_end()) {
                return screen;
            }
            let left = deadline.checked_duration_since(Instant::now());
            let Some(Ok(bytes)) = left.map(|left| self.output.recv_timeout(left)) else {
                panic!("it shows:\n{screen}")
            };
            self.emulator.process(&bytes);
            self.written.extend(bytes);
        }
    }

    /// The screen, once it ends in an empty prompt.
    #[track_caller]
    pub fn prompt(&mut self) -> String {
        self.wait_until(|screen| screen.ends_with("\nperfql>"))
    }

    pub fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    /// Empties the line and the screen.
    pub fn clear(&mut self) {
        self.press("\x05\x15\x0c");
        self.wait_until(|screen| screen == "perfql>");
    }

    /// What a line shows on an empty screen.
    #[track_caller]
    pub fn enter(&mut self, line: &str) -> String {
        self.clear();
        self.press(&format!("{line}\r"));
        self.prompt()
    }

    /// As Ctrl-C does while a statement runs.
    pub fn interrupt(&self) {
        kill(Pid::from_raw(self.child.id() as i32), Signal::SIGINT).unwrap();
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
