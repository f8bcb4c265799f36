//! fleet inside the agent's pane: the harness's parent, for as long as the harness lives.
//!
//! Nothing here writes to the pane or holds up the agent. Trouble shows in `fleet status`.

mod allowance;
mod ending;
mod hooks;
mod readiness;
mod saving;
mod scribe;
mod supervisor;
mod watcher;

use std::io::BufReader;
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use crate::error::{Result, error};
use crate::harness::Harness;
use crate::host::lock::Lock;
use crate::host::{self, files, socket};
use crate::launch::protocol::{self, LAUNCH_SOCKET, Order};
use crate::session::status::Pulse;
use crate::session::{Fleet, Manifest, Session};
use crate::tmux;

/// What the runner's threads share.
struct Context {
    fleet: Fleet,
    session: Session,
    /// As it was at the launch.
    manifest: Manifest,
    harness: Option<Harness>,
    pulse: Mutex<Pulse>,
}

impl Context {
    fn update_pulse(&self, change: impl FnOnce(&mut Pulse)) {
        let mut pulse = self.pulse.lock().expect("no panic under the lock");
        let before = pulse.clone();
        change(&mut pulse);
        if let Some(Ok(bytes)) = (*pulse != before).then(|| serde_json::to_vec(&*pulse)) {
            let _ = files::replace(&self.session.pulse_path(), &bytes);
        }
    }
}

pub fn run(directory: &Path) -> Result<()> {
    let session =
        Session::at(directory).ok_or_else(|| error!("{} is not a session", directory.display()))?;
    host::share_one_heap();
    // Before the order is taken, so that no command sees a free lock while an agent may start.
    let mut live = None;
    host::wait_until(Duration::from_secs(1), || {
        live = Lock::if_free(&session.live_lock()).ok().flatten();
        live.is_some()
    });
    let _live = live.ok_or_else(|| error!("{} is already running", session.name()))?;
    let launcher = socket::connect(directory, LAUNCH_SOCKET)?;
    let order: Order = protocol::receive(&mut BufReader::new(&launcher))?;
    let mut launcher = Some(launcher);
    let mut report = |outcome: Result<()>| {
        drop(launcher.take().map(|launcher| protocol::send(launcher, &outcome)))
    };
    adopt_environment(&order);
    let outcome = open(session)
        .and_then(|context| supervisor::supervise(context, &order, &mut || report(Ok(()))));
    report(outcome);
    Ok(())
}

/// The tmux server's environment is that of whoever started it, so only the pane's own part stays.
fn adopt_environment(order: &Order) {
    let foreign = std::env::vars_os()
        .map(|(name, _)| name)
        .filter(|name| !tmux::PANE_VARIABLES.iter().any(|kept| name == kept));
    // SAFETY: the process has no other thread yet.
    unsafe {
        foreign.for_each(|name| std::env::remove_var(name));
        order.variables.iter().for_each(|(name, value)| std::env::set_var(name, value));
    }
    files::set_umask(order.umask);
}

fn open(session: Session) -> Result<&'static Context> {
    // Holding no directory open lets the user delete or unmount any.
    std::env::set_current_dir("/")?;
    files::remove(&session.pulse_path())?;
    let (fleet, manifest) = (Fleet::open()?, session.manifest()?);
    let harness = fleet.harness_of(&manifest.spec)?.cloned();
    Ok(Box::leak(Box::new(Context { fleet, session, manifest, harness, pulse: Mutex::default() })))
}
