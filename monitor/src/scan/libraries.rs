//! Finds needed libraries as the loader would, without running it.

use foldhash::HashMap;
use std::{
    ffi::OsStr,
    fs,
    io::Read,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use super::{FileReport, Input};
use crate::{code::Binary, isa::Mode};

const STANDARD: [&str; 8] = [
    "lib/x86_64-linux-gnu",
    "usr/lib/x86_64-linux-gnu",
    "lib/i386-linux-gnu",
    "lib32",
    "lib64",
    "usr/lib64",
    "lib",
    "usr/lib",
];

#[derive(Clone, Debug, serde::Serialize)]
pub struct Library {
    pub name: String,
    /// `None` where it was not found.
    #[serde(serialize_with = "super::report::lossy_option")]
    pub path: Option<PathBuf>,
    #[serde(skip)]
    root: Option<PathBuf>,
}

/// The folders that ld.so.conf adds.
fn configured(root: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> = fs::read_dir(root.join("etc/ld.so.conf.d"))
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect();
    files.sort();
    let texts: Vec<_> = files
        .into_iter()
        .chain([root.join("etc/ld.so.conf")])
        .filter(|file| file.is_file())
        .filter_map(|file| fs::read_to_string(file).ok())
        .collect();
    texts
        .iter()
        .flat_map(|text| text.lines())
        .filter_map(|line| line.trim().strip_prefix('/'))
        .map(|folder| root.join(folder))
        .collect()
}

fn has_class(path: &Path, mode: Mode) -> bool {
    let mut start = [0; 5];
    path.is_file()
        && fs::File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start[4] == if mode == Mode::Bits64 { 2 } else { 1 }
}

pub fn wanted(binary: &Binary, input: &Input) -> Vec<Library> {
    if binary.needed.is_empty() {
        return Vec::new();
    }
    let real = input.path.canonicalize().unwrap_or_else(|_| input.path.clone());
    let origin = real.parent().unwrap_or(&real).to_string_lossy();
    let own = binary.search_path.iter().map(|folder| {
        String::from_utf8_lossy(folder).replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin).into()
    });
    let from_environment: Vec<_> =
        std::env::var_os("LD_LIBRARY_PATH").iter().flat_map(std::env::split_paths).collect();
    let roots = input.root.iter().map(PathBuf::as_path).chain([Path::new("/")]);
    let system =
        roots.flat_map(|root| configured(root).into_iter().chain(STANDARD.map(|folder| root.join(folder))));
    // Last, its own folder: a plug-in's libraries are often found through its program's search path.
    let folders: Vec<PathBuf> =
        own.chain(from_environment).chain(system).chain([origin.as_ref().into()]).collect();
    let find = |name: &&[u8]| Library {
        name: String::from_utf8_lossy(name).into_owned(),
        path: folders
            .iter()
            .map(|folder| folder.join(OsStr::from_bytes(name)))
            .find(|path| has_class(path, binary.mode))
            .and_then(|path| path.canonicalize().ok()),
        root: input.root.clone(),
    };
    binary.needed.iter().map(find).collect()
}

/// The libraries of the newer reports that have none of their own yet.
pub fn resolve(reports: &mut [FileReport], first_new: usize) -> Vec<Input> {
    let mut known: foldhash::HashSet<_> = reports.iter().map(|report| report.real_path.clone()).collect();
    let libraries = reports[first_new..].iter().flat_map(|report| &report.libraries);
    let new = libraries.filter_map(|library| {
        Some((library.path.as_ref().filter(|&path| known.insert(path.clone()))?, &library.root))
    });
    new.map(|(path, root)| Input { is_library: true, root: root.clone(), ..Input::file(path) }).collect()
}

/// A file runs only if its libraries do.
pub fn pass_verdicts_up(reports: &mut [FileReport]) {
    let mut has_changed = true;
    while std::mem::take(&mut has_changed) {
        let verdict = |report: &FileReport| {
            if report.error.is_some() { Some(super::Verdict::Unsure) } else { report.verdict }
        };
        let verdicts: HashMap<_, _> = reports
            .iter()
            .map(|report| (report.real_path.clone(), (verdict(report), report.because_of.clone())))
            .collect();
        for report in reports.iter_mut().filter(|report| report.verdict.is_some()) {
            let of_libraries = report
                .libraries
                .iter()
                .filter_map(|library| Some((verdicts.get(library.path.as_ref()?)?, library)));
            if let Some(((verdict, cause), library)) = of_libraries
                .max_by_key(|((verdict, _), _)| *verdict)
                .filter(|((verdict, _), _)| *verdict > report.verdict)
            {
                (report.verdict, report.because_of, has_changed) =
                    (*verdict, cause.clone().or(library.path.clone()), true);
            }
        }
    }
}
