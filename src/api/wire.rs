//! Holds the rules for how values are sent and shown.

/// A field at its default is left out of a request, so that an older coordinator still takes the request.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Shows a plain enum as it is spelled in JSON.
macro_rules! display_as_json {
    ($($type:ty),*) => {$(
        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                serde::Serialize::serialize(self, f)
            }
        }
    )*};
}
pub(crate) use display_as_json;
