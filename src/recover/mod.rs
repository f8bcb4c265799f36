//! Bringing sessions back: gather evidence, decide, repair, launch.

mod brief;
mod conversation;
pub mod decide;
pub mod doctor;
mod evidence;
mod plan;
pub mod repair;
mod sweep;

pub use plan::{Options, Outcome, Plan, plan};
pub use sweep::carry_out;
