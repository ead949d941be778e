//! Takes any bytes through each of perfql's parsers, for the fuzzers and for the seeded tests.
//!
//! Each function says whether the input was accepted, and panics only for a fault.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use perfql_base::Job;
use perfql_base::access::Access;
use perfql_base::command::Launch;
use perfql_base::event_set::EventSet;
use perfql_binary::{
    CostModel, DebugInfo, Disassembler, Elf, ElfAddress, GoTable, Image, JitCode, JitDumpReader, JitFunction, Syntax,
    Written, archive_members, labelled_regions,
};
use perfql_code::target::{Target, TargetSpelling};
use perfql_explore::{Budget, Request, explore};
use perfql_linux::events::Catalog;
use perfql_linux::files::MemoryFile;
use perfql_linux::topology::Model;
use perfql_perfdata::{CallFrames, ChunkReader, Events, Mode, Recording, Sample, Section, Step, Unwinder, is_address};
use perfql_tables::dataset::{Dataset, Question, Wanted};
use perfql_tables::format::{Runs, Samples};

const BUDGET: Budget = Budget { paths: 4, steps: 100, conflicts: 10, work: u64::MAX, time: Duration::from_millis(20) };

/// For what is made once. A fuzzer never ends in good order, so it could not remove a temporary folder.
fn beside_this_program(extension: &str) -> PathBuf {
    std::env::current_exe().unwrap().with_extension(extension)
}

/// The program is looked up, and never started.
pub fn commands(input: &[u8]) -> bool {
    let Ok(programs) = Launch::default().commands(&[String::from_utf8_lossy(input)]) else { return false };
    assert!(programs[0].path.is_absolute() && !programs[0].args[0].is_empty());
    true
}

/// The sysfs of a hybrid CPU.
const SYSFS: &str = "
    cpu_core/type=4 cpu_core/cpus=0-1 cpu_core/format/event=config:0-7 cpu_core/format/umask=config:8-15,40-47
    cpu_core/format/inv=config:23 cpu_core/format/ldlat=config1:0-15 cpu_core/events/mem-loads=event=0xcd,ldlat=3
    cpu_core/events/slots=umask=4 cpu_core/events/topdown-retiring=umask=0x80 cpu_core/events/topdown-bad-spec=umask=0x81
    cpu_core/events/topdown-fe-bound=umask=0x82 cpu_core/events/topdown-be-bound=umask=0x83
    cpu_core/events/topdown-heavy-ops=umask=0x84 cpu_atom/type=10 cpu_atom/cpus=2-3 cpu_atom/format/event=config:0-7
    cpu_atom/format/umask=config:8-15,40-47 cpu_atom/format/inv=config:23 cpu_atom/events/topdown-retiring=event=1
    cpu_atom/events/topdown-bad-spec=event=2 cpu_atom/events/topdown-fe-bound=event=3 cpu_atom/events/topdown-be-bound=event=4
    uncore_imc_0/type=14 uncore_imc_0/cpumask=0 uncore_imc_0/events/reads=config=4 uncore_imc_0/events/reads.scale=0.5
    ../../../kernel/tracing/events/sched/sched_switch/id=7";

pub fn events(input: &[u8]) -> bool {
    static CATALOG: LazyLock<Catalog> = LazyLock::new(|| {
        let root = beside_this_program("sysfs");
        for (name, contents) in SYSFS.split_whitespace().filter_map(|file| file.split_once('=')) {
            let path = root.join("bus/event_source/devices").join(name);
            std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, contents)).unwrap();
        }
        let vendor = Some("GenuineIntel".into());
        Catalog::of_cpu(&root, &Model { vendor, family: Some(6), model: Some(0x97), ..Model::default() })
    });
    let lists = [String::from_utf8_lossy(input)];
    // Looking for the nearest names, after each mistake, would take all of a fuzzer's time.
    let Some(set) = CATALOG.resolve(&lists).ok().and_then(|_| EventSet::resolve(&CATALOG, &lists).ok()) else {
        return false;
    };
    let columns: HashSet<&str> = set.shown.iter().map(|event| event.column.as_str()).collect();
    assert!(columns.len() == set.shown.len() && !columns.contains(""), "{columns:?}");
    assert_eq!(set.groups().concat().len(), set.counted.iter().map(|event| event.encodings.len()).sum::<usize>());
    assert_eq!(set.derive(&vec![Some(1.0); set.counted.len()]).len(), set.shown.len());
    true
}

