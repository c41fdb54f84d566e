//! Talks to the coordinator: it enrols, reports, and writes the orders that come back into the journal.

use std::mem::discriminant;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use jiff::Timestamp;
use nix::time::{ClockId, clock_gettime};
use sluice_api::protocol::{EnrolReply, EnrolRequest, LONGEST_REST, Order, Report, StepState, SyncRequest};
use sluice_api::refusal::{Refusal, RefusalKind};
use sluice_client::Client;
use sluice_client::backoff::{Backoff, QUICK_STEP};
use sluice_executors::Freshness;
use sluice_executors::journal::{Entry, StepRecord};
use sluice_host::{kubelet, memory};
use sluice_openshift::{access, node};
use sluice_os::document;
use sluice_os::proxy::ProxySettings;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::config::Config;
use crate::diagnosis;
use crate::identity::Identity;
use crate::state::{Agent, ConnectionStatus};
use crate::trust::Trust;

const REPUBLISH: Duration = Duration::from_mins(1);

pub struct Uplink<'a> {
    agent: &'a Agent,
    config: &'a Config,
    identity: Identity,
    trust: Trust,
    client: Arc<Client>,
    diagnosis: Option<JoinHandle<()>>,
    /// The coordinator has refused the certificate, whatever this node's clock makes of it.
    must_enrol: bool,
    published_at: Option<Instant>,
    must_reconnect: bool,
    session: u32,
    sequence: u64,
}

impl<'a> Uplink<'a> {
    pub fn new(agent: &'a Agent, config: &'a Config, identity: Identity) -> Result<Self> {
        let trust = Trust::open(config)?;
        let client = connect(config, &trust, &identity)?;
        agent.trusted_cas.send_replace(trust.keys()?);
        agent.connection.send_modify(|connection| connection.enrolled = identity.credentials().is_some());
        Ok(Self {
            agent,
            config,
            identity,
            trust,
            client: client.into(),
            diagnosis: None,
            must_enrol: false,
            published_at: None,
            must_reconnect: false,
            session: fastrand::u32(..),
            sequence: 0,
        })
    }

    pub async fn run(mut self) -> Result<()> {
        let mut journal = self.agent.journal.watch();
        let mut backoff = Backoff::default();
        loop {
            let entry = journal.borrow_and_update().clone();
            let is_stale = |now: &Entry| now.step != entry.step;
            // When a step moves on, its report must not wait behind an open poll.
            let result = tokio::select! {
                biased;
                result = self.exchange(&entry) => result,
                _ = journal.wait_for(is_stale) => continue,
            };
            self.record_status(&result);
            let Ok(rest) = result else {
                sleep(backoff.pause(entry.step_state() == Some(&StepState::Armed))).await;
                continue;
            };
            backoff.end();
            let is_over = |now: &Entry| now.step_state() != Some(&StepState::Running);
            drop(match rest {
                Some(rest) => timeout(rest.min(LONGEST_REST), journal.wait_for(is_stale)).await,
                None => timeout(QUICK_STEP, journal.wait_for(is_over)).await,
            });
        }
    }

    /// Logs a change in the connection once, not at every try.
    fn record_status<T>(&mut self, result: &Result<T>) {
        let error = result.as_ref().err();
        let refusal = error.and_then(|error| error.downcast_ref::<Refusal>());
        self.must_enrol |= refusal.is_some_and(|refusal| refusal.kind == RefusalKind::Unauthenticated);
        let now = ConnectionStatus {
            enrolled: self.identity.credentials().is_some()
                && refusal.is_none_or(|it| it.kind != RefusalKind::Forbidden),
            connected: result.is_ok(),
            problem: error.map(|error| format!("{error:#}")),
        };
        let before = self.agent.connection.send_replace(now.clone());
        match now.problem {
            Some(problem) if before.problem.as_ref() != Some(&problem) => tracing::warn!("{problem}"),
            None if !before.connected => tracing::info!("connected to the coordinator"),
            _ => (),
        }
    }

    /// Sends one report and acts on the reply. A coordinator that is short of connections names a time to stay away.
    async fn exchange(&mut self, entry: &Entry) -> Result<Option<Duration>> {
        self.identity.check_not_revoked()?;
        if self.must_enrol || self.identity.is_due() {
            self.enrol().await?;
        }
        // A running step may not have made its change to the network yet.
        if entry.step_state() != Some(&StepState::Running) {
            self.must_reconnect |= self.agent.executors.needs_reconnect();
            if self.must_reconnect {
                self.reconnect()?;
            }
        }
        self.sequence += 1;
        let step = entry.step_state().cloned();
        let wait = self.agent.connection.borrow().connected && step != Some(StepState::Armed);
        let facts = self.agent.facts(Freshness::Cached).await;
        let note = entry.step.as_ref().and_then(|step| step.note.clone());
        let report = Report { generation: entry.generation(), step, note, facts: facts.into() };
        let request =
            SyncRequest { session: self.session, sequence: self.sequence, wait, can_rest: true, report };
        memory::release();
        let sent_at = uptime()?;
        let reply = self.client.sync(&request).await.inspect_err(|error| self.record_revocation(error))?;

        if let Some(update) = &reply.trust {
            if self.trust.learn(update)? {
                tracing::info!("the coordinator has a new CA");
                self.identity.renew_now();
            }
            self.agent.trusted_cas.send_replace(self.trust.keys()?);
            self.reconnect()?;
        }
        self.agent.executors.on_reply(&reply).await?;
        if reply.diagnose && self.diagnosis.as_ref().is_none_or(JoinHandle::is_finished) {
            self.diagnosis =
                Some(tokio::spawn(diagnosis::send(self.client.clone(), self.config.path.clone())));
        }
        if let Some(generation) = reply.acknowledged {
            self.agent.journal.update(|entry| {
                // If the timer fired first, the links are back and the step has failed.
                if entry.generation() == generation && entry.step_state() == Some(&StepState::Armed) {
                    entry.set_step_state(StepState::Done);
                }
            })?;
        }
        match reply.order {
            Some(order) if uptime()? - sent_at > reply.start_within => {
                bail!("order {} came too late to start", order.generation)
            }
            Some(order) => self.accept_order(order).map(|()| None),
            None => Ok(reply.come_back_in),
        }
    }

