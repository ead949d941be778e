//! Makes sense of the registers that probes record: the types of the arguments, and the names of the callers.

use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex};

use perfql_base::lock;
use perfql_base::stacks::dso_name;
use perfql_binary::patch::Tracked;
use perfql_binary::{ElfAddress, Image, Integer, RuntimeAddress, Signature, demangle};
use perfql_inject::Module;
use perfql_linux::Pid;
use perfql_linux::maps::{Mapping, mappings};
use perfql_samples::names::Binary;
use perfql_udf::stacks::address_name;
use rustc_hash::FxHashMap;

use super::selection::Selected;

/// What the six argument registers hold, and then the result. An unused one is `None`.
pub type Integers = [Option<Integer>; 7];

/// For each site. Without debug information, every register is taken whole.
pub fn integers_of(modules: &[Module], selected: &[Selected]) -> Vec<Integers> {
    let signatures_in = |(position, module): (usize, &Module)| {
        let own =
            selected.iter().filter(|item| item.module == position && matches!(item.tracked, Tracked::Function(_)));
        let mut entries: Vec<ElfAddress> = own.map(Selected::address).collect();
        entries.sort_unstable();
        if entries.is_empty() { FxHashMap::default() } else { Signature::of_each(module.elf(), &entries) }
    };
    let signatures: Vec<_> = modules.iter().enumerate().map(signatures_in).collect();
    let integers = |item: &Selected| signatures[item.module].get(&item.address())?.integers();
    selected.iter().map(|item| integers(item).unwrap_or([Some(Integer::WHOLE_REGISTER); 7])).collect()
}

/// The call instruction that led to a call.
pub struct Caller {
    pub file: String,
    /// That of its last byte, which is before the return address.
    pub address: ElfAddress,
    /// In stripped code, the binary and the address of the function, as samples have it.
    pub symbol: Option<String>,
}

/// The mappings of the process that ended last. The reader may come to its calls when it is gone.
pub type LastMappings = Arc<Mutex<Vec<Mapping>>>;

pub struct Callers {
    modules: Vec<Module>,
    /// The functions in the unwind tables of each of those, once one without a name was asked about.
    unnamed: FxHashMap<usize, Vec<Range<u64>>>,
    /// The same for their files, with any separate debug files.
    with_debug_files: FxHashMap<usize, Option<Binary>>,
    last_mappings: LastMappings,
    /// Code that is of no file.
    generated: Vec<Range<u64>>,
    known: FxHashMap<u64, Option<Arc<Caller>>>,
}

impl Callers {
    pub fn new(modules: Vec<Module>, last_mappings: LastMappings) -> Self {
        let (unnamed, with_debug_files, generated, known) = Default::default();
        Self { modules, unnamed, with_debug_files, last_mappings, generated, known }
    }

    pub fn find(&mut self, process: Pid, return_address: u64) -> Option<Arc<Caller>> {
        if let Some(known) = self.known.get(&return_address) {
            return known.clone();
        }
        let address = return_address.wrapping_sub(1);
        let holds = |module: &Module| module.extent().contains(&address);
        if !self.modules.iter().any(holds) && !self.generated.iter().any(|code| code.contains(&address)) {
            self.look_again(process, address);
        }
        let caller = self.modules.iter().rposition(holds).map(|module| Arc::new(self.name(module, address)));
        self.known.entry(return_address).or_insert(caller).clone()
    }

    fn name(&mut self, position: usize, address: u64) -> Caller {
        let module = &self.modules[position];
        let (file, address) = (module.binary.path_text(), module.bias.to_elf(RuntimeAddress(address)));
        let named = module.elf().function_at(address).map(|symbol| symbol.readable_name().into_owned());
        let named = named.or_else(|| {
            let is_same = |binary: &Binary| binary.build_id().is_some() && binary.elf.build_id == module.elf().build_id;
            let open = || Binary::open_here(Path::new(&file)).filter(is_same);
            let binary = self.with_debug_files.entry(position).or_insert_with(open).as_ref()?;
            Some(demangle(binary.function_at(address)?.name?).into_owned())
        });
        let symbol = named.or_else(|| {
            let all =
                self.unnamed.entry(position).or_insert_with(|| Image::of(module.elf()).frames().ranges().collect());
            let function = all[..all.partition_point(|function| function.start <= address.0)].last()?;
            function.contains(&address.0).then(|| address_name(&dso_name(&file), function.start))
        });
        Caller { file, address, symbol }
    }

    /// Opens the file that is mapped at an address, which may have been loaded since the start.
    fn look_again(&mut self, process: Pid, address: u64) {
        let current = mappings(process).ok().filter(|mappings| !mappings.is_empty());
        let mut all = current.unwrap_or_else(|| lock(&self.last_mappings).clone());
        let Some(found) = all.iter().find(|mapping| mapping.range.contains(&address)).cloned() else { return };
        all.retain(|mapping| mapping.name == found.name);
        let opened = Module::open_libraries(process, &all, &self.modules);
        if opened.is_empty() {
            self.generated.push(found.range);
        }
        self.modules.extend(opened);
    }
}
