//! The gate decides which node may take which step. It is a pure function of state, event and time,
//! and knows nothing of what a step does. `docs/concepts/gate.md` states its rules.

mod admit;
mod agenda;
mod clusters;
mod commands;
mod counts;
mod decide;
mod drains;
mod edit;
mod estimate;
mod event;
mod hold;
mod index;
mod limits;
mod members;
mod node;
mod orders;
mod pacing;
mod queues;
mod reason;
mod report;
mod rollouts;
mod selectors;
mod soak;
mod stalls;
mod state;
mod status;
mod summary;
mod tally;
mod tasks;
#[cfg(test)]
mod tests;
mod time;
mod turns;
mod undo;
mod waits;

pub use self::event::{Event, Proposal, Write};
pub use self::node::Node;
pub use self::pacing::time_needed;
pub use self::state::Gate;
pub use self::tasks::task_order;
pub use self::time::{ORDER_LIFETIME, after};
