//! Makes and spends join tokens. Each is bound, when it is made, to the clusters that it may join and the labels that it gives.

use sluice_api::admin::{NewToken, TokenRequest};
use sluice_api::name::{ClusterName, Labels, NodeId};
use sluice_api::refusal::{Refusal, RefusalKind};
use sluice_api::trust::{Fingerprint, Token};
use sluice_gate::after;

use crate::engine::unavailable;
use crate::state::State;
use crate::state::trust::merged;
use crate::store::Write;

impl State {
    pub fn create_token(&mut self, request: &TokenRequest, by: &str) -> Result<NewToken, Refusal> {
        if request.ttl.is_zero() || request.uses == Some(0) {
            return Err(Refusal::invalid(
                "such a token could never be used",
                "Give --ttl and --uses above zero.",
            ));
        }
        let text = sluice_os::secret::new().map_err(unavailable)?;
        let token = Token {
            hash: Fingerprint::of(text.as_bytes()),
            expires_at: after(self.now, request.ttl),
            uses_left: request.uses,
            cluster: request.cluster.clone(),
            labels: request.labels.clone(),
            issued_by: Some(by.into()),
        };
        let expired = self.trust.tokens.extract_if(.., |_, token| token.expires_at <= self.now);
        self.writes.extend(expired.map(|(hash, _)| Write::delete::<Token>(&hash)));
        self.writes.push(Write::put(&token));
        let expires_at = token.expires_at;
        self.trust.tokens.insert(token.hash, token);
        Ok(NewToken { token: text, expires_at })
    }

    fn is_known(&self, cluster: &ClusterName) -> bool {
        self.gate.cluster(cluster).next().is_some()
            || self.gate.cluster_status(cluster).is_some()
            || self.trust.approvals.range(NodeId::all_in(cluster)).next().is_some()
    }

    /// Gives the node's labels, which are the token's and those `observed` on its Node. A refusal spends no use.
    pub fn spend_token(
        &mut self,
        text: &str,
        node: &NodeId,
        asked: &Labels,
        observed: &Labels,
    ) -> Result<Labels, Refusal> {
        let cluster = &node.cluster;
        let refuse = |error: String| {
            let labels = if asked.is_empty() { String::new() } else { format!(" --label {asked}") };
            let hint = format!(
                "Put one from `sluice token create --cluster {cluster}{labels}` in the token file, or use \
                 `sluice node approve --fingerprint`."
            );
            Err(Refusal::new(RefusalKind::Forbidden, error, hint))
        };
        let token = self.trust.tokens.get(&Fingerprint::of(text.as_bytes()));
        let Some(token) = token.filter(|token| self.now < token.expires_at && token.uses_left != Some(0))
        else {
            return refuse("the join token is wrong, expired or used up".into());
        };
        match &token.cluster {
            Some(pattern) if !pattern.matches(cluster) => {
                return refuse(format!(
                    "the join token is for cluster \"{pattern}\", and not for \"{cluster}\""
                ));
            }
            None if self.is_known(cluster) => {
                return refuse(format!(
                    "cluster \"{cluster}\" already has nodes, and the join token does not name it"
                ));
            }
            _ => (),
        }
        let labels = merged(&token.labels, observed)?;
        let beyond = asked.beyond(&token.labels).beyond(&labels);
        if !beyond.is_empty() {
            return refuse(format!("the join token does not give the labels {beyond}"));
        }
        if let Some(left) = token.uses_left {
            let token = Token { uses_left: Some(left - 1), ..token.clone() };
            self.writes.push(Write::put(&token));
            self.trust.tokens.insert(token.hash, token);
        }
        Ok(labels)
    }
}
