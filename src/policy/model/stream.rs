//! How a provider's streams are read: a preamble, then content, then an ending or an error.

use memchr::memmem::Finder;

use super::selector::{Selector, Step};

/// An event's name is its `event` field, else the `type` in its JSON data, else its data. Whatever
/// is not known to be something else is content.
#[derive(Debug, Default)]
pub struct StreamRules {
    /// Parts of a request that ask for a stream by being set.
    pub asked_by: Vec<Selector>,
    /// A 2xx in JSON is read as a stream of one event, with blank lines for keep-alives.
    pub in_json: bool,
    /// The content type of a stream whose events come in binary frames.
    pub binary_type: Option<String>,
    /// These may overtake the preamble, as comments do.
    pub keep_alive_events: Vec<String>,
    pub preamble_events: Vec<String>,
    /// An event that has some of these, all of them blank, is part of the preamble.
    pub content_fields: Vec<Vec<Step>>,
    /// Keys that leave a content field blank whatever their values.
    pub preamble_keys: Vec<String>,
    /// Beside these, an event is an error when its data has a top-level `error` that is not null.
    pub error_events: Vec<String>,
    /// Until the first content, an event is an error too when its data has one of these.
    pub error_fields: Vec<Vec<Step>>,
    pub closing_events: Vec<String>,
    pub closing_fields: Vec<ClosingField>,
    /// Values of a closing field that make its event an error. Every answer is searched for them.
    pub error_endings: Vec<Finder<'static>>,
    /// The template of seawall's own error event, in place of the usual one.
    pub own_error: Option<serde_json::Value>,
}

#[derive(Debug)]
pub struct ClosingField {
    pub path: Vec<Step>,
    /// Finds its last key, if that is a name. Built once, since every event is searched for it.
    pub key: Option<Finder<'static>>,
}

impl From<Vec<Step>> for ClosingField {
    fn from(path: Vec<Step>) -> Self {
        let key = match path.last() {
            Some(Step::Key(key)) if key.parse::<usize>().is_err() => {
                Some(Finder::new(key).into_owned())
            }
            _ => None,
        };
        Self { path, key }
    }
}

impl StreamRules {
    /// Whether a stream that ends with no closing event or field was cut.
    pub fn has_ending(&self) -> bool {
        !self.closing_events.is_empty() || !self.closing_fields.is_empty()
    }
}
