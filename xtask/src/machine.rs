//! A machine of its own, in Linux namespaces: own pids, own boot id, and no network but loopback.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

/// Without root, a user namespace gives the right to make the others.
pub fn is_root() -> bool {
    // SAFETY: the call has no preconditions.
    unsafe { libc::geteuid() == 0 }
}

/// `unshare`, set to run what follows as process 1 of new PID, mount and network namespaces.
pub fn unshare() -> Command {
    let mut command = Command::new("unshare");
    command.args((!is_root()).then_some("--map-root-user"));
    command.args(["--pid", "--net", "--mount", "--fork", "--mount-proc", "--kill-child"]);
    command
}

pub fn is_available() -> bool {
    unshare().arg("true").stderr(Stdio::null()).status().is_ok_and(|status| status.success())
}

pub struct Machine {
    unshare: Child,
    first_process: String,
}

impl Machine {
    /// `scratch` holds the file that stands in for the boot id.
    pub fn boot(scratch: &Path) -> Self {
        let boot_id = scratch.join("boot-id");
        std::fs::write(&boot_id, format!("{:032x}\n", fastrand::u128(..)))
            .expect("the scratch directory is writable");
        // Harnesses put sockets in /tmp whatever TMPDIR says, so the machine has its own, with only
        // the scratch and build directories in it. The shell stays as process 1, to reap orphans.
        let script = r#"set -e; exec 3<"$1" 4<"$2"; mount -t tmpfs tmpfs /tmp; mkdir -p "$1" "$2"
            mount --no-canonicalize --rbind /proc/self/fd/4 "$2"; mount --no-canonicalize --rbind /proc/self/fd/3 "$1"
            mount --bind "$0" /proc/sys/kernel/random/boot_id; ip link set lo up; echo up; cat; exit"#;
        let mut command = unshare();
        command.args(["sh", "-c", script]).args([&boot_id, scratch, &crate::target_directory()]);
        command.current_dir("/").env_clear().env("PATH", "/usr/bin:/bin:/usr/sbin:/sbin");
        let mut unshare = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .expect("unshare is installed");
        let greeting = BufReader::new(unshare.stdout.as_mut().expect("it is piped")).lines().next();
        assert!(greeting.is_some(), "this needs Linux, as root or with user namespaces");
        let children =
            std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", unshare.id()));
        Self { first_process: children.expect("unshare has a child").trim().to_owned(), unshare }
    }

    /// The words that run a program inside, in `directory`.
    pub fn enter(&self, directory: &Path) -> Command {
        let mut command = Command::new(which::which("nsenter").expect("nsenter is installed"));
        command.args(["--target", &self.first_process, "--pid", "--net", "--mount"]);
        command.args(if is_root() { &[][..] } else { &["--user", "--preserve-credentials"] });
        command.arg("/usr/bin/env").arg("-C").arg(directory);
        command
    }
}

impl Drop for Machine {
    /// The end of process 1 kills everything inside at once.
    fn drop(&mut self) {
        // SAFETY: the call takes no pointers, and the pid is that of our own child's child.
        unsafe { libc::kill(self.first_process.parse().expect("it is a pid"), libc::SIGKILL) };
        let _ = self.unshare.wait();
    }
}
