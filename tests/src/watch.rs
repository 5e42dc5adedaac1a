//! Runs `simdtop --json` around a workload, and adds up what it reported.

use anyhow::{Result, anyhow, ensure};
use rustix::process::Signal;
use serde_json::Value;
use std::{collections::BTreeMap, io::BufRead, process::Command, thread::JoinHandle};

use crate::{Run, Running, simdtop};

pub struct Watch {
    pub monitor: Running,
    lines: JoinHandle<Vec<String>>,
}

impl Watch {
    /// At ten times the default rate, so that a second's samples resolve a share to one point.
    pub fn start(arguments: &str) -> Result<Self> {
        Self::of(&mut simdtop(&format!("--json -d 0.25 -F 4999 {arguments}")))
    }

    /// Returns once the first interval, which is dropped, has been printed.
    pub fn of(command: &mut Command) -> Result<Self> {
        let mut monitor = command.start()?;
        monitor.line()?;
        let stdout = monitor.stdout.take();
        let lines = std::thread::spawn(|| {
            stdout.into_iter().flat_map(|stdout| stdout.lines().map_while(Result::ok)).collect()
        });
        Ok(Self { monitor, lines })
    }

    pub fn finish(mut self) -> Result<Vec<Value>> {
        self.monitor.signal(Signal::INT)?;
        let status = self.monitor.child.wait()?;
        ensure!(status.success(), "simdtop ended with {status}");
        let lines = self.lines.join().map_err(|_| anyhow!("the reader panicked"))?;
        Ok(lines.iter().map(|line| serde_json::from_str(line)).collect::<Result<_, _>>()?)
    }
}

/// The sum of some rows over all intervals.
#[derive(Debug, Default)]
pub struct Total {
    pub cpu_s: f64,
    pub samples: f64,
    by_width: BTreeMap<String, f64>,
    /// The `hot` of each row that had one.
    pub hot: Vec<Value>,
}

impl Total {
    pub fn processes(lines: &[Value]) -> impl Iterator<Item = &Value> {
        lines.iter().flat_map(|line| line["processes"].as_array()).flatten()
    }

    pub fn of_pid(lines: &[Value], pid: impl Into<Value>) -> Self {
        let pid = pid.into();
        Self::of(Self::processes(lines).filter(|row| row["pid"] == pid))
    }

    pub fn of_name(lines: &[Value], name: &str) -> Self {
        Self::of(Self::processes(lines).filter(|row| row["name"] == name))
    }

    pub fn of<'a>(rows: impl Iterator<Item = &'a Value>) -> Self {
        let mut total = Self::default();
        for row in rows {
            let samples = row["samples"].as_f64().unwrap_or(f64::NAN);
            total.cpu_s += row["cpu_s"].as_f64().unwrap_or(f64::NAN);
            total.samples += samples;
            for (width, share) in row["share"].as_object().into_iter().flatten() {
                *total.by_width.entry(width.clone()).or_default() +=
                    share.as_f64().unwrap_or(f64::NAN) * samples;
            }
            total.hot.extend(Some(row["hot"].clone()).filter(|hot| !hot.is_null()));
        }
        total
    }

    pub fn share(&self, width: &str) -> f64 {
        self.by_width.get(width).unwrap_or(&0.0) / self.samples
    }

    pub fn wide(&self) -> f64 {
        self.share("v256") + self.share("v512") + self.share("amx")
    }

    /// Checks each width against the reports of the workloads, to within 3 points.
    pub fn has_shares_of(&self, reports: &[Value]) -> Result<()> {
        let sum = |field: &dyn Fn(&Value) -> &Value| {
            reports.iter().filter_map(|report| field(report).as_f64()).sum::<f64>()
        };
        for width in ["scalar", "v128", "v256", "v512", "amx", "unknown"] {
            let (truth, measured) = (
                sum(&|report| &report["seconds"][width]) / sum(&|report| &report["cpu_s"]),
                self.share(width),
            );
            ensure!(
                (measured - truth).abs() <= 0.03,
                "{width} is {measured:.3}, and the truth {truth:.3}: {self:?}"
            );
        }
        Ok(())
    }

    pub fn has_cpu_time(&self, truth_s: f64) -> Result<()> {
        ensure!(
            (self.cpu_s / truth_s - 1.0).abs() <= 0.02,
            "cpu_s is {}, and the kernel says {truth_s}",
            self.cpu_s
        );
        Ok(())
    }
}
