//! Tries each source of evidence on this machine, and says why where one is missing.

use perf_event::{Builder, events::Software};
use std::time::{Duration, Instant};

use super::event::{Event, on_cpu};
use crate::{
    host::{
        self, KernelTypes,
        models::{self, Counter, Model, Vendor},
        pmu::{self, Budget, CorePmu},
    },
    model::Source,
};

/// Above this a hypervisor is trapping the reads, and doing them at each switch would slow the host.
const SLOW_READ: Duration = Duration::from_nanos(400);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Counters {
    #[default]
    Real,
    Off,
    /// Events that every machine has, in the roles of the license counters, to test their path.
    StandIns,
}

#[derive(Default)]
pub struct Plan {
    /// The PMUs that sample precise cycles; none when the timer does.
    pub precise: Vec<CorePmu>,
    /// Whether sample weights are measured, as they must be for cycles.
    pub measure_weights: bool,
    pub counters: Vec<(Counter, Event)>,
    pub count_at_switches: bool,
    pub aperf_mperf: Option<[Event; 2]>,
    pub multiply_chain: bool,
    /// Zero where nothing needs it.
    pub tsc_khz: u32,
    pub tracked_features: u32,
    pub sources: Vec<Source>,
}

fn msr(config: u64) -> Option<Event> {
    pmu::id("msr").map(|pmu| Event { pmu, config })
}

fn no_pmu() -> String {
    match models::is_virtual() {
        true => {
            "this virtual machine has no PMU. Use a bare-metal instance, or have the hypervisor expose it"
                .into()
        }
        false => "the kernel has no driver for this CPU's PMU. A newer kernel may".into(),
    }
}

impl Plan {
    pub fn make(kernel: Option<&KernelTypes>, counters: Counters, cpus: &host::cpu::CpuSet) -> Self {
        let (model, pmus) = (Model::of_this_cpu(), CorePmu::all());
        let mut plan = Self::default();
        match counters {
            Counters::Real if !pmus.is_empty() => plan.use_pmu(model, pmus, cpus),
            Counters::Real => plan.without_pmu(model, &no_pmu()),
            Counters::Off => plan.without_pmu(model, "--no-counters leaves the PMU alone"),
            Counters::StandIns => plan.use_stand_ins(),
        }
        plan.find_state(kernel);
        plan.find_clock(model);
        if plan.aperf_mperf.is_some() || !plan.precise.is_empty() {
            plan.tsc_khz = host::cpu::tsc_khz();
        }
        plan
    }

