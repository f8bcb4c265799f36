//! A sealed world to run fleet in, for the integration tests and for `cargo xtask`.

pub mod churn;
pub mod machine;
mod world;

pub use world::{Programs, Ran, World, eventually};

/// Cargo's build directory: the one that this program is in.
pub fn target_directory() -> std::path::PathBuf {
    let program = std::env::current_exe().expect("a program knows its path");
    let target = program
        .ancestors()
        .find(|directory| directory.ends_with("debug") || directory.ends_with("release"));
    target.and_then(std::path::Path::parent).expect("cargo built this program").to_owned()
}
