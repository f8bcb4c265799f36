//! A sealed world to run fleet in, for the integration tests and for `cargo xtask`.

pub mod churn;
pub mod machine;
mod world;

pub use world::{Programs, Ran, World, eventually};
