//! Pages, as a real browser shows them.

use super::Sandbox;

/// The page's title after Chromium has run it with one more script.
pub fn title_after(sandbox: &Sandbox, page: &str, script: &str) -> String {
    sandbox.write("probed.html", format!("{page}<script>{script}</script>"));
    let as_root = if nix::unistd::geteuid().is_root() { "--no-sandbox" } else { "" };
    let dom = sandbox.sh(&format!(
        "HOME=$PWD timeout 120 chromium {as_root} --headless --disable-gpu --disable-quic --no-first-run --disable-sync \
         --disable-background-networking --disable-component-update --host-resolver-rules='MAP * ~NOTFOUND' \
         --user-data-dir=browser --window-size=1200,800 --virtual-time-budget=10000 --dump-dom probed.html"
    ));
    dom.split_once("<title>").and_then(|(_, rest)| rest.split_once("</title>")).expect(&dom).0.to_owned()
}
