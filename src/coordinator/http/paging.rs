//! Splits lists into pages. A cursor is the last item's key, so changes between pages neither repeat nor hide the others.

use std::num::NonZeroUsize;

use axum::Json;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sluice_api::admin::NEXT_PAGE;
use sluice_api::refusal::Refusal;

use super::error::HttpError;
use super::extract::Query;
use super::user::User;
use crate::principal::Principal;
use crate::state::State;

#[derive(Deserialize, JsonSchema)]
pub struct Paging {
    /// The page has at most this many items. With no limit, it has them all.
    limit: Option<NonZeroUsize>,
    /// This is the Sluice-Next header of the page before.
    after: Option<String>,
}

pub struct Page<T> {
    items: Vec<T>,
    next: Option<String>,
}

pub type Listing<T> = Result<Page<T>, HttpError>;

impl Paging {
    pub fn after<K: DeserializeOwned>(&self) -> Result<Option<K>, Refusal> {
        let decode = |text: &String| serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(text).ok()?).ok();
        let refusal = || {
            Refusal::invalid("`after` is not a cursor of this list", "Take it from the Sluice-Next header.")
        };
        self.after.as_ref().map(|text| decode(text).ok_or_else(refusal)).transpose()
    }

    /// Says whether so many items are known to leave some for another page.
    pub fn is_overfull(&self, items: usize) -> bool {
        self.limit.is_some_and(|limit| items > limit.get())
    }

    /// Fills a page from the items that come after the cursor.
    pub fn fill<T, K: Serialize>(&self, mut rest: impl Iterator<Item = T>, key: impl Fn(&T) -> K) -> Page<T> {
        let items: Vec<T> = rest.by_ref().take(self.limit.map_or(usize::MAX, Into::into)).collect();
        let last = items.last().filter(|_| rest.next().is_some());
        let next = last.map(|last| BASE64_URL_SAFE_NO_PAD.encode(serde_json::json!(key(last)).to_string()));
        Page { items, next }
    }

    /// Cuts a page from all items, which come in the order of their keys. Only those in the page are turned into views.
    pub fn page<I, K: Ord + Serialize + DeserializeOwned, T>(
        &self,
        all: impl Iterator<Item = I>,
        key: impl Fn(&I) -> K,
        view: impl Fn(I) -> Result<T, Refusal>,
    ) -> Result<Page<T>, Refusal> {
        let after = self.after::<K>()?;
        let Page { items, next } = self.fill(all.skip_while(|item| Some(key(item)) <= after), &key);
        Ok(Page { items: items.into_iter().map(view).collect::<Result<_, _>>()?, next })
    }
}

impl User {
    pub async fn list<T: Send + 'static>(
        &self,
        Query(paging): Query<Paging>,
        page: impl FnOnce(&State, &Principal, &Paging) -> Result<Page<T>, Refusal> + Send + 'static,
    ) -> Listing<T> {
        self.read(move |state, by| page(state, by, &paging)).await.map(|Json(page)| page)
    }
}

impl<T: Serialize> IntoResponse for Page<T> {
    fn into_response(self) -> Response {
        (self.next.map(|next| [(NEXT_PAGE, next)]), Json(self.items)).into_response()
    }
}
