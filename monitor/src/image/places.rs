//! Names addresses: their file, their address in it, and their function.

use anyhow::Result;
use foldhash::{HashMap, HashSet};
use std::{collections::BTreeMap, sync::Arc};

use super::{
    ElfAddress,
    elf::{Reader, Segments},
    file::open_mapped,
    mapping::{Backing, FileId, Mapping, MappingEvent},
    spaces::Spaces,
    symbols::{Function, functions_at},
};

/// A file that no address falls in for this many intervals is forgotten.
const FILE_LIFETIME: u32 = 60;

/// An address in a process. The time matters, because libraries come and go.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    pub pid: u32,
    pub time_ns: u64,
    pub address: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Place {
    /// A path; `None` for generated code.
    pub object: Option<Arc<str>>,
    /// The address in the file, where that is known; otherwise the runtime address.
    pub address: u64,
    pub function: Option<Function>,
    /// Why there is no function.
    pub reason: Option<Arc<str>>,
}

#[derive(Default)]
struct KnownFile {
    segments: Option<Segments>,
    /// By start address.
    functions: BTreeMap<ElfAddress, Function>,
    nameless: HashSet<ElfAddress>,
    problem: Option<Arc<str>>,
    idle_for: u32,
}

impl KnownFile {
    fn address(&self, mapping: &Mapping, address: u64) -> Option<ElfAddress> {
        self.segments.as_ref()?.address_of(mapping.file_offset(address))
    }

    fn function(&self, address: ElfAddress) -> Option<&Function> {
        let (_, function) = self.functions.range(..=address).next_back()?;
        function.addresses.contains(&address).then_some(function)
    }

    fn has_answer(&self, mapping: &Mapping, address: u64) -> bool {
        let known = |address| self.function(address).is_some() || self.nameless.contains(&address);
        self.segments.is_some() && self.address(mapping, address).is_none_or(known)
    }

    fn learn(&mut self, file: &FileId, asked: &[(Moment, &Mapping)]) -> Result<()> {
        // Any process that maps the file can lead us to it, and the last is the likeliest to be alive.
        let Some((moment, mapping)) = asked.iter().max_by_key(|(moment, _)| moment.time_ns) else {
            return Ok(());
        };
        let reader = Reader::new(open_mapped(moment.pid, mapping, file)?);
        let elf = reader.parse()?;
        self.segments = Some(Segments::of(&elf));
        let mut wanted: Vec<_> =
            asked.iter().filter_map(|(moment, mapping)| self.address(mapping, moment.address)).collect();
        wanted.sort_unstable();
        wanted.dedup();
        for (&address, function) in wanted.iter().zip(functions_at(&elf, &wanted)) {
            match function {
                Some(function) => drop(self.functions.insert(function.addresses.start, function)),
                None => drop(self.nameless.insert(address)),
            }
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct Places {
    spaces: Spaces,
    files: HashMap<Arc<FileId>, (Arc<str>, KnownFile)>,
}

impl Places {
    pub fn apply(&mut self, event: MappingEvent) {
        self.spaces.apply(event);
    }

    pub fn end_interval(&mut self) {
        self.spaces.end_interval();
        self.files.retain(|_, (_, known)| {
            known.idle_for += 1;
            known.idle_for <= FILE_LIFETIME
        });
    }

    /// One place for each moment. `may_read` is told of each thing before it is read, and can refuse it.
    pub fn find(&mut self, moments: &[Moment], may_read: &mut dyn FnMut(String) -> bool) -> Vec<Place> {
        let mut mappings = Vec::with_capacity(moments.len());
        for of_process in moments.chunk_by(|a, b| a.pid == b.pid) {
            let allowed = may_read(format!("/proc/{}/maps", of_process[0].pid));
            let find = |at: &Moment| allowed.then(|| self.spaces.find(at.pid, at.time_ns, at.address))?;
            mappings.extend(of_process.iter().map(find));
        }
        let mut unanswered: HashMap<_, Vec<_>> = HashMap::default();
        for (moment, mapping) in moments.iter().zip(&mappings) {
            if let Some(mapping @ Mapping { backing: Backing::File(file), .. }) = mapping {
                let new = || (file.path.to_string_lossy().into(), KnownFile::default());
                let (_, known) = self.files.entry(file.clone()).or_insert_with(new);
                known.idle_for = 0;
                if !known.has_answer(mapping, moment.address) {
                    unanswered.entry(file).or_default().push((*moment, mapping));
                }
            }
        }
        for (file, asked) in unanswered {
            if let Some((path, known)) = self.files.get_mut(file) {
                known.problem = match may_read(path.to_string()) {
                    true => known.learn(file, &asked).err().map(|error| format!("{error:#}").into()),
                    false => Some("reading the file hung".into()),
                };
            }
        }
        moments
            .iter()
            .zip(&mappings)
            .map(|(moment, mapping)| self.place(moment.address, mapping.as_ref()))
            .collect()
    }

    fn place(&self, address: u64, mapping: Option<&Mapping>) -> Place {
        let unnamed = |object: Option<&str>, reason: &str| Place {
            object: object.map(Into::into),
            address,
            function: None,
            reason: Some(reason.into()),
        };
        let Some(mapping) = mapping else {
            return unnamed(
                Some("[unknown]"),
                "the process is gone, or reading its mappings needs CAP_SYS_PTRACE",
            );
        };
        let (path, known) = match &mapping.backing {
            Backing::File(file) if let Some(known) = self.files.get(file) => known,
            Backing::Vdso => return unnamed(Some("[vdso]"), "the vDSO"),
            _ => return unnamed(None, "generated code"),
        };
        let in_file = known.address(mapping, address);
        let function = in_file.and_then(|address| known.function(address)).cloned();
        let reason = || known.problem.clone().unwrap_or_else(|| "no symbol or unwind entry covers it".into());
        Place {
            object: Some(path.clone()),
            address: in_file.map_or(address, |address| address.0),
            reason: function.is_none().then(reason),
            function,
        }
    }
}
