//! Fetches binaries and debug files by build id from debuginfod servers, if the user has allowed it.
//!
//! It shares its cache and its environment variables with the client of elfutils, which GDB and perf use.

use std::collections::HashSet;
use std::fs::Permissions;
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use perfql_base::{Cancel, Job, lock};
use perfql_binary::Elf;
use perfql_linux::contents::Contents;
use perfql_linux::files::OutputFile;
use ureq::tls::{RootCerts, TlsConfig};

use super::keep::OWNER_ONLY;

/// Unless `DEBUGINFOD_TIMEOUT` gives other seconds, a server has this long for each [`PIECE_BYTES`] of its answer.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const PIECE_BYTES: u64 = 100 << 10;
/// Unless `DEBUGINFOD_MAXSIZE` gives other bytes.
const DEFAULT_MAX_BYTES: u64 = 16 << 30;
/// How soon a request to stop is noticed.
const CANCEL_PERIOD: Duration = Duration::from_millis(25);
/// When the thread of a download that was given up ends at the latest.
const LONGEST_DOWNLOAD: Duration = Duration::from_secs(6 * 3600);

static IS_ALLOWED: AtomicBool = AtomicBool::new(false);

/// Lets this process fetch from the servers in `DEBUGINFOD_URLS`. It fails if there are none.
pub fn allow() -> Result<(), String> {
    if servers().is_empty() {
        return Err("--debuginfod needs the addresses of servers in the environment variable DEBUGINFOD_URLS".into());
    }
    IS_ALLOWED.store(true, Ordering::Relaxed);
    Ok(())
}

fn servers() -> Vec<String> {
    let urls = std::env::var("DEBUGINFOD_URLS").unwrap_or_default();
    // elfutils also takes words such as `ima:enforcing` there.
    urls.split_whitespace().filter(|url| url.contains("://")).map(|url| url.trim_end_matches('/').to_owned()).collect()
}

fn positive_setting(name: &str) -> Option<u64> {
    std::env::var(name).ok()?.trim().parse().ok().filter(|number| *number > 0)
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Artifact {
    Executable,
    DebugInfo,
}

impl Artifact {
    fn name(self) -> &'static str {
        match self {
            Self::Executable => "executable",
            Self::DebugInfo => "debuginfo",
        }
    }

    /// Where it is once any client has fetched it.
    pub fn cached(self, build_id: &str) -> Option<PathBuf> {
        let setting = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let usual = || {
            Some(
                setting("XDG_CACHE_HOME")
                    .or_else(|| Some(std::env::home_dir()?.join(".cache")))?
                    .join("debuginfod_client"),
            )
        };
        Some(setting("DEBUGINFOD_CACHE_PATH").or_else(usual)?.join(build_id).join(self.name()))
    }
}

/// The requests of one statement.
pub struct Client {
    job: Job,
    /// Held during a request, so that two threads do not fetch one file.
    state: Mutex<State>,
}

struct State {
    /// Without those that have failed, each of which would cost a time-out for every binary.
    servers: Vec<String>,
    asked: HashSet<(String, Artifact)>,
}

enum Progress {
    Bytes {
        done: u64,
        total: u64,
    },
    /// `None` if the server does not have the file.
    Finished(io::Result<Option<OutputFile>>),
}

impl Client {
    /// `None` unless fetching is allowed.
    pub fn new(job: Job) -> Option<Arc<Self>> {
        let state = || Mutex::new(State { servers: servers(), asked: HashSet::new() });
        IS_ALLOWED.load(Ordering::Relaxed).then(|| Arc::new(Self { job, state: state() }))
    }

    /// Only a file that has the build id is given, or kept.
    pub fn fetch(&self, build_id: &str, artifact: Artifact) -> Option<Elf> {
        let (path, mut state) = (artifact.cached(build_id)?, lock(&self.state));
        if let Some(cached) = read_if(&path, build_id) {
            return Some(cached);
        }
        if !state.asked.insert((build_id.to_owned(), artifact)) {
            return None;
        }
        for server in state.servers.clone() {
            let url = format!("{server}/buildid/{build_id}/{}", artifact.name());
            match self.download(&url, &path).and_then(|file| file.map(|file| publish(file, build_id)).transpose()) {
                Ok(Some(Some(elf))) => return Some(elf),
                Ok(Some(None)) => {
                    self.job.notice(format!(
                        "debuginfod: {} sent a file that lacks the build id {build_id}; it is not used",
                        shown(&server)
                    ));
                }
                Ok(None) => {}
                Err(_) if self.job.cancel.is_requested() => return None,
                Err(error) => {
                    self.job.notice(format!("debuginfod: nothing more is fetched from {}: {error}", shown(&server)));
                    state.servers.retain(|other| *other != server);
                }
            }
        }
        None
    }

