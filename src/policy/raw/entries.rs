//! The entries of lists: rules, examples, limits and fallbacks. No layer changes one, so each is
//! resolved as it is read.

use std::{num::NonZeroU32, path::PathBuf, time::Duration};

use http::{HeaderMap, HeaderName, Method, uri::PathAndQuery};
use serde_json::{Value as Json, json};

use super::{
    message::{InlineBody, OutboundHeaders},
    read::{FromYaml, OrAuto, OrOff, Scalar, SharedList, Spanned, entries, keys, one_of},
    reader::Reader,
    scalars::{BoundedCount, Delay, Identifier, Rate, RateLimitScope, text_or_number},
    schema::Definitions,
};
use crate::policy::{
    model::{
        Canned, Class, Example, ExampleRequest, Expectation, Fallback, HarmlessKinds, LimitHeaders,
        Member, Pause, RateLimit, Relay, Remember, Rule, Selector, Step, Timeout, Unit, When,
    },
    preset,
    problem::suggest,
    yaml::{files, tree::Node},
};

keys! {
    struct RuleKeys {
        /// Shown in the header seawall-rule, in metrics and in logs.
        name: Identifier,
        /// Conditions on the answer, which must all hold.
        when: When,
        class: Class,
        /// Whether the provider may have acted. Unset, only a transient failure may have.
        processed: bool,
        /// False for a failure that another attempt cannot mend.
        retry: Spanned<bool>,
        /// False for a transient failure that says nothing of the provider's health.
        breaker: bool,
        /// True if the answer says that an earlier send under the same key is still running.
        in_flight: Spanned<bool>,
        /// The wait when the answer names none.
        wait: OrOff<Delay>,
        /// After one throttle, pause all the calls that share these parts of the request.
        pause: OrOff<Vec<Selector>>,
        /// Answer a repeat locally, with the provider's own refusal.
        remember: Spanned<OrOff<RememberKeys>>,
        /// What `errors: envelope` tells a customer.
        user_message: String,
    }

    struct RememberKeys {
        /// How long a refusal is remembered. `auto` is under a second at first, and up to 10s.
        r#for: OrAuto<Duration>,
        /// What makes a repeat, beside credential, method and path. Unset, [query, body].
        by: SharedList<Selector>,
        /// Refusals with no success between, before the first local answer. 1 if unset.
        after: BoundedCount,
    }

    struct ExampleKeys {
        name: Identifier,
        /// GET / if unset.
        request: RequestKeys,
        response: Canned,
        /// The verdict that the exchange should get.
        expect: Spanned<ExpectKeys>,
    }

    struct RequestKeys {
        method: Method,
        /// The path and query, without the /NAME prefix.
        path: PathAndQuery,
        headers: HeaderMap,
        /// Text, or YAML that stands for JSON.
        body: InlineBody,
    }

    struct ExpectKeys {
        class: Class,
        /// The name of the rule that matches.
        rule: Identifier,
        /// Whether the call may be sent again.
        resend: bool,
        wait: Delay,
    }

    struct HarmlessKindsKeys {
        /// The lists in the request's body, such as json.tools.
        r#in: Vec<Spanned<Selector>>,
        /// The fields of an item that name its kind, joined by /. Unset, each of its keys is a kind.
        kind_from: Vec<Spanned<Selector>>,
        /// True if an item with none of those fields is harmless.
        unnamed: bool,
        /// The harmless kinds. {date} at the end of one stands for any date.
        kinds: Vec<String>,
    }

    struct RateLimitKeys {
        /// Such as 100/s or 5/10s.
        requests: Rate,
        /// Estimated LLM tokens, such as 200000/min.
        tokens: Rate,
        /// How many may go at once. Unset, all of one period's.
        burst: BoundedCount,
        /// Keeps a limit for each value of these parts of the request.
        per: SharedList<Selector>,
        /// With Redis, a limit holds across the fleet unless this is `replica`.
        scope: RateLimitScope,
    }

    struct LimitHeadersKeys {
        /// `requests` if unset.
        counts: Unit,
        limit: HeaderName,
        remaining: HeaderName,
        reset: HeaderName,
    }

    struct FallbackKeys {
        /// The last good answer, if no older than this.
        stale: Duration,
        /// A fixed answer.
        respond: Canned,
        ..relay: RelayKeys,
    }

    struct MemberKeys {
        /// Its share of the calls, while all members have room. 1 if unset.
        weight: BoundedCount<1, 1_000_000>,
        ..relay: RelayKeys,
    }

    struct RelayKeys {
        /// Another upstream to send the call to.
        upstream: Identifier,
        /// The path and query there. {model}, {path} and the names of the route's pattern are filled in.
        path: Spanned<String>,
        /// From the model in the body to the other upstream's. No other model goes there.
        models: ModelMap,
        /// Set on the call to the other upstream.
        headers: OutboundHeaders,
        /// Whether the caller's credentials go to the other upstream.
        forward_credentials: bool,
    }
}

