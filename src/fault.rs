//! Faults that tests inject. A release build contains none of them.

/// A place where a test may kill the process: the one that `FLEET_FAULT_KILL_AT` counts to.
#[inline]
pub fn step() {
    #[cfg(debug_assertions)]
    {
        use std::sync::atomic::{AtomicUsize, Ordering};
        static PASSED: AtomicUsize = AtomicUsize::new(0);
        let this = PASSED.fetch_add(1, Ordering::SeqCst) + 1;
        if setting("KILL_AT") == Some(this.to_string()) {
            crate::host::process::kill_self();
        }
    }
}

/// The value of `FLEET_FAULT_<name>`.
#[cfg(debug_assertions)]
pub fn setting(name: &str) -> Option<String> {
    std::env::var(format!("FLEET_FAULT_{name}")).ok()
}

#[cfg(not(debug_assertions))]
pub fn setting(_name: &str) -> Option<String> {
    None
}

/// Whether a runner inherits this variable, although it is one of fleet's own.
pub fn reaches_runner(variable: &str) -> bool {
    cfg!(debug_assertions) && variable.starts_with("FLEET_FAULT_") && !variable.ends_with("KILL_AT")
}
