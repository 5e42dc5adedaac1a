//! Uprobes: which instructions can take one, and attaching many at once.
//!
//! The kernel takes them all out when simdtop ends, however it ends.

mod links;
mod safe;

pub use links::{Closer, MAX_SINGLE_PROBES, Probe, Prober};
pub use safe::{Trap, trap_on};
