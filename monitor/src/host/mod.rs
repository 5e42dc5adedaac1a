//! What this machine offers: its CPUs, its kernel's layout, and our privileges.

pub mod access;
mod btf;
pub mod cpu;
mod layout;
mod own_cost;

pub use layout::{CgroupVersion, KernelTypes, kernel_types};
pub use own_cost::{CostMeter, OwnCost, keep_memory_small};

pub fn name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub fn kernel_release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}