    pub fn sampler(&self, cpu: u32, rate_hz: u32) -> Builder<'static> {
        match self.precise.iter().find(|pmu| pmu.serves(cpu)) {
            Some(pmu) => {
                Event::cycles(pmu).precise_sampler(cpu, u64::from(self.tsc_khz) * 1000 / u64::from(rate_hz))
            }
            None => {
                let mut timer = Event::CPU_CLOCK.on_cpu(cpu);
                timer.sample_period(1_000_000_000 / u64::from(rate_hz)).exclude_idle(true);
                timer
            }
        }
    }

    pub fn sampler_name(&self) -> &'static str {
        match (self.precise.is_empty(), models::vendor()) {
            (true, _) => "cpu-clock",
            (false, Vendor::Amd) => "cycles (IBS)",
            (false, _) => "cycles (PEBS)",
        }
    }

    fn note(&mut self, name: &'static str, finding: Result<String, String>) {
        self.sources.push(Source::new(name, finding));
    }

    /// Notes both kinds of counter. `missing` is why one that the model has is not in use.
    fn note_counters(&mut self, model: &Model, missing: &str) {
        use Counter::{AmxBusy, Fp256, Fp512, Level0, Level1, Level2, Throttle};
        let kinds = [
            ("license_counters", &[Level0, Level1, Level2, Throttle][..]),
            ("width_counters", &[Fp256, Fp512, AmxBusy]),
        ];
        for (name, kind) in kinds {
            let in_use: Vec<_> = self
                .counters
                .iter()
                .filter(|(counter, _)| kind.contains(counter))
                .map(|(counter, _)| format!("{counter:?}"))
                .collect();
            let when = if self.count_at_switches {
                "each switch and sample"
            } else {
                "samples only, because reads are slow here"
            };
            self.note(
                name,
                match (kind.iter().any(|&counter| model.code(counter).is_some()), in_use.is_empty()) {
                    (false, _) => {
                        Err(format!("{} has no such events. The measured clock shows the effect", model.name))
                    }
                    (true, true) => Err(missing.into()),
                    (true, false) => Ok(format!("{}, read at {when}", in_use.join(", "))),
                },
            );
        }
    }

    fn without_pmu(&mut self, model: &Model, reason: &str) {
        self.note("precise_sampling", Err(format!("{reason}. The timer samples instead")));
        self.note_counters(model, reason);
    }

    fn use_pmu(&mut self, model: &Model, pmus: Vec<CorePmu>, cpus: &host::cpu::CpuSet) {
        let first_cpu = |pmu: &CorePmu| cpus.0.iter().copied().find(|&cpu| pmu.serves(cpu));
        let precise = pmus
            .iter()
            .try_for_each(|pmu| first_cpu(pmu).map_or(Ok(()), |cpu| gives_precise_samples(pmu, cpu)));
        let allocation = pmu::allocate(model, Budget::of_this_host(precise.is_ok()));
        let event = |counter: Counter| match counter {
            Counter::Cycles => msr(1).filter(|_| pmu::has_aperf()).or(Some(Event::cycles(&pmus[0]))),
            _ => model.code(counter).map(|config| Event { pmu: pmus[0].id, config }),
        };
        self.counters =
            allocation.counters.iter().filter_map(|&counter| Some((counter, event(counter)?))).collect();
        let mut missing =
            "too few of the PMU's counters are free. Turning off kernel.nmi_watchdog frees one".to_owned();
        if let Some(cpu) = first_cpu(&pmus[0]).filter(|_| !self.counters.is_empty()) {
            // A hypervisor can accept an event and never count it, which would read as level 0 for ever.
            let proof = event(Counter::Level0).unwrap_or(Event::cycles(&pmus[0]));
            match time_reads(proof, cpu) {
                Ok(cost) => self.count_at_switches = cost < SLOW_READ,
                Err(reason) => (self.counters, missing) = (Vec::new(), reason),
            }
        }
        self.note(
            "precise_sampling",
            match precise {
                Ok(()) if allocation.precise_sampler => Ok("samples name the exact instruction".into()),
                Ok(()) => {
                    Err("the license counters need its counter. Turning off kernel.nmi_watchdog frees one"
                        .into())
                }
                Err(reason) => Err(format!("{reason}. The timer samples instead")),
            },
        );
        if allocation.precise_sampler {
            (self.precise, self.measure_weights) = (pmus, true);
        }
        self.note_counters(model, &missing);
    }

    fn use_stand_ins(&mut self) {
        let software = |config| Some(Event { pmu: 1, config });
        let stand_ins =
            [(Counter::Level0, msr(0)), (Counter::Level1, software(3)), (Counter::Level2, software(2))];
        self.counters =
            stand_ins.into_iter().filter_map(|(counter, event)| Some((counter, event?))).collect();
        (self.count_at_switches, self.measure_weights) = (true, true);
        self.aperf_mperf = msr(0).map(|tsc| [tsc; 2]);
        let meaning = "STAND-INS: level 0 is TSC ticks, level 1 context switches, level 2 page faults";
        self.note("license_counters", Err(meaning.into()));
    }

    fn find_state(&mut self, kernel: Option<&KernelTypes>) {
        use simdtop_ebpf::xfeature::ALL;
        let tracked = host::registers::tracked_features();
        let parts = ALL.into_iter().zip(["YMM uppers", "ZMM uppers", "zmm16-31", "AMX tiles"]);
        let names: Vec<_> =
            parts.filter(|(feature, _)| tracked & feature != 0).map(|(_, name)| name).collect();
        self.note("register_state", if kernel.is_some_and(|kernel| kernel.fpu_tracepoint.is_none()) {
            Err("this kernel has no x86_fpu_regs_deactivated tracepoint".into())
        } else if tracked == 0 {
            Err("this CPU does not report when wide registers are clean again, as emulators do not. Use real hardware".into())
        } else {
            Ok(format!("{}; this CPU has or tracks no other part", names.join(", ")))
        });
        self.tracked_features =
            if kernel.is_some_and(|kernel| kernel.fpu_tracepoint.is_some()) { tracked } else { 0 };
    }

    fn find_clock(&mut self, model: &Model) {
        if pmu::has_aperf() && self.aperf_mperf.is_none() {
            self.aperf_mperf = msr(1).zip(msr(2)).map(Into::into);
        }
        let chain = if models::is_emulated() {
            Err("an emulated CPU has no clock to measure".into())
        } else if !model.three_cycle_multiply {
            Err(format!(
                "there is no APERF/MPERF, and the multiply latency of {} is not known. Have the hypervisor expose APERF/MPERF",
                model.name
            ))
        } else if host::kernel_version() < (5, 16) {
            Err("there is no APERF/MPERF, and BPF multiplies have a known latency only from Linux 5.16"
                .into())
        } else {
            Ok("by timing a chain of multiplies in some samples".to_owned())
        };
        self.multiply_chain = chain.is_ok();
        self.note("clock", if self.aperf_mperf.is_some() { Ok("by APERF/MPERF".into()) } else { chain });
    }
}

fn spin(time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {}
}

/// Opening the event is no proof: under some hypervisors it then never fires.
fn gives_precise_samples(pmu: &CorePmu, cpu: u32) -> Result<(), String> {
    let fires = || {
        let mut event = Event::cycles(pmu).precise_sampler(cpu, 100_000).build()?.sampled(4096)?;
        event.enable()?;
        on_cpu(cpu, || spin(Duration::from_millis(1)));
        event.disable()?;
        std::io::Result::Ok(event.next_record().is_some())
    };
    match fires() {
        Ok(true) => Ok(()),
        Ok(false) => Err("the PMU accepts precise events but gives no samples".into()),
        Err(error) => Err(format!("the PMU refuses precise events ({error})")),
    }
}

/// Checks that the event counts, and gives what a read costs beyond that of a software event.
fn time_reads(event: Event, cpu: u32) -> Result<Duration, String> {
    let fastest = |mut counter: perf_event::Counter| {
        let (mut best, mut count) = (Duration::MAX, 0);
        for _ in 0..16 {
            let start = Instant::now();
            count = counter.read()?;
            best = best.min(start.elapsed());
        }
        std::io::Result::Ok((best, count))
    };
    let measure = || {
        let counter = event.count_on(cpu)?;
        // Long enough for a license from our own start-up to run out.
        spin(Duration::from_millis(3));
        Ok((fastest(counter)?, fastest(Builder::new(Software::PAGE_FAULTS).enabled(true).build()?)?))
    };
    match on_cpu(cpu, measure) {
        std::io::Result::Ok(((_, 0), _)) => {
            Err("the PMU accepts the events but does not count them. The hypervisor may filter them".into())
        }
        Ok(((hardware, _), (software, _))) => Ok(hardware.saturating_sub(software)),
        Err(error) => {
            Err(format!("the PMU refuses the events ({error}). Another tool may hold its counters"))
        }
    }
}
