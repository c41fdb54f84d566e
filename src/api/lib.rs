//! This crate holds the plain data that is stored or sent. Released fields keep their serialized names, and new ones
//! get defaults.

pub mod admin;
pub mod apply;
pub mod audit;
pub mod ca;
pub mod cluster;
pub mod diagnosis;
pub mod encoded;
pub mod fields;
pub mod grant;
pub mod host;
pub mod kinds;
pub mod limit;
pub mod name;
pub mod node;
pub mod number;
pub mod owner;
pub mod pacing;
pub mod pool;
pub mod protocol;
pub mod record;
pub mod refusal;
pub mod request;
pub mod rollout;
mod schema;
pub mod sheet;
pub mod status;
pub mod summary;
pub mod task;
pub mod trust;
pub mod unknown;
pub mod window;
mod wire;
