//! Writes the cost table from LLVM's scheduling models, by asking `llvm-mca` about one instruction of every form:
//!
//!     cargo run -p perfql-binary --example generate_costs -- 22 src/binary/cost/table.txt

#[path = "../cost/form.rs"]
mod form;

use std::collections::BTreeMap;
use std::error::Error;
use std::fmt::Write as _;
use std::io::Write as _;
use std::process::{Command, Stdio};

use iced_x86::{Decoder, DecoderOptions};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const CPUS: &str = "haswell broadwell skylake skylake-avx512 cascadelake cooperlake cannonlake icelake-client icelake-server \
    tigerlake rocketlake alderlake raptorlake meteorlake arrowlake arrowlake-s lunarlake pantherlake novalake sapphirerapids \
    emeraldrapids graniterapids diamondrapids gracemont sierraforest grandridge clearwaterforest znver1 znver2 znver3 znver4 znver5";

/// The latency that LLVM gives to what it does not model.
const PLACEHOLDER: &str = "100";
/// Each instruction follows a `movabs` of this plus its index, because LLVM skips those that it does not know.
const MARKER: u64 = 7_000_000_000;

/// Everything that can come before an opcode: legacy prefixes and escapes, VEX and EVEX.
fn openings() -> Vec<Vec<u8>> {
    let mut openings = Vec::new();
    for prefix in [&[][..], &[0x66], &[0xf2], &[0xf3], &[0x66, 0xf2], &[0x66, 0xf3]] {
        for rex in [&[][..], &[0x48]] {
            openings
                .extend([&[][..], &[0x0f], &[0x0f, 0x38], &[0x0f, 0x3a]].map(|escape| [prefix, rex, escape].concat()));
        }
    }
    // The extra register is number 0, which also means none, or number 5.
    for fields in (0..4).flat_map(|pp| [0x78, 0x50, 0xf8, 0xd0].map(|w_and_register| w_and_register | pp)) {
        for map in [1, 2, 3, 5, 6] {
            openings.extend([0, 4].map(|length| vec![0xc4, 0xe0 | map, fields | length]));
            openings.extend(
                [0x08, 0x28, 0x48, 0x09, 0x29, 0x49]
                    .map(|length_and_mask| vec![0x62, 0xf0 | map, fields | 4, length_and_mask]),
            );
        }
    }
    openings
}

/// The bytes of one instruction of every form, by the form's name.
fn examples() -> BTreeMap<String, Vec<u8>> {
    let with_register = |modrm: u8, sib: u8| [1, 2, 0, 3, 4, 5, 6, 7].map(|register| [modrm | register << 3, sib]);
    let common = [(0xc3, 5), (0xc0, 5), (0x03, 5), (0x04, 0x73), (0x44, 0x33)]
        .map(|(modrm, sib)| with_register(modrm, sib))
        .concat();
    let all: Vec<[u8; 2]> = common.iter().copied().chain((0xc0..=0xff).map(|modrm| [modrm, 5])).collect();
    let (mut examples, mut seen) = (BTreeMap::new(), std::collections::HashSet::new());
    for opening in openings() {
        let is_legacy = !matches!(opening.first(), Some(0xc4 | 0x62));
        let is_prefix = |byte| matches!(byte, 0x0f | 0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x62 | 0x64..=0x67 | 0xc4 | 0xc5 | 0xf0 | 0xf2 | 0xf3);
        for opcode in (0..=255).filter(|opcode| !is_legacy || opening.contains(&0x0f) || !is_prefix(*opcode)) {
            for operands in if is_legacy { &all } else { &common } {
                if opening.ends_with(&[0x0f]) && matches!(opcode, 0x38 | 0x3a) {
                    break;
                }
                let bytes = [&opening[..], &[opcode], operands, &[5; 10]].concat();
                let instruction = Decoder::new(64, &bytes, DecoderOptions::NONE).decode();
                let (code, (kind, special)) = (instruction.code(), form::suffixes(&instruction));
                let repeats = instruction.has_rep_prefix() || instruction.has_repne_prefix();
                // llvm-mca crashes on `push fs` and `pop gs`.
                let is_usable = !instruction.is_invalid() && !instruction.op0_register().is_segment_register();
                if is_usable && !repeats && seen.insert((code, kind, special)) {
                    examples.insert(format!("{code:?}{kind}{special}"), bytes[..instruction.len()].to_vec());
                }
            }
        }
    }
    examples
}

