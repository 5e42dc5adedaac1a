//! Finds the functions that hold some addresses. Only the answers are kept, never a whole table,
//! so memory follows the hot code and not the size of the libraries.

use gimli::{BaseAddresses, EhFrame, EhFrameHdr, LittleEndian, UnwindSection};
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};
use std::{cmp::Reverse, ops::Range, sync::Arc};

use super::{ElfAddress, elf::Elf};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Function {
    /// Demangled. A function without a symbol is `sub_` and its address.
    pub name: Arc<str>,
    pub addresses: Range<ElfAddress>,
}

/// One answer for each of `wanted`, which is sorted.
pub fn functions_at(elf: &Elf, wanted: &[ElfAddress]) -> Vec<Option<Function>> {
    let mut found = by_symbol(elf, wanted);
    if found.iter().any(Option::is_none) {
        let bounds = unwind_bounds(elf);
        for (slot, &address) in found.iter_mut().zip(wanted).filter(|(slot, _)| slot.is_none()) {
            let addresses = bounds.as_ref().and_then(|bounds| bounds(address));
            *slot = addresses
                .map(|addresses| Function { name: format!("sub_{:x}", addresses.start.0).into(), addresses });
        }
    }
    found
}

fn by_symbol(elf: &Elf, wanted: &[ElfAddress]) -> Vec<Option<Function>> {
    let mut best = vec![None; wanted.len()];
    for symbol in elf.symbols().chain(elf.dynamic_symbols()) {
        let addresses =
            ElfAddress(symbol.address())..ElfAddress(symbol.address().saturating_add(symbol.size()));
        let inside = wanted.partition_point(|&at| at < addresses.start)
            ..wanted.partition_point(|&at| at < addresses.end);
        if inside.is_empty() || symbol.kind() != SymbolKind::Text || symbol.is_undefined() {
            continue;
        }
        let Ok(name) = symbol.name_bytes() else { continue };
        // The innermost symbol, and among aliases the one that a programmer would write.
        let underscores = name.iter().take_while(|&&byte| byte == b'_').count();
        let candidate = Some((
            Reverse((symbol.size(), underscores, symbol.is_local(), name.len())),
            name,
            addresses.start,
        ));
        for slot in &mut best[inside] {
            *slot = candidate.max(*slot);
        }
    }
    let function =
        |(Reverse((size, ..)), name, start): (Reverse<(u64, _, _, _)>, &[u8], ElfAddress)| Function {
            name: demangle(&String::from_utf8_lossy(name)).into(),
            addresses: start..ElfAddress(start.0.saturating_add(size)),
        };
    best.into_iter().map(|best| best.map(function)).collect()
}

pub fn demangle(name: &str) -> String {
    if let Ok(rust) = rustc_demangle::try_demangle(name) {
        return format!("{rust:#}");
    }
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    let cpp = name
        .starts_with("_Z")
        .then(|| cpp_demangle::Symbol::new(name).ok()?.demangle_with_options(&options).ok());
    cpp.flatten().unwrap_or_else(|| name.to_owned())
}

/// Stripping leaves .eh_frame, which holds the bounds of nearly every compiled function.
fn unwind_bounds<'a>(elf: &Elf<'a>) -> Option<impl Fn(ElfAddress) -> Option<Range<ElfAddress>> + 'a> {
    let address_size = if elf.is_64() { 8 } else { 4 };
    let section = elf.section_by_name(".eh_frame")?;
    let mut frames = EhFrame::new(section.data().ok()?, LittleEndian);
    frames.set_address_size(address_size);
    let mut bases = BaseAddresses::default().set_eh_frame(section.address());
    let index = elf.section_by_name(".eh_frame_hdr").and_then(|section| {
        bases = bases.clone().set_eh_frame_hdr(section.address());
        EhFrameHdr::new(section.data().ok()?, LittleEndian).parse(&bases, address_size).ok()
    });
    Some(move |ElfAddress(address)| {
        let entry = match index.as_ref().and_then(|index| index.table()) {
            Some(table) => table.fde_for_address(&frames, &bases, address, EhFrame::cie_from_offset),
            None => frames.fde_for_address(&bases, address, EhFrame::cie_from_offset),
        };
        entry.ok().map(|entry| ElfAddress(entry.initial_address())..ElfAddress(entry.end_address()))
    })
}
