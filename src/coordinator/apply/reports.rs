//! Chooses the nodes that are asked for a fresh report before an apply is planned.

use sluice_api::apply::{ApplyRequest, Manifest};
use sluice_api::kinds::pids::request::ConfigVerb;
use sluice_gate::Node;
use sluice_planners::{FileReadings, PidsPlanner, Registered, RequestVisitor};

use crate::state::State;

struct NodesToAsk<'a>(&'a State);

impl<'a> RequestVisitor for NodesToAsk<'a> {
    type Output = Vec<&'a Node>;

    /// A request that cannot even choose its nodes asks none, and is refused when it is planned.
    fn visit<P: Registered>(self, request: &P::Request, _: &P::Readings) -> Vec<&'a Node> {
        let Self(state) = self;
        let named = state.resolve_all(P::summarize(request).named);
        named
            .and_then(|named| P::of(&state.planners).nodes_to_ask(&state.gate, request, &named))
            .unwrap_or_default()
    }
}

impl State {
    /// One item alone concerns only its own nodes. Among several, each can change which nodes the next one takes.
    pub fn nodes_to_ask_for(&self, request: &ApplyRequest) -> Vec<&Node> {
        let Manifest { pools, kubeletconfigs, rollouts, .. } = &request.manifest;
        match (request.prune, &pools[..], &kubeletconfigs[..], &rollouts[..]) {
            (false, [], [config], []) => {
                let verb = if self.exists(&config.item()) { ConfigVerb::Edit } else { ConfigVerb::Create };
                NodesToAsk(self).visit::<PidsPlanner>(&config.request(verb), &())
            }
            (false, [], [], [rollout]) => rollout
                .request()
                .map(|it| FileReadings::default().visit(&it, NodesToAsk(self)))
                .unwrap_or_default(),
            _ => self.gate.nodes().collect(),
        }
    }
}
