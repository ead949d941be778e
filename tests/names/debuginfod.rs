//! `--debuginfod`, against a server on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use crate::support::recording::with_perf;
use crate::support::{PERFQL, Sandbox};

/// Serves the files under a folder. Gives its address, and the paths that it has been asked for.
fn serve(folder: PathBuf) -> (String, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (url, requests) = (format!("http://{}", listener.local_addr().unwrap()), Arc::<Mutex<Vec<String>>>::default());
    let log = Arc::clone(&requests);
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let head: Vec<_> =
                BufReader::new(&client).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let path = head[0].split(' ').nth(1).unwrap();
            log.lock().unwrap().push(path.to_owned());
            let (status, body) =
                std::fs::read(folder.join(&path[1..])).map_or(("404 Not Found", Vec::new()), |body| ("200 OK", body));
            let head = format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len());
            _ = client.write_all(&[head.as_bytes(), &body].concat());
        }
    });
    (url, requests)
}

/// A recording of a stripped program, and the folder in which the server would have its files.
fn with_stripped_recording() -> Option<(Sandbox, String)> {
    let sandbox = with_perf()?;
    sandbox.build_spinner("whole", "work", "");
    sandbox.sh("objcopy --only-keep-debug whole app.debug; strip whole -o app");
    sandbox.record("", "./app");
    let folder = format!("served/buildid/{}", sandbox.commonest("build_id", "'perf.data'").as_str().unwrap());
    sandbox.sh(&format!("mkdir -p {folder}"));
    Some((sandbox, folder))
}

/// The hottest function and its source file, and the notices.
fn hottest(sandbox: &Sandbox, urls: &str, flag: &str) -> String {
    let sql = "SELECT symbol, source_file FROM functions((FROM 'perf.data' WHERE dso = 'app')) LIMIT 1";
    sandbox.sh(&format!("NO_PROXY=127.0.0.1 DEBUGINFOD_URLS='{urls}' DEBUGINFOD_TIMEOUT=1 {PERFQL} {flag} --format csv -c \"{sql}\" 2>&1"))
}

#[test]
fn a_debug_file_is_fetched_only_when_asked_and_only_once() {
    let Some((sandbox, folder)) = with_stripped_recording() else { return };
    let (url, requests) = serve(sandbox.path("served"));
    sandbox.sh(&format!("cp app.debug {folder}/debuginfo"));
    assert!(hottest(&sandbox, &url, "").contains("\napp+0x"));
    assert_eq!(requests.lock().unwrap().len(), 0);
    for flag in ["--debuginfod", "--debuginfod", ""] {
        let said = hottest(&sandbox, &url, flag);
        assert!(said.starts_with("symbol,source_file\nwork,") && said.ends_with("spinner.c\n"), "{said}");
    }
    let path = folder.replace("served", "") + "/debuginfo";
    assert_eq!(requests.lock().unwrap().iter().filter(|request| **request == path).count(), 1);
    sandbox.sh(&format!("cmp app.debug .debuginfod/$(basename {folder})/debuginfo"));

    sandbox.sh(&format!("rm -r .debuginfod app {folder}/debuginfo; cp whole {folder}/executable"));
    assert!(hottest(&sandbox, &url, "--debuginfod").contains("\nwork,"), "the program itself is fetched");
}

#[test]
fn a_file_of_another_build_is_neither_used_nor_kept() {
    let Some((sandbox, folder)) = with_stripped_recording() else { return };
    let (url, _) = serve(sandbox.path("served"));
    sandbox.sh(&format!("cp spin {folder}/debuginfo"));
    let said = hottest(&sandbox, &url, "--debuginfod");
    assert!(said.contains("sent a file that lacks the build id") && said.contains("\napp+0x"), "{said}");
    assert!(!sandbox.path(".debuginfod").exists());
}

#[test]
fn a_silent_server_times_out_and_the_next_is_asked() {
    let Some((sandbox, folder)) = with_stripped_recording() else { return };
    let (silent, (url, _)) = (TcpListener::bind("127.0.0.1:0").unwrap(), serve(sandbox.path("served")));
    sandbox.sh(&format!("cp app.debug {folder}/debuginfo"));
    let said = hottest(&sandbox, &format!("http://{} {url}/", silent.local_addr().unwrap()), "--debuginfod");
    assert!(said.contains("timed out after 1 s") && said.contains("\nwork,"), "{said}");

    let output =
        sandbox.command(PERFQL).env("DEBUGINFOD_URLS", "").args(["--debuginfod", "-c", "SELECT 1"]).output().unwrap();
    assert!(output.status.code() == Some(2) && String::from_utf8_lossy(&output.stderr).contains("DEBUGINFOD_URLS"));
}
