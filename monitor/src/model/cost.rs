//! What an interval's wide code cost: clocks, their baselines, and who is to blame for licenses.

use foldhash::HashMap;
use simdtop_ebpf::CpuTotals;

use super::{
    blame::{self, Stay},
    clock::{Baselines, Clock, Conditions},
    snapshot::{Cpu, Process},
    usage::Usage,
};
use crate::{host::cpu::Seat, isa::Work};

/// Past these, an interval's further readings and stays are left out.
const MAX_READINGS: usize = 1 << 20;
const MAX_STAYS: usize = 1 << 20;
/// No x86 core runs outside this range, so such a reading was disturbed.
const PLAUSIBLE_KHZ: std::ops::Range<u64> = 200_000..8_000_000;

struct Reading {
    thread: u32,
    cpu: u32,
    is_wide: bool,
    khz: u32,
}

/// Where and how fast this interval's threads ran. Threads are indices that the caller gives.
#[derive(Default)]
pub struct Trace {
    cpus: Vec<Usage>,
    stays: HashMap<(u32, u32), u64>,
    readings: Vec<Reading>,
}

impl Trace {
    fn cpu(&mut self, cpu: u32) -> &mut Usage {
        if self.cpus.len() <= cpu as usize {
            self.cpus.resize_with(cpu as usize + 1, Usage::default);
        }
        &mut self.cpus[cpu as usize]
    }

    pub fn sample(&mut self, thread: u32, cpu: u32, work: Work, weight_ns: u64, khz: u64) {
        self.cpu(cpu).add_sample(work, weight_ns);
        self.stay(thread, cpu, weight_ns);
        if PLAUSIBLE_KHZ.contains(&khz) && self.readings.len() < MAX_READINGS {
            self.readings.push(Reading { thread, cpu, is_wide: work.width.is_wide(), khz: khz as u32 });
        }
    }

    pub fn stay(&mut self, thread: u32, cpu: u32, time_ns: u64) {
        if self.stays.len() < MAX_STAYS {
            *self.stays.entry((thread, cpu)).or_default() += time_ns;
        }
    }

    pub fn cpu_totals(&mut self, cpu: u32, totals: &CpuTotals) {
        let usage = self.cpu(cpu);
        usage.cpu_ns += totals.runtime_ns;
        usage.add_counts(&totals.counts, totals.missing as u32);
    }

    /// The clock of each thread.
    pub fn thread_clocks(&self, each: impl FnMut(usize, Clock)) {
        clocks_by(&self.readings, |reading| reading.thread as usize, each);
    }
}

/// Wide and narrow readings are averaged apart, or the outlier cut would drop the rarer kind.
fn clocks_by(readings: &[Reading], key: impl Fn(&Reading) -> usize, mut each: impl FnMut(usize, Clock)) {
    let mut keyed: Vec<_> =
        readings.iter().map(|reading| (key(reading), reading.is_wide, reading.khz)).collect();
    keyed.sort_unstable();
    for group in keyed.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)) {
        each(group[0].0, Clock::of(&group.iter().map(|(.., khz)| *khz).collect::<Vec<_>>()));
    }
}

#[derive(Default)]
pub struct Costs {
    seats: Vec<Seat>,
    baselines: Baselines,
}

impl Costs {
    pub fn new(seats: Vec<Seat>) -> Self {
        Self { seats, baselines: Baselines::default() }
    }

    fn seat(&self, cpu: u32) -> Seat {
        self.seats.get(cpu as usize).copied().unwrap_or(Seat { core: cpu, ..Seat::default() })
    }