    /// The request runs on a thread of its own, so that a silent server delays neither the time-out nor Ctrl-C.
    fn download(&self, url: &str, path: &Path) -> io::Result<Option<OutputFile>> {
        let timeout =
            positive_setting("DEBUGINFOD_TIMEOUT").map_or(DEFAULT_TIMEOUT, Duration::from_secs).min(LONGEST_DOWNLOAD);
        let (sender, receiver) = mpsc::channel();
        let (url, path) = (url.to_owned(), path.to_owned());
        std::thread::Builder::new()
            .spawn(move || _ = sender.send(Progress::Finished(request(&url, &path, &sender))))?;
        let mut last_heard = Instant::now();
        while !self.job.cancel.is_requested() && last_heard.elapsed() < timeout {
            match receiver.recv_timeout(CANCEL_PERIOD) {
                Ok(Progress::Finished(outcome)) => return outcome,
                Ok(Progress::Bytes { done, total }) => {
                    self.job.progress("debuginfod", done, total.max(done));
                    last_heard = Instant::now();
                }
                Err(_) => {}
            }
        }
        Err(io::Error::other(format!(
            "it timed out after {} s. DEBUGINFOD_TIMEOUT sets the seconds",
            timeout.as_secs()
        )))
    }
}

fn request(url: &str, path: &Path, progress: &mpsc::Sender<Progress>) -> io::Result<Option<OutputFile>> {
    #[allow(deprecated, reason = "its successor is a far larger C library, and the workers' TLS uses ring too")]
    let cryptography = rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(cryptography));
    let agent = ureq::Agent::config_builder()
        .tls_config(tls.build())
        .timeout_global(Some(LONGEST_DOWNLOAD))
        .build()
        .new_agent();
    let body = match agent.get(url).call() {
        Ok(response) => response.into_body(),
        Err(ureq::Error::StatusCode(404)) => return Ok(None),
        Err(error) => return Err(error.into_io()),
    };
    let (total, limit) =
        (body.content_length().unwrap_or(0), positive_setting("DEBUGINFOD_MAXSIZE").unwrap_or(DEFAULT_MAX_BYTES));
    let in_cache = |error: io::Error| io::Error::other(format!("cannot write to {}: {error}", path.display()));
    let file = OutputFile::create(path, &Cancel::default()).map_err(in_cache)?;
    let (mut body, mut piece, mut done) = (body.into_reader(), Vec::new(), 0);
    while (&mut body).take(PIECE_BYTES).read_to_end(&mut piece)? > 0 {
        done += piece.len() as u64;
        if done.max(total) > limit {
            return Err(io::Error::other(format!("a file has over {limit} bytes. DEBUGINFOD_MAXSIZE sets that limit")));
        }
        file.file().write_all(&piece).map_err(in_cache)?;
        piece.clear();
        progress.send(Progress::Bytes { done, total }).map_err(|_| io::ErrorKind::Interrupted)?;
    }
    Ok(Some(file))
}

fn read_if(path: &Path, build_id: &str) -> Option<Elf> {
    let elf = Elf::parse(Arc::new(Contents::of(path).ok()?)).ok()?;
    (elf.build_id.as_deref() == Some(build_id)).then_some(elf)
}

/// `None` if the file is not of that build.
fn publish(file: OutputFile, build_id: &str) -> io::Result<Option<Elf>> {
    let Some(elf) = read_if(&perfql_linux::path_of(file.file()), build_id) else { return Ok(None) };
    // elfutils leaves an empty file that nobody may read there, to remember that no server had it.
    file.file().set_permissions(Permissions::from_mode(OWNER_ONLY))?;
    file.commit().map(|()| Some(elf))
}

/// A server's address without the password that it may hold.
fn shown(server: &str) -> &str {
    server.rsplit_once('@').map_or(server, |(_, host)| host)
}
