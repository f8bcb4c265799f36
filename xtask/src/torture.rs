//! Power cuts at random moments, while a stand-in agent edits, stages and commits.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use serde_json::Value;
use xtask::{Programs, Ran, World, churn};

use crate::e2e;
use crate::harnesses::{self, CLAUDE};
use crate::power::{Disk, Survives};
use crate::tools::{self, Profile};

const PROMISE_MICROS: u64 = 5_000_000;
const CUTS_PER_DISK: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    /// How many cuts, half on ext4 and half on xfs
    #[arg(long, default_value_t = 200)]
    cuts: usize,
    /// How many more with flushing taken out, which must lose something, and as many with reftable
    #[arg(long, default_value_t = 20)]
    unflushed_cuts: usize,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Run one part in this process, in a mount namespace of its own
    #[arg(long, hide = true, num_args = 2)]
    lane: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    if let [file_system, mode] = &args.lane[..] {
        let programs = tools::programs(Profile::Debug);
        return match mode.as_str() {
            "claude" => claude(&programs, file_system),
            "full" => full_disk(&programs, file_system),
            _ => lane(&programs, args, file_system, mode),
        };
    }
    ensure!(xtask::machine::is_root(), "mounting a loop image needs root");
    tools::require(&["mkfs.ext4", "mkfs.xfs"])?;
    harnesses::install()?;
    tools::build(Profile::Debug)?;
    let start = |(file_system, mode, cuts, seed): (&str, &str, usize, u64)| {
        let mut command = Command::new("unshare");
        command.arg("--mount").arg(std::env::current_exe()?).args([
            "torture",
            "--lane",
            file_system,
            mode,
        ]);
        command
            .args(["--cuts", &cuts.to_string(), "--seed", &(args.seed * 10 + seed).to_string()])
            .spawn()
    };
    let (quarter, half) = (args.cuts.div_ceil(4), args.unflushed_cuts.div_ceil(2));
    let flushed = [
        ("ext4", "flushed", quarter, 0),
        ("ext4", "flushed", quarter, 1),
        ("xfs", "flushed", quarter, 2),
        ("xfs", "flushed", quarter, 3),
    ];
    let mut rest = vec![
        ("ext4", "unflushed", half, 4),
        ("xfs", "unflushed", half, 5),
        ("ext4", "claude", 1, 6),
        ("ext4", "full", 1, 7),
    ];
    if World::empty(&tools::programs(Profile::Debug)).has_reftable() {
        rest.extend([("ext4", "reftable", half, 8), ("xfs", "reftable", half, 9)]);
    }
    let mut verdicts = Vec::new();
    for group in [&flushed[..], &rest[..]] {
        let lanes: Vec<_> = group
            .iter()
            .filter(|lane| lane.2 > 0)
            .map(|lane| start(*lane))
            .collect::<Result<_, _>>()?;
        verdicts.extend(
            lanes.into_iter().map(|mut lane| lane.wait().is_ok_and(|status| status.success())),
        );
    }
    let failed = verdicts.iter().filter(|passed| !**passed).count();
    println!("torture: {} passed, {failed} failed", verdicts.len() - failed);
    ensure!(failed == 0, "a promise was broken");
    Ok(())
}

/// The disk comes first, so that it is unmounted before the world's directory is deleted.
fn world_on_disk(programs: &Programs, file_system: &str) -> Result<(Disk, World)> {
    let world = World::empty(programs);
    let disk = Disk::make(world.root.join("image"), &world.home, file_system)?;
    world.furnish();
    Ok((disk, world))
}

fn sync(world: &World) -> Result<()> {
    tools::run(Command::new("sync").arg("--file-system").arg(&world.home))
}

fn micros() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().expect("the clock is past 1970").as_micros() as u64
}

#[derive(Default)]
struct Tally {
    cuts: usize,
    broken: usize,
    checkpoints: usize,
    repaired: usize,
    oldest_loss_micros: u64,
}

