//! Arguments that mean the same in every command.

use anyhow::{Context, Result, ensure};
use std::{
    fs::File,
    io::{self, BufWriter, Read, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use crate::{
    capture::{Counters, MAX_RATE_HZ},
    host::cpu::{CpuSet, native},
    isa::{Class, Cpu},
    output::warn,
    pipeline::{LIVE_RATE_HZ, Options, Selection},
    process::{Cgroups, Target, find_user},
};

/// Seconds, or a number with one of the units ms, s, m, h and d.
pub fn seconds(text: &str) -> Result<Duration> {
    const YEAR: f64 = 366.0 * 86_400.0;
    let text = text.trim();
    let number = text.trim_end_matches(char::is_alphabetic);
    let units =
        [("", 1.0), ("s", 1.0), ("ms", 0.001), ("m", 60.0), ("min", 60.0), ("h", 3600.0), ("d", 86_400.0)];
    let unit = units.iter().find(|(name, _)| *name == &text[number.len()..]);
    let seconds = number.trim().parse::<f64>().ok().zip(unit).map(|(number, (_, unit))| number * unit);
    let seconds =
        seconds.context("give seconds with a decimal point, such as 0.5, or a unit, such as 500ms or 2m")?;
    ensure!((0.01..=YEAR).contains(&seconds), "the least is 0.01 s and the most a year");
    Ok(Duration::from_secs_f64(seconds))
}

/// PIDs apart by commas or white space, as `pgrep` and `pidof` print them.
#[derive(Clone)]
pub struct Pids(pub Vec<u32>);

impl std::str::FromStr for Pids {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let words = text.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty());
        let parse = |word: &str| {
            word.parse()
                .ok()
                .with_context(|| format!("'{word}' is not a PID; for a name, use -p \"$(pgrep {word})\""))
        };
        let pids: Vec<_> = words.map(parse).collect::<Result<_>>()?;
        ensure!(!pids.is_empty(), "no PID is given: is the process running?");
        Ok(Self(pids))
    }
}

pub fn find_targets(pids: &[Pids]) -> Result<Vec<Target>> {
    let mut targets: Vec<_> =
        pids.iter().flat_map(|pids| &pids.0).map(|&pid| Target::find(pid)).collect::<Result<_>>()?;
    targets.sort_by_key(|target| target.pid);
    targets.dedup_by_key(|target| target.pid);
    Ok(targets)
}

/// Text as people save it: Windows editors and PowerShell write UTF-16.
pub fn read_text(source: impl Read) -> Result<String> {
    const LIMIT: usize = 64 << 20;
    let mut bytes = Vec::new();
    source.take(LIMIT as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() <= LIMIT,
        "the text is over the limit of {} MiB: give only the part that matters",
        LIMIT >> 20
    );
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// A CPU by its name, `native`, or a saved /proc/cpuinfo.
pub fn cpu(text: &str) -> Result<Cpu> {
    match Cpu::named(text) {
        Some(cpu) => Ok(cpu),
        None if text.trim().eq_ignore_ascii_case("native") => native().context("cannot read /proc/cpuinfo"),
        None => {
            let names = || {
                format!(
                    "it is no file, and no CPU that simdtop knows: {}",
                    Cpu::names().collect::<Vec<_>>().join(" ")
                )
            };
            let saved = read_text(std::fs::File::open(text).ok().with_context(names)?)?;
            Cpu::from_cpuinfo(text, &saved)
                .context("it has no `flags` line of an x86-64 CPU: save it with `cat /proc/cpuinfo > FILE`")
        }
    }
}

pub fn class(text: &str) -> Result<Class> {
    match text.trim().split_once(':').filter(|(word, _)| word.eq_ignore_ascii_case("beyond")) {
        Some((_, name)) => cpu(name).map(Class::beyond),
        None => text.parse().map_err(anyhow::Error::msg),
    }
}

/// A program can be told of fewer features than this CPU has, but not of more.
pub fn warn_of_missing_features(cpu: &Cpu) {
    // Hypervisors and kernels hide these, and nothing is chosen by them.
    let minor =
        crate::isa::Features::listed("pku user_shstk mwaitx xsaves keylocker uintr enqcmd ptwrite waitpkg");
    if let Some(missing) =
        native().map(|own| cpu.features - own.features - minor).filter(|missing| !missing.is_empty())
    {
        warn(format_args!(
            "this CPU lacks {missing}, so the program may choose other code than on {}",
            cpu.name
        ));
    }
}

pub fn rate() -> clap::builder::RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..=i64::from(MAX_RATE_HZ))
}

