//! Worker processes on loopback, and a relay that stands in the way to one. The cluster benchmark uses it too.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

pub struct Worker {
    pub process: Child,
    pub address: String,
}

impl Worker {
    /// `command` is `perfql worker` with all but its address.
    pub fn start(command: &mut Command) -> Self {
        let mut process = command.args(["--listen", "127.0.0.1:0"]).stderr(Stdio::piped()).spawn().unwrap();
        let mut said = String::new();
        BufReader::new(process.stderr.as_mut().unwrap()).read_line(&mut said).unwrap();
        assert!(said.starts_with("serving"), "{said}");
        Self { process, address: said.split_whitespace().last().unwrap().into() }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

pub struct Relay {
    pub address: String,
    bytes: Arc<AtomicUsize>,
}

impl Relay {
    /// `alter` may change what the worker sends.
    pub fn to(worker: &Worker, alter: fn(&mut [u8])) -> Self {
        let (listener, target) = (TcpListener::bind("127.0.0.1:0").unwrap(), worker.address.clone());
        let relay = Self { address: listener.local_addr().unwrap().to_string(), bytes: Arc::default() };
        let bytes = Arc::clone(&relay.bytes);
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let worker = TcpStream::connect(&target).unwrap();
                pass_on(&client, &worker, |_| {}, Arc::clone(&bytes));
                pass_on(&worker, &client, alter, Arc::clone(&bytes));
            }
        });
        relay
    }

    /// In both directions, since the last call.
    pub fn bytes(&self) -> usize {
        self.bytes.swap(0, Ordering::SeqCst)
    }
}

fn pass_on(from: &TcpStream, to: &TcpStream, alter: fn(&mut [u8]), bytes: Arc<AtomicUsize>) {
    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    to.set_nodelay(true).unwrap();
    std::thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            bytes.fetch_add(count, Ordering::SeqCst);
            alter(&mut buffer[..count]);
            if to.write_all(&buffer[..count]).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    });
}