    /// Fills in the processes' clocks and blame, and gives the CPUs. `process_of` maps the trace's threads.
    pub fn settle(
        &mut self,
        mut trace: Trace,
        processes: &mut [Process],
        process_of: &[usize],
        interval_s: f64,
    ) -> Vec<Cpu> {
        clocks_by(
            &trace.readings,
            |reading| reading.cpu as usize,
            |cpu, clock| trace.cpus[cpu].clock += clock,
        );
        processes.iter_mut().for_each(|process| process.usage.clock = Clock::default());
        clocks_by(
            &trace.readings,
            |reading| process_of[reading.thread as usize],
            |process, clock| processes[process].usage.clock += clock,
        );

        let mut stays: Vec<_> = trace
            .stays
            .iter()
            .map(|(&(thread, cpu), &time_ns)| Stay { process: process_of[thread as usize], cpu, time_ns })
            .collect();
        stays.sort_unstable_by_key(|stay| (stay.process, stay.cpu));
        stays.dedup_by(|later, first| {
            let is_same = (later.process, later.cpu) == (first.process, first.cpu);
            first.time_ns += if is_same { later.time_ns } else { 0 };
            is_same
        });
        blame::assign(processes, &stays, |cpu| self.seat(cpu));

        let cpu =
            |(number, usage)| Cpu { number, seat: self.seat(number), usage, clock: None, busiest: None };
        let mut cpus: Vec<_> = (0..).zip(trace.cpus).map(cpu).collect();
        let mut longest = vec![0; cpus.len()];
        for stay in stays.iter().filter(|stay| processes[stay.process].pid != 0) {
            if let Some(longest) =
                longest.get_mut(stay.cpu as usize).filter(|longest| stay.time_ns > **longest)
            {
                *longest = stay.time_ns;
                cpus[stay.cpu as usize].busiest =
                    Some((processes[stay.process].pid, processes[stay.process].name.clone()));
            }
        }
        self.compare_clocks(&mut cpus, processes, &stays, interval_s);
        cpus
    }

    fn compare_clocks(
        &mut self,
        cpus: &mut [Cpu],
        processes: &mut [Process],
        stays: &[Stay],
        interval_s: f64,
    ) {
        let mut domains: HashMap<_, (f64, f64)> = HashMap::default();
        // A core is no baseline if wide code, a license or dirty uppers may have slowed it.
        let mut slowed_cores = foldhash::HashSet::default();
        for cpu in cpus.iter() {
            let (busy_s, count) = domains.entry(cpu.seat.domain()).or_default();
            (*busy_s, *count) = (*busy_s + cpu.usage.cpu_s(), *count + 1.0);
            if cpu.usage.wide_share() > Some(0.01)
                || cpu.usage.license().is_some_and(|license| license.raised() > 0.05)
            {
                slowed_cores.insert(cpu.seat.core);
            }
        }
        slowed_cores.extend(
            stays
                .iter()
                .filter(|stay| processes[stay.process].dirty_uppers.is_some())
                .map(|stay| self.seat(stay.cpu).core),
        );
        let conditions = |seat: Seat| {
            let (busy_s, count) = domains.get(&seat.domain()).copied().unwrap_or((0.0, 1.0));
            Conditions::new(seat.domain(), busy_s / count / interval_s)
        };
        self.baselines.next_interval();
        for cpu in cpus.iter().filter(|cpu| !slowed_cores.contains(&cpu.seat.core)) {
            self.baselines.add(conditions(cpu.seat), cpu.usage.clock);
        }
        for cpu in cpus {
            cpu.clock = self.baselines.compare(conditions(cpu.seat), cpu.usage.clock);
        }
        for stays in stays.chunk_by(|a, b| a.process == b.process) {
            let process = &mut processes[stays[0].process];
            let Some(home) = stays.iter().max_by_key(|stay| stay.time_ns).map(|stay| self.seat(stay.cpu))
            else {
                continue;
            };
            let time_ns = |only_home: bool| -> u64 {
                stays
                    .iter()
                    .filter(|stay| !only_home || self.seat(stay.cpu).domain() == home.domain())
                    .map(|stay| stay.time_ns)
                    .sum()
            };
            // A process that moves between domains has no one baseline.
            if time_ns(true) * 10 >= time_ns(false) * 9 {
                process.clock = self.baselines.compare(conditions(home), process.usage.clock);
            }
        }
    }
}