#[derive(Default, clap::Args)]
#[command(next_help_heading = "What to watch")]
pub struct Watch {
    /// Show only these processes, and end when they have exited
    #[arg(short, long, value_name = "PID,..", num_args = 1..)]
    pid: Vec<Pids>,
    /// Show only the processes of these users
    #[arg(short, long, value_name = "USER,..", value_delimiter = ',', value_parser = find_user)]
    user: Vec<u32>,
    /// Show only the processes in this cgroup and below it
    #[arg(long, value_name = "PATH")]
    cgroup: Option<String>,
    /// Watch these CPUs, such as 0-3,8 [default: all but isolated and nohz_full ones]
    #[arg(long, value_name = "LIST")]
    cpus: Option<CpuSet>,
    /// Samples a second on each CPU; the nearest prime is used [default: 499, less on large hosts]
    #[arg(short = 'F', long, value_name = "HZ", value_parser = rate())]
    frequency: Option<u32>,
    /// Leave the PMU's counters alone: no license or width counters, and the timer samples
    #[arg(long)]
    no_counters: bool,
    /// For tests: feed the license counters from events that every machine has
    #[arg(long, hide = true, conflicts_with = "no_counters")]
    stand_in_counters: bool,
}

impl Watch {
    pub fn options(&self, interval: Duration, duration: Option<Duration>) -> Result<Options> {
        let counters = match self {
            Self { no_counters: true, .. } => Counters::Off,
            Self { stand_in_counters: true, .. } => Counters::StandIns,
            _ => Counters::Real,
        };
        let (rate_hz, cpus) = (self.frequency, self.cpus.clone());
        Ok(Options {
            host: crate::host::name(),
            interval,
            first_interval: interval,
            duration,
            rate_hz,
            default_rate_hz: LIVE_RATE_HZ,
            cpus,
            counters,
            selection: self.selection()?,
        })
    }

    fn selection(&self) -> Result<Selection> {
        let targets = find_targets(&self.pid)?;
        let (cgroups, cgroup) = match &self.cgroup {
            Some(wanted) => Cgroups::containing(wanted).map(|(cgroups, path)| (cgroups, Some(path)))?,
            None => (Cgroups::preferred(), None),
        };
        Ok(Selection {
            targets: (!targets.is_empty()).then_some(targets),
            uids: self.user.clone(),
            cgroup,
            cgroups,
        })
    }
}

/// Keeps what a file holds until there is something to put in its place.
struct Replacing {
    file: File,
    path: PathBuf,
    has_begun: bool,
}

impl Replacing {
    fn begin(&mut self) -> io::Result<&File> {
        if !std::mem::replace(&mut self.has_begun, true) && self.file.metadata()?.is_file() {
            self.file.set_len(0)?;
        }
        Ok(&self.file)
    }
}

impl Write for Replacing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.begin()?.write(bytes);
        written.map_err(|error| {
            io::Error::new(error.kind(), format!("cannot write {}: {error}", self.path.display()))
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        self.begin()?.flush()
    }
}

/// Whether the name given to `-o` asks for a format.
pub fn ends_with(output: Option<&Path>, ending: &str) -> bool {
    output.is_some_and(|path| path.to_string_lossy().to_lowercase().ends_with(ending))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Text,
    Json,
    Csv,
}

impl Format {
    /// A flag decides; without one, the ending of the name given to `-o` does.
    pub fn choose(json: bool, csv: bool, output: Option<&Path>) -> Self {
        if json || !csv && [".json", ".jsonl"].iter().any(|ending| ends_with(output, ending)) {
            Self::Json
        } else if csv || ends_with(output, ".csv") {
            Self::Csv
        } else {
            Self::Text
        }
    }
}

/// Where a report goes, for the commands that have text and JSON.
#[derive(clap::Args)]
pub struct Destination {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Write to this file; .json chooses the format [default: stdout, or stderr with a command]
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
}

impl Destination {
    pub fn is_json(&self) -> bool {
        Format::choose(self.json, false, self.output.as_deref()) == Format::Json
    }

    pub fn open(&self, launches: bool) -> Result<BufWriter<Box<dyn Write>>> {
        ensure!(
            self.json || !ends_with(self.output.as_deref(), ".csv"),
            "this command has no CSV format: -o FILE.json gives JSON"
        );
        open_report(self.output.as_deref(), launches)
    }
}

/// The file; or else stdout, unless a command that we start has that.
pub fn open_report(path: Option<&Path>, launches: bool) -> Result<BufWriter<Box<dyn Write>>> {
    Ok(BufWriter::new(match path {
        Some(path) if path == Path::new("-") => Box::new(io::stdout()),
        Some(path) => {
            let file = File::options().write(true).create(true).truncate(false).open(path);
            Box::new(Replacing {
                file: file.with_context(|| format!("cannot write {}", path.display()))?,
                path: path.into(),
                has_begun: false,
            })
        }
        None if launches => Box::new(io::stderr()),
        None => Box::new(io::stdout()),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_and_pids_are_read_as_people_type_them() {
        for (text, expected) in [("1", 1.0), (" .5 ", 0.5), ("250ms", 0.25), ("2 m", 120.0), ("1h", 3600.0)] {
            assert_eq!(seconds(text).unwrap().as_secs_f64(), expected, "{text}");
        }
        for text in ["0", "-1", "0,5", "nan", "inf", "1e99", "5x", ""] {
            assert!(seconds(text).is_err(), "{text}");
        }
        assert_eq!("1, 2\r\n3 4,".parse::<Pids>().unwrap().0, [1, 2, 3, 4]);
    }
}
