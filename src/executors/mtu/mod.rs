//! Changes the MTU of a node's links and pods, under a clamp that keeps packets small meanwhile.

mod clamp;
mod connections;
mod diagnosis;
pub mod executor;
mod facts;
mod hook;
mod links;
mod network;
mod offline;
mod outside;
mod owners;
mod path_mtu;
mod probe;
mod profiles;
mod reconciler;
mod reload;
mod stack;
mod steps;
mod survey;
