//! Reads the faulting bytes from a binary or a core file.

use anyhow::{Context, Result, bail};
use object::{Object, ObjectSegment, SegmentFlags};
use std::{path::Path, sync::Arc};

use super::paste::{Clue, Position};
use crate::{
    image::{Core, FileOffset, address_in, functions_in, map, source_lines_in},
    isa::Mode,
};

const PAGE: u64 = 4096;

fn take(bytes: &[u8], offset: u64) -> Option<Vec<u8>> {
    Some(bytes.get(offset as usize..)?.iter().take(32).copied().collect::<Vec<_>>())
        .filter(|bytes| !bytes.is_empty())
}

#[derive(serde::Serialize)]
pub struct Place {
    pub object: String,
    pub address: String,
    pub function: Option<Arc<str>>,
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
}

#[derive(Default)]
pub struct Located {
    pub bytes: Vec<u8>,
    pub place: Option<Place>,
    /// That ended the process of a core file.
    pub signal: Option<i32>,
}

fn place(path: &Path, offset: u64) -> Option<Place> {
    let address = address_in(path, FileOffset(offset))?;
    let (file, line) =
        source_lines_in(path, &[address]).pop()?.map(|source| (source.file, source.line)).unzip();
    let function = functions_in(path, &[address]).pop()?.map(|function| function.name);
    Some(Place {
        object: path.to_string_lossy().into(),
        address: format!("{:x}", address.0),
        function,
        file,
        line,
    })
}

pub fn find(path: &Path, clue: Option<Clue>, mode: &mut Mode) -> Result<Located> {
    let shown = path.display();
    let bytes = map(path).with_context(|| format!("cannot read {shown}"))?;
    if Core::is_one(&bytes) {
        let core = Core::parse(&bytes)?;
        let ip = core.ip.context("the core file has no registers")?;
        core.file_at(ip).map_or(Ok(()), |(file, _)| core.check_build(file))?;
        let located = |bytes| Located {
            bytes,
            place: core.file_at(ip).and_then(|(file, offset)| place(file, offset)),
            signal: core.signal,
        };
        if let Some(dumped) = core.bytes_at(ip).and_then(|dumped| take(dumped, 0)) {
            return Ok(located(dumped));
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
        return take(&map(file).with_context(needs)?, offset).map(located).with_context(needs);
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
    // The kernel cuts the name of a program short.
    let is_named = |name: &str| {
        path.file_name()
            .is_some_and(|own| own.to_string_lossy().starts_with(name.split(".so").next().unwrap_or(name)))
    };
    if let Some(name) = object.rsplit('/').next().filter(|name| !name.contains(' ') && !is_named(name)) {
        bail!("the log is about {name}, not {shown}: give that file, under that name");
    }
    offset
        .and_then(|offset| {
            Some(Located { bytes: take(&bytes, offset)?, place: place(path, offset), signal: None })
        })
        .with_context(|| {
            format!("{shown} has no code that fits the log: is it the very build of {object} that crashed?")
        })
}
