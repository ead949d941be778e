//! Makes sense of the registers that probes record: the types of the arguments, and the names of the callers.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use perfql_base::lock;
use perfql_binary::patch::Tracked;
use perfql_binary::{ElfAddress, Integer, RuntimeAddress, Signature};
use perfql_inject::Module;
use perfql_linux::Pid;
use perfql_linux::maps::{Mapping, mappings};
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
    pub symbol: Option<String>,
}

/// The mappings of the process that ended last. The reader may come to its calls when it is gone.
pub type LastMappings = Arc<Mutex<Vec<Mapping>>>;

pub struct Callers {
    modules: Vec<Module>,
    last_mappings: LastMappings,
    /// Code that is of no file.
    generated: Vec<Range<u64>>,
    known: FxHashMap<u64, Option<Arc<Caller>>>,
}

impl Callers {
    pub fn new(modules: Vec<Module>, last_mappings: LastMappings) -> Self {
        Self { modules, last_mappings, generated: Vec::new(), known: FxHashMap::default() }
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
        let caller = self.modules.iter().rfind(|module| holds(module)).map(|module| {
            let address = module.bias.to_elf(RuntimeAddress(address));
            let symbol = module.elf().function_at(address).map(|symbol| symbol.readable_name().into_owned());
            Arc::new(Caller { file: module.binary.path_text(), address, symbol })
        });
        self.known.entry(return_address).or_insert(caller).clone()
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
