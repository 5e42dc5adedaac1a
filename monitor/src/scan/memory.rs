//! The code of a live process or a core file: the files that it maps, and what it generated.

use anyhow::{Context, Result};
use object::{
    LittleEndian, elf,
    read::elf::{FileHeader, ProgramHeader},
};
use std::{
    ffi::OsStr,
    ops::Range,
    os::unix::{ffi::OsStrExt, fs::FileExt},
    path::{Path, PathBuf},
};

use super::{FileReport, Input, Request};
use crate::{
    code::{Binary, Functions, Need, Needs, Section},
    image::{Backing, Mapping},
    isa::Mode,
};

/// A JIT reserves far more than it uses.
const MAX_GENERATED_BYTES: usize = 1 << 30;
const CHUNK: usize = 64 << 10;

fn generated(owner: &str, regions: Vec<(u64, Vec<u8>)>) -> Option<Input> {
    (!regions.is_empty()).then(|| Input {
        generated: Some(regions),
        ..Input::file(format!("[generated code of {owner}]").as_ref())
    })
}

/// A JIT writes for the CPU that it finds, so its code counts as dispatched.
pub fn scan_generated(regions: &[(u64, Vec<u8>)], request: &Request, report: &mut FileReport) -> Result<()> {
    let binary = Binary::bare(
        regions.iter().map(|(address, bytes)| Section { address: *address, bytes }).collect(),
        Mode::Bits64,
    );
    let functions = Functions::guess(&binary);
    report.add(&binary, &functions, &Needs::all(Need::Dispatched, &functions), None, None, request);
    Ok(())
}

pub fn process_inputs(pid: u32) -> Result<Vec<Input>> {
    let refused = || format!("cannot read process {pid}: run as its user, or with sudo");
    let (mappings, memory) =
        (Mapping::list(pid).with_context(refused)?, std::fs::File::open(format!("/proc/{pid}/mem")));
    anyhow::ensure!(!mappings.is_empty(), "process {pid} has no code: it has exited, or is a kernel thread");
    let (mut inputs, mut regions, mut kept) = (Vec::<Input>::new(), Vec::<(u64, Vec<u8>)>::new(), 0);
    for Mapping { addresses, backing, .. } in mappings {
        match backing {
            Backing::File(file)
                if !file.path.starts_with("/") || inputs.iter().any(|input| input.path == file.path) => {}
            Backing::File(file) if !file.path.as_os_str().as_bytes().starts_with(b"/memfd:") => {
                // The first also reaches a deleted file, but needs privileges.
                let ways = [
                    format!("/proc/{pid}/map_files/{:x}-{:x}", addresses.start, addresses.end).into(),
                    Path::new(&format!("/proc/{pid}/root")).join(file.path.strip_prefix("/")?),
                ];
                let open_at = ways.iter().find(|way| way.exists()).unwrap_or(&ways[1]).clone();
                inputs.push(Input { open_at, ..Input::file(&file.path) });
            }
            // The vsyscall page.
            _ if addresses.start >> 63 == 1 => {}
            _ => {
                let memory = memory.as_ref().ok().with_context(refused)?;
                for start in addresses
                    .clone()
                    .step_by(CHUNK)
                    .take_while(|_| kept < MAX_GENERATED_BYTES)
                    .collect::<Vec<_>>()
                {
                    let mut chunk = vec![0; CHUNK.min((addresses.end - start) as usize)];
                    if kept < MAX_GENERATED_BYTES
                        && memory.read_exact_at(&mut chunk, start).is_ok()
                        && chunk.iter().any(|&byte| byte != 0)
                    {
                        kept += chunk.len();
                        match regions
                            .last_mut()
                            .filter(|(address, bytes)| address + bytes.len() as u64 == start)
                        {
                            Some((_, bytes)) => bytes.extend(chunk),
                            None => regions.push((start, chunk)),
                        }
                    }
                }
            }
        }
    }
    inputs.extend(generated(&format!("process {pid}"), regions));
    Ok(inputs)
}

pub struct Core<'a> {
    /// The addresses of each executable segment, and those of its bytes that were dumped.
    segments: Vec<(Range<u64>, &'a [u8])>,
    /// The addresses of each mapped file, its offset there, and its path.
    files: Vec<(Range<u64>, u64, PathBuf)>,
    /// Of the thread that died.
    pub ip: Option<u64>,
    pub signal: Option<i32>,
}

fn word(bytes: &[u8], index: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*bytes.get(index.checked_mul(8)?..)?.first_chunk()?))
}

