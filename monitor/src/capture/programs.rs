//! The kernel programs and their maps.

use anyhow::{Context, Result, bail, ensure};
use aya::{
    Btf, Ebpf, EbpfLoader, Endianness, RawTracePointRunOptions, TestRun,
    maps::{Map, MapData, PerCpuArray, RingBuf},
    programs::{BtfTracePoint, PerfEvent, RawTracePoint},
};
use aya_log::EbpfLogger;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use simdtop_ebpf::{Config, Cpu, EVENTS_PER_CPU, MAX_RINGS, Sample, kind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use super::{Record, lockdown, plan::Plan, refused, table::ThreadTable};
use crate::{
    host::{self, CgroupVersion, KernelTypes},
    process,
};

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../bpf/simdtop.bpf.o");

const RING_NAMES: [&str; MAX_RINGS as usize] = ["RING_0", "RING_1", "RING_2", "RING_3"];

const CPUS_PER_RING: usize = 16;
/// On each CPU. One costs about a microsecond.
const CHAINS_A_SECOND: u32 = 100;

/// `Cpu` as aya wants to read it.
type CpuWords = [u64; size_of::<Cpu>() / 8];

/// Reads the kernel programs' state of each CPU.
pub struct CpuStates(PerCpuArray<MapData, CpuWords>);

impl CpuStates {
    fn of(map: &Map) -> Result<Self> {
        let Map::PerCpuArray(map) = map else { bail!("the CPUs' state is not a per-CPU array") };
        Ok(Self(Map::PerCpuArray(MapData::from_fd(map.fd().as_fd().try_clone_to_owned()?)?).try_into()?))
    }

    /// By CPU number.
    pub fn read(&self) -> Result<Vec<Cpu>> {
        Ok(self.0.get(&0, 0)?.iter().map(|&words| bytemuck::cast(words)).collect())
    }
}

pub struct Programs {
    ebpf: Ebpf,
    sample_program: OwnedFd,
    rings: Vec<RingBuf<MapData>>,
    /// An array of CPUs for each event.
    events: Vec<MapData>,
    table: ThreadTable,
    log: EbpfLogger<&'static dyn log::Log>,
}

/// aya's constructor parses the kernel's whole BTF for relocations that Rust programs never have.
/// That would double our peak memory and start-up time, and it has no switch; but it carries on
/// when the file cannot be opened. No other thread may be opening files meanwhile.
fn loader_without_kernel_btf<'a>() -> Result<EbpfLoader<'a>> {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: Some(0), ..limit })?;
    let loader = EbpfLoader::new();
    setrlimit(Resource::Nofile, limit)?;
    Ok(loader)
}

impl Programs {
    /// Call it before starting any thread.
    pub fn load(
        kernel: &KernelTypes,
        plan: &Plan,
        cgroups: &CgroupVersion,
        cpu_count: usize,
        rate_hz: u32,
    ) -> Result<Self> {
        let ring_count = cpu_count.div_ceil(CPUS_PER_RING).next_power_of_two().min(RING_NAMES.len());
        // Room for half a second of samples.
        let bytes_a_second = cpu_count * rate_hz as usize * size_of::<Sample>() / ring_count;
        let ring_bytes = (bytes_a_second / 2).next_power_of_two().clamp(512 << 10, 4 << 20) as u32;

        let config = Config {
            layout: kernel.layout,
            kernel_reads: (!host::access::lockdown_hides_kernel()).into(),
            nested_pids: (!process::in_root_pid_namespace()).into(),
            cgroup_v1: (*cgroups != CgroupVersion::Two).into(),
            ring_mask: ring_count as u32 - 1,
            wake_bytes: ring_bytes / 4,
            table_size: (cpu_count * 512).next_power_of_two().clamp(16_384, 131_072) as u32,
            tracked_features: plan.tracked_features,
            counters: plan.counters.iter().map(|(counter, _)| counter.bit()).sum(),
            count_at_switches: plan.count_at_switches.into(),
            tsc_khz: plan.aperf_mperf.map_or(0, |_| plan.tsc_khz),
            chain_every: if plan.multiply_chain { rate_hz.div_ceil(CHAINS_A_SECOND) } else { 0 },
            max_weight_ns: if plan.measure_weights { (1_000_000_000 / rate_hz).saturating_mul(8) } else { 0 },
        };
        ensure!(
            config.kernel_reads != 0 || config.nested_pids == 0,
            "kernel lockdown=confidentiality hides the PIDs of this PID namespace: \
             run simdtop in the host's (hostPID), or boot with lockdown=integrity"
        );

        Self::attach(&config, kernel, ring_bytes).map_err(refused)
    }

