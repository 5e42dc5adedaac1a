//! Capture, model and naming, running together: gives [`Update`]s and takes [`Command`]s.

mod live;
mod naming;
mod selection;
mod worker;

use anyhow::Result;
use std::sync::Arc;
use tokio::sync::mpsc;

use crate::model::{ProcessId, Profile, Snapshot};
pub use live::{Options, start};
pub use selection::Selection;

pub enum Update {
    Snapshot(Arc<Snapshot>),
    Profile(ProcessId, Box<Profile>),
}

pub enum Command {
    /// Profile this process, or with `None` stop.
    Focus(Option<ProcessId>),
    /// End the interval now, deliver it, and stop.
    Finish,
}

/// The consumer's end. A slow consumer loses nothing: intervals grow until it has caught up.
pub struct Pipeline {
    updates: mpsc::Receiver<Result<Update>>,
    commands: mpsc::UnboundedSender<Command>,
}

impl Pipeline {
    /// `None` once the pipeline has finished.
    pub async fn next(&mut self) -> Result<Option<Update>> {
        self.updates.recv().await.transpose()
    }

    /// For another thread to send [`Command::Finish`] with.
    pub fn finisher(&self) -> impl FnOnce() + Send + use<> {
        let commands = self.commands.clone();
        move || drop(commands.send(Command::Finish))
    }

    pub fn send(&self, command: Command) {
        // A pipeline that has finished says so through `next`.
        let _ = self.commands.send(command);
    }
}

pub fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}
