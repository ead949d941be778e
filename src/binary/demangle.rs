//! Readable names for C++ and Rust symbols.

use std::borrow::Cow;

use cpp_demangle::DemangleOptions;

/// The readable name: C++ with its parameter list, Rust without its hash. Other names come back unchanged.
pub fn demangle(name: &str) -> Cow<'_, str> {
    demangle_with(name, DemangleOptions::new())
}

/// The readable name without a C++ parameter list or return type, as `perf report` prints it.
pub fn demangle_without_parameters(name: &str) -> Cow<'_, str> {
    demangle_with(name, DemangleOptions::new().no_params().no_return_type())
}

fn demangle_with(name: &str, options: DemangleOptions) -> Cow<'_, str> {
    if is_rust(name)
        && let Ok(rust) = rustc_demangle::try_demangle(name)
    {
        return format!("{rust:#}").into();
    }
    // Without the prefix test, a C function named `f` would demangle to the type `float`.
    if name.starts_with("_Z")
        && let Ok(Ok(cpp)) = cpp_demangle::Symbol::new(name).map(|symbol| symbol.demangle_with_options(&options))
    {
        return cpp.into();
    }
    name.into()
}

/// Legacy Rust names are also valid C++ names; the hash at their end tells them apart.
fn is_rust(name: &str) -> bool {
    name.starts_with("_R")
        || name.starts_with("_ZN") && name.rfind("17h").is_some_and(|at| name.as_bytes().get(at + 19) == Some(&b'E'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_read_as_their_source_spells_them() {
        assert_eq!(demangle("_ZN2ns3addEii"), "ns::add(int, int)");
        assert_eq!(demangle_without_parameters("_ZN2ns3addEii"), "ns::add");
        assert_eq!(demangle("_ZN4demo9fizz_buzz17h0123456789abcdefE"), "demo::fizz_buzz");
        assert_eq!(demangle("_RNvCs1234_4demo9fizz_buzz"), "demo::fizz_buzz");
        assert_eq!(demangle("f"), "f");
    }
}
