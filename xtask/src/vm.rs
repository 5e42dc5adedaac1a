//! Boots Debian's kernels in emulators, and runs the real binary's guest tests there.

use anyhow::{Context, Result, ensure};
use std::path::{Path, PathBuf};
use xshell::{Shell, cmd};

use crate::tools;

const LINUX_6_1: &str = "linux-image-cloud-amd64";
const LINUX_6_12: &str = "linux-image-6.12-cloud-amd64";
const KERNEL_OPTIONS: &str = "console=ttyS0 quiet panic=-1";
const TIME_LIMIT_S: &str = "400";

enum Emulator {
    Qemu {
        cpu: &'static str,
    },
    /// Slower, but it has AVX-512 and tracks register state. Its CPUID overstates the TSC's rate 35 times.
    Bochs,
}

struct Guest {
    name: &'static str,
    kernel: &'static str,
    emulator: Emulator,
    options: &'static str,
    /// The `e2e --guest` suite.
    suite: &'static str,
}

const GUESTS: &[Guest] = {
    use Emulator::{Bochs, Qemu};
    &[
        Guest { name: "6.1", kernel: LINUX_6_1, emulator: Qemu { cpu: "max" }, options: "", suite: "plain" },
        Guest {
            name: "6.12",
            kernel: LINUX_6_12,
            emulator: Qemu { cpu: "max" },
            options: "",
            suite: "plain",
        },
        Guest {
            name: "skylake",
            kernel: LINUX_6_12,
            emulator: Qemu { cpu: "Skylake-Server" },
            options: "",
            suite: "skylake",
        },
        Guest {
            name: "locked",
            kernel: LINUX_6_1,
            emulator: Qemu { cpu: "max" },
            options: "lockdown=confidentiality isolcpus=1",
            suite: "locked",
        },
        Guest {
            name: "systemd",
            kernel: LINUX_6_1,
            emulator: Qemu { cpu: "max" },
            options: "rdinit=/package-init",
            suite: "",
        },
        Guest {
            name: "avx512",
            kernel: LINUX_6_12,
            emulator: Bochs,
            options: "clearcpuid=xsaves,xsavec mitigations=off tsc_early_khz=100000",
            suite: "avx512",
        },
    ]
};

const INIT: &str = "#!/bin/busybox sh
/bin/busybox --install -s /bin
export PATH=/bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mount -t securityfs securityfs /sys/kernel/security
mount -t cgroup2 cgroup2 /sys/fs/cgroup
/bin/e2e --guest $suite && echo 'guest verdict: passed'
sleep 1
poweroff -f
";

pub fn run(sh: &Shell, filter: Option<&str>) -> Result<()> {
    let guests: Vec<_> = GUESTS.iter().filter(|guest| filter.is_none_or(|name| name == guest.name)).collect();
    ensure!(
        !guests.is_empty(),
        "the guests are {}",
        GUESTS.iter().map(|guest| guest.name).collect::<Vec<_>>().join(", ")
    );
    tools::apt(sh, &["busybox-static", "cpio", "openssl", "qemu-system-x86"])?;
    crate::build_suites(sh)?;
    let folder = tools::target_dir(sh).join("vm");
    sh.remove_path(&folder)?;

    let mut failed = Vec::new();
    let (mut guests, mut may_retry) = (std::collections::VecDeque::from(guests), true);
    while let Some(guest) = guests.pop_front() {
        let (kernel, log) = (kernel(sh, guest.kernel)?, folder.join(format!("{}.log", guest.name)));
        let initramfs = initramfs(sh, &folder, guest.name == "systemd")?;
        let options = format!("{KERNEL_OPTIONS} {} suite={}", guest.options, guest.suite);
        println!("guest {}", guest.name);
        match guest.emulator {
            Emulator::Qemu { cpu } => cmd!(
                sh,
                "timeout {TIME_LIMIT_S} qemu-system-x86_64 -accel tcg -cpu {cpu} -smp 2 -m 2048 -nic none -display none
                 -no-reboot -serial file:{log} -kernel {kernel} -initrd {initramfs} -append {options}"
            )
            .quiet()
            .ignore_stderr()
            .ignore_status()
            .run()?,
            Emulator::Bochs => bochs(sh, &folder, [&kernel, &initramfs, &log], &options)?,
        }
        let log = String::from_utf8_lossy(&sh.read_binary_file(log)?).into_owned();
        print!("{log}");
        // QEMU's threads can run a stale copy of code that the kernel is patching.
        if log.contains("Oops: int3") && std::mem::take(&mut may_retry) {
            guests.push_front(guest);
            continue;
        }
        let kernel_trouble =
            ["BUG:", "WARNING: CPU", "rcu_sched self-detected", "Oops"].iter().any(|sign| log.contains(sign));
        if kernel_trouble || !log.contains("guest verdict: passed") {
            failed.push(guest.name);
        }
    }
    ensure!(failed.is_empty(), "these guests failed: {}", failed.join(", "));
    Ok(())
}