/// Reads a model type by reading its block of keys, then converting that.
macro_rules! written_as {
    ($($type:ty: $keys:ty => $resolve:ident),* $(,)?) => {$(
        impl FromYaml for $type {
            fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
                $resolve(<$keys>::read(node, reader)?, node, reader)
            }

            fn schema(definitions: &mut Definitions) -> Json {
                <$keys>::schema(definitions)
            }
        }
    )*};
}

written_as! {
    Rule: RuleKeys => rule,
    Example: ExampleKeys => example,
    HarmlessKinds: HarmlessKindsKeys => harmless_kinds,
    RateLimit: RateLimitKeys => rate_limit,
    LimitHeaders: LimitHeadersKeys => limit_headers,
    Fallback: FallbackKeys => fallback,
}

fn rule(keys: RuleKeys, node: &Node, reader: &mut Reader) -> Option<Rule> {
    let name = reader.require(node, "name", keys.name);
    let when = reader.require(node, "when", keys.when);
    let class = reader.require(node, "class", keys.class)?;
    let may_pass = matches!(class, Class::Transient | Class::Throttled);
    if let Some(retry) = keys.retry.as_ref().filter(|retry| retry.value && !may_pass) {
        let message =
            format!("a {class} answer is never retried; use class transient or throttled");
        reader.report(retry.node.id, message);
    }
    let in_flight = keys.in_flight.filter(|key| key.value);
    if let Some(key) = in_flight.as_ref().filter(|_| class != Class::Transient) {
        reader.report(key.node.id, "only a transient answer is waited out; use class transient");
    }
    let remember = keys.remember.and_then(|Spanned { value: OrOff(keys), node, .. }| {
        let keys = keys?;
        if class == Class::Success {
            return reader
                .refuse(&node, "only refusals are remembered; see `dedupe` and `fallback`");
        }
        Some(Remember {
            lasts: reader.require(&node, "for", keys.r#for)?.0,
            by: keys.by.map_or(vec![Selector::WholeQuery, Selector::Body], |by| by.to_vec()),
            after: keys.after.map_or(1, |after| after.0),
        })
    });
    Some(Rule {
        name: name?.0,
        when: when?,
        class,
        processed: keys.processed,
        retry: keys.retry.is_none_or(|retry| retry.value),
        breaker: keys.breaker.unwrap_or(in_flight.is_none()),
        in_flight: in_flight.is_some(),
        wait: keys.wait.and_then(|wait| Some(wait.0?.0)),
        pause: keys.pause.map_or(Pause::Scope, |by| by.0.map_or(Pause::Off, Pause::By)),
        remember,
        user_message: keys.user_message,
    })
}

fn example(keys: ExampleKeys, node: &Node, reader: &mut Reader) -> Option<Example> {
    let name = reader.require(node, "name", keys.name);
    let response = reader.require(node, "response", keys.response);
    let Spanned { value: expect, node, .. } = reader.require(node, "expect", keys.expect)?;
    let class = reader.require(&node, "class", expect.class)?;
    let request = keys.request.unwrap_or_default();
    let mut headers = request.headers.unwrap_or_default();
    Some(Example {
        name: name?.0,
        request: ExampleRequest {
            method: request.method.unwrap_or_default(),
            path: request.path.unwrap_or(PathAndQuery::from_static("/")),
            body: request.body.unwrap_or_default().into_bytes(&mut headers),
            headers,
        },
        response: response?,
        expect: Expectation {
            class,
            rule: expect.rule.map(|rule| rule.0.to_string()),
            resend: expect.resend,
            wait: expect.wait.map(|wait| wait.0),
        },
    })
}

fn harmless_kinds(
    keys: HarmlessKindsKeys,
    node: &Node,
    reader: &mut Reader,
) -> Option<HarmlessKinds> {
    let lists = reader.require(node, "in", keys.r#in);
    Some(HarmlessKinds {
        kind_from: json_paths(keys.kind_from.unwrap_or_default(), reader),
        lists: json_paths(lists?, reader),
        allows_unnamed: keys.unnamed.unwrap_or(false),
        names: keys.kinds.unwrap_or_default(),
    })
}

fn json_paths(selectors: Vec<Spanned<Selector>>, reader: &mut Reader) -> Vec<Vec<Step>> {
    let paths = selectors.into_iter().filter_map(|selector| match selector.value {
        Selector::Json(path) => Some(path),
        _ => reader.refuse(&selector.node, "only JSON is read here, as in json.tools"),
    });
    paths.collect()
}

fn rate_limit(keys: RateLimitKeys, node: &Node, reader: &mut Reader) -> Option<RateLimit> {
    let rates = [Some(Unit::Requests).zip(keys.requests), Some(Unit::Tokens).zip(keys.tokens)];
    let (unit, Rate { count, period }) = one_of(rates, "requests and tokens", node, reader)?;
    let burst = keys.burst.and_then(|burst| NonZeroU32::new(burst.0)).unwrap_or(count);
    if (period / count.get()).saturating_mul(burst.get()) > Timeout::NEVER {
        return reader.refuse(node, "`burst` is more than a year's worth at this rate; lower it");
    }
    let per = keys.per.unwrap_or_default().to_vec();
    Some(RateLimit {
        unit,
        count,
        period,
        burst,
        per,
        fleet_wide: keys.scope != Some(RateLimitScope::Replica),
    })
}

fn limit_headers(keys: LimitHeadersKeys, node: &Node, reader: &mut Reader) -> Option<LimitHeaders> {
    Some(LimitHeaders {
        counts: keys.counts.unwrap_or(Unit::Requests),
        limit: keys.limit,
        remaining: reader.require(node, "remaining", keys.remaining)?,
        reset: keys.reset,
    })
}

#[derive(Clone, Default)]
pub struct ModelMap(Vec<(String, String)>);

impl FromYaml for ModelMap {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let pairs = entries(node, "a block of model names", reader)?.into_iter();
        let pairs =
            pairs.filter_map(|(from, _, to)| Some((from.into(), String::read(to, reader)?)));
        Some(Self(pairs.collect()))
    }

    fn schema(_: &mut Definitions) -> Json {
        json!({ "type": "object", "additionalProperties": text_or_number() })
    }
}

impl FromYaml for Member {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let mut keys = MemberKeys::default();
        match node.written() {
            Some(_) => keys.relay.upstream = Some(Identifier::read(node, reader)?),
            None => keys = MemberKeys::read(node, reader)?,
        }
        let relay = relay(keys.relay, reader);
        let weight = keys.weight.map_or(1, |weight| weight.0);
        Some(Self { relay: reader.require(node, "upstream", relay)?, weight })
    }

    fn schema(definitions: &mut Definitions) -> Json {
        json!({ "anyOf": [text_or_number(), MemberKeys::schema(definitions)] })
    }
}

