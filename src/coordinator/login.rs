//! Asks the hub cluster who holds a token, and maps that user's groups to roles.

use std::time::Duration;

use anyhow::Context;
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, TokenReviewStatus};
use kube::api::PostParams;
use sluice_api::grant::{Grant, USER_PREFIX};
use sluice_api::refusal::{Refusal, RefusalKind, some_of};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::config::GroupGrant;
use crate::hub::Hub;

/// Anyone who can reach the port can ask to log in, and must not be able to flood the hub through it.
const AT_ONCE: usize = 8;
const TIMEOUT: Duration = Duration::from_secs(15);

pub struct Logins {
    hub: Option<Hub>,
    groups: Vec<GroupGrant>,
    reviews: Semaphore,
}

impl Logins {
    pub fn new(hub: Option<Hub>, groups: Vec<GroupGrant>) -> Self {
        Self { hub, groups, reviews: Semaphore::new(AT_ONCE) }
    }

    /// Returns the name of the user's context, and its grants.
    pub async fn review(&self, token: String) -> Result<(String, Vec<Grant>), Refusal> {
        let hub = self.hub.as_ref().filter(|_| !self.groups.is_empty()).ok_or_else(|| {
            let hint = "It needs a hub cluster, and [[login.groups]] in its configuration.";
            Refusal::new(RefusalKind::Forbidden, "this coordinator takes no logins", hint)
        })?;
        let status =
            timeout(TIMEOUT, self.ask(hub, token)).await.context("it did not answer in time").flatten();
        let status = status.map_err(|error| {
            // The caller has proved nothing yet, so the cause goes only to the log.
            tracing::warn!("cannot review a token on the hub cluster: {error:#}");
            let hint = "The coordinator's log has the cause. A key context works without the hub.";
            Refusal::new(RefusalKind::Unavailable, "the hub cluster cannot check the token", hint)
        })?;
        let user = status.user.filter(|_| status.authenticated == Some(true)).unwrap_or_default();
        let name = user.username.filter(|name| !name.is_empty() && !name.contains(char::is_control));
        let name = name.ok_or_else(|| {
            let hint = "Run `oc login` against the hub cluster, and try again.";
            Refusal::new(RefusalKind::Unauthenticated, "the hub cluster does not accept the token", hint)
        })?;
        let groups = user.groups.unwrap_or_default();
        let grants =
            Vec::from_iter(self.groups.iter().filter(|it| groups.contains(&it.group)).map(GroupGrant::grant));
        if grants.is_empty() {
            let error = format!("no group of {name} has a role here; the groups are {}", some_of(&groups));
            return Err(Refusal::new(
                RefusalKind::Forbidden,
                error,
                "Ask an admin to add one to [[login.groups]].",
            ));
        }
        Ok((format!("{USER_PREFIX}{name}"), grants))
    }

    async fn ask(&self, hub: &Hub, token: String) -> anyhow::Result<TokenReviewStatus> {
        if token.is_empty() {
            return Ok(TokenReviewStatus::default());
        }
        let _turn = self.reviews.acquire().await?;
        let spec = TokenReviewSpec { token: token.into(), audiences: None };
        let review = TokenReview { spec, ..TokenReview::default() };
        let reviews = kube::Api::<TokenReview>::all(hub.connect().await?);
        Ok(reviews.create(&PostParams::default(), &review).await?.status.unwrap_or_default())
    }
}
