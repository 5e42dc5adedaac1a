//! Tries each source of evidence on this machine, and says why where one is missing.

use perf_event::Builder;
use std::time::Duration;

use super::{
    event::{Event, on_cpu},
    trial,
};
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
            Counters::Real if pmu::is_lent_to_guests() => plan.without_pmu(
                model,
                "KVM lends the whole PMU to guests, and none could start while simdtop counted",
            ),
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

    pub fn precise_sampler(&self, cpu: u32, rate_hz: u32) -> Option<Builder<'static>> {
        let pmu = self.precise.iter().find(|pmu| pmu.serves(cpu))?;
        let mut builder =
            Event::cycles(pmu).precise_sampler(u64::from(self.tsc_khz) * 1000 / u64::from(rate_hz));
        builder.any_pid().one_cpu(cpu as usize);
        Some(builder)
    }

    pub fn sampler_name(&self, uses_timer: bool) -> &'static str {
        match (self.precise.is_empty(), uses_timer) {
            (true, _) => "cpu-clock",
            (false, true) => "cycles (PEBS) or cpu-clock",
            (false, false) => "cycles (PEBS)",
        }
    }

    fn note(&mut self, name: &'static str, finding: Result<String, String>) {
        self.sources.push(Source::new(name, finding));
    }

    /// Notes both kinds of counter. `missing` is why each is not in use, if the model has it.
    fn note_counters(&mut self, model: &Model, missing: [&str; 2]) {
        for ((name, kind), missing) in
            [("license_counters", &Counter::LICENSES[..]), ("width_counters", &Counter::WIDTHS)]
                .into_iter()
                .zip(missing)
        {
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
        self.note_counters(model, [reason; 2]);
    }

    fn use_pmu(&mut self, model: &Model, pmus: Vec<CorePmu>, cpus: &host::cpu::CpuSet) {
        let first_cpu = |pmu: &CorePmu| cpus.0.iter().copied().find(|&cpu| pmu.serves(cpu));
        let try_precise =
            |pmu| first_cpu(pmu).map_or(Ok(()), |cpu| on_cpu(cpu, || trial::precise_samples(pmu)));
        let precise = if models::vendor() == Vendor::Amd {
            Err("IBS takes one event on each CPU, which is left to perf and `profile -e cycles:pp`".into())
        } else if pmu::has_guests() {
            Err("PEBS stops while a guest runs, and guests lose theirs while the host has one".into())
        } else {
            pmus.iter().try_for_each(try_precise)
        };
        let mut has_room = false;
        let missing = match first_cpu(&pmus[0]) {
            Some(cpu) => on_cpu(cpu, || {
                let allocation =
                    pmu::allocate(model, Budget::new(trial::free_counters(&pmus[0]), precise.is_ok()));
                has_room = allocation.precise_sampler;
                self.try_counters(model, &pmus[0], allocation.counters)
            }),
            None => ["only the performance cores have them, and none is watched"; 2],
        };
        let precise = precise.and(has_room.then_some(()).ok_or(pmu::TOO_FEW.into()));
        if precise.is_ok() {
            (self.precise, self.measure_weights) = (pmus, true);
        }
        let finding = precise.map(|()| "samples name the exact instruction".into());
        self.note(
            "precise_sampling",
            finding.map_err(|reason| format!("{reason}. The timer samples instead")),
        );
        self.note_counters(model, missing);
    }

    /// Takes those that work. Gives why the license and the width counters are missing, if they are.
    fn try_counters(
        &mut self,
        model: &Model,
        pmu: &CorePmu,
        mut counters: Vec<Counter>,
    ) -> [&'static str; 2] {
        let event = |counter: Counter| match model.code(counter) {
            Some(config) => Event { pmu: pmu.id, config },
            None => msr(1).filter(|_| pmu::has_aperf()).unwrap_or(Event::cycles(pmu)),
        };
        let tried = pmu::with_witness(&counters);
        let counts = trial::counts(tried.iter().map(|&counter| event(counter)));
        let mut missing =
            pmu::keep_working(&mut counters, &tried.into_iter().zip(counts).collect::<Vec<_>>());
        let cost = counters.first().and_then(|&counter| trial::read_cost(event(counter)).ok());
        self.count_at_switches = cost.is_some_and(|cost| cost < SLOW_READ);
        // A share of the cycles can be had from some slices, and a count cannot.
        if !self.count_at_switches
            && counters.extract_if(.., |counter| Counter::WIDTHS.contains(counter)).count() > 0
        {
            missing[1] = "the hypervisor makes reads too slow for each context switch";
        }
        self.counters = counters.into_iter().map(|counter| (counter, event(counter))).collect();
        missing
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
