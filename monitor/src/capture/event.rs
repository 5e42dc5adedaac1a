//! A perf event by its PMU and code.

use perf_event::{Builder, Counter, SampleSkid, events::Software};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::host::pmu::CorePmu;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    pub pmu: u32,
    pub config: u64,
}

impl Event {
    pub const CPU_CLOCK: Self = Self { pmu: 1, config: 0 };
    /// Counts nothing, for the sake of the kernel's reports.
    pub const NOTHING: Self = Self { pmu: 1, config: 9 };

    /// On a hybrid part, the upper half of a generic event's code names the PMU.
    pub fn cycles(pmu: &CorePmu) -> Self {
        Self { pmu: 0, config: if pmu.cpus.is_some() { u64::from(pmu.id) << 32 } else { 0 } }
    }

    /// It can only be counted by a general counter.
    pub fn branches(pmu: &CorePmu) -> Self {
        Self { config: Self::cycles(pmu).config | 4, ..Self::cycles(pmu) }
    }

    pub fn timer(cpu: u32, rate_hz: u32) -> Builder<'static> {
        let mut timer = Self::CPU_CLOCK.on_cpu(cpu);
        timer.sample_period(1_000_000_000 / u64::from(rate_hz)).exclude_idle(true);
        timer
    }

    /// For this thread, with nothing excluded: IBS and the msr PMU refuse every exclusion.
    pub fn builder(self) -> Builder<'static> {
        let mut builder = Builder::new(Software::DUMMY);
        let attributes = builder.include_kernel().include_hv().attrs_mut();
        (attributes.type_, attributes.config) = (self.pmu, self.config);
        builder
    }

    pub fn on_cpu(self, cpu: u32) -> Builder<'static> {
        let mut builder = self.builder();
        builder.any_pid().one_cpu(cpu as usize);
        builder
    }

    /// Pinned, so the kernel stops it rather than multiplex it.
    pub fn count_on(self, cpu: u32) -> std::io::Result<Counter> {
        self.on_cpu(cpu).pinned(true).enabled(true).build()
    }

    /// A fixed period, because one event in frequency mode restarts the tick on every nohz_full CPU.
    pub fn precise_sampler(self, period: u64) -> Builder<'static> {
        let mut builder = self.builder();
        // The next level of precision is tied to one counter, which perf would then go without.
        // Without `wakeup_events`, PEBS gathers samples and runs our program late.
        builder.sample_period(period).precise_ip(SampleSkid::RequestZero).wakeup_events(1).pinned(true);
        builder
    }
}

/// Runs `work` on that CPU if this thread is allowed there, and otherwise where it is.
pub fn on_cpu<R>(cpu: u32, work: impl FnOnce() -> R) -> R {
    let before = sched_getaffinity(None);
    if before.is_ok() && (cpu as usize) < CpuSet::MAX_CPU {
        let mut only = CpuSet::new();
        only.set(cpu as usize);
        let _ = sched_setaffinity(None, &only);
    }
    let result = work();
    let _ = before.map(|before| sched_setaffinity(None, &before));
    result
}
