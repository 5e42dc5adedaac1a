//! What a command looks at: running processes, or a command that it starts.

use anyhow::{Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use std::{
    ffi::OsString,
    io::{IsTerminal, Write},
    time::Duration,
};
use tokio::{
    signal::unix::{SignalKind, signal},
    time::{Instant, sleep, sleep_until},
};

use super::{
    common::{Pids, find_targets, seconds},
    interrupt::exit_on_next_signal,
};
use crate::process::{Target, launch};

const EXIT_POLL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Subject {
    /// Running processes
    #[arg(short, long, value_name = "PID,..", conflicts_with = "command")]
    pid: Vec<Pids>,
    /// End after this long; a command that was started is then terminated
    #[arg(long, value_name = "SECS", value_parser = seconds)]
    pub duration: Option<Duration>,
    /// A command to start, which is watched with its children
    #[arg(value_name = "CMD", trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

impl Subject {
    pub fn launches(&self) -> bool {
        !self.command.is_empty()
    }

    pub fn targets(&self) -> Result<Vec<Target>> {
        ensure!(
            self.launches() || !self.pid.is_empty(),
            "give a running process with -p PID, or a command after --"
        );
        if let [word] = &self.command[..]
            && let Some(pid) = word.to_str().and_then(|word| word.parse::<u32>().ok())
        {
            bail!("{pid} is not a command: for a running process, write -p {pid}");
        }
        find_targets(&self.pid)
    }

    /// Starts the command, if any, and waits for the end. Gives the status to exit with.
    pub async fn run(&self, targets: &[Target]) -> Result<u8> {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let mut child_changed = signal(SignalKind::child())?;
        let mut deadline = Instant::now() + self.duration.unwrap_or(Duration::from_secs(u32::MAX.into()));
        if !self.launches() {
            if self.duration.is_none() && std::io::stderr().is_terminal() {
                writeln!(std::io::stderr(), "Watching until Ctrl-C, or until the process exits.")?;
            }
            while targets.iter().any(Target::is_running) {
                tokio::select! {
                    () = sleep(EXIT_POLL) => {}
                    () = sleep_until(deadline) => break,
                    _ = interrupt.recv() => break,
                    _ = terminate.recv() => break,
                }
            }
            exit_on_next_signal();
            return Ok(0);
        }
        let mut child = launch::spawn(&mut launch::command(&self.command))?;
        let (pid, mut timed_out) = (Pid::from_child(&child), false);
        loop {
            if let Some(status) = child.try_wait()? {
                exit_on_next_signal();
                return Ok(if timed_out { 0 } else { launch::exit_code(status) });
            }
            let pass_on = tokio::select! {
                _ = child_changed.recv() => continue,
                _ = interrupt.recv() => if launch::shares_ctrl_c() { continue } else { Signal::INT },
                _ = terminate.recv() => Signal::TERM,
                () = sleep_until(deadline) => {
                    deadline += launch::GRACE;
                    if std::mem::replace(&mut timed_out, true) { Signal::KILL } else { Signal::TERM }
                }
            };
            kill_process(pid, pass_on)?;
        }
    }
}
