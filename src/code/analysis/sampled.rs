//! `analyze` without a target: the instructions of the functions that have the most samples, in whichever binary.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::{cast, concat_batches};
use arrow::datatypes::{DataType, SchemaRef, UInt64Type};
use perfql_base::stacks::{dso_name, integers, texts};
use perfql_base::{Job, Result};
use perfql_binary::{Disassembler, ElfAddress, Image, Listing, Machine, Syntax, demangle};
use perfql_explore::Exploration;
use perfql_samples::names::{Binary, Names};
use rustc_hash::FxHashSet;

use super::instructions::{Lister, SourceFiles, columns, cost_model};
use super::scope::Piece;

/// Of a function that is too long, this many instructions are listed on each side of one that has samples.
const INSTRUCTIONS_AROUND: usize = 10;

pub struct SampledCode {
    /// How many functions to list.
    pub top: usize,
    /// The longest function that is listed whole.
    pub max_instructions: usize,
    pub cpu_model: Option<&'static str>,
}

/// One build of a binary, and where its samples fell.
struct Build<'a> {
    file: &'a str,
    build_id: Option<&'a str>,
    places: Vec<Place<'a>>,
}

struct Place<'a> {
    address: ElfAddress,
    symbol: Option<&'a str>,
    samples: i64,
}

struct Function {
    /// The position of its binary.
    build: usize,
    start: ElfAddress,
    name: String,
    samples: i64,
}

impl SampledCode {
    pub fn schema() -> SchemaRef {
        columns(&[], None, None).schema()
    }

    /// `counts` has the columns `file`, `build_id`, `address`, `symbol` and `samples`, in that order.
    pub fn list(&self, counts: &RecordBatch, job: &Job) -> Result<RecordBatch> {
        let (files, build_ids, symbols) =
            (texts(counts.column(0))?, texts(counts.column(1))?, texts(counts.column(3))?);
        let (addresses, samples) = (cast(counts.column(2), &DataType::UInt64)?, integers(counts.column(4))?);
        let mut places = BTreeMap::<_, Vec<Place>>::new();
        let rows = files.iter().zip(&build_ids).zip(addresses.as_primitive::<UInt64Type>()).zip(&symbols).zip(&samples);
        for ((((file, build_id), address), symbol), samples) in rows {
            if let (Some(file), Some(address)) = (file, address) {
                let place = Place { address: ElfAddress(address), symbol, samples: samples.unwrap_or(0) };
                places.entry((file, build_id)).or_default().push(place);
            }
        }
        let builds: Vec<Build> =
            places.into_iter().map(|((file, build_id), places)| Build { file, build_id, places }).collect();

        let (names, mut functions, mut binaries) = (Names::new(job.clone()), Vec::new(), Vec::new());
        for (position, build) in builds.iter().enumerate() {
            job.check_cancelled()?;
            let binary = names.sampled_binary(build.file, build.build_id).filter(|binary| build.is_in(binary));
            functions.extend(binary.iter().flat_map(|binary| build.functions(position, binary)));
            binaries.push(binary);
        }
        report_left_out(&builds, &binaries, job);
        functions.sort_by_key(|function| std::cmp::Reverse(function.samples));
        functions.truncate(self.top);
        tell_namesakes_apart(&mut functions, &builds);

        let mut batches = Vec::new();
        for (position, (build, binary)) in builds.iter().zip(&binaries).enumerate() {
            let own: Vec<&Function> = functions.iter().filter(|function| function.build == position).collect();
            if let Some(binary) = binary
                && !own.is_empty()
            {
                self.list_functions(build, binary, &own, &mut batches, job)?;
            }
        }
        perfql_base::check_mapped_files()?;
        Ok(concat_batches(&Self::schema(), &batches)?)
    }

