//! `simdtop profile`: one program, from its threads down to its instructions and their callers.

use anyhow::{Context, Result, ensure};
use std::{
    io::{self, IsTerminal, Write},
    path::PathBuf,
    process::ExitCode,
};

use super::{
    common::{ends_with, open_report, rate},
    subject::Subject,
};
use crate::{
    capture::{DeepCapture, DeepSettings, NamedEvent},
    isa::{Class, Syntax},
    model::{Filter, Profile, ProfiledFunction},
    output::profile::{self as formats, Look},
    pipeline::{self, profile::ProfileCommand},
};

/// Functions whose source lines JSON has.
const JSON_SOURCES: usize = 30;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    subject: Subject,
    /// Sample this perf event, in user mode unless it ends in :k or :uk [default: CPU time, in both]
    #[arg(short, long)]
    event: Option<NamedEvent>,
    /// The instructions that can cause the event; functions without any are marked as misattributed
    #[arg(long, value_name = "CLASS", value_parser = super::common::class, requires = "event")]
    expect: Option<Class>,
    /// Samples a second in each thread; the nearest prime is used [default: 997, less on large hosts]
    #[arg(short = 'F', long, value_name = "HZ", value_parser = rate())]
    frequency: Option<u32>,
    /// Take a sample for every COUNT events instead
    #[arg(short = 'c', long, value_name = "COUNT", requires = "event", conflicts_with = "frequency", value_parser = clap::value_parser!(u64).range(1..1 << 62))]
    period: Option<u64>,
    /// Keep only the wide code
    #[arg(short, long)]
    wide: bool,
    /// Show where the samples landed, not the instructions that they are blamed on
    #[arg(long)]
    raw: bool,
    /// The syntax of instructions
    #[arg(long, value_enum, default_value_t)]
    syntax: Syntax,
    /// Print the whole code of the sampled functions whose name holds this
    #[arg(short, long, value_name = "NAME", group = "format")]
    annotate: Option<String>,
    /// Print JSON
    #[arg(long, group = "format")]
    json: bool,
    /// Print folded stacks, for flame graph tools
    #[arg(long, group = "format")]
    folded: bool,
    /// Write a pprof file
    #[arg(long, group = "format")]
    pprof: bool,
    /// Write one HTML page, with a flame graph and annotated code
    #[arg(long, group = "format")]
    html: bool,
    /// Write to this file; .json, .folded, .pb.gz and .html choose the format [default: stdout, or stderr with a command]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Text,
    Json,
    Folded,
    Pprof,
    Html,
}

impl Arguments {
    fn format(&self) -> Format {
        use Format::*;
        let flags = [
            (self.annotate.is_some(), Text),
            (self.json, Json),
            (self.folded, Folded),
            (self.pprof, Pprof),
            (self.html, Html),
        ];
        let endings =
            [(".json", Json), (".folded", Folded), (".pb.gz", Pprof), (".pprof", Pprof), (".html", Html)];
        let by_ending = endings.map(|(ending, format)| (ends_with(self.output.as_deref(), ending), format));
        flags
            .into_iter()
            .chain(by_ending)
            .find(|(is_chosen, _)| *is_chosen)
            .map_or(Text, |(_, format)| format)
    }

    fn write(&self, out: &mut dyn Write, profile: &Profile) -> io::Result<()> {
        let look = Look { syntax: self.syntax, raw: self.raw };
        let is_named = |function: &ProfiledFunction| {
            function.name().zip(self.annotate.as_ref()).is_some_and(|(name, part)| name.contains(part))
        };
        match self.format() {
            Format::Text => {
                formats::text::write(out, profile, look, self.annotate.as_ref().map(|_| &is_named as _))
            }
            Format::Json => formats::json::write(out, profile, look),
            Format::Folded => formats::folded::write(out, profile),
            Format::Pprof => formats::pprof::write(out, profile),
            Format::Html => formats::html::write(out, profile, look),
        }?;
        out.flush()
    }
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let (format, subject) = (arguments.format(), &arguments.subject);
    let on_terminal = arguments.output.is_none()
        && if subject.launches() { io::stderr().is_terminal() } else { io::stdout().is_terminal() };
    ensure!(format != Format::Pprof || !on_terminal, "a pprof file is binary: name one with -o");
    ensure!(
        format != Format::Text || !ends_with(arguments.output.as_deref(), ".svg"),
        "there is no SVG format: -o FILE.html has a flame graph"
    );
    let mut event = arguments.event.clone().unwrap_or_else(NamedEvent::timer);
    event.class = arguments.expect.clone().or(event.class);
    let targets = subject.targets()?;
    crate::host::keep_memory_small();
    let mut capture =
        DeepCapture::start(DeepSettings { event, rate_hz: arguments.frequency, period: arguments.period })?;
    targets.iter().try_for_each(|target| capture.attach(target))?;
    if subject.launches() {
        capture.attach_to_next_child()?;
    }
    let mut out = open_report(arguments.output.as_deref(), subject.launches())?;
    let mut profiling =
        pipeline::profile::start(|| Ok(capture), Filter { wide_only: arguments.wide, tid: None }, None)?;
    let runtime = pipeline::runtime()?;
    let status = runtime.block_on(subject.run(&targets))?;
    let sources = match format {
        Format::Text if arguments.annotate.is_some() => usize::MAX,
        Format::Text => formats::text::DETAILED,
        Format::Json => JSON_SOURCES,
        Format::Html => formats::html::ANNOTATED,
        Format::Folded | Format::Pprof => 0,
    };
    profiling.send(ProfileCommand::Finish { sources });
    let profile = runtime.block_on(profiling.next())?.context("the profile ended early")?;
    arguments.write(&mut out, &profile).context("cannot write the report")?;
    // These formats have no place for a warning, and multiplexing must never be silent.
    if matches!(format, Format::Folded | Format::Pprof) {
        formats::warnings(&profile).iter().for_each(crate::output::warn);
    }
    Ok(ExitCode::from(status))
}
