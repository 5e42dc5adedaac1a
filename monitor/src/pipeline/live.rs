//! The live source. Sampling has a thread to itself, and never waits for names or for the consumer.

use anyhow::{Context, Result};
use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};
use tokio::{
    sync::mpsc,
    time::{Instant, MissedTickBehavior, interval, interval_at, sleep_until},
};

use super::{
    Command, Pipeline, Update,
    naming::{Mailbox, Namer},
    selection::Selection,
};
use crate::{
    capture::{Capture, Counters, Record, Settings},
    host::{CostMeter, cpu::CpuSet},
    model::{Machine, Monitor, ProcessId, Snapshot, Spots},
};

/// How often to look whether the processes named by `-p` have exited.
const TARGET_POLL: Duration = Duration::from_millis(200);
/// An opened process shows its first profile after this long.
const FIRST_PROFILE: Duration = Duration::from_millis(200);

pub struct Options {
    pub interval: Duration,
    /// A screen wants its first figures sooner than a script does.
    pub first_interval: Duration,
    pub duration: Option<Duration>,
    pub rate_hz: Option<u32>,
    pub cpus: Option<CpuSet>,
    pub counters: Counters,
    pub selection: Selection,
}

/// What the model made, on its way to be named.
struct Unnamed {
    snapshot: Option<Snapshot>,
    spots: Option<(ProcessId, Spots)>,
}

pub fn start(options: Options) -> Result<Pipeline> {
    crate::host::keep_memory_small();
    let cgroups = options.selection.cgroups.version();
    let capture = Capture::start(Settings {
        rate_hz: options.rate_hz,
        cpus: options.cpus.clone(),
        cgroups,
        counters: options.counters,
        interval: options.interval,
    })?;
    let started = Instant::now();
    let (update_sender, updates) = mpsc::channel(1);
    let (commands, command_receiver) = mpsc::unbounded_channel();
    let runtime = super::runtime()?;
    let run = move || {
        runtime.block_on(async {
            let mailbox = Mailbox::default();
            let (unnamed_sender, unnamed) = mpsc::channel(1);
            let sampling = Sampling::new(capture, options, mailbox.clone(), started);
            let (result, ()) = tokio::join!(
                sampling.run(command_receiver, unnamed_sender),
                name(Namer::new(mailbox), unnamed, &update_sender)
            );
            if let Err(error) = result {
                drop(update_sender.send(Err(error)).await);
            }
        });
    };
    std::thread::Builder::new().name("simdtop-sample".into()).spawn(run).context("cannot start a thread")?;
    Ok(Pipeline { updates, commands })
}

async fn name(
    mut namer: Namer,
    mut unnamed: mpsc::Receiver<Unnamed>,
    updates: &mpsc::Sender<Result<Update>>,
) {
    while let Some(Unnamed { snapshot, spots }) = unnamed.recv().await {
        if let Some((id, spots)) = spots
            && let Some(profile) = namer.profile(spots).await
        {
            drop(updates.send(Ok(Update::Profile(id, Box::new(profile)))).await);
        }
        if let Some(mut snapshot) = snapshot {
            namer.snapshot(&mut snapshot).await;
            drop(updates.send(Ok(Update::Snapshot(Arc::new(snapshot)))).await);
        }
    }
}

/// Where records go.
struct Intake {
    monitor: Monitor,
    mailbox: Mailbox,
    lost_mappings: u64,
}

impl Intake {
    fn take(&mut self, record: Record) {
        match record {
            Record::Sample(sample) => self.monitor.sample(sample),
            Record::Totals(totals) => self.monitor.totals(totals),
            Record::CpuTotals(cpu, totals) => self.monitor.cpu_totals(cpu, totals),
            Record::Mapping(event) => self.lost_mappings += self.mailbox.post(event),
        }
    }
}

struct Sampling {
    capture: Capture,
    intake: Intake,
    options: Options,
    machine: Arc<Machine>,
    cost: CostMeter,
    interval_start: Instant,
}

impl Sampling {
    fn new(capture: Capture, options: Options, mailbox: Mailbox, started: Instant) -> Self {
        let machine = Arc::new(capture.machine());
        Self {
            intake: Intake { monitor: Monitor::new(&machine), mailbox, lost_mappings: 0 },
            machine,
            cost: CostMeter::start(),
            interval_start: started,
            capture,
            options,
        }
    }

    async fn run(
        mut self,
        mut commands: mpsc::UnboundedReceiver<Command>,
        out: mpsc::Sender<Unnamed>,
    ) -> Result<()> {
        let filling = self.capture.filling()?;
        let mut ticks = interval_at(self.interval_start + self.options.first_interval, self.options.interval);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut target_polls = interval(TARGET_POLL);
        target_polls.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let end = self.options.duration.map(|duration| self.interval_start + duration);
        let mut first_profile = None;
        loop {
            tokio::select! {
                biased;
                command = commands.recv() => match command {
                    Some(Command::Focus(id)) => {
                        self.intake.monitor.focus(id);
                        first_profile = Some(Instant::now() + FIRST_PROFILE);
                    }
                    Some(Command::Finish) => break,
                    None => return Ok(()),
                },
                () = until(end) => break,
                _ = ticks.tick() => match out.try_reserve() {
                    Ok(slot) => slot.send(self.close()?),
                    // The consumer is behind, so the interval goes on.
                    Err(_) => self.capture.collect(&mut |record| self.intake.take(record))?,
                },
                () = until(first_profile) => {
                    first_profile = None;
                    self.capture.drain(&mut |record| self.intake.take(record));
                    drop(out.try_send(Unnamed { snapshot: None, spots: self.intake.monitor.spots() }));
                }
                _ = target_polls.tick(), if self.options.selection.targets.is_some() => {
                    if self.options.selection.all_targets_exited() {
                        break;
                    }
                }
                ready = filling.readable() => {
                    ready?.clear_ready();
                    self.capture.drain(&mut |record| self.intake.take(record));
                }
            }
        }
        drop(out.send(self.close()?).await);
        Ok(())
    }

    fn close(&mut self) -> Result<Unnamed> {
        let (now, time) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        self.capture.collect(&mut |record| self.intake.take(record))?;
        let mut snapshot =
            self.intake.monitor.close((now - std::mem::replace(&mut self.interval_start, now)).as_secs_f64());
        let mut health = self.capture.health()?;
        health.lost_samples += snapshot.health.lost_samples;
        health.lost_totals += snapshot.health.lost_totals;
        health.lost_mappings += std::mem::take(&mut self.intake.lost_mappings);
        self.options.selection.apply(&mut snapshot.processes, self.capture.started_ns);
        let snapshot = Snapshot {
            time: time.as_secs_f64(),

            machine: self.machine.clone(),
            own: self.cost.read(),
            health,
            ..snapshot
        };
        Ok(Unnamed { snapshot: Some(snapshot), spots: self.intake.monitor.spots() })
    }
}

async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
