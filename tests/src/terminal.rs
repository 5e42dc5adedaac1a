//! A real terminal: a tmux server of our own.

use anyhow::{Context, Result};
use std::process::Command;
use tempfile::TempDir;

use crate::{Run, built, command, eventually, need_program};

pub struct Terminal(TempDir);

impl Terminal {
    /// Runs a shell script, in which `$simdtop` and `$workload` are the programs.
    pub fn open(columns: u16, rows: u16, script: &str) -> Result<Self> {
        need_program("tmux")?;
        let terminal = Self(TempDir::new()?);
        let mut tmux = terminal.tmux(&format!("new-session -d -x {columns} -y {rows} sh -c"));
        tmux.arg(script).env("simdtop", built("simdtop")).env("workload", built("workload")).text()?;
        Ok(terminal)
    }

    pub fn tmux(&self, arguments: &str) -> Command {
        let mut tmux = command("tmux", "-u -f /dev/null -S");
        tmux.arg(self.0.path().join("socket")).args(arguments.split_whitespace()).env("LC_ALL", "C.UTF-8");
        tmux
    }

    /// Keys as tmux names them, apart by spaces.
    pub fn press(&self, keys: &str) -> Result<()> {
        self.tmux(&format!("send-keys {keys}")).text().map(drop)
    }

    pub fn screen(&self) -> Result<String> {
        self.tmux("capture-pane -p").text()
    }

    pub fn wait_until(&self, what: &str, holds: impl Fn(&str) -> bool) -> Result<String> {
        eventually(what, || Ok(Some(self.screen()?).filter(|screen| holds(screen))))
            .with_context(|| self.screen().unwrap_or_default())
    }

    pub fn wait_for(&self, text: &str) -> Result<String> {
        self.wait_until(text, |screen| screen.contains(text))
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.tmux("kill-server").output();
    }
}