    fn attach(config: &Config, kernel: &KernelTypes, ring_bytes: u32) -> Result<Self> {
        let ring_names = &RING_NAMES[..=config.ring_mask as usize];
        let log_level = log::max_level() as u8;
        let mut loader = loader_without_kernel_btf()?;
        loader.override_global("CONFIG", bytemuck::bytes_of(config), true);
        loader.override_global(aya_log::LEVEL, &log_level, true);
        for name in ring_names {
            loader.map_max_entries(name, ring_bytes);
        }
        loader.map_max_entries("THREADS", 2 * config.table_size);
        let mut ebpf = loader.load(OBJECT).context("cannot create the BPF maps")?;

        if config.nested_pids != 0 {
            let find = load_raw(&mut ebpf, "find_namespace")?;
            run(find, process::levels_below_proc(), None).context("cannot find this PID namespace")?;
            load_raw(&mut ebpf, "on_exit")?
                .attach("sched_process_exit")
                .context("cannot hook process exits")?;
        }
        load_raw(&mut ebpf, "flush")?;
        hook(&mut ebpf, "on_switch", "sched_switch", &kernel.switch_tracepoint)?;
        if let Some(btf) = kernel.fpu_tracepoint.as_ref().filter(|_| config.tracked_features != 0) {
            hook(&mut ebpf, "on_fpu_saved", "x86_fpu_regs_deactivated", btf)?;
        }
        let sample_program = load_perf(&mut ebpf, "on_sample")?;

        let log = EbpfLogger::init(&mut ebpf)?;
        let mut take = |name: &str| ebpf.take_map(name).with_context(|| format!("no map {name}"));
        let rings = ring_names.iter().map(|name| Ok(take(name)?.try_into()?)).collect::<Result<_>>()?;
        let table = ThreadTable::new(take("THREADS")?, config.table_size)?;
        let events = (0..EVENTS_PER_CPU).map(|index| match take(&format!("EVENTS_{index}"))? {
            Map::PerfEventArray(events) => Ok(events),
            _ => bail!("no array of perf events"),
        });
        let events = events.collect::<Result<_>>()?;
        Ok(Self { sample_program, rings, events, table, log, ebpf })
    }

    pub fn sample_program(&self) -> BorrowedFd<'_> {
        self.sample_program.as_fd()
    }

    pub fn ring_fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.rings.iter().map(AsFd::as_fd)
    }

    pub fn cpu_states(&self) -> Result<CpuStates> {
        CpuStates::of(self.ebpf.map("CPUS").context("no map CPUS")?)
    }

    /// Hands an open counter to the kernel programs. aya has no call for this.
    pub fn set_event(&self, cpu: u32, index: u32, event: &perf_event::Counter) -> std::io::Result<()> {
        const MAP_UPDATE: libc::c_long = 2;
        let (array, key, value) = (&self.events[index as usize], cpu, event.as_raw_fd());
        let arguments =
            [array.fd().as_fd().as_raw_fd() as u64, &raw const key as u64, &raw const value as u64, 0];
        // SAFETY: the map's keys and values are 4 bytes, and both outlive the call.
        let result =
            unsafe { libc::syscall(libc::SYS_bpf, MAP_UPDATE, arguments.as_ptr(), size_of_val(&arguments)) };
        if result < 0 { Err(std::io::Error::last_os_error()) } else { Ok(()) }
    }

    /// Charges the task that is running on a CPU. The first call starts that CPU's accounts.
    pub fn flush(&self, cpu: u32) -> Result<()> {
        let program = self.ebpf.program("flush").context("no flush program")?.try_into()?;
        run(program, self.table.half().into(), Some(cpu))
            .with_context(|| format!("cannot run a BPF program on CPU {cpu}"))
    }

    /// Moves each CPU on to the other half of the table of threads, then empties the one that they have left.
    pub fn collect_totals(
        &mut self,
        cpus: impl Iterator<Item = u32>,
        sink: &mut impl FnMut(Record),
    ) -> Result<()> {
        self.table.switch_halves();
        for cpu in cpus {
            // It has just gone offline, which `Capture::health` reports.
            let _ = self.flush(cpu);
        }
        self.table
            .take_idle_half(|totals| sink(Record::Totals(totals)))
            .context("cannot read the table of threads")
    }

    pub fn drain(&mut self, sink: &mut impl FnMut(Record)) {
        /// More than a ring holds. Without a bound, a fast producer could keep us here.
        const MAX_RECORDS: usize = 1 << 16;
        self.log.flush();
        for ring in &mut self.rings {
            for _ in 0..MAX_RECORDS {
                let Some(bytes) = ring.next() else { break };
                let record = match bytes.first_chunk().map(|word| u32::from_ne_bytes(*word)) {
                    Some(kind::SAMPLE) => bytemuck::try_from_bytes(&bytes).ok().map(Record::Sample),
                    Some(kind::TOTALS) => bytemuck::try_from_bytes(&bytes).ok().map(Record::Totals),
                    _ => None,
                };
                record.into_iter().for_each(&mut *sink);
            }
        }
    }
}

fn load_raw<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut RawTracePoint> {
    let program: &mut RawTracePoint =
        ebpf.program_mut(name).with_context(|| format!("no program {name}"))?.try_into()?;
    program.load().with_context(|| format!("the kernel refused the BPF program {name}"))?;
    Ok(program)
}

fn load_perf(ebpf: &mut Ebpf, name: &str) -> Result<OwnedFd> {
    let mut load = || {
        if host::access::lockdown_hides_kernel() {
            return lockdown::load_perf_program(OBJECT, ebpf, name);
        }
        let program: &mut PerfEvent = ebpf.program_mut(name).context("no such program")?.try_into()?;
        program.load()?;
        Ok(program.fd()?.as_fd().try_clone_to_owned()?)
    };
    load().with_context(|| format!("the kernel refused the BPF program {name}"))
}

fn hook(ebpf: &mut Ebpf, name: &str, tracepoint: &str, btf: &[u8]) -> Result<()> {
    let program: &mut BtfTracePoint =
        ebpf.program_mut(name).with_context(|| format!("no program {name}"))?.try_into()?;
    program
        .load(tracepoint, &Btf::parse(btf, Endianness::Little)?)
        .with_context(|| format!("the kernel refused the BPF program {name}"))?;
    program.attach().with_context(|| format!("cannot hook {tracepoint}"))?;
    Ok(())
}

fn run(program: &RawTracePoint, argument: u64, cpu: Option<u32>) -> Result<()> {
    let mut options = RawTracePointRunOptions::new();
    (options.args[0], options.cpu) = (argument, cpu);
    program.test_run(options)?;
    Ok(())
}
