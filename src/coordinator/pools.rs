//! Makes, changes and deletes pools.

use std::time::Duration;

use sluice_api::admin::{PoolRequest, PoolView};
use sluice_api::limit::Limit;
use sluice_api::name::PoolName;
use sluice_api::owner::{Item, Owner};
use sluice_api::pool::{Eviction, Pool};
use sluice_api::refusal::{Refusal, RefusalKind};
use sluice_gate::Event;

use crate::state::State;

const MAX_WINDOWS: usize = 32;
const LONGEST_SOAK: Duration = Duration::from_hours(30 * 24);

impl State {
    pub fn put_pool(&mut self, pool: Pool) -> Result<PoolView, Refusal> {
        if self.gate.pool(&pool.name).ok() != Some(&pool) {
            self.decide(Event::SetPool(pool.clone()))?;
        }
        Ok(self.pool_view(&pool))
    }

    pub fn set_pool(
        &mut self,
        name: &PoolName,
        request: PoolRequest,
        editor: Option<&Owner>,
    ) -> Result<PoolView, Refusal> {
        let item = Item::Pool(name.clone());
        self.check_owner(&item, editor)?;
        let pool = self.edited_pool(name, request)?;
        self.note_editor(item, editor, self.gate.pool(name).is_err());
        self.put_pool(pool)
    }

    pub fn delete_pool(&mut self, name: &PoolName, editor: Option<&Owner>) -> Result<PoolView, Refusal> {
        let (view, item) = (self.pool_view(self.gate.pool(name)?), Item::Pool(name.clone()));
        self.check_owner(&item, editor)?;
        self.planners.check_pool_removal(&|pool| pool == name)?;
        self.decide(Event::DeletePool(name.clone()))?;
        self.set_owner(item, None);
        Ok(view)
    }

    /// Gives the pool as the request would leave it.
    fn edited_pool(&self, name: &PoolName, request: PoolRequest) -> Result<Pool, Refusal> {
        let old = self.gate.pool(name).cloned().unwrap_or(Pool::new(name.clone()));
        let seen = old.cluster.as_ref().and_then(|cluster| self.clusters.records.get(cluster));
        if let Some(cluster) = seen.filter(|it| {
            request.selector.is_some() || (request.max_unavailable.is_some() && it.has_machine_config_pools())
        }) {
            return Err(Refusal::invalid(
                format!(
                    "pool \"{name}\" takes its nodes and its maxUnavailable from cluster \"{}\"",
                    cluster.name
                ),
                "Change them there, or make a pool of another name, which will take precedence.",
            ));
        }
        let pool = Pool {
            drain: request.drain.unwrap_or(old.drain),
            eviction: Eviction {
                force: request.force.unwrap_or(old.eviction.force),
                delete_emptydir_data: request
                    .delete_emptydir_data
                    .unwrap_or(old.eviction.delete_emptydir_data),
            },
            selector: request.selector.unwrap_or(old.selector),
            max_unavailable: request.max_unavailable.unwrap_or(old.max_unavailable),
            max_failures: request.max_failures.unwrap_or(old.max_failures),
            canaries: request.canaries.unwrap_or(old.canaries),
            windows: request.windows.unwrap_or(old.windows),
            soak: request.soak.unwrap_or(old.soak),
            require_approval: request.require_approval.unwrap_or(old.require_approval),
            ..old
        };
        if matches!(pool.max_unavailable, Limit::Count(0) | Limit::Percent(0)) {
            let hint = format!("Give 1 or more. To hold the pool, run `sluice pool pause {name}`.");
            return Err(Refusal::invalid("with a max_unavailable of 0 no node could ever change", hint));
        }
        if pool.windows.len() > MAX_WINDOWS || pool.soak > LONGEST_SOAK {
            return Err(Refusal::invalid(
                format!("pool \"{name}\" has too many windows, or too long a soak"),
                format!("The limits are {MAX_WINDOWS} and 30d."),
            ));
        }
        match (*name == PoolName::fallback(), pool.selector.is_empty() && pool.cluster.is_none()) {
            (true, false) => Err(Refusal::invalid(
                "pool \"default\" takes no selector: it holds the nodes that no other pool selects",
                "Choose another name.",
            )),
            (false, true) => Err(Refusal::new(
                // A name like that of a cluster's own pool may exist once its cluster has been added.
                if name.to_string().contains('/') { RefusalKind::NotFound } else { RefusalKind::Invalid },
                format!("pool \"{name}\" has no selector"),
                "Say which labels its nodes have, such as --selector role=gateway. A cluster's own pools come with `sluice cluster add`.",
            )),
            _ => Ok(pool),
        }
    }
}
