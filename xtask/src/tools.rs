//! Building fleet, and installing what a task lacks.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use xtask::{Programs, target_directory};

#[derive(Clone, Copy, PartialEq)]
pub enum Profile {
    /// With the faults that tests inject.
    Debug,
    Release,
}

pub fn project() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the project")
}

pub fn run(command: &mut Command) -> Result<()> {
    let status =
        command.status().with_context(|| format!("cannot run {:?}", command.get_program()))?;
    ensure!(status.success(), "{command:?} failed with {status}");
    Ok(())
}

pub fn cargo() -> Command {
    let mut command = Command::new(env!("CARGO"));
    command.current_dir(project());
    command
}

pub fn build(profile: Profile) -> Result<Programs> {
    let release = profile == Profile::Release;
    run(cargo()
        .args(["build", "--locked", "--bin", "fleet", "--example", "standin"])
        .args(release.then_some("--release")))?;
    Ok(programs(profile))
}

pub fn programs(profile: Profile) -> Programs {
    let directory =
        target_directory().join(if profile == Profile::Release { "release" } else { "debug" });
    Programs { fleet: directory.join("fleet"), standin: directory.join("examples/standin") }
}

fn package_of(program: &str, manager: &str) -> String {
    match (program, manager) {
        ("mkfs.xfs", _) => "xfsprogs",
        ("mkfs.ext4", _) => "e2fsprogs",
        ("ip", "dnf") => "iproute",
        ("ip", _) => "iproute2",
        ("node", "brew") => "node",
        ("node", _) => "nodejs",
        ("xz", "apt-get") => "xz-utils",
        ("pip3", _) => "python3-pip",
        _ => program,
    }
    .to_owned()
}

/// Installs those of `programs` that are missing, with the system's package manager, saying so first.
pub fn require(programs: &[&str]) -> Result<()> {
    let missing: Vec<&str> =
        programs.iter().copied().filter(|program| which::which(program).is_err()).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let managers: [(&str, &[&str]); 4] = [
        ("apt-get", &["install", "-y"]),
        ("brew", &["install"]),
        ("dnf", &["install", "-y"]),
        ("pacman", &["-S", "--noconfirm"]),
    ];
    let Some((manager, install)) =
        managers.into_iter().find(|(manager, _)| which::which(manager).is_ok())
    else {
        bail!("please install {}, then run this again", missing.join(", "));
    };
    let packages: Vec<String> =
        missing.iter().map(|program| package_of(program, manager)).collect();
    eprintln!("Installing {} with {manager}.", packages.join(", "));
    if manager == "apt-get" {
        run(as_root(manager).arg("update"))?;
    }
    run(if manager == "brew" { Command::new(manager) } else { as_root(manager) }
        .args(install)
        .args(packages))
}

pub fn as_root(program: &str) -> Command {
    let mut command = Command::new(if xtask::machine::is_root() { "env" } else { "sudo" });
    command.arg(program);
    command
}