    /// An enrolled key is forbidden to report or to renew only when it has been revoked.
    fn record_revocation(&mut self, error: &anyhow::Error) {
        if error.downcast_ref::<Refusal>().is_some_and(|refusal| refusal.kind == RefusalKind::Forbidden) {
            self.identity.record_revocation();
        }
    }

    fn reconnect(&mut self) -> Result<()> {
        self.client = connect(self.config, &self.trust, &self.identity)?.into();
        self.must_reconnect = false;
        Ok(())
    }

    /// The order is journalled, with its timer, before the worker can see it and before the next report.
    fn accept_order(&self, order: Order) -> Result<()> {
        let entry = self.agent.journal.read();
        let is_same_kind =
            |step: &StepRecord| discriminant(&step.order.action) == discriminant(&order.action);
        let is_busy = entry.is_in_step()
            && !(order.action.interrupts() && entry.step.as_ref().is_some_and(is_same_kind));
        if order.generation <= entry.generation() || is_busy {
            bail!("refused order {}, having already taken order {}", order.generation, entry.generation());
        }
        let revert_at = order.revert_after.map(|span| Timestamp::now().checked_add(span)).transpose()?;
        self.agent.journal.update(|entry| {
            entry.step =
                Some(StepRecord { order, state: StepState::Running, revert_at, reverting: false, note: None })
        })
    }

    /// Puts the key on this node's own Node, where a coordinator that knows the cluster will look for it.
    async fn publish_key(&mut self) -> Result<()> {
        if self.published_at.is_none_or(|at| at.elapsed() > REPUBLISH)
            && let Some(client) = access::connect_from_node(&self.config.root, kubelet::KUBECONFIG).await?
        {
            node::publish_key(&client, &self.agent.node.name, self.agent.fingerprint).await?;
            self.published_at = Some(Instant::now());
        }
        Ok(())
    }

    async fn enrol(&mut self) -> Result<()> {
        // The token is read each time, so that it can be supplied or corrected without a restart.
        let is_renewal = self.identity.credentials().is_some() && !self.must_enrol;
        let token_file = self.config.join_token_file.as_deref().filter(|_| !is_renewal);
        let token = token_file.map(document::read_if_present).transpose()?.flatten();
        let request = EnrolRequest {
            node: self.agent.node.clone(),
            csr: self.identity.signing_request()?,
            labels: self.config.labels.clone(),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
        };
        let reply = self.client.enrol(&request).await;
        if let Some(error) = reply.as_ref().err().filter(|_| is_renewal) {
            self.record_revocation(error);
        }
        // A token that has expired must not keep the cluster from vouching for the key.
        if request.token.is_some() && reply.as_ref().is_err_and(anyhow::Error::is::<Refusal>) {
            self.publish_key().await.unwrap_or_else(|error| tracing::debug!("{error:#}"));
        }
        let certificate = match reply? {
            EnrolReply::Enrolled { certificate } => certificate,
            EnrolReply::Pending { reason } => {
                self.must_enrol = true;
                let trouble =
                    self.publish_key().await.err().map(|error| format!("; {error:#}")).unwrap_or_default();
                let (node, key) = (&self.agent.node, self.agent.fingerprint);
                bail!(
                    "waiting for approval, since {reason}{trouble}\n  Run: sluice node approve {node} --fingerprint {key}"
                );
            }
        };
        self.identity.accept(certificate)?;
        self.reconnect()?;
        self.must_enrol = false;
        Ok(())
    }
}

/// Proxy settings that cannot be used must not keep the agent from trying without them.
fn connect(config: &Config, trust: &Trust, identity: &Identity) -> Result<Client> {
    let through =
        |proxy| Client::new(config.coordinators.clone(), &trust.bundle, identity.credentials(), &proxy);
    let client = ProxySettings::of_node(&config.root).and_then(through).or_else(|error| {
        through(ProxySettings::default()).inspect(|_| tracing::warn!("going without the proxy: {error:#}"))
    });
    client.map(Client::without_retries)
}

/// Unlike the usual monotonic clock, the boot clock runs on while a virtual machine is suspended.
fn uptime() -> Result<Duration> {
    Ok(clock_gettime(ClockId::CLOCK_BOOTTIME)?.into())
}
