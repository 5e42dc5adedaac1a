//! A file's .eh_frame: the bounds of its functions, and how to step out of each.

use gimli::{
    BaseAddresses, EhFrame, EhFrameHdr, EndianSlice, FrameDescriptionEntry, LittleEndian, UnwindSection,
};
use object::{Object, ObjectSection};
use std::ops::Range;

use super::{ElfAddress, elf::Elf};

pub type Bytes<'a> = EndianSlice<'a, LittleEndian>;
pub type Entry<'a> = FrameDescriptionEntry<Bytes<'a>>;

pub struct UnwindTable {
    frames: Vec<u8>,
    index: Vec<u8>,
    pub bases: BaseAddresses,
    address_size: u8,
}

pub fn bounds(entry: &Entry) -> Range<ElfAddress> {
    ElfAddress(entry.initial_address())..ElfAddress(entry.end_address())
}

impl UnwindTable {
    /// Empty for a file that has none.
    pub fn of(elf: &Elf) -> Self {
        let read = |name| {
            elf.section_by_name(name)
                .and_then(|section| Some((section.address(), section.data().ok()?.to_vec())))
                .unwrap_or_default()
        };
        let ((frames_at, frames), (index_at, index)) = (read(".eh_frame"), read(".eh_frame_hdr"));
        let bases = BaseAddresses::default().set_eh_frame(frames_at).set_eh_frame_hdr(index_at);
        Self { frames, index, bases, address_size: if elf.is_64() { 8 } else { 4 } }
    }

    pub fn section(&self) -> EhFrame<Bytes<'_>> {
        let mut section = EhFrame::new(&self.frames, LittleEndian);
        section.set_address_size(self.address_size);
        section
    }

    /// The entry that holds the address, or else the nearest one before it.
    pub fn at_or_before(&self, ElfAddress(address): ElfAddress) -> Option<Entry<'_>> {
        let index = EhFrameHdr::new(&self.index, LittleEndian).parse(&self.bases, self.address_size).ok();
        let entry = match index.as_ref().and_then(|index| index.table()) {
            Some(table) => {
                let offset = table.pointer_to_offset(table.lookup(address, &self.bases).ok()?).ok()?;
                self.section().fde_from_offset(&self.bases, offset, EhFrame::cie_from_offset).ok()
            }
            None => self
                .entries()
                .filter(|entry| entry.initial_address() <= address)
                .max_by_key(Entry::initial_address),
        };
        entry.filter(|entry| entry.initial_address() <= address)
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        let mut entries = self.section().entries(&self.bases);
        std::iter::from_fn(move || {
            loop {
                if let gimli::CieOrFde::Fde(partial) = entries.next().ok()??
                    && let Ok(entry) = partial.parse(EhFrame::cie_from_offset)
                {
                    return Some(entry);
                }
            }
        })
    }
}
