//! Defines what each resource supplies, and lists the resources.

pub mod kubeletconfig;
pub mod mtu;
pub mod pool;

use anyhow::Result;
use serde_json::json;
use sluice_api::admin::RolloutView;
use sluice_api::apply::{ApplyRequest, ItemOutcome, Manifest};
use sluice_client::Client;

use crate::protocol::{Attribute, Schema};
use crate::value::Attributes;

pub trait Resource {
    /// A change to one of these attributes makes it another resource. Its id is their values, joined by `/`.
    const KEYS: &[&str];

    fn schema() -> Schema;

    /// Fills in the attributes that were left out and are computed, other than the id.
    fn complete(_wanted: &mut Attributes) -> Result<()> {
        Ok(())
    }

    /// Says what is wanted as an apply file would, so that a dry run can check it.
    fn manifest(wanted: &Attributes) -> Result<Manifest>;

    /// Returns the state with every attribute that has drifted set to its real value, or `None` if the resource is
    /// gone. An attribute that means the same as its real value keeps the user's spelling.
    async fn read(client: &Client, state: Attributes) -> Result<Option<Attributes>>;

    /// Returns the keys that an import's id stands for.
    async fn keys_of(client: &Client, id: &str) -> Result<Attributes>;

    /// Finds the open rollout that already makes the wanted change, as one does after an apply that timed out.
    async fn rollout_under_way(client: &Client, wanted: &Attributes) -> Result<Option<RolloutView>>;

    /// Makes the change. A new resource must not take the place of one that Terraform does not know.
    async fn start(client: &Client, wanted: &Attributes, is_new: bool) -> Result<Started>;

    async fn destroy(client: &Client, state: &Attributes, dry_run: bool) -> Result<Started>;
}

#[derive(Default)]
pub struct Started {
    pub rollout: Option<RolloutView>,
    pub warnings: Vec<String>,
}

/// Gives `$R` the type of the named resource.
macro_rules! with_resource {
    ($name:expr, $R:ident => $work:expr) => {
        match $name {
            "sluice_kubeletconfig" => {
                type $R = crate::resources::kubeletconfig::Kubeletconfig;
                $work
            }
            "sluice_mtu" => {
                type $R = crate::resources::mtu::Mtu;
                $work
            }
            "sluice_pool" => {
                type $R = crate::resources::pool::Pool;
                $work
            }
            other => Err(anyhow::anyhow!("there is no resource {other}")),
        }
    };
}
pub(crate) use with_resource;

pub const NAMES: [&str; 3] = ["sluice_kubeletconfig", "sluice_mtu", "sluice_pool"];

fn id() -> Attribute {
    Attribute::computed("id", json!("string"), "What `import` takes")
}

fn timeout() -> Attribute {
    Attribute::optional("timeout", json!("string"), "How long an apply waits for the rollout [default: 30m]")
}

/// What Terraform makes is in an applyset of its own, which `sluice apply --prune` leaves alone.
pub async fn apply(client: &Client, manifest: Manifest, dry_run: bool) -> Result<Vec<ItemOutcome>> {
    let applyset = "terraform".parse().map_err(anyhow::Error::msg)?;
    client.apply(&ApplyRequest { manifest, dry_run, applyset, ..ApplyRequest::default() }).await
}

fn exists_already(what: &str, id: &str) -> anyhow::Error {
    anyhow::anyhow!("{what} exists already, with other settings\n  Import it first, with the id \"{id}\".")
}
