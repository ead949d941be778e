//! What an instruction costs on a CPU, by LLVM's scheduling models. `examples/generate_costs.rs` writes the table.

mod form;

use iced_x86::{Code, Instruction, Mnemonic};
use rustc_hash::FxHashMap;

const TABLE: &str = include_str!("table.txt");

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cost {
    pub uops: u32,
    /// In cycles.
    pub latency: u32,
    /// Cycles per instruction, when independent ones follow each other.
    pub throughput: f64,
}

impl Cost {
    fn parse(text: &str) -> Option<Self> {
        let mut fields = text.split('/');
        Some(Self {
            uops: fields.next()?.parse().ok()?,
            latency: fields.next()?.parse().ok()?,
            throughput: fields.next()?.parse().ok()?,
        })
    }
}

pub struct CostModel {
    by_name: FxHashMap<&'static str, Option<Cost>>,
    by_form: FxHashMap<(Code, &'static str, &'static str), Option<Cost>>,
}

/// The names of the CPUs that share each column of the table.
fn columns() -> impl Iterator<Item = &'static str> {
    TABLE.lines().skip_while(|line| line.starts_with('#')).map_while(|line| line.strip_prefix("cpu "))
}

impl CostModel {
    /// LLVM's names of the CPUs that have a model.
    pub fn cpus() -> impl Iterator<Item = &'static str> {
        columns().flat_map(|names| names.split(' '))
    }

    pub fn named(cpu: &str) -> Option<Self> {
        let column = columns().position(|names| names.split(' ').any(|name| name == cpu))?;
        let mut by_name = FxHashMap::default();
        for (costs, names) in TABLE.lines().filter_map(|line| line.split_once('\t')) {
            let cost = costs.split(' ').nth(column).and_then(Cost::parse);
            by_name.extend(names.split(' ').map(|name| (name, cost)));
        }
        Some(Self { by_name, by_form: FxHashMap::default() })
    }

    pub fn cost(&mut self, instruction: &Instruction) -> Option<Cost> {
        // The models have no figure for locking or repeating, and the plain instruction's would be far off.
        let (kind, special) = form::suffixes(instruction);
        let is_locked = instruction.has_lock_prefix() || instruction.mnemonic() == Mnemonic::Xchg && !kind.is_empty();
        if is_locked
            || instruction.is_string_instruction() && (instruction.has_rep_prefix() || instruction.has_repne_prefix())
        {
            return None;
        }
        // The models take `endbr64` for a system instruction; it runs as a `nop`.
        let code = if instruction.code() == Code::Endbr64 { Code::Nopd } else { instruction.code() };
        *self.by_form.entry((code, kind, special)).or_insert_with(|| {
            let entry = |special| self.by_name.get(format!("{code:?}{kind}{special}").as_str()).copied();
            entry(special).or_else(|| entry(""))?
        })
    }
}

