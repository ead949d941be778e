//! The page's JavaScript. It is written as modules, which a page that is one file cannot import, so they are joined.

/// Each after those that it imports.
const MODULES: [&str; 8] = [
    include_str!("script/elements.js"),
    include_str!("script/sql.js"),
    include_str!("script/flame.js"),
    include_str!("script/functions.js"),
    include_str!("script/heat.js"),
    include_str!("script/source.js"),
    include_str!("script/instructions.js"),
    include_str!("script/main.js"),
];

/// A script that shows the packed data in its parent element. The modules share one scope, so their names must differ.
pub fn showing(packed: &str) -> String {
    let mut script = String::from("(() => {\n\"use strict\";\n");
    for line in MODULES.iter().flat_map(|module| module.lines()) {
        if !line.starts_with("import ") {
            script.extend([line.strip_prefix("export ").unwrap_or(line), "\n"]);
        }
    }
    // In base64, no name can end the script.
    script + &format!("browseProfile(document.currentScript.parentElement, \"{packed}\");\n}})();")
}