    fn list_functions(
        &self,
        build: &Build,
        binary: &Binary,
        functions: &[&Function],
        batches: &mut Vec<RecordBatch>,
        job: &Job,
    ) -> Result<()> {
        let image = Image::of(&binary.elf);
        let costs = Some(cost_model(self.cpu_model, job)?);
        let mut lister = Lister { image: &image, syntax: Some(Syntax::default()), costs, names: true };
        let (disassembler, mut files, mut listed) =
            (Disassembler::new(&image), SourceFiles::default(), FxHashSet::default());
        let sampled: BTreeSet<u64> = build.places.iter().map(|place| place.address.0).collect();
        for function in functions {
            job.check_cancelled()?;
            let mut listing = disassembler.function(function.start);
            // A cold part belongs to its function, and may have samples under its own name.
            listing.instructions.retain(|instruction| listed.insert(instruction.ip()));
            let is_wanted = self.wanted_instructions(&listing, &sampled);
            let piece = Piece { name: function.name.clone(), listing, entry: function.start, region: None };
            let mut rows = lister.rows(&piece, &Exploration::default(), |position| is_wanted[position]);
            for row in &mut rows {
                row.source = binary.line(ElfAddress(row.address)).0;
                row.source_text = row.source.as_ref().and_then(|source| files.text(source));
            }
            batches.push(columns(&rows, Some(build.file), build.build_id).into_batch()?);
        }
        Ok(())
    }

    /// For each instruction, whether to list it. The first and the last always are, so `index` shows every gap.
    fn wanted_instructions(&self, listing: &Listing, sampled: &BTreeSet<u64>) -> Vec<bool> {
        let length = listing.instructions.len();
        if length <= self.max_instructions {
            return vec![true; length];
        }
        let mut is_wanted = vec![false; length];
        (is_wanted[0], is_wanted[length - 1]) = (true, true);
        for (position, instruction) in listing.instructions.iter().enumerate() {
            if sampled.range(instruction.ip()..).next().is_some_and(|address| *address < instruction.next_ip()) {
                let end = length.min(position + INSTRUCTIONS_AROUND + 1);
                is_wanted[position.saturating_sub(INSTRUCTIONS_AROUND)..end].fill(true);
            }
        }
        is_wanted
    }
}

impl Build<'_> {
    /// Whether a file has this build's code. Without a build id, it must give every sample the name that it has.
    fn is_in(&self, binary: &Binary) -> bool {
        let agrees = |place: &Place| match binary.function_at(place.address).and_then(|function| function.name) {
            Some(name) => place.symbol == Some(&demangle(name)),
            None => true,
        };
        let has_names = self.places.iter().any(|place| place.symbol.is_some());
        let image = Image::of(&binary.elf);
        binary.elf.machine == Machine::X86_64
            && self.places.iter().any(|place| image.code_at(place.address).is_some())
            && (self.build_id.is_some() || has_names && self.places.iter().all(agrees))
    }

    fn functions(&self, position: usize, binary: &Binary) -> Vec<Function> {
        let mut by_start = BTreeMap::new();
        for place in &self.places {
            if let Some(found) = binary.function_at(place.address)
                && let Some(start) = found.start.map(ElfAddress)
            {
                let name = || {
                    found
                        .name
                        .map(demangle)
                        .or(place.symbol.map(Into::into))
                        .map_or_else(|| start.to_string(), String::from)
                };
                let new = || Function { build: position, start, name: name(), samples: 0 };
                by_start.entry(start).or_insert_with(new).samples += place.samples;
            }
        }
        by_start.into_values().collect()
    }

    fn samples(&self) -> i64 {
        self.places.iter().map(|place| place.samples).sum()
    }
}

/// Queries take the rows of one `name` for one function.
fn tell_namesakes_apart(functions: &mut [Function], builds: &[Build]) {
    let mut taken = HashSet::new();
    for function in functions {
        let plain = function.name.clone();
        let placed = format!("{plain} ({}:{})", dso_name(builds[function.build].file), function.start);
        let numbered = format!("{placed} #{}", function.build);
        function.name = [plain, placed].into_iter().find(|name| taken.insert(name.clone())).unwrap_or(numbered);
    }
}

fn report_left_out(builds: &[Build], binaries: &[Option<Arc<Binary>>], job: &Job) {
    const TOLERATED_SHARE: f64 = 0.05;
    const CAUSE: &str = "Only x86-64 binaries that are on this machine can be listed, and not the kernel or JIT code";
    let missing = builds.iter().zip(binaries).filter(|(_, binary)| binary.is_none()).map(|(build, _)| build);
    let Some(largest) = missing.clone().max_by_key(|build| build.samples()) else { return };
    let share = missing.map(Build::samples).sum::<i64>() as f64 / builds.iter().map(Build::samples).sum::<i64>() as f64;
    if share > TOLERATED_SHARE {
        job.notice(format!("{:.0}% of the samples are left out, mostly in {}. {CAUSE}", 100.0 * share, largest.file));
    }
}