/// The image that a Debian meta-package depends on, unpacked and not installed.
fn kernel(sh: &Shell, meta_package: &str) -> Result<PathBuf> {
    let folder = tools::cache_dir()?.join(meta_package);
    let image = folder.join("vmlinuz");
    if !image.exists() {
        tools::as_root(sh, "apt-get").args(["update", "-qq"]).run()?;
        let depends = cmd!(sh, "apt-cache depends {meta_package}").read()?;
        let package =
            depends.split_whitespace().find(|word| word.starts_with("linux-image-") && *word != meta_package);
        let package = package.with_context(|| {
            format!("apt does not know {meta_package}: the guests need Debian 12's packages")
        })?;
        sh.create_dir(&folder)?;
        let _within = sh.push_dir(&folder);
        let unpack = "dpkg-deb --fsys-tarfile *.deb | tar -xO --wildcards './boot/vmlinuz-*' > part && mv part vmlinuz && rm *.deb";
        cmd!(sh, "apt-get download -qq {package}").run()?;
        cmd!(sh, "sh -c {unpack}").run()?;
    }
    Ok(image)
}

fn initramfs(sh: &Shell, folder: &Path, with_package: bool) -> Result<PathBuf> {
    let root = folder.join("root");
    sh.remove_path(&root)?;
    for name in ["bin", "dev", "proc", "sys", "tmp"] {
        sh.create_dir(root.join(name))?;
    }
    sh.write_file(root.join("init"), INIT)?;
    cmd!(sh, "chmod +x {root}/init").quiet().run()?;
    sh.copy_file("/bin/busybox", root.join("bin"))?;
    let built = ["simdtop", "e2e", "workload"].map(|name| tools::target_dir(sh).join("release").join(name));
    for program in built.into_iter().chain(["/usr/bin/openssl".into()]) {
        cmd!(sh, "cp {program} {root}/bin").quiet().run()?;
        copy_libraries(sh, &program, &root)?;
    }
    if with_package {
        add_package_and_systemd(sh, &root)?;
    }
    let _within = sh.push_dir(root);
    let pack = "find . | cpio --quiet -o -H newc > ../initramfs";
    cmd!(sh, "sh -c {pack}").quiet().run()?;
    Ok(folder.join("initramfs"))
}

fn copy_libraries(sh: &Shell, program: &Path, root: &Path) -> Result<()> {
    for library in cmd!(sh, "ldd {program}").read()?.split_whitespace().filter(|word| word.starts_with('/')) {
        cmd!(sh, "install -D {library} {root}{library}").quiet().run()?;
    }
    Ok(())
}

/// The host's own systemd and dpkg, and no other service.
fn add_package_and_systemd(sh: &Shell, root: &Path) -> Result<()> {
    tools::apt(sh, &["systemd"])?;
    sh.copy_file(crate::dist::build(sh)?, root.join("simdtop.deb"))?;
    sh.copy_file("tests/programs/package-init", root)?;
    for program in [
        "/lib/systemd/systemd",
        "/usr/bin/systemctl",
        "/usr/bin/systemd-sysusers",
        "/usr/bin/dpkg",
        "/usr/bin/dpkg-deb",
        "/usr/bin/dpkg-split",
        "/usr/bin/tar",
        "/usr/bin/setpriv",
    ] {
        cmd!(sh, "install -D {program} {root}{program}").quiet().run()?;
        copy_libraries(sh, program.as_ref(), root)?;
    }
    Ok(())
}

/// Bochs cannot load a kernel itself, so it boots a CD.
fn bochs(sh: &Shell, folder: &Path, [kernel, initramfs, log]: [&Path; 3], options: &str) -> Result<()> {
    tools::apt(
        sh,
        &["bochs", "bochs-term", "bochsbios", "isolinux", "syslinux-common", "vgabios", "xorriso"],
    )?;
    let _within = sh.push_dir(folder);
    sh.write_file(
        "cd/isolinux.cfg",
        format!("default linux\nlabel linux\nkernel vmlinuz\nappend initrd=initramfs {options}\n"),
    )?;
    for file in [
        kernel,
        initramfs,
        "/usr/lib/ISOLINUX/isolinux.bin".as_ref(),
        "/usr/lib/syslinux/modules/bios/ldlinux.c32".as_ref(),
    ] {
        sh.copy_file(file, folder.join("cd").join(file.file_name().unwrap_or_default()))?;
    }
    cmd!(sh, "xorriso -as mkisofs -quiet -l -o cd.iso -b isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table cd").quiet().ignore_stderr().run()?;
    let settings = format!(
        "megs: 512\ncpu: model=corei7_skylake_x, ips=100000000\ndisplay_library: term\nlog: bochs.log\n\
         ata0-master: type=cdrom, path=cd.iso, status=inserted\nboot: cdrom\nspeaker: enabled=0\n\
         sound: driver=dummy\ncom1: enabled=1, mode=file, dev={}\n",
        log.display()
    );
    sh.write_file("bochsrc", settings)?;
    // It starts in its debugger, and exits with 1 even after a clean power-off.
    sh.write_file("continue", "c\nquit\n")?;
    let bochs =
        cmd!(sh, "timeout {TIME_LIMIT_S} bochs -q -f bochsrc -rc continue").env("TERM", "xterm").stdin("");
    Ok(bochs.quiet().ignore_stdout().ignore_stderr().ignore_status().run()?)
}