fn lane(programs: &Programs, args: &Args, file_system: &str, mode: &str) -> Result<()> {
    let flushes = mode != "unflushed";
    let (mut random, mut tally) = (fastrand::Rng::with_seed(args.seed), Tally::default());
    while tally.cuts < args.cuts {
        let rig = world_on_disk(programs, file_system)?;
        let mut rig = Rig {
            log: rig.1.root.join("edits.jsonl"),
            disk: rig.0,
            world: rig.1,
            worktree: PathBuf::new(),
            versions: [0; churn::FILES],
        };
        if mode == "reftable" {
            std::fs::remove_dir_all(&rig.world.repo)?;
            rig.world.init_repository(&rig.world.repo, "--ref-format=reftable");
        }
        sync(&rig.world)?;
        if !flushes {
            rig.world.set("FLEET_FAULT_NO_FLUSH", "1");
        }
        rig.world.boot();
        rig.worktree = rig.world.start("agent --harness standin");
        for _ in 0..CUTS_PER_DISK.min(args.cuts - tally.cuts) {
            tally.cuts += 1;
            if let Err(fault) = rig.round(&mut random, &mut tally) {
                tally.broken += 1;
                if flushes {
                    eprintln!(
                        "{file_system}, {mode}, seed {}, cut {}: {fault:#}",
                        args.seed, tally.cuts
                    );
                }
                break;
            }
        }
        rig.world.power_off();
    }
    let Tally { cuts, broken, checkpoints, repaired, oldest_loss_micros } = tally;
    if flushes {
        let oldest = oldest_loss_micros as f64 / 1e6;
        println!(
            "{file_system}, {mode}: {broken} of {cuts} cuts broke a promise; {checkpoints} checkpoints checked; {repaired} cuts needed repairs; oldest lost edit {oldest:.1} s"
        );
    } else {
        println!("{file_system} without flushing: {broken} of {cuts} cuts broke a promise");
    }
    ensure!(
        (broken == 0) == flushes,
        if flushes { "work was lost" } else { "the test cannot tell that flushing is missing" }
    );
    Ok(())
}

struct Rig {
    disk: Disk,
    world: World,
    worktree: PathBuf,
    /// Off the disk, so that it survives.
    log: PathBuf,
    /// What each file held after the last recovery.
    versions: [u64; churn::FILES],
}

impl Rig {
    fn round(&mut self, random: &mut fastrand::Rng, tally: &mut Tally) -> Result<()> {
        let world = &mut self.world;
        let _ = std::fs::remove_file(&self.log);
        world.type_line(
            "agent",
            &format!("RUN:standin --churn {} --seed {}", self.log.display(), random.u32(..)),
        );
        let conversation = world.session("agent")["resume_id"].clone();
        // Most rounds last long enough for edits to be older than the promise.
        let end = Instant::now()
            + Duration::from_millis(if random.u8(..4) == 0 {
                random.u64(..5000)
            } else {
                random.u64(5000..9000)
            });
        let (asks, mut finished) = (random.u8(..3) == 0, BTreeSet::new());
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            std::thread::sleep(left.min(Duration::from_millis(random.u64(..1500))));
            let seen = if asks {
                world.fleet("checkpoint agent --json").json()["checkpoints"][0].clone()
            } else {
                world.session("agent")["checkpoint"].clone()
            };
            finished.extend(seen["commit"].as_str().map(str::to_owned));
        }
        // Left running, so that some cuts fall inside a checkpoint.
        let racing = asks.then(|| {
            world
                .fleet_command(&world.root, "checkpoint agent")
                .stdout(std::process::Stdio::null())
                .stderr(std::process::Stdio::null())
                .spawn()
        });
        std::thread::sleep(Duration::from_micros(random.u64(..60_000)));
        let cut_at = micros();
        self.disk.cut(if random.bool() { Survives::Metadata } else { Survives::Nothing })?;
        world.power_off();
        racing.transpose()?.map(|mut child| child.wait());
        self.disk.power_on()?;
        world.boot();

