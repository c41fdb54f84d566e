//! Records who declares each pool, setting and rollout, and keeps others from editing what an object owns.

use sluice_api::admin::PoolView;
use sluice_api::name::ClusterName;
use sluice_api::owner::{Item, Owned, Owner, Ownership};
use sluice_api::pool::Pool;
use sluice_api::record::Write;
use sluice_api::refusal::Refusal;

use crate::state::State;

impl State {
    pub fn owning_object(&self, item: &Item) -> Option<&str> {
        match item {
            Item::Mtu(cluster) => self.mtu_object(cluster),
            _ => self.owners.get(item)?.object(),
        }
    }

    /// Finds the object whose MTU change was the last to be applied to the cluster.
    fn mtu_object(&self, cluster: &ClusterName) -> Option<&str> {
        let changes = self.applied.values().filter(|applied| {
            let rollout = || self.gate.rollout(applied.rollout?).ok();
            applied.spec.mtu.as_ref().is_some_and(|mtu| match &mtu.cluster {
                Some(own) => own == cluster,
                None => rollout().is_some_and(|it| it.claim.clusters.contains(cluster)),
            })
        });
        let owned =
            changes.filter_map(|it| Some((it.at, self.owning_object(&Item::Rollout(it.spec.name.clone()))?)));
        owned.max().map(|(_, object)| object)
    }

    pub fn owned<T>(&self, item: &Item, value: T) -> Owned<T> {
        Owned { value, owner: self.owning_object(item).map(Into::into) }
    }

    pub fn pool_view(&self, pool: &Pool) -> PoolView {
        let owner = self.owning_object(&Item::Pool(pool.name.clone())).map(Into::into);
        PoolView { owner, ..self.gate.pool_view(pool) }
    }

    /// An edit by hand has no `editor`. Objects share a cluster's MTU, since each is one change to it.
    pub fn check_owner(&self, item: &Item, editor: Option<&Owner>) -> Result<(), Refusal> {
        match (self.owning_object(item), editor.and_then(Owner::object)) {
            (None, _) => Ok(()),
            (Some(object), Some(editor)) if object == editor || matches!(item, Item::Mtu(_)) => Ok(()),
            (Some(object), _) => Err(Refusal::conflict(
                format!("{item} belongs to {object} on the hub cluster"),
                format!("Change it there, with `oc edit {object}` or in Git."),
            )),
        }
    }

    pub fn exists(&self, item: &Item) -> bool {
        match item {
            Item::Pool(name) => self.gate.pool(name).is_ok(),
            Item::Kubeletconfig(cluster, name) => {
                self.planners.pids.configs().of(cluster.as_ref()).contains_key(name)
            }
            Item::Rollout(name) => self.applied.contains_key(name),
            Item::Mtu(_) => true,
        }
    }

    /// Notes that `editor` has declared the item. An object takes over what exists, and an apply owns only what it
    /// makes, so that pruning never deletes what was made by hand.
    pub fn note_editor(&mut self, item: Item, editor: Option<&Owner>, is_new: bool) {
        match editor {
            Some(Owner::Object(_)) => self.set_owner(item, editor),
            _ if is_new && !matches!(item, Item::Rollout(_)) => self.set_owner(item, editor),
            _ => (),
        }
    }

    pub fn set_owner(&mut self, item: Item, owner: Option<&Owner>) {
        if self.owners.get(&item) == owner {
            return;
        }
        match owner.cloned() {
            Some(owner) => {
                self.writes.push(Write::put(&Ownership { item: item.clone(), owner: owner.clone() }));
                self.owners.insert(item, owner);
            }
            None => {
                self.writes.push(Write::delete::<Ownership>(&item.key()));
                self.owners.remove(&item);
            }
        }
    }

    pub fn items_of(&self, owner: &Owner) -> impl Iterator<Item = &Item> {
        self.owners.iter().filter(move |(_, it)| *it == owner).map(|(item, _)| item)
    }
}
