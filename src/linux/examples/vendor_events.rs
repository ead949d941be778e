//! Writes `src/linux/events/vendor.tsv`, the table of Intel's and AMD's names for core events. See docs/architecture.md.
//!
//! `cargo run --example vendor_events -- LINUX/tools/perf/pmu-events/arch/x86 LIBPFM/lib/events`

use std::collections::BTreeMap;
use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

const INTEL: &str = "skylake skylakex cascadelakex icelake icelakex tigerlake rocketlake alderlake alderlaken \
    sapphirerapids emeraldrapids meteorlake lunarlake graniterapids sierraforest";

/// Each with the libpfm4 table that describes it. Zen 5 is newer than those tables.
const AMD: [(&str, &str); 4] =
    [("amdzen2", "fam17h_zen2"), ("amdzen3", "fam19h_zen3"), ("amdzen4", "fam19h_zen4"), ("amdzen5", "fam19h_zen4")];

type Result<T> = std::result::Result<T, Box<dyn Error>>;
/// By event code, and then by unit mask.
type Descriptions = BTreeMap<(u64, Option<u64>), String>;

fn main() -> Result<()> {
    let [linux, libpfm] = &std::env::args().skip(1).map(PathBuf::from).collect::<Vec<_>>()[..] else {
        return Err("give the folder of Linux's x86 event lists, and that of libpfm4's".into());
    };
    let mut rows = BTreeMap::<[String; 3], Vec<String>>::new();
    for model in INTEL.split_whitespace() {
        for event in core_events(&linux.join(model))? {
            let core = if event["Unit"] == "cpu_atom" { format!("{model}/atom") } else { model.to_owned() };
            let description = event["BriefDescription"].as_str().unwrap_or_default();
            rows.entry([name(&event), terms(&event), one_line(description)]).or_default().push(core);
        }
    }
    let mut zen4 = BTreeMap::new();
    for (model, table) in AMD {
        let descriptions = read_descriptions(&fs::read_to_string(libpfm.join(format!("amd64_events_{table}.h")))?);
        for event in core_events(&linux.join(model))? {
            let key = [name(&event), terms(&event)];
            // A code may have a new meaning on Zen 5, but then it also has a new name.
            let known = if model == "amdzen5" { zen4.get(&key).cloned() } else { describe(&event, &descriptions) };
            if let ("amdzen4", Some(description)) = (model, &known) {
                zen4.insert(key.clone(), description.clone());
            }
            let code = number(&event, "EventCode");
            let description =
                known.unwrap_or_else(|| format!("PMCx{code:03X} in AMD's Processor Programming Reference"));
            let [name, terms] = key;
            rows.entry([name, terms, description]).or_default().push(model.to_owned());
        }
    }
    let line = |([name, terms, description], cores): ([String; 3], Vec<String>)| {
        format!("{name}\t{}\t{terms}\t{description}\n", cores.join(" "))
    };
    let table: String = rows.into_iter().map(line).collect();
    Ok(fs::write(Path::new(env!("CARGO_MANIFEST_DIR")).join("events/vendor.tsv"), table)?)
}

fn core_events(folder: &Path) -> Result<Vec<Value>> {
    let mut events = Vec::new();
    for file in fs::read_dir(folder)? {
        if let Value::Array(entries) = serde_json::from_slice(&fs::read(file?.path())?)? {
            let is_on_core = |entry: &Value| entry["Unit"].as_str().is_none_or(|unit| unit.starts_with("cpu"));
            let is_current = |entry: &Value| entry["EventName"].is_string() && number(entry, "Deprecated") == 0;
            events.extend(entries.into_iter().filter(|entry| is_on_core(entry) && is_current(entry)));
        }
    }
    Ok(events)
}

fn name(event: &Value) -> String {
    event["EventName"].as_str().unwrap_or_default().to_lowercase()
}

fn parse(text: &str) -> Option<u64> {
    let text = text.trim().to_lowercase();
    text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16)).ok()
}

/// Where a field lists alternatives, the kernel picks among them itself, given the first.
fn number(event: &Value, field: &str) -> u64 {
    event[field].as_str().and_then(|text| parse(text.split(',').next()?)).unwrap_or(0)
}

fn terms(event: &Value) -> String {
    // The kernel knows the fixed counters for these by the codes of their general-purpose twins.
    let (code, mask) = match &*name(event) {
        "inst_retired.any" => (0xc0, 0),
        "cpu_clk_unhalted.thread" | "cpu_clk_unhalted.core" | "cpu_clk_unhalted.thread_any" => (0x3c, 0),
        "topdown_fe_bound.all" if number(event, "EventCode") == 0 => (0x9c, 0x1),
        "topdown_retiring.all" if number(event, "EventCode") == 0 => (0xc2, 0x2),
        _ => (number(event, "EventCode"), number(event, "UMask")),
    };
    let register = match number(event, "MSRIndex") {
        0x3f6 => "ldlat",
        0x3f7 => "frontend",
        _ => "offcore_rsp",
    };
    let fields = [
        ("cmask", "CounterMask"),
        ("edge", "EdgeDetect"),
        ("inv", "Invert"),
        ("any", "AnyThread"),
        (register, "MSRValue"),
    ];
    let others = [("umask", mask)].into_iter().chain(fields.map(|(term, field)| (term, number(event, field))));
    others
        .filter(|(_, value)| *value != 0)
        .fold(format!("event={code:#x}"), |all, (term, value)| format!("{all},{term}={value:#x}"))
}

fn one_line(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ").trim_end_matches('.').to_owned()
}

/// Reads the designated initializers of libpfm4's C tables: arrays of unit masks, then the array of events.
fn read_descriptions(source: &str) -> Descriptions {
    let (mut all, mut masks) = (Descriptions::new(), BTreeMap::<&str, Vec<(u64, String)>>::new());
    let (mut array, mut description, mut code) = ("", String::new(), 0);
    for line in source.lines() {
        let Some((left, right)) = line.split_once('=') else { continue };
        let (field, value) = (left.trim_matches([' ', '\t', '{']), right.trim().trim_end_matches(','));
        match field {
            ".name" => description = value.trim_matches('"').replace('_', " "),
            ".udesc" => description = one_line(value.trim_matches('"')),
            ".ucode" => masks.entry(array).or_default().extend(parse(value).map(|mask| (mask, description.clone()))),
            ".code" => {
                code = parse(value).unwrap_or(0);
                all.insert((code, None), description.clone());
            }
            ".umasks" => all
                .extend(masks.get(value).into_iter().flatten().map(|(mask, text)| ((code, Some(*mask)), text.clone()))),
            _ => array = field.strip_suffix("[]").and_then(|start| start.rsplit(' ').next()).unwrap_or(array),
        }
    }
    all
}

/// The title that AMD's manual gives the event, and what the unit mask selects.
fn describe(event: &Value, descriptions: &Descriptions) -> Option<String> {
    let code = number(event, "EventCode");
    let title = descriptions.get(&(code, None))?;
    let title = format!("{}{}", &title[..1], title[1..].to_lowercase());
    Some(match (descriptions.get(&(code, Some(number(event, "UMask")))), name(event).split_once('.')) {
        (Some(part), Some((_, suffix))) if suffix != "all" => format!("{title}: {}", part.split(". ").next()?),
        (_, Some((_, suffix))) => format!("{title}: {}", suffix.replace('_', " ")),
        (_, None) => title,
    })
}
