//! Names and source lines in a file that the user named.

use std::path::Path;

use super::{ElfAddress, Function, SourceLine, elf::Reader, lines::source_lines, symbols::functions_at};

fn with_elf<T: Clone>(
    path: &Path,
    count: usize,
    work: impl FnOnce(&super::elf::Elf, &Path) -> Option<Vec<Option<T>>>,
) -> Vec<Option<T>> {
    let read = || {
        work(
            &Reader::new(std::fs::File::open(path).ok().filter(|_| count > 0)?).parse().ok()?,
            &path.canonicalize().ok()?,
        )
    };
    read().unwrap_or_else(|| vec![None; count])
}

/// `addresses` is sorted.
pub fn functions_in(path: &Path, addresses: &[ElfAddress]) -> Vec<Option<Function>> {
    with_elf(path, addresses.len(), |elf, path| Some(functions_at(elf, path, None, addresses)))
}

pub fn source_lines_in(path: &Path, addresses: &[ElfAddress]) -> Vec<Option<SourceLine>> {
    with_elf(path, addresses.len(), |elf, path| source_lines(elf, path, None, addresses))
}

pub fn address_in(path: &Path, offset: super::FileOffset) -> Option<ElfAddress> {
    with_elf(path, 1, |elf, _| Some(vec![super::elf::Segments::of(elf).address_of(offset)])).pop()?
}
