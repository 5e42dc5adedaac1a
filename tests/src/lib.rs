//! What the end-to-end tests and the benchmarks share.

mod programs;
mod terminal;
mod watch;

pub use programs::*;
pub use terminal::Terminal;
pub use watch::{Total, Watch};

/// The error of a test that cannot run on this machine.
#[derive(Debug)]
pub struct Skip(pub String);

impl std::fmt::Display for Skip {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for Skip {}

pub fn need(condition: bool, reason: &str) -> anyhow::Result<()> {
    if condition { Ok(()) } else { Err(Skip(reason.into()).into()) }
}

pub fn need_avx2() -> anyhow::Result<()> {
    need(is_x86_feature_detected!("avx2"), "the CPU has no AVX2")
}

pub fn need_avx512() -> anyhow::Result<()> {
    need(is_x86_feature_detected!("avx512f"), "the CPU has no AVX-512")
}

pub fn need_program(name: &str) -> anyhow::Result<()> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    need(
        std::env::split_paths(&path).any(|folder| folder.join(name).is_file()),
        &format!("{name} is not installed"),
    )
}

/// Polls until `check` gives a value.
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> anyhow::Result<Option<T>>) -> anyhow::Result<T> {
    let start = std::time::Instant::now();
    loop {
        if let Some(value) = check()? {
            return Ok(value);
        }
        anyhow::ensure!(start.elapsed().as_secs() < 30, "gave up waiting for {what}");
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
}
