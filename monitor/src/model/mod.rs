//! From the kernel's records to a [`Snapshot`] or a [`Profile`]. Pure: no I/O and no clock.

mod blame;
mod classifier;
mod clock;
mod cost;
mod dirty;
mod monitor;
mod profile;
mod rows;
mod shapes;
#[cfg(test)]
mod simulated_skylake;
mod snapshot;
mod usage;

pub use clock::{Clock, Comparison};
pub use monitor::Monitor;
pub use profile::{Profile, ProfiledFunction, Spots};
pub use rows::{Grouping, Row, RowId, rows};
pub use snapshot::{
    Cpu, Health, Hot, Inheritance, Machine, Neighbour, Process, ProcessId, Snapshot, Source, Thread,
};
pub use usage::{License, Part, State, Usage};