        let recovery = world.fleet_in(Path::new("/"), "recover --yes --json");
        let report = &recovery.json()["sessions"][0];
        ensure!(report["outcome"] == "launched", "not recovered: {recovery:?}");
        tally.repaired += usize::from(report["repairs"][0].is_string());
        let has_spoken = std::fs::read_to_string(&self.log)
            .unwrap_or_default()
            .lines()
            .flat_map(serde_json::from_str::<Value>)
            .any(|it| it["done"].as_u64() < Some(cut_at - PROMISE_MICROS));
        ensure!(
            !has_spoken || world.session("agent")["resume_id"] == conversation,
            "the conversation was lost: {report}"
        );
        self.check_repository(&finished)
            .and_then(|()| self.check_work(cut_at, tally))
            .map_err(|fault| fault.context(report["repairs"].to_string()))?;
        tally.checkpoints += finished.len();
        self.world.await_field("agent", "activity", "idle");
        Ok(())
    }

    fn git(&self, arguments: &[&str]) -> Result<String> {
        let ran = Ran::of(self.world.command(&self.worktree, "git").args(arguments));
        ensure!(
            ran.code == Some(0) && ran.stderr.is_empty(),
            "git {arguments:?}: {}{}",
            ran.stdout,
            ran.stderr
        );
        Ok(ran.stdout)
    }

    fn check_repository(&self, finished: &BTreeSet<String>) -> Result<()> {
        let complaints = self
            .world
            .while_frozen(|| self.git(&["fsck", "--full", "--no-dangling", "--no-progress"]))?;
        ensure!(complaints.is_empty(), "git fsck: {complaints}");
        self.git(&["--no-optional-locks", "status"])?;
        let branches = self.git(&["branch", "--format=%(refname:short) %(worktreepath)"])?;
        let wanted = format!(
            "fleet/agent {}\nmain {}\n",
            self.worktree.display(),
            self.world.repo.display()
        );
        ensure!(branches == wanted, "the branches are now {branches}");
        let (listed, reachable) = (
            self.world.fleet("log agent --json").stdout,
            self.git(&["rev-list", "--glob=refs/fleet/*"])?,
        );
        for commit in finished {
            ensure!(
                listed.contains(commit) && reachable.contains(commit),
                "the finished checkpoint {commit} was lost"
            );
        }
        // No lock may be left to stop the agent's next commit.
        self.git(&["commit", "--quiet", "--allow-empty", "--message", "after the cut"]).map(drop)
    }

    fn check_work(&mut self, cut_at: u64, tally: &mut Tally) -> Result<()> {
        let read = |file| {
            std::fs::read(self.worktree.join(churn::file_name(file)))
                .ok()
                .and_then(|bytes| churn::version(file, &bytes))
                .unwrap_or(0)
        };
        let found: [u64; churn::FILES] = std::array::from_fn(read);
        let history = self.git(&["rev-list", "HEAD"])?;
        for event in std::fs::read_to_string(&self.log)
            .unwrap_or_default()
            .lines()
            .flat_map(serde_json::from_str::<Value>)
        {
            let number = |field: &str| event[field].as_u64().unwrap_or(0);
            let is_kept = event["commit"].as_str().map_or_else(
                || found[number("file") as usize] >= number("version"),
                |commit| history.contains(commit),
            );
            let age = if is_kept { 0 } else { cut_at.saturating_sub(number("done")) };
            ensure!(age <= PROMISE_MICROS, "{event} was lost, {age} µs before the cut");
            tally.oldest_loss_micros = tally.oldest_loss_micros.max(age);
        }
        let went_back = (0..churn::FILES).find(|file| {
            found[*file] < self.versions[*file] && self.versions[*file] < cut_at - PROMISE_MICROS
        });
        ensure!(went_back.is_none(), "file {went_back:?} went back past the last recovery");
        self.versions = found;
        Ok(())
    }
}

fn claude(programs: &Programs, file_system: &str) -> Result<()> {
    let mut rig = world_on_disk(programs, file_system)?;
    let (disk, world) = (&rig.0, &mut rig.1);
    harnesses::set_up(world);
    sync(world)?;
    harnesses::boot(world);
    let worktree = e2e::start_worker(world, "agent", CLAUDE);
    for (round, survives) in [Survives::Metadata, Survives::Nothing].into_iter().enumerate() {
        let words = format!("said-before-cut-{round}");
        harnesses::say(world, "agent", &words);
        e2e::await_rest(world, "agent", &words);
        disk.cut(survives)?;
        world.power_off();
        disk.power_on()?;
        harnesses::boot(world);
        e2e::recover(world, &[("agent", "resume")]);
        e2e::assert_remembers(world, "agent", "topic-of-agent");
        harnesses::await_request(world, &["question-for-agent", &words]);
        ensure!(
            std::fs::read_to_string(worktree.join("agent.txt"))? == "agent\n",
            "the agent's file was lost"
        );
    }
    world.power_off();
    println!("{file_system}: Claude Code resumed its conversation after both kinds of cut");
    Ok(())
}

fn full_disk(programs: &Programs, file_system: &str) -> Result<()> {
    let mut rig = world_on_disk(programs, file_system)?;
    let world = &mut rig.1;
    world.boot();
    let worktree = world.start("agent --harness standin");
    world.sh(&worktree, "echo one > f; fleet checkpoint");
    let good = world.session("agent")["checkpoint"].clone();
    // The edit fits in the block that the file already has.
    world.sh(&worktree, "for size in 1M 1k; do dd if=/dev/zero of=$HOME/filler$size bs=$size conv=fsync 2>/dev/null || true; done; echo two >> f");
    world.fleet("checkpoint agent").says(1, &["the disk is full", "Free some space"]);
    world.fleet("new second --harness standin").says(1, &["the disk is full"]);
    let session = world.session("agent");
    ensure!(
        session["checkpoint"] == good
            && session["state"] == "running"
            && world.sessions().len() == 1,
        "{session}"
    );
    world.sh(&world.home, "rm filler*");
    xtask::eventually("it saves again by itself", || {
        world.session("agent")["changes"]["added"] == 2
    });
    world.while_frozen(|| world.sh(&worktree, "git fsck --full --no-dangling"));
    world.power_off();
    println!("{file_system}: a full disk gave a clear error and left the last checkpoint good");
    Ok(())
}
