//! The probes of a running trap. A link cannot drop one probe, so they are in shards that are made anew.

use anyhow::Result;
use foldhash::HashMap;
use simdtop_ebpf::MAX_TRAPS;
use std::{
    collections::BTreeMap,
    ops::Range,
    os::fd::OwnedFd,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Wanted,
    blocks::{self, Block, Uncovered},
};
use crate::{
    image::{Catalog, FileId, Mapping},
    probe::{Closer, MAX_SINGLE_PROBES, Probe, Prober},
};

const SHARD_BLOCKS: usize = 1024;
/// Hits are drained between these turns.
const TURN: Duration = Duration::from_millis(40);

struct File {
    catalog: Catalog,
    blocks: Range<usize>,
}

struct Shard {
    pid: u32,
    file: usize,
    blocks: Range<usize>,
    links: Vec<OwnedFd>,
    /// Its links hold a probe that is to go, or lack those that are to come.
    has_fired: bool,
    is_new: bool,
}

pub struct Armed {
    prober: Prober,
    /// A probe's cookie is its block's index.
    pub blocks: Vec<Block>,
    files: Vec<File>,
    known: HashMap<Arc<FileId>, Option<usize>>,
    shards: Vec<Shard>,
    room: usize,
    /// Why a file could not be searched.
    problems: Vec<String>,
    closer: Closer,
}

impl Armed {
    pub fn new(prober: Prober) -> Self {
        let room = if prober.is_multi { MAX_TRAPS as usize } else { MAX_SINGLE_PROBES };
        Self {
            prober,
            room,
            blocks: Vec::new(),
            files: Vec::new(),
            known: HashMap::default(),
            shards: Vec::new(),
            problems: Vec::new(),
            closer: Closer::default(),
        }
    }

    fn read(&mut self, catalog: Result<Catalog>, wanted: &Wanted) -> Result<usize> {
        let (catalog, first) = (catalog?, self.blocks.len());
        self.blocks.extend(blocks::find(&catalog, &wanted.kind)?);
        self.files.push(File { catalog, blocks: first..self.blocks.len() });
        Ok(self.files.len() - 1)
    }

    pub fn cover(&mut self, pid: u32, mappings: &[Mapping], wanted: &Wanted) {
        let first_new = self.blocks.len();
        mappings.iter().for_each(|mapping| wanted.meet(&mapping.backing));
        for mapping in mappings.iter().filter(|mapping| wanted.covers(&mapping.backing)) {
            let Some(id) = mapping.backing.file() else { continue };
            if !self.known.contains_key(id) {
                let file = Catalog::open(pid, mapping).map(|catalog| self.read(catalog, wanted)).transpose();
                let file = file.map_err(|error| {
                    self.problems.push(format!("{} has no probes: {error:#}", id.path.display()))
                });
                self.known.insert(id.clone(), file.ok().flatten());
            }
            let Some(file) = self.known[id]
                .filter(|&file| !self.shards.iter().any(|shard| (shard.pid, shard.file) == (pid, file)))
            else {
                continue;
            };
            let (blocks, size) =
                (self.files[file].blocks.clone(), if self.prober.is_multi { SHARD_BLOCKS } else { 1 });
            let shard = |start: usize| Shard {
                pid,
                file,
                blocks: start..blocks.end.min(start + size),
                links: Vec::new(),
                has_fired: false,
                is_new: true,
            };
            self.shards.extend(blocks.clone().step_by(size).map(shard));
        }
        // Where probes are few, each function gets one before any gets two, and the C library comes last.
        let is_runtime = |index: usize| {
            self.files.iter().any(|file| {
                file.blocks.contains(&index)
                    && crate::image::is_runtime(&file.catalog.id.path.to_string_lossy())
            })
        };
        let mut new: Vec<_> =
            (first_new..self.blocks.len()).filter(|&index| self.blocks[index].probe.is_ok()).collect();
        if new.len() > self.room {
            new.sort_by_cached_key(|&index| (is_runtime(index), !self.blocks[index].is_first_in_function));
        }
        let kept = new.iter().take(self.room).take_while(|&&index| index < MAX_TRAPS as usize).count();
        new[kept..].iter().for_each(|&index| self.blocks[index].probe = Err(Uncovered::OverLimit));
        self.room -= kept;
    }

