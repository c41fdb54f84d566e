//! Plain data that is stored or sent. Released fields keep their names; new ones get defaults.

pub mod admin;
pub mod apply;
pub mod audit;
pub mod cluster;
pub mod encoded;
pub mod host;
pub mod limit;
pub mod mtu;
pub mod name;
pub mod node;
pub mod number;
pub mod operator;
pub mod pids;
pub mod pool;
pub mod protocol;
pub mod refusal;
mod response;
pub mod rollout;
mod schema;
pub mod sheet;
pub mod summary;
pub mod task;
pub mod trust;
pub mod upgrade;
pub mod window;