/// `None` if the keys name no upstream.
fn relay(keys: RelayKeys, reader: &mut Reader) -> Option<Relay> {
    Some(Relay {
        upstream: keys.upstream?.0,
        path: keys.path.and_then(|path| relay_path(path, reader)),
        models: keys.models.unwrap_or_default().0,
        headers: HeaderMap::clone(&keys.headers.unwrap_or_default().map),
        forward_credentials: keys.forward_credentials.unwrap_or(false),
    })
}

fn fallback(keys: FallbackKeys, node: &Node, reader: &mut Reader) -> Option<Fallback> {
    let has_details = keys.relay.path.is_some()
        || keys.relay.models.is_some()
        || keys.relay.headers.is_some()
        || keys.relay.forward_credentials.is_some();
    let failover = relay(keys.relay, reader);
    let respond = keys.respond.map(|answer| Fallback::Respond { answer, for_writes: false });
    let choices = [keys.stale.map(Fallback::Stale), respond, failover.map(Fallback::Upstream)];
    let fallback = one_of(choices, "stale, respond and upstream", node, reader)?;
    if has_details && !matches!(fallback, Fallback::Upstream(_)) {
        let message = "path, models, headers and forward_credentials go only with `upstream`";
        return reader.refuse(node, message);
    }
    Some(fallback)
}

fn relay_path(path: Spanned<String>, reader: &mut Reader) -> Option<String> {
    let mut pieces = path.split('{');
    let mut plain = pieces.next().unwrap_or_default().to_owned();
    let mut names = Vec::new();
    for piece in pieces {
        let Some((name, after)) = piece.split_once('}') else {
            return reader.refuse(&path.node, "a { is not closed");
        };
        names.extend(
            (name != "model" && name != "path").then(|| name.trim_start_matches('*').to_owned()),
        );
        plain += after;
    }
    if let Err(message) = PathAndQuery::parse(&plain) {
        return reader.refuse(&path.node, message);
    }
    reader.path_parts.insert(path.node.id, names);
    Some(path.replace("{*", "{"))
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum PresetRef {
    BuiltIn(&'static str),
    File(PathBuf),
}

impl PresetRef {
    pub fn label(&self) -> String {
        match self {
            Self::BuiltIn(name) => (*name).into(),
            Self::File(path) => path.file_stem().unwrap_or_default().to_string_lossy().into(),
        }
    }
}

impl FromYaml for PresetRef {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let text = String::read(node, reader)?;
        if text.contains(['/', '\\']) || files::is_yaml(text.as_ref()) {
            return Some(Self::File(reader.path(node, &text)));
        }
        preset::find(&text).map(|preset| Self::BuiltIn(preset.name)).or_else(|| {
            let advice = suggest(&text, preset::names());
            reader.refuse(node, format!("{{value}} is neither a preset nor a .yaml file; {advice}"))
        })
    }

    fn schema(_: &mut Definitions) -> Json {
        let names: Vec<_> = preset::names().collect();
        json!({ "anyOf": [{ "enum": names }, { "type": "string", "pattern": "[/.$]" }] })
    }
}
