//! Builds a static binary, a .deb and an .rpm in target/packages.

use anyhow::Result;
use std::path::{Path, PathBuf};
use xshell::{Shell, cmd};

use crate::tools;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const TARGET: &str = "x86_64-unknown-linux-gnu";
const SUMMARY: &str = "shows which processes run wide vectors, and what that costs in clock speed";
const SETTINGS: &str = "/etc/default/simdtop";

/// Gives the .deb.
pub fn build(sh: &Shell) -> Result<PathBuf> {
    tools::apt(sh, &["libc6-dev", "rpm"])?;
    // With --target, the flag leaves build scripts and macros alone.
    cmd!(sh, "cargo build --locked --profile dist --target {TARGET}")
        .env("RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .run()?;
    let dist = tools::target_dir(sh).join("packages");
    sh.remove_path(&dist)?;
    sh.create_dir(&dist)?;
    sh.copy_file(tools::target_dir(sh).join(TARGET).join("dist/simdtop"), &dist)?;
    let root = stage(sh, &dist)?;
    rpm(sh, &dist, &root)?;
    let deb = deb(sh, &dist, &root)?;
    sh.remove_path(root)?;
    println!("the binary and the packages are in {}", dist.display());
    Ok(deb)
}

/// The files of both packages.
fn stage(sh: &Shell, dist: &Path) -> Result<PathBuf> {
    let (root, generated) = (dist.join("root"), sh.create_temp_dir()?);
    let (binary, generated) = (dist.join("simdtop"), generated.path());
    cmd!(sh, "{binary} generate {generated}").quiet().run()?;
    let install =
        |from: &Path, to: &str, mode: &str| cmd!(sh, "install -D -m {mode} {from} {root}{to}").quiet().run();
    install(&binary, "/usr/bin/simdtop", "755")?;
    for (from, to) in [
        (generated.join("simdtop.bash"), "/usr/share/bash-completion/completions/simdtop"),
        (generated.join("_simdtop"), "/usr/share/zsh/site-functions/_simdtop"),
        (generated.join("simdtop.fish"), "/usr/share/fish/vendor_completions.d/simdtop.fish"),
        ("packaging/simdtop.service".into(), "/usr/lib/systemd/system/simdtop.service"),
        ("packaging/simdtop.sysusers".into(), "/usr/lib/sysusers.d/simdtop.conf"),
        ("packaging/simdtop.default".into(), SETTINGS),
    ] {
        install(&from, to, "644")?;
    }
    let pages = sh
        .read_dir(generated)?
        .into_iter()
        .filter(|path| path.extension().is_some_and(|ending| ending == "1"));
    let manual =
        ["README.md", "LICENSE-MIT", "LICENSE-APACHE", "packaging/alerts.yaml", "packaging/dashboard.json"]
            .map(PathBuf::from);
    let groups = [
        ("/usr/share/man/man1", pages.collect()),
        ("/usr/share/doc/simdtop", manual.to_vec()),
        ("/usr/share/doc/simdtop/docs", sh.read_dir("docs")?),
    ];
    for (folder, files) in groups {
        cmd!(sh, "install -D -m 644 -t {root}{folder} {files...}").quiet().run()?;
    }
    cmd!(sh, "gzip -9nr {root}/usr/share/man").quiet().run()?;
    Ok(root)
}

fn deb(sh: &Shell, dist: &Path, root: &Path) -> Result<PathBuf> {
    let control = format!(
        "Package: simdtop\nVersion: {VERSION}\nArchitecture: amd64\nSection: admin\nPriority: optional\n\
         Maintainer: The simdtop authors\nDescription: {SUMMARY}\n"
    );
    sh.write_file(root.join("DEBIAN/control"), control)?;
    sh.write_file(root.join("DEBIAN/conffiles"), format!("{SETTINGS}\n"))?;
    sh.copy_file("packaging/after-install", root.join("DEBIAN/postinst"))?;
    sh.copy_file("packaging/before-remove", root.join("DEBIAN/prerm"))?;
    let drop_in = root.join("usr/lib/systemd/system/simdtop.service.d/debian-kernel.conf");
    cmd!(sh, "install -D -m 644 packaging/debian-kernel.conf {drop_in}").quiet().run()?;
    let deb = dist.join(format!("simdtop_{VERSION}_amd64.deb"));
    cmd!(sh, "dpkg-deb --root-owner-group -Zgzip --build {root} {deb}").quiet().run()?;
    Ok(deb)
}

fn rpm(sh: &Shell, dist: &Path, root: &Path) -> Result<()> {
    let (work, listing) = (sh.create_temp_dir()?, "/%P\n");
    let files = cmd!(sh, "find {root} -type f -printf {listing}")
        .read()?
        .replace(SETTINGS, &format!("%config(noreplace) {SETTINGS}"));
    let (after, before) =
        (sh.read_file("packaging/after-install")?, sh.read_file("packaging/before-remove")?);
    let spec = format!(
        "%define __os_install_post %{{nil}}\n%define _build_id_links none\n\
         Name: simdtop\nVersion: {VERSION}\nRelease: 1\nSummary: {SUMMARY}\nLicense: {}\n\n%description\n{SUMMARY}\n\n\
         %install\ncp -a {}/. %{{buildroot}}\n\n%post\n{after}\n%preun\n{before}\n%files\n{files}\n",
        env!("CARGO_PKG_LICENSE"),
        root.display()
    );
    let work = work.path();
    sh.write_file(work.join("simdtop.spec"), spec)?;
    let settings = [
        format!("_topdir {}", work.display()),
        format!("_rpmdir {}", dist.display()),
        "_build_name_fmt %%{NAME}-%%{VERSION}-1.%%{ARCH}.rpm".into(),
        "_buildhost localhost".into(),
    ];
    let settings = settings.iter().flat_map(|setting| ["--define", setting]);
    Ok(cmd!(sh, "rpmbuild --quiet -bb {settings...} {work}/simdtop.spec").quiet().run()?)
}

/// Checks that the crates install without the checkout.
pub fn check_crates(sh: &Shell) -> Result<()> {
    cmd!(sh, "cargo package --locked --allow-dirty --no-verify --package simdtop-ebpf --package simdtop")
        .run()?;
    let (outside, target) = (sh.create_temp_dir()?, tools::target_dir(sh));
    let _within = sh.push_dir(outside.path());
    for name in ["simdtop", "simdtop-ebpf"] {
        cmd!(sh, "tar --touch -xf {target}/package/{name}-{VERSION}.crate").quiet().run()?;
    }
    let patch =
        format!("patch.crates-io.simdtop-ebpf.path='{}/simdtop-ebpf-{VERSION}'", outside.path().display());
    cmd!(
        sh,
        "cargo install --debug --path simdtop-{VERSION} --root . --target-dir {target} --config {patch}"
    )
    .run()?;
    Ok(cmd!(sh, "bin/simdtop --version").run()?)
}
