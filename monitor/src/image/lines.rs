//! Source lines and inlined functions, from DWARF.

use gimli::{DwarfSections, EndianSlice, LittleEndian};
use object::{Object, ObjectSection};
use std::{borrow::Cow, path::Path, sync::Arc};

use super::{
    ElfAddress, debug_file,
    elf::{Elf, MAX_BYTES_READ},
    symbols::demangle,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceLine {
    pub file: Arc<str>,
    pub line: u32,
    /// The innermost function that was inlined here.
    pub inlined: Option<Arc<str>>,
}

fn sections<'a>(elf: &Elf<'a>) -> Option<DwarfSections<Cow<'a, [u8]>>> {
    use gimli::SectionId::{DebugLoc, DebugLocLists, DebugMacinfo, DebugMacro, DebugNames};
    let load = |id: gimli::SectionId| {
        let is_needed = !matches!(id, DebugLoc | DebugLocLists | DebugMacinfo | DebugMacro | DebugNames);
        let Some(section) = elf.section_by_name(id.name()).filter(|_| is_needed) else {
            return Ok(Cow::default());
        };
        let packed =
            section.compressed_data().ok().filter(|packed| packed.uncompressed_size <= MAX_BYTES_READ);
        packed.and_then(|packed| packed.decompress().ok()).ok_or(())
    };
    DwarfSections::load(load).ok()
}

/// One answer for each address. `None` where the file has no debug information.
pub fn source_lines(
    elf: &Elf,
    path: &Path,
    pid: Option<u32>,
    addresses: &[ElfAddress],
) -> Option<Vec<Option<SourceLine>>> {
    let separate = elf.section_by_name(".debug_info").is_none().then(|| debug_file::separate(elf, path, pid));
    let separate = match &separate {
        Some(reader) => Some(reader.as_ref()?.parse().ok()?),
        None => None,
    };
    let elf = separate.as_ref().unwrap_or(elf);
    let supplement = debug_file::supplement(elf, pid);
    let supplement = supplement.as_ref().and_then(|reader| sections(&reader.parse().ok()?));
    let own = sections(elf)?;
    let dwarf = own.borrow_with_sup(supplement.as_ref(), |bytes| EndianSlice::new(bytes, LittleEndian));
    let context = addr2line::Context::from_dwarf(dwarf).ok()?;
    let find = |&ElfAddress(address): &ElfAddress| {
        let mut frames = context.find_frames(address).skip_all_loads().ok()?;
        let innermost = frames.next().ok()??;
        let is_inlined = frames.next().is_ok_and(|outer| outer.is_some());
        let name = innermost
            .function
            .filter(|_| is_inlined)
            .and_then(|name| Some(demangle(&name.raw_name().ok()?).into()));
        let location = innermost.location?;
        Some(SourceLine {
            file: location.file?.into(),
            line: location.line.filter(|&line| line != 0)?,
            inlined: name,
        })
    };
    Some(addresses.iter().map(find).collect())
}