fn run(program: &str, arguments: &[&str], input: &str) -> Result<String> {
    let mut command = Command::new(program);
    let mut child =
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    child.stdin.take().ok_or("no pipe")?.write_all(input.as_bytes())?;
    Ok(String::from_utf8(child.wait_with_output()?.stdout)?)
}

/// `uops/latency/throughput` for each of `count` marked instructions, or `-`.
fn costs(version: &str, cpu: &str, assembly: &str, count: usize) -> Result<Vec<String>> {
    let options =
        [&format!("-mcpu={cpu}"), "-instruction-tables", "-resource-pressure=0", "-skip-unsupported-instructions=any"];
    let report = run(&format!("llvm-mca-{version}"), &options, assembly)?;
    let (mut found, mut current) = (vec![Vec::new(); count], None);
    for line in report.lines() {
        let marker = line
            .split_once("movabsq\t$")
            .and_then(|(_, rest)| rest.split(',').next()?.parse::<u64>().ok()?.checked_sub(MARKER));
        if let Some(index) = marker.filter(|index| *index < count as u64) {
            current = Some(index as usize);
        } else if let (Some(index), [uops, latency, throughput, ..]) =
            (current, &line.split_whitespace().collect::<Vec<_>>()[..])
        {
            let figures = throughput.parse::<f64>().ok().filter(|_| *latency != PLACEHOLDER);
            found[index].push(figures.map(|throughput| format!("{uops}/{latency}/{throughput}")));
        }
    }
    current.ok_or(format!("llvm-mca gave no figures for {cpu}"))?;
    Ok(found.into_iter().map(|lines| if let [Some(only)] = &lines[..] { only.clone() } else { "-".into() }).collect())
}

fn main() -> Result<()> {
    let [_, version, path] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: generate_costs LLVM_VERSION FILE".into());
    };
    let examples = examples();
    let mut hex = String::new();
    for (index, bytes) in (MARKER..).zip(examples.values()) {
        for bytes in [&[&[0x49, 0xbf][..], &index.to_le_bytes()].concat(), bytes] {
            writeln!(hex, "[{}]", bytes.iter().map(|byte| format!("{byte:#x}")).collect::<Vec<_>>().join(" "))?;
        }
    }
    let assembly = run(&format!("llvm-mc-{version}"), &["--disassemble"], &hex)?;
    let mut columns: Vec<(String, Vec<String>)> = Vec::new();
    for cpu in CPUS.split_whitespace() {
        let costs = costs(version, cpu, &assembly, examples.len())?;
        match columns.iter_mut().find(|(_, known)| *known == costs) {
            Some((names, _)) => write!(names, " {cpu}")?,
            None => columns.push((cpu.into(), costs)),
        }
    }
    let row = |index: usize| columns.iter().map(|(_, costs)| costs[index].as_str()).collect::<Vec<_>>().join(" ");
    let rows: BTreeMap<&str, String> =
        examples.keys().enumerate().map(|(index, name)| (name.as_str(), row(index))).collect();
    let mut forms: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for (name, row) in &rows {
        let plain = name.trim_end_matches("{k}").trim_end_matches(['*', '+', '=']);
        if row.contains('/') && (plain == *name || rows.get(plain) != Some(row)) {
            forms.entry(row).or_default().push(name);
        }
    }
    let mut table = format!(
        "# Generated by examples/generate_costs.rs from the scheduling models of LLVM {version} (Apache-2.0 WITH LLVM-exception).\n\
         # Each `cpu` line is a column. A row is uops/latency/throughput in each column, a tab, and the forms that cost that.\n\
         # A form is an iced-x86 opcode with: @ memory, {{k}} mask, = one register twice, * scaled lea, + three-part lea.\n"
    );
    columns.iter().try_for_each(|(names, _)| writeln!(table, "cpu {names}"))?;
    forms.iter().try_for_each(|(row, names)| writeln!(table, "{row}\t{}", names.join(" ")))?;
    Ok(std::fs::write(path, table)?)
}
