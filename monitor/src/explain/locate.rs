//! Reads the faulting bytes from a binary or a core file.

use anyhow::{Context, Result, bail};
use object::{Object, ObjectSegment, SegmentFlags};
use std::path::Path;

use super::paste::{Clue, Position};
use crate::{
    isa::Mode,
    scan::{Core, map},
};

const PAGE: u64 = 4096;

fn take(bytes: &[u8], offset: u64) -> Option<Vec<u8>> {
    Some(bytes.get(offset as usize..)?.iter().take(32).copied().collect::<Vec<_>>())
        .filter(|bytes| !bytes.is_empty())
}

pub fn bytes_in(path: &Path, clue: Option<Clue>, mode: &mut Mode) -> Result<Vec<u8>> {
    let shown = path.display();
    let bytes = map(path).with_context(|| format!("cannot read {shown}"))?;
    if Core::is_one(&bytes) {
        let core = Core::parse(&bytes)?;
        let ip = core.ip.context("the core file has no registers")?;
        if let Some(dumped) = core.bytes_at(ip).and_then(|dumped| take(dumped, 0)) {
            return Ok(dumped);
        }
        let (file, offset) = core
            .file_at(ip)
            .with_context(|| format!("it died at {ip:#x}, where no code is mapped: a wild jump"))?;
        let needs = || {
            format!(
                "the core leaves out the code, which is at offset {offset:#x} of {}: that file must be here",
                file.display()
            )
        };
        return take(&map(file).with_context(needs)?, offset).with_context(needs);
    }
    let Some(Clue::Place { position, object }) = clue else {
        bail!(
            "found no address in the text to look up in {shown}: paste the kernel's `traps:` line or the crash report"
        )
    };
    let file = object::File::parse(&*bytes).with_context(|| format!("{shown} is not an ELF file"))?;
    *mode = if file.is_64() { Mode::Bits64 } else { Mode::Bits32 };
    let executable = file.segments().filter(|segment| matches!(segment.flags(), SegmentFlags::Elf { p_flags } if p_flags & object::elf::PF_X != 0));
    let offset_in = |segment: object::Segment| {
        let (start, length) = segment.file_range();
        let (mapped_from, end) = (start / PAGE * PAGE, start.checked_add(length)?);
        let offset = match position {
            Position::InFile(offset) => offset,
            // A mapping of another size is another build's, whose bytes would mislead.
            Position::InMapping { offset, size } => mapped_from
                .checked_add(offset)
                .filter(|_| end.div_ceil(PAGE) - mapped_from / PAGE == size / PAGE)?,
            Position::Address(address) => start.checked_add(address.checked_sub(segment.address())?)?,
        };
        (mapped_from..end).contains(&offset).then_some(offset)
    };
    let offset = executable.filter_map(offset_in).next();
    offset.and_then(|offset| take(&bytes, offset)).with_context(|| {
        format!("{shown} has no code that fits the log: is it the very build of {object} that crashed?")
    })
}
