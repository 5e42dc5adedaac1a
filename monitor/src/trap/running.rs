//! Traps in processes that are already running, with probes and samples.

use anyhow::{Context, Result};
use foldhash::{HashMap, HashSet};
use simdtop_ebpf::{DeepSample, Sample};
use std::{
    sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel},
    time::{Duration, Instant},
};

use super::{
    Catch, Wanted,
    armed::Armed,
    blocks::around_sample,
    namer::{Namer, Pending},
};
use crate::{
    capture::{DeepCapture, DeepSettings},
    image::{Change, Mapping, MappingEvent, Moment, StackCopy},
    isa::{Instruction, Syntax, moved_to},
    model::window,
    probe::Prober,
    process::Target,
};

const RATE_HZ: u32 = 499;
/// Room for the stacks of a burst of first hits.
const RING_BYTES: usize = 16 << 20;
/// Sampling finds the hot blocks in this time, and they are never probed.
const HEAD_START: Duration = Duration::from_millis(100);
const POLL: Duration = Duration::from_millis(10);
const NAMING: Duration = Duration::from_millis(100);
/// A child that has not called exec or exited by then is a worker.
const WORKER_AGE: Duration = Duration::from_millis(300);

pub enum News {
    Caught(Vec<Catch>),
    /// All probes are set. It comes again when a library adds some. The last line says how many sites are watched.
    Armed(Vec<String>),
}

enum Message {
    Hit(Box<DeepSample>, Vec<u8>, Vec<Instruction>),
    Mapping(MappingEvent),
    Armed(Vec<String>),
}

/// The probes are never kept waiting by names, which are slow.
struct Intake<'a> {
    capture: DeepCapture,
    armed: Armed,
    wanted: &'a Wanted,
    /// `None` while out of date.
    mappings: HashMap<u32, Option<Vec<Mapping>>>,
    /// Sites that only a sample has shown.
    sampled: HashSet<super::SiteKey>,
    /// Each with its parent.
    children: HashMap<u32, (u32, Instant)>,
    messages: Sender<Message>,
}

/// Runs until the processes exit, or until `report` gives false; it is called often, also with nothing new.
pub fn watch(
    targets: &[Target],
    wanted: &Wanted,
    syntax: Syntax,
    mut report: impl FnMut(News) -> Result<bool>,
) -> Result<()> {
    let settings = DeepSettings { rate_hz: Some(RATE_HZ), ..DeepSettings::default() };
    let (mut capture, prober) =
        DeepCapture::start_with(settings, Some(RING_BYTES), |object| Prober::load(object, "on_trap"))?;
    targets.iter().try_for_each(|target| capture.attach(target))?;
    let ((messages, inbox), (stop, stopped)) = (channel(), channel());
    for target in targets {
        // They name a site even if its process has ended by then.
        for mapping in crate::probe::mappings_of(target)? {
            let _ = messages.send(Message::Mapping(MappingEvent {
                pid: target.pid,
                time_ns: 0,
                change: Change::Map(mapping),
            }));
        }
    }
    let mappings = targets.iter().map(|target| (target.pid, None)).collect();
    let intake = Intake {
        capture,
        armed: Armed::new(prober),
        wanted,
        mappings,
        sampled: HashSet::default(),
        children: HashMap::default(),
        messages,
    };
    std::thread::scope(|scope| {
        let intake = std::thread::Builder::new()
            .name("simdtop-probes".into())
            .spawn_scoped(scope, move || intake.run(targets, &stopped))?;
        let (mut namer, mut next_naming, mut stop) =
            (Namer::new(syntax), Instant::now(), Some::<Sender<()>>(stop));
        loop {
            let message = inbox.recv_timeout(POLL);
            let is_last = matches!(message, Err(RecvTimeoutError::Disconnected));
            let mut goes_on = match message {
                Ok(Message::Hit(deep, stack, sites)) => {
                    note_hit(&mut namer, &deep, &stack, sites);
                    true
                }
                Ok(Message::Mapping(event)) => {
                    namer.unwinder.forget(&event);
                    namer.unwinder.places.apply(event);
                    true
                }
                Ok(Message::Armed(coverage)) => report(News::Armed(coverage))?,
                Err(_) => true,
            };
            if is_last || next_naming <= Instant::now() {
                goes_on &= report(News::Caught(namer.take()))?;
                next_naming = Instant::now() + NAMING;
            }
            stop.take_if(|_| !goes_on);
            if is_last {
                return intake.join().ok().context("the probes' thread failed")?;
            }
        }
    })
}

