//! Runs a full-screen program on a bare pseudo-terminal, which adds no delay of its own.

use anyhow::{Context, Result};
use rustix::{
    pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt},
    termios::{Winsize, tcsetwinsize},
};
use simdtop_tests::Running;
use std::{
    fs::File,
    io::{Read, Write},
    os::unix::process::CommandExt,
    process::Command,
    sync::mpsc,
    time::{Duration, Instant},
};

pub struct OnScreen {
    pub program: Running,
    keyboard: File,
    output: mpsc::Receiver<(Instant, Vec<u8>)>,
}

impl OnScreen {
    pub fn start(command: &mut Command) -> Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let ours = openpt(flags)?;
        unlockpt(&ours)?;
        tcsetwinsize(&ours, Winsize { ws_row: 40, ws_col: 140, ws_xpixel: 0, ws_ypixel: 0 })?;
        let theirs = ioctl_tiocgptpeer(&ours, flags)?;
        command.env("TERM", "xterm").stdin(theirs.try_clone()?).stdout(theirs.try_clone()?).stderr(theirs);
        // SAFETY: only system calls run between the fork and the exec.
        unsafe {
            command.pre_exec(|| {
                rustix::process::setsid()?;
                Ok(rustix::process::ioctl_tiocsctty(std::io::stdin())?)
            });
        }
        let program = Running { child: command.spawn()?, stdout: None };
        let (sender, output) = mpsc::channel();
        let mut screen = File::from(ours);
        let keyboard = screen.try_clone()?;
        std::thread::spawn(move || {
            let mut bytes = [0; 1 << 16];
            while let Ok(count @ 1..) = screen.read(&mut bytes) {
                let _ = sender.send((Instant::now(), bytes[..count].to_vec()));
            }
        });
        Ok(Self { program, keyboard, output })
    }

    /// Gives the time until the screen changed.
    pub fn press(&self, key: &str) -> Result<Duration> {
        while self.output.recv_timeout(Duration::from_millis(30)).is_ok() {}
        let start = Instant::now();
        (&self.keyboard).write_all(key.as_bytes())?;
        Ok(self.wait_for("")?.saturating_duration_since(start))
    }

    /// When this text was next written.
    pub fn wait_for(&self, text: &str) -> Result<Instant> {
        let mut seen = String::new();
        loop {
            let (time, bytes) = self
                .output
                .recv_timeout(Duration::from_secs(30))
                .with_context(|| format!("no {text} in {seen}"))?;
            seen += &String::from_utf8_lossy(&bytes);
            if seen.contains(text) {
                return Ok(time);
            }
        }
    }
}