/// LLVM's name for a CPU, from its CPUID vendor, family and model; and whether it is that CPU, or only the nearest.
pub fn cpu_name(vendor: &str, family: u32, model: u32) -> (&'static str, bool) {
    let name = match (vendor, family, model) {
        ("AuthenticAMD", 0x17, ..0x30) | ("HygonGenuine", 0x18, _) => "znver1",
        ("AuthenticAMD", 0x17, _) => "znver2",
        ("AuthenticAMD", 0x19, 0x10..0x20 | 0x60..0x80 | 0xa0..0xb0) => "znver4",
        ("AuthenticAMD", 0x19, _) => "znver3",
        ("AuthenticAMD", 0x1a, ..0x50 | 0x60..0x80) => "znver5",
        ("AuthenticAMD", 0x1a.., _) => return ("znver5", false),
        ("AuthenticAMD", ..) => return ("znver1", false),
        ("GenuineIntel", 6, 0x3c | 0x3f | 0x45 | 0x46) => "haswell",
        ("GenuineIntel", 6, 0x3d | 0x47 | 0x4f | 0x56) => "broadwell",
        ("GenuineIntel", 6, 0x4e | 0x5e | 0x8e | 0x9e | 0xa5 | 0xa6) => "skylake",
        ("GenuineIntel", 6, 0x55) => "skylake-avx512",
        ("GenuineIntel", 6, 0x66) => "cannonlake",
        ("GenuineIntel", 6, 0x7d | 0x7e) => "icelake-client",
        ("GenuineIntel", 6, 0x6a | 0x6c) => "icelake-server",
        ("GenuineIntel", 6, 0x8c | 0x8d) => "tigerlake",
        ("GenuineIntel", 6, 0xa7) => "rocketlake",
        ("GenuineIntel", 6, 0x97 | 0x9a) => "alderlake",
        ("GenuineIntel", 6, 0xb7 | 0xba | 0xbf) => "raptorlake",
        ("GenuineIntel", 6, 0xaa | 0xac) => "meteorlake",
        ("GenuineIntel", 6, 0xb5 | 0xc5) => "arrowlake",
        ("GenuineIntel", 6, 0xc6) => "arrowlake-s",
        ("GenuineIntel", 6, 0xbd) => "lunarlake",
        ("GenuineIntel", 6, 0xcc) => "pantherlake",
        ("GenuineIntel", 6, 0x8f) => "sapphirerapids",
        ("GenuineIntel", 6, 0xcf) => "emeraldrapids",
        ("GenuineIntel", 6, 0xad | 0xae) => "graniterapids",
        // LLVM knows these CPUs of E-cores by name, but gives them Alder Lake's P-core model.
        ("GenuineIntel", 6, 0xbe | 0xaf | 0xb6 | 0xdd) => return ("alderlake", false),
        ("GenuineIntel", 0x13, 1) => "diamondrapids",
        ("GenuineIntel", 6, 0xb0..) | ("GenuineIntel", 0x10.., _) => return ("pantherlake", false),
        ("GenuineIntel", 6, ..0x3c) => return ("haswell", false),
        _ => return ("skylake", false),
    };
    (name, true)
}

#[cfg(test)]
mod tests {
    use iced_x86::{Decoder, DecoderOptions};

    use super::*;

    fn cost(cpu: &str, bytes: &[u8]) -> Option<(u32, f64)> {
        let instruction = Decoder::new(64, bytes, DecoderOptions::NONE).decode();
        CostModel::named(cpu)?.cost(&instruction).map(|cost| (cost.latency, cost.throughput))
    }

    #[test]
    fn figures_match_published_ones() {
        let (imul, popcnt) = ([0x48, 0x0f, 0xaf, 0xc3], [0xf3, 0x48, 0x0f, 0xb8, 0xc3]);
        assert_eq!(cost("znver3", &imul), Some((3, 1.0)));
        assert_eq!(cost("alderlake", &imul), Some((3, 1.0)));
        assert_eq!(cost("znver3", &popcnt), Some((1, 0.25)));
        assert_eq!(cost("skylake", &popcnt), Some((3, 1.0)));
    }

    #[test]
    fn zero_idioms_are_free_and_placeholders_are_absent() {
        assert_eq!(cost("skylake", &[0x31, 0xc0]).map(|(latency, _)| latency), Some(0));
        assert_eq!(cost("skylake", &[0x31, 0xd8]).map(|(latency, _)| latency), Some(1));
        let (syscall, locked_add) = ([0x0f, 0x05], [0xf0, 0x01, 0x18]);
        assert_eq!((cost("znver3", &syscall), cost("znver3", &locked_add)), (None, None));
    }

    #[test]
    fn every_cpu_gets_a_model() {
        let known: Vec<&str> = CostModel::cpus().collect();
        for vendor in ["GenuineIntel", "AuthenticAMD", "CentaurHauls"] {
            for (family, model) in (0..0x20).flat_map(|family| (0..=0xff).map(move |model| (family, model))) {
                assert!(known.contains(&cpu_name(vendor, family, model).0), "{vendor} {family} {model}");
            }
        }
        assert_eq!(cpu_name("AuthenticAMD", 25, 1), ("znver3", true));
        assert_eq!(cpu_name("AuthenticAMD", 27, 1), ("znver5", false));
    }
}
