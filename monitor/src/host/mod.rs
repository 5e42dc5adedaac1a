//! What this machine offers: its CPUs, its kernel's layout, and our privileges.

pub mod access;
mod btf;
pub mod cpu;
pub mod known_code;
mod layout;
pub mod models;
mod own_cost;
pub mod pmu;
pub mod registers;

pub use layout::{CgroupVersion, KernelTypes, kernel_types};
pub use own_cost::{CostMeter, OwnCost, keep_memory_small, release_code_pages, release_free_memory};

pub fn name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub fn kernel_release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

/// The kernel's major and minor version.
pub fn kernel_version() -> (u32, u32) {
    version_of(&kernel_release())
}

fn version_of(release: &str) -> (u32, u32) {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

/// A small file of sysfs or procfs.
fn setting(path: impl AsRef<std::path::Path>) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().to_owned())
}

#[cfg(test)]
mod tests {
    #[test]
    fn versions_are_numbers() {
        let releases = ["5.4.0-150-generic", "4.18.0-553.el8", "6.12.122+deb12", "10.0"];
        assert_eq!(releases.map(super::version_of), [(5, 4), (4, 18), (6, 12), (10, 0)]);
    }
}
