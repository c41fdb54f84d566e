//! Sets one link of the host, by whichever means owns it, and without losing the node's last way out.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use sluice_host::netlink::{Link, Netlink};
use sluice_host::retry::keep_trying;
use tokio::time::sleep;

use super::survey::Survey;
use crate::journal::mtu::{MtuRecord, ResizeState};

/// A driver may drop the carrier a moment after the change, and a bond notices only at its next poll.
const CARRIER_DROP_DELAY: Duration = Duration::from_millis(500);
const CARRIER_TIMEOUT: Duration = Duration::from_secs(20);
/// Losing the carrier can make a daemon undo the very change that caused it, for ever.
const MAX_RESETS: usize = 3;

pub async fn set(host: &Netlink, survey: &Survey, link: &Link, mtu: u32) -> Result<()> {
    let switch = survey.switch()?;
    if !switch.interface(&link.name).is_some_and(|port| port.owns_mtu()) {
        return host.set_mtu(link, mtu).await;
    }
    switch.request_mtu(&link.name, mtu).await?;
    host.check_mtu(link, mtu).await
}

/// This counts how often each NIC has been reset during the current step.
#[derive(Default)]
pub struct NicResets(BTreeMap<String, usize>);

impl NicResets {
    /// A NIC that resets is changed only while the others that had a carrier have it, and is then waited for.
    pub async fn set(
        &mut self,
        host: &Netlink,
        survey: &Survey,
        change: &MtuRecord,
        link: &Link,
        mtu: u32,
    ) -> Result<()> {
        let (name, original) = (&link.name, &change.original);
        if !original.interfaces.iter().any(|it| it.name == *name && it.reset.is_some()) {
            return set(host, survey, link, mtu).await;
        }
        let count = self.0.entry(name.clone()).or_default();
        ensure!(
            *count < MAX_RESETS,
            "{name} has been set to {mtu} {count} times, and something puts it back"
        );
        let await_carriers = async |except: &str| {
            let all_live = async || {
                for link in
                    original.live.iter().filter(|it| *it != except).filter_map(|it| survey.link_by_name(it))
                {
                    ensure!(host.link(link.index, None).await?.is_live, "{} has lost its carrier", link.name);
                }
                Ok(())
            };
            let waited = keep_trying(CARRIER_TIMEOUT, Duration::from_millis(100), all_live).await;
            // An undo goes on even if a carrier is missing.
            waited.or_else(|error| if change.links == ResizeState::Restored { Ok(()) } else { Err(error) })
        };
        if link.is_live {
            await_carriers(name).await?;
        }
        *count += 1;
        set(host, survey, link, mtu).await?;
        sleep(CARRIER_DROP_DELAY).await;
        await_carriers("").await
    }
}
