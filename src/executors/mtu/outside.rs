//! Keeps connections from outside hosts going through a decrease. Each host is told the new size by ICMP, as a router
//! would tell it. A host forgets that after minutes, so it is reminded for as long as its connections last.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::Duration;

use anyhow::{Result, ensure};
use sluice_api::kinds::mtu::{MtuAction, Network};
use sluice_api::refusal::some_of;
use sluice_host::icmp::Pinger;
use sluice_host::netlink::Netlink;
use sluice_host::netns;
use sluice_host::netns_finder::NamespaceFinder;
use tokio::time::{Instant, sleep};

use super::connections::{Connections, OutsidePath};
use super::network::NodeNetwork;

const PATIENCE: Duration = Duration::from_millis(500);
const TRIES: usize = 3;
/// A router may have thousands of clients, and each path that is tried takes a thread.
const MAX_PATHS: usize = 256;
const POLL: Duration = Duration::from_secs(1);
/// Linux lets an IPv6 path MTU expire however often it is repeated, so its next reminder has to come soon.
const REMINDER: Duration = Duration::from_secs(2);
/// Connections are listed again after this many reminders, since that starts a process for each pod.
const REMINDERS_PER_LISTING: usize = 30;

/// An exchange gives `None` if the host does not answer.
type Exchange = fn(&Pinger, u32) -> io::Result<Option<bool>>;

fn ask(pinger: &Pinger, mtu: u32) -> io::Result<Option<bool>> {
    (0..TRIES).find_map(|_| pinger.keeps_within(mtu, PATIENCE).transpose()).transpose()
}

fn tell(pinger: &Pinger, mtu: u32) -> io::Result<Option<bool>> {
    pinger.report_path_mtu(mtu, PATIENCE).map(Some)
}

fn tell_and_ask(pinger: &Pinger, mtu: u32) -> io::Result<Option<bool>> {
    for _ in 0..TRIES {
        if pinger.report_path_mtu(mtu, PATIENCE)? && pinger.keeps_within(mtu, PATIENCE)? == Some(true) {
            return Ok(Some(true));
        }
    }
    Ok(Some(false))
}

impl NodeNetwork {
    /// Runs under the clamp, while the links are still large. It waits for the connections of hosts that cannot be
    /// told, and fails if one of them would stall. The result is a note on the connections that remain.
    pub async fn tell_outside_hosts(&self, action: &MtuAction, patience: Duration) -> Result<Option<String>> {
        let give_up_at = Instant::now() + patience;
        let is_outside = |ip: &_| !action.inside.contains(ip);
        let mut open = self.oversized_connections(&is_outside).await?;
        let (told, small) = self.tell_hosts_that_need_it(&open).await?;
        let is_at_risk = |path: &OutsidePath, found: &Connections| {
            !told.contains(path) && (found.is_sending_large || !small.contains(path))
        };
        while Instant::now() < give_up_at && open.iter().any(|(path, found)| is_at_risk(path, found)) {
            sleep(POLL).await;
            open = self.oversized_connections(&is_outside).await?;
        }
        let names = |is_meant: &dyn Fn(&OutsidePath, &Connections) -> bool| {
            some_of(open.iter().filter(|(path, found)| is_meant(path, found)).map(|(_, found)| &found.name))
        };

        // Where only the overlay shrinks, the node itself answers a large packet as any router does.
        let machine = self.open_change().and_then(|change| Some(change.original.top()?.mtu));
        let shrinks = action.to.get(&Network::Machine).is_some_and(|to| Some(to.get()) < machine);
        let stalling = names(&|path, found| is_at_risk(path, found) && found.is_sending_large);
        ensure!(
            stalling.is_empty() || !shrinks || action.force || action.is_catch_up,
            "these connections would stall, since their hosts send large packets and do not take an ICMP \
             \"packet too big\": {stalling}. Reopen them and retry, or abort and repeat the change with --force"
        );
        let notes = [
            ("connections that still use the large size may stall until reopened", names(&is_at_risk)),
            (
                "their hosts were told the new size, and are reminded until they close",
                names(&|it, _| told.contains(it)),
            ),
        ];
        let notes = notes.iter().filter(|(_, names)| !names.is_empty());
        let note = Vec::from_iter(notes.map(|(what, names)| format!("{what}: {names}"))).join("; ");
        Ok(Some(note).filter(|note| !note.is_empty()))
    }