impl<'a> Core<'a> {
    pub fn is_one(bytes: &[u8]) -> bool {
        bytes.get(16..18) == Some(&elf::ET_CORE.to_le_bytes())
    }

    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        /// Where `rip` is in a thread's status, in words.
        const RIP: usize = 14 + 16;
        /// And the signal, in bytes.
        const SIGNAL: usize = 12;
        let header = elf::FileHeader64::<LittleEndian>::parse(bytes)
            .ok()
            .filter(|header| header.e_machine(LittleEndian) == elf::EM_X86_64);
        let segments = header
            .context("not the core of an x86-64 process")?
            .program_headers(LittleEndian, bytes)
            .context("a truncated core file")?;
        let mut core = Self { segments: Vec::new(), files: Vec::new(), ip: None, signal: None };
        for segment in segments {
            let start = segment.p_vaddr(LittleEndian);
            if segment.p_type(LittleEndian) == elf::PT_LOAD
                && segment.p_flags(LittleEndian) & elf::PF_X != 0
                && start >> 63 == 0
            {
                core.segments.push((
                    start..start.saturating_add(segment.p_memsz(LittleEndian)),
                    segment.data(LittleEndian, bytes).unwrap_or_default(),
                ));
            }
            let mut notes = segment.notes(LittleEndian, bytes).context("a truncated core file")?;
            while let Some(note) = notes.as_mut().and_then(|notes| notes.next().ok()?) {
                match note.n_type(LittleEndian) {
                    elf::NT_PRSTATUS if core.ip.is_none() => {
                        (core.ip, core.signal) =
                            (word(note.desc(), RIP), note.desc().get(SIGNAL).map(|&signal| signal.into()))
                    }
                    elf::NT_FILE => core.files = mapped_files(note.desc()).unwrap_or_default(),
                    _ => {}
                }
            }
        }
        Ok(core)
    }

    /// The bytes at an address, if they were dumped.
    pub fn bytes_at(&self, address: u64) -> Option<&'a [u8]> {
        let (addresses, bytes) = self.segments.iter().find(|(addresses, _)| addresses.contains(&address))?;
        bytes.get((address - addresses.start) as usize..).filter(|bytes| !bytes.is_empty())
    }

    /// The file that is mapped at an address, and the offset in it.
    pub fn file_at(&self, address: u64) -> Option<(&Path, u64)> {
        self.files
            .iter()
            .find(|(addresses, ..)| addresses.contains(&address))
            .map(|(addresses, offset, path)| (path.as_path(), offset.wrapping_add(address - addresses.start)))
    }

    pub fn inputs(&self, path: &Path) -> Vec<Input> {
        // gdb leaves out the segments that it does not dump, so every mapped file that holds code counts.
        let mut paths: Vec<_> =
            self.files.iter().map(|(.., path)| path).filter(|mapped| *mapped != path).collect();
        paths.dedup();
        let is_code = |mapped: &Path| {
            self.segments
                .iter()
                .any(|(addresses, _)| self.file_at(addresses.start).is_some_and(|(found, _)| found == mapped))
        };
        let files = paths
            .into_iter()
            .filter(|mapped| !super::map(mapped).is_ok_and(|bytes| Self::is_one(&bytes)))
            .map(|mapped| Input { is_named: is_code(mapped), ..Input::file(mapped) });
        let anonymous = self.segments.iter().filter(|(addresses, bytes)| {
            self.file_at(addresses.start).is_none() && !bytes.is_empty() && !bytes.starts_with(b"\x7fELF")
        });
        let mut regions: Vec<_> =
            anonymous.map(|(addresses, bytes)| (addresses.start, bytes.to_vec())).collect();
        regions.sort();
        regions.dedup_by(|later, earlier| later.0 < earlier.0 + earlier.1.len() as u64);
        files.chain(generated(&path.to_string_lossy(), regions)).collect()
    }
}

fn mapped_files(note: &[u8]) -> Option<Vec<(Range<u64>, u64, PathBuf)>> {
    let (count, page) = (word(note, 0)? as usize, word(note, 1)?);
    let names = note.get(count.checked_mul(24)?.checked_add(16)?..)?.split(|&byte| byte == 0);
    let file = |(index, name): (usize, &[u8])| {
        Some((
            word(note, 2 + index * 3)?..word(note, 3 + index * 3)?,
            word(note, 4 + index * 3)?.wrapping_mul(page),
            OsStr::from_bytes(name).into(),
        ))
    };
    (0..count).zip(names).map(file).collect()
}