    pub fn block_at(&self, mapping: &Mapping, address: u64) -> Option<usize> {
        let range = self.files[(*self.known.get(mapping.backing.file()?)?)?].blocks.clone();
        let offset = mapping.file_offset(address).0;
        let index =
            range.start + self.blocks[range.clone()].partition_point(|block| block.offsets.end <= offset);
        (index < range.end && self.blocks[index].offsets.contains(&offset)).then_some(index)
    }

    /// Gives whether this is news.
    pub fn mark_as_run(&mut self, index: usize) -> bool {
        let is_news =
            self.blocks.get_mut(index).is_some_and(|block| !std::mem::replace(&mut block.has_run, true));
        if is_news {
            self.shards
                .iter_mut()
                .filter(|shard| shard.blocks.contains(&index) && !shard.is_new)
                .for_each(|shard| shard.has_fired = true);
        }
        is_news
    }

    /// Takes the breakpoints out of a process's children.
    pub fn sweep(&mut self, pid: u32) -> Result<()> {
        // One sweep at a time, however fast it forks.
        self.closer = Closer::default();
        for shard in self.shards.iter().filter(|shard| shard.pid == pid && !shard.links.is_empty()) {
            let offsets = self.blocks[shard.blocks.clone()]
                .iter()
                .filter(|block| !block.has_run)
                .filter_map(|block| block.probe.ok());
            self.closer.close(self.prober.sweep(&self.files[shard.file].catalog.handle, offsets)?);
        }
        Ok(())
    }

    /// Works for one turn, first on the probes that must go. Gives whether all is up to date.
    pub fn update(&mut self) -> Result<bool> {
        let start = Instant::now();
        let mut waiting: Vec<_> =
            self.shards.iter_mut().filter(|shard| shard.has_fired || shard.is_new).collect();
        waiting.sort_by_key(|shard| !shard.has_fired);
        for shard in waiting {
            if shard.is_new && start.elapsed() > TURN {
                return Ok(false);
            }
            let probe = |index: usize| {
                Some(Probe {
                    offset: self.blocks[index].probe.ok().filter(|_| !self.blocks[index].has_run)?,
                    cookie: index as u64,
                    semaphore: 0,
                })
            };
            let probes: Vec<_> = shard.blocks.clone().filter_map(probe).collect();
            // The new link comes before the old one goes, so the other probes never lapse.
            let (links, refused) =
                self.prober.attach(shard.pid, &self.files[shard.file].catalog.handle, &probes)?;
            refused
                .iter()
                .for_each(|probe| self.blocks[probe.cookie as usize].probe = Err(Uncovered::Refused));
            self.closer.close(std::mem::replace(&mut shard.links, links));
            (shard.has_fired, shard.is_new) = (false, false);
        }
        Ok(true)
    }

    /// What is covered and what is not, in sentences.
    pub fn coverage(&self) -> Vec<String> {
        let mut uncovered = BTreeMap::new();
        for (why, block) in self
            .blocks
            .iter()
            .filter(|block| !block.has_run)
            .filter_map(|block| Some((block.probe.err()?, block)))
        {
            *uncovered.entry(why).or_insert(0) += block.sites.len();
        }
        let all: usize = self.blocks.iter().map(|block| block.sites.len()).sum();
        let reason = |(why, sites): (&Uncovered, &usize)| {
            let why = match why {
                Uncovered::MayBeData => "they may be data".into(),
                Uncovered::NothingSafe => "no instruction in their blocks is safe to probe".into(),
                Uncovered::Refused => "the kernel refused their probes".into(),
                Uncovered::OverLimit if self.prober.is_multi => format!("the limit is {MAX_TRAPS} probes"),
                Uncovered::OverLimit => format!(
                    "the limit is {MAX_SINGLE_PROBES} probes on a kernel without multi-uprobe links (Linux 6.10); narrow it with --only"
                ),
            };
            format!("{sites} sites are not covered, and only samples can find them: {why}")
        };
        let covered = format!("watching {} of {all} sites", all - uncovered.values().sum::<usize>());
        let none = (all == 0).then(|| "no file that is mapped now holds such an instruction: only generated code or a later library could".into());
        uncovered
            .iter()
            .map(reason)
            .chain(self.problems.iter().cloned())
            .chain(none)
            .chain([covered])
            .collect()
    }
}

impl Drop for Armed {
    fn drop(&mut self) {
        self.closer.close(self.shards.drain(..).flat_map(|shard| shard.links));
    }
}
