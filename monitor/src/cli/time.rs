//! `simdtop time`: how long a part of a program takes, and what it waits for.

use anyhow::{Context, Result, ensure};
use std::{ffi::OsString, io::Write, path::PathBuf, process::ExitCode, time::Duration};

use super::common::{Destination, Pids, find_targets, open_report, seconds};
use crate::{
    output::{
        json::write_line,
        timing::{self as formats, Timeline},
        warn,
    },
    timing::{Session, Spec, Trace, follow_command, follow_processes},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// A function (name, a::b, 'glob*', library:name), or a span FROM..TO of addresses, file.c:LINE or usdt:provider:name
    #[arg(value_name = "FUNC", required = true)]
    parts: Vec<Spec>,
    /// Running processes
    #[arg(short, long, value_name = "PID,..", conflicts_with = "command")]
    pid: Vec<Pids>,
    /// End after this long; a command that was started is then terminated
    #[arg(long, value_name = "SECS", value_parser = seconds)]
    duration: Option<Duration>,
    /// Write every call to this file, as a timeline that Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// End a call at its tail call, so that the function that it jumps to gets no probes
    #[arg(long)]
    no_tail_calls: bool,
    /// With -p, end once the probes fire this often in a second
    #[arg(long, value_name = "HITS", default_value_t = 200_000)]
    max_rate: u64,
    #[command(flatten)]
    destination: Destination,
    /// A command to start, which is timed with its children
    #[arg(value_name = "CMD", last = true)]
    command: Vec<OsString>,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let (launches, targets) = (!arguments.command.is_empty(), find_targets(&arguments.pid)?);
    ensure!(launches || !targets.is_empty(), "give a running process with -p PID, or a command after --");
    let mut out = arguments.destination.open(launches)?;
    let mut timeline = arguments
        .trace
        .as_deref()
        .map(|path| open_report(Some(path), launches).map(Timeline::new))
        .transpose()?;
    let trace =
        timeline.as_mut().map(|timeline| Box::new(|name: &str, call: &_| timeline.add(name, call)) as Trace);
    let mut session = Session::start(arguments.parts, !arguments.no_tail_calls, trace)?;
    let status = if launches {
        follow_command(&mut session, &arguments.command, arguments.duration, |error| {
            warn(format_args!("waiting for a library to be opened, because so far {error}"))
        })?
    } else {
        let ready = || {
            warn(if arguments.duration.is_some() {
                "timing"
            } else {
                "timing until Ctrl-C, or until the process exits"
            })
        };
        follow_processes(&mut session, &targets, arguments.duration, arguments.max_rate, ready).map(|()| 0)?
    };
    let timing = session.finish()?;
    if timing.functions.iter().any(|part| part.calls > 0) || session.check_names().is_ok() {
        let is_json = arguments.destination.is_json();
        if is_json { write_line(&mut out, &timing) } else { formats::write(&mut out, &timing) }?;
        out.flush()?;
    }
    let names = session.check_names();
    drop(session);
    timeline.iter_mut().try_for_each(Timeline::finish).context("cannot write the trace")?;
    names.map(|()| ExitCode::from(status))
}
