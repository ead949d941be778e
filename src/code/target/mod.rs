//! Targets: from `'a.out:fizz_buzz'`, `'a.out:begin..end'` or assembly text to code.

mod binary_file;
mod region;
mod routine;
mod spelling;
mod toolchain;

use std::sync::Arc;

pub use binary_file::{BinaryFile, locate};
use perfql_base::{Job, Result, failure};
use perfql_binary::{Region, Symbol};
pub use region::functions_holding;
pub use routine::routine;
pub use spelling::TargetSpelling;
#[cfg(target_arch = "x86_64")]
pub use spelling::region_bounds;
pub use toolchain::assemble;

#[derive(Clone, Debug)]
pub enum Code {
    Function(Arc<BinaryFile>, Symbol),
    Region(Arc<BinaryFile>, Region),
    /// Machine code that refers to nothing outside itself.
    Snippet(Vec<u8>),
}

#[derive(Clone, Debug)]
pub struct Target {
    /// What follows the file's name, or the assembly text.
    pub name: String,
    pub code: Code,
}

impl Target {
    /// It may run the assembler and the linker, but never the target.
    pub fn resolve(text: &str, job: &Job) -> Result<Self> {
        match TargetSpelling::parse(text)? {
            TargetSpelling::Assembly(text) => Ok(Self { name: text.to_owned(), code: Code::Snippet(assemble(text)?) }),
            TargetSpelling::InFile { file, name } => {
                let bounds = spelling::region_bounds(name);
                let binary = Arc::new(BinaryFile::open_linked(file, bounds.map_or(name, |(begin, _)| begin), job)?);
                let code = match bounds {
                    Some((begin, end)) => binary.elf.find_region(begin, end).map(|r| Code::Region(binary.clone(), r)),
                    None => binary.elf.find_function(name).map(|symbol| Code::Function(binary.clone(), symbol)),
                };
                Ok(Self { name: name.to_owned(), code: code.map_err(|error| failure!("in {file}, {error}"))? })
            }
        }
    }

    pub fn binary(&self) -> Option<&Arc<BinaryFile>> {
        match &self.code {
            Code::Function(binary, _) | Code::Region(binary, _) => Some(binary),
            Code::Snippet(_) => None,
        }
    }
}