pub fn imports(input: &[u8]) -> bool {
    // The Parquet reader is not ours.
    if input.starts_with(b"PAR1") {
        return false;
    }
    let file = MemoryFile::new("results", input).unwrap();
    let runs =
        Dataset::new(Arc::new(Runs::default()), vec![file.path().to_string_lossy().into_owned()], Access::default());
    let Ok(layout) = runs.survey(Question::Columns).map(|survey| survey.layout) else { return false };
    let schema = layout.schema();
    let wanted =
        Wanted { layout, columns: schema.clone(), filter: Default::default(), mixed_events: Default::default() };
    let partitions = runs.read(runs.files().unwrap(), &wanted, 1, &Job::default()).unwrap();
    let batches: Vec<_> = partitions.into_iter().flatten().map(Result::unwrap).collect();
    let columns: HashSet<&String> = schema.fields().iter().map(|field| field.name()).collect();
    assert!(columns.len() == schema.fields().len() && batches.iter().all(|batch| batch.schema() == schema));
    true
}

/// An ELF file: its labels, and all else that is read from it.
pub fn labels(input: &[u8]) -> bool {
    archive_members(input);
    let Ok(elf) = Elf::parse(Arc::new(input.to_vec())) else { return false };
    let labels = elf.all_labels();
    assert!(labels.is_sorted());
    let (image, debug_info) = (Image::of(&elf), DebugInfo::new(&elf, None));
    let disassembler = Disassembler::new(&image);
    for (begin, end) in labelled_regions(&labels).iter().take(4).filter_map(|region| region.name.split_once("..")) {
        elf.find_region(begin, end).iter().for_each(|region| _ = disassembler.region(region));
    }
    let functions = elf.symbols().iter().filter(|symbol| symbol.is_code()).map(|symbol| symbol.address);
    for address in functions.chain(image.frames().ranges().map(|range| ElfAddress(range.start))).take(32) {
        disassembler.function(address).blocks();
        elf.function_at(address).map(|symbol| symbol.readable_name());
        image.frames().handlers(&elf, address);
        debug_info.as_ref().map(|info| (info.line(address), info.frames(address)));
    }
    elf.stubs(&elf);
    image.stored_pointers();
    explore(&image, &Request { entry: elf.entry, budget: BUDGET, ..Request::default() }, &|| false);
    true
}

/// Machine code, which is listed and explored, and never run.
pub fn lifter(input: &[u8]) -> bool {
    static COSTS: LazyLock<Mutex<CostModel>> = LazyLock::new(|| CostModel::named("znver3").unwrap().into());
    let (image, mut syntax, mut costs) = (Image::of_code(input), Syntax::default(), COSTS.lock().unwrap());
    for instruction in Disassembler::new(&image).all_of(0..input.len() as u64).instructions {
        syntax.assembly(&instruction, &input[instruction.ip() as usize..][..instruction.len()]);
        costs.cost(&instruction);
    }
    let paths = explore(&image, &Request { budget: BUDGET, ..Request::default() }, &|| false).paths;
    assert!((1..=BUDGET.paths).contains(&paths.len()));
    assert!(paths.iter().flat_map(|path| &path.addresses).all(|address| address.0 < input.len() as u64));
    paths.iter().any(|path| path.reason.is_none())
}

/// The end of the input also serves as the unwind tables.
pub fn perf_data(input: &[u8]) -> bool {
    let Ok(recording) = Recording::open(Arc::new(input.to_vec()), Vec::new(), &|| false) else { return false };
    let tables = Section { address: 0, bytes: input[input.len().saturating_sub(256)..].to_vec() };
    let (timeline, call_frames) = (&recording.timeline, CallFrames::new(tables, Section::default()));
    let mut visit = |sample: &Sample| {
        assert!(sample.event < recording.events.list().len());
        let ((pid, tid), details) = (sample.task.unwrap_or_default(), sample.details());
        let space = timeline.process(pid, sample.moment).value.unwrap_or(timeline.kernel());
        let locate = |address| {
            let mapping = timeline.mapping(space, sample.moment, address).value;
            assert!(mapping.is_none_or(|mapping| (mapping.image as usize) < timeline.images().len()));
        };
        sample.ip.map(locate);
        details.recorded_frames(sample.mode).for_each(|frame| locate(frame.address));
        details.branches().into_iter().flatten().for_each(|branch| locate(branch.from));
        let name = timeline.thread_name(tid, sample.moment).value;
        assert!(name.is_none_or(|name| (name as usize) < timeline.names().len()));
        if let Some(mut unwinder) = Unwinder::new(recording.metadata.architecture.as_deref(), &details) {
            while unwinder.step(call_frames.rule(unwinder.frame().address).as_ref()) == Step::Caller {}
        }
        ControlFlow::Continue(())
    };
    recording.losses.total_lost();
    let chunks = || (0..recording.chunk_count()).map(|chunk| recording.read_chunk(chunk));
    let is_read = chunks().all(|mut chunk| chunk.read(&recording.events, &mut visit).is_ok());
    if is_read && recording.events.have_brief_samples() {
        chunks().zip(chunks()).for_each(|(one, same)| check_briefs(&recording.events, one, same));
    }
    is_read
}

