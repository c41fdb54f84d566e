//! This is Sluice's provider for Terraform and OpenTofu. Its attributes are the keys of an apply file, and every rule
//! about them is the coordinator's.

mod data_sources;
mod protocol;
mod provider;
mod resources;
mod rollout;
mod schema;
mod server;
mod value;

use std::process::ExitCode;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    server::serve().await.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::from(2)
        },
        |()| ExitCode::SUCCESS,
    )
}
