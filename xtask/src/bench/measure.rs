//! Timing commands, and the rows of the report.

use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

#[derive(Clone, Copy)]
pub struct Sample {
    pub milliseconds: f64,
    /// Of the largest process that the command ran and waited for.
    pub peak_mb: f64,
}

/// Times a command, which must succeed, until it has ended and `is_done` holds.
pub fn time_until(command: &mut Command, is_done: impl Fn() -> bool) -> Sample {
    let mut errors = tempfile::tempfile().expect("there is a temporary directory");
    command.stdout(Stdio::null()).stderr(errors.try_clone().expect("the file is open"));
    // SAFETY: the closure does nothing. It forces a real fork, so that our own memory is not counted.
    unsafe { command.pre_exec(|| Ok(())) };
    let start = Instant::now();
    #[expect(clippy::zombie_processes, reason = "wait4 reaps it")]
    let child = command.spawn().expect("the command starts");
    // SAFETY: both pointers are to live locals, and all zeros is a valid `rusage`.
    let (status, usage) = unsafe {
        let (mut status, mut usage) = (0, std::mem::zeroed::<libc::rusage>());
        libc::wait4(child.id() as i32, &mut status, 0, &mut usage);
        (status, usage)
    };
    while status == 0 && !is_done() {
        assert!(start.elapsed() < Duration::from_secs(90), "{command:?} never had its effect");
        std::thread::sleep(start.elapsed() / 100);
    }
    let milliseconds = start.elapsed().as_secs_f64() * 1000.0;
    let mut complaint = String::new();
    let _ = std::io::Seek::rewind(&mut errors).and_then(|()| errors.read_to_string(&mut complaint));
    assert_eq!(status, 0, "{command:?}: {complaint}");
    Sample { milliseconds, peak_mb: usage.ru_maxrss as f64 / 1024.0 }
}

pub fn time(command: &mut Command) -> Sample {
    time_until(command, || true)
}

/// The median time, and the highest peak.
pub fn summarize(samples: impl IntoIterator<Item = Sample>) -> Sample {
    let mut samples: Vec<Sample> = samples.into_iter().collect();
    samples.sort_by(|one, other| one.milliseconds.total_cmp(&other.milliseconds));
    Sample {
        peak_mb: samples.iter().map(|sample| sample.peak_mb).fold(0.0, f64::max),
        ..samples[samples.len() / 2]
    }
}

/// Runs the contenders in turn, starting with another in each round.
pub fn interleave<const N: usize>(
    rounds: usize,
    contenders: [&dyn Fn(usize) -> Sample; N],
) -> [Sample; N] {
    let mut samples: [Vec<Sample>; N] = std::array::from_fn(|_| Vec::new());
    for round in 0..rounds {
        for turn in (0..N).map(|turn| (turn + round) % N) {
            samples[turn].push(contenders[turn](round));
        }
    }
    samples.map(summarize)
}

impl std::fmt::Display for Sample {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{:.*} ms, {:.0} MB",
            usize::from(self.milliseconds < 100.0),
            self.milliseconds,
            self.peak_mb
        )
    }
}

pub fn heading(columns: &[&str]) {
    println!("\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

/// `target` is the least that their time divided by fleet's may be.
pub fn row(work: &str, ours: Sample, against: &str, theirs: Sample, target: Option<f64>) {
    let ratio = theirs.milliseconds / ours.milliseconds;
    let verdict = target.map(|target| {
        format!("{target:.2}x: {}", if ratio >= target { "met" } else { "**missed**" })
    });
    println!(
        "| {work} | {ours} | {against} | {theirs} | {ratio:.2}x | {} |",
        verdict.unwrap_or_default()
    );
}