    /// Returns the paths whose hosts have taken the new size, and those that were small enough before.
    async fn tell_hosts_that_need_it(
        &self,
        open: &BTreeMap<OutsidePath, Connections>,
    ) -> Result<(BTreeSet<OutsidePath>, BTreeSet<OutsidePath>)> {
        let with = |is_sending_large| open.iter().filter(move |it| it.1.is_sending_large == is_sending_large);
        let paths = Vec::from_iter(with(true).chain(with(false)).map(|(path, _)| *path).take(MAX_PATHS));
        let (answers, known) = (self.on_each(&paths, ask).await?, self.journal.read().outside_hosts);
        let (mut to_tell, mut small) = (Vec::new(), BTreeSet::new());
        for (path, answer) in paths.into_iter().zip(answers) {
            match answer {
                // An earlier try may be the only reason why the host's packets are small.
                _ if known.contains(&path.peer) => to_tell.push(path),
                Some(true) => drop(small.insert(path)),
                Some(false) => to_tell.push(path),
                // A firewall may drop fragments, and pass the small packets that tell the host.
                None => to_tell.extend(open.get(&path).filter(|it| it.is_sending_large).map(|_| path)),
            }
        }
        self.journal.update(|entry| entry.outside_hosts.extend(to_tell.iter().map(|path| path.peer)))?;
        let answers = self.on_each(&to_tell, tell_and_ask).await?;
        let told = to_tell.into_iter().zip(answers).filter(|(_, answer)| *answer == Some(true));
        Ok((told.map(|(path, _)| path).collect(), small))
    }

    /// Reminds the journal's hosts of the size, and forgets each one whose old connections have closed.
    pub async fn remind_outside_hosts(&self) -> Result<()> {
        let mut journal = self.journal.watch();
        loop {
            let hosts =
                journal.wait_for(|entry| !entry.outside_hosts.is_empty()).await?.outside_hosts.clone();
            let remind = async {
                let open = self.oversized_connections(&|ip| hosts.contains(ip)).await?;
                let paths = Vec::from_iter(open.into_keys().take(MAX_PATHS));
                let is_done = |host: &_| hosts.contains(host) && paths.iter().all(|path| path.peer != *host);
                self.journal.update(|entry| entry.outside_hosts.retain(|host| !is_done(host)))?;
                let change = self.journal.read().mtu;
                // Another change, or an abort, may make these sizes wrong.
                for _ in (0..REMINDERS_PER_LISTING).take_while(|_| self.journal.read().mtu == change) {
                    self.on_each(&paths, tell).await?;
                    sleep(REMINDER).await;
                }
                anyhow::Ok(())
            };
            if let Err(error) = remind.await {
                tracing::warn!("cannot remind outside hosts of the MTU, and will try again: {error:#}");
                sleep(REMINDER * 5).await;
            }
        }
    }

    /// Runs the exchange on all the paths at once. A path whose pod or address has gone gives no answer.
    async fn on_each(&self, paths: &[OutsidePath], exchange: Exchange) -> Result<Vec<Option<bool>>> {
        let (host, mut running) = (Netlink::open()?, Vec::new());
        let mut finder = NamespaceFinder::new(self.config.pod_namespace_dirs.clone());
        for &OutsidePath { namespace, local, peer, mtu } in paths {
            let open = || Ok(Pinger::open(local, peer)?);
            let pinger = match namespace {
                Some(id) => finder.open(&host, id).await.and_then(|pod| netns::within(pod, open).ok()),
                None => open().ok(),
            };
            running.push(tokio::task::spawn_blocking(move || exchange(&pinger?, mtu).ok()?));
        }
        let mut answers = Vec::new();
        for answer in running {
            answers.push(answer.await?);
        }
        Ok(answers)
    }
}