/// The quick way through a chunk must give what the full one does.
fn check_briefs(events: &Events, mut quick: ChunkReader, mut full: ChunkReader) {
    let (mut briefs, mut samples) = (Vec::new(), Vec::new());
    while let Some(group) = quick.read_briefs(events).unwrap() {
        for brief in group {
            briefs.push((brief.event, Some(brief.ip), Some(brief.task), brief.time, Some(brief.period)));
            if let Some(callers) = brief.user_callers(events).filter(|callers| callers.iter().all(is_address))
                && let details = Sample::of_record(events, brief.record).unwrap().details()
                && details.follows_frame_pointers()
            {
                let frames = details.recorded_frames(Mode::User).map(|frame| frame.address);
                assert!(frames.eq([brief.ip].into_iter().chain(callers.iter())));
            }
        }
    }
    let note = |sample: &Sample| {
        samples.push((sample.event, sample.ip, sample.task, sample.moment, sample.period));
        ControlFlow::Continue(())
    };
    full.read(events, note).unwrap();
    assert_eq!((briefs, quick.undecodable()), (samples, full.undecodable()));
}

/// pprof, folded stacks or the text of `perf script`.
pub fn profiles(input: &[u8]) -> bool {
    // A recording would have the files that it names opened.
    if perfql_perfdata::has_magic(input) {
        return false;
    }
    let file = MemoryFile::new("profile", input).unwrap();
    let samples =
        Dataset::new(Arc::new(Samples::default()), vec![file.path().to_string_lossy().into_owned()], Access::default());
    let layout = samples.survey(Question::Columns).unwrap().layout;
    let columns = layout.schema();
    let wanted = Wanted { layout, columns, filter: Default::default(), mixed_events: Default::default() };
    let partitions = samples.read(samples.files().unwrap(), &wanted, 1, &Job::default()).unwrap();
    let Ok(batches) = partitions.into_iter().flatten().collect::<Result<Vec<_>, _>>() else { return false };
    for column in batches.iter().flat_map(|batch| batch.columns()) {
        column.to_data().validate_full().unwrap();
    }
    batches.iter().any(|batch| batch.num_rows() > 0)
}

/// What names code besides a symbol table: Go's table or MiniDebugInfo in an ELF file, a jitdump, or a JIT map.
pub fn runtime_tables(input: &[u8]) -> bool {
    if let Ok(elf) = Elf::parse(Arc::new(input.to_vec())) {
        let has_mini_debug_info = elf.mini_debug_info().is_some_and(|inner| !inner.symbols().is_empty());
        let Some(table) = GoTable::of(&elf) else { return has_mini_debug_info };
        for symbol in table.symbols().step_by(16) {
            let middle = ElfAddress(symbol.address.0.wrapping_add(symbol.size / 2));
            table.frames(middle);
            table.frame(middle, elf.bytes_at(middle).unwrap_or_default());
        }
        return true;
    }
    let mut code = JitCode::default();
    let exactly = |time: Option<u64>| time.map_or(Written::ANY_TIME, |time| Written { after: time, by: time });
    if JitDumpReader::default().read(input, &mut code, exactly).is_none() {
        code.add_map(&String::from_utf8_lossy(input), Written::ANY_TIME);
    }
    JitCode::from_text(&String::from_utf8_lossy(input));
    let saved = JitCode::from_text(&code.to_text());
    let name_in = |code: &JitCode, address| match code.find(address, 100, &(0..=u64::MAX)).0 {
        JitFunction::Named(function) => Some(code.name(function).to_owned()),
        JitFunction::InDoubt | JitFunction::Unlisted => None,
    };
    let names = |code| [0x1000, 0x1010, 0x2000].map(|address| name_in(code, address));
    assert_eq!(names(&code), names(&saved));
    names(&code).iter().any(Option::is_some)
}

/// The text is taken for a whole target, and then for a name in a C++ library.
pub fn targets(input: &[u8]) -> bool {
    const SOURCE: &str = "namespace shapes { struct Box { long area() const; }; long Box::area() const { return 1; } }
        long scale(long x) { return x; } double scale(double x) { return x; }
        extern \"C\" void mix() { asm(\"hot_begin: nop; hot_end:\"); }";
    static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
        let (source, library) = (beside_this_program("cpp"), beside_this_program("library"));
        std::fs::write(&source, SOURCE).unwrap();
        let built = Command::new("cc").args(["-shared", "-nostdlib", "-o"]).args([&library, &source]).status();
        assert!(built.unwrap().success());
        library
    });
    let text = String::from_utf8_lossy(input);
    if let Ok(TargetSpelling::InFile { file, name }) = TargetSpelling::parse(&text) {
        assert!(text.trim().starts_with(file) && text.trim().ends_with(name) && !name.is_empty());
    }
    perfql_base::demangle(&text);
    Target::resolve(&format!("{}:{text}", LIBRARY.display()), &Job::default()).is_ok()
}
