//! From an address in a process to a file, and a function in it.
//!
//! All of this reads what a watched process controls, and any read may hang: see `pipeline::worker`.

mod elf;
mod file;
mod mapping;
mod places;
mod spaces;
mod symbols;

pub use mapping::{Backing, Change, FileId, Mapping, MappingEvent};
pub use places::{Moment, Place, Places};
pub use symbols::Function;

/// An address as the ELF file states it, and as `objdump -d` shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ElfAddress(pub u64);

/// A position in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileOffset(pub u64);