fn note_hit(namer: &mut Namer, deep: &DeepSample, stack: &[u8], sites: Vec<Instruction>) {
    let task = &deep.sample.task;
    let at = |address| Moment { pid: task.pid, time_ns: task.time_ns, address };
    let stack = StackCopy { base: deep.stack_base, bytes: stack };
    let mut frames = namer
        .unwinder
        .unwind(at(deep.registers[16]), deep.registers.map(Some), stack, None, &|_| true)
        .frames;
    for instruction in sites {
        let site = namer.unwinder.intern(at(instruction.ip()), &|_| true);
        frames.splice(..frames.len().min(1), [site]);
        namer.add(Pending { tid: task.tid, site, instruction, victim: None, frames: frames.clone() });
    }
}

impl Intake<'_> {
    fn run(mut self, targets: &[Target], stopped: &Receiver<()>) -> Result<()> {
        let (start, mut announced, mut pause) = (Instant::now(), None, Duration::ZERO);
        loop {
            let is_last = stopped.recv_timeout(pause) == Err(RecvTimeoutError::Disconnected)
                || !targets.iter().any(Target::is_running);
            // Judged first, so that the samples of all that time have been taken when the probes are set.
            let is_early = start.elapsed() < HEAD_START;
            self.take_records()?;
            if is_last {
                return Ok(());
            }
            let parents: HashSet<_> = self
                .children
                .extract_if(|_, (_, born)| born.elapsed() > WORKER_AGE)
                .map(|(_, (parent, _))| parent)
                .collect();
            parents.into_iter().try_for_each(|parent| self.armed.sweep(parent))?;

            let is_armed = !is_early && self.armed.update()?;
            if is_armed && announced.replace(self.armed.blocks.len()) != Some(self.armed.blocks.len()) {
                let _ = self.messages.send(Message::Armed(self.armed.coverage()));
            }
            pause = if is_armed || is_early { POLL } else { Duration::ZERO };
        }
    }

    fn take_records(&mut self) -> Result<()> {
        let (mut samples, mut events) = (Vec::new(), Vec::new());
        self.capture.drain(|deep, stack| samples.push((*deep, stack.to_vec())), |event| events.push(event));
        events.sort_by_key(|event| event.time_ns);
        for event in events {
            match event.change {
                Change::Fork { parent } if self.mappings.contains_key(&parent) => {
                    _ = self.children.insert(event.pid, (parent, Instant::now()));
                }
                Change::Exec | Change::Exit => drop(self.children.remove(&event.pid)),
                Change::Lost => self.mappings.values_mut().for_each(|mappings| *mappings = None),
                _ => {}
            }
            if let Some(mappings) = self.mappings.get_mut(&event.pid) {
                // An exit leaves nothing to read, and hits may still be waiting.
                mappings.take_if(|_| matches!(event.change, Change::Map(_)));
                let _ = self.messages.send(Message::Mapping(event));
            }
        }
        for (&pid, mappings) in self.mappings.iter_mut().filter(|(_, mappings)| mappings.is_none()) {
            self.armed.cover(pid, mappings.insert(Mapping::list(pid).unwrap_or_default()), self.wanted);
        }
        for (deep, stack) in samples {
            let sites = self.new_sites(&deep.sample, deep.registers[16]).unwrap_or_default();
            if !sites.is_empty() {
                let _ = self.messages.send(Message::Hit(Box::new(deep), stack, sites));
            }
        }
        Ok(())
    }

    /// At their addresses in the process.
    fn new_sites(&mut self, sample: &Sample, user_ip: u64) -> Option<Vec<Instruction>> {
        let mappings = self.mappings.get(&sample.task.pid)?.as_ref()?;
        let mapping = mappings.iter().find(|mapping| mapping.addresses.contains(&user_ip));
        let is_probe = sample.flags & Sample::PROBE != 0;
        if let Some(index) =
            if is_probe { Some(sample.weight_ns as usize) } else { self.armed.block_at(mapping?, user_ip) }
        {
            let offset = if is_probe {
                self.armed.blocks.get(index)?.probe.ok()?
            } else {
                mapping?.file_offset(user_ip).0
            };
            let is_news = self.armed.mark_as_run(index);
            let sites = self.armed.blocks[index].sites.iter().filter(|_| is_news);
            return Some(
                sites
                    .map(|site| moved_to(*site, user_ip.wrapping_add(site.ip()).wrapping_sub(offset)))
                    .collect(),
            );
        }
        let mapping = mapping.filter(|mapping| {
            sample.flags & Sample::KERNEL_MODE == 0 && self.wanted.covers(&mapping.backing)
        })?;
        let listing = window(sample)?.listing(user_ip, None)?;
        let is_new = |site: &&Instruction| {
            self.wanted.kind.holds(site)
                && self.armed.block_at(mapping, site.ip()).is_none()
                && self.sampled.insert(super::site_key(sample.task.pid, mapping, site))
        };
        Some(around_sample(&listing, user_ip).iter().filter(is_new).copied().collect())
    }
}
