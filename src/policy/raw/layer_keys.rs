//! The keys that can be set at every layer, down to a route. Their doc comments go into the JSON
//! Schema, and are what an editor shows.

use std::{sync::Arc, time::Duration};

use http::HeaderName;
use serde_json::Value as Json;

use super::{
    address::{BaseUrl, Pem, ProxyUrl},
    conditions::ResponseSelector,
    merge::{AdditiveList, OptInBlock, ToggleBlock, layered},
    message::OutboundHeaders,
    read::{OrAuto, OrOff, SharedList, Spanned},
    scalars::{BoundedCount, Delay, Fraction, Identifier, Multiplier},
};
use crate::policy::model::{
    Effect, ErrorStyle, Fallback, Handler, HarmlessKinds, LimitHeaders, Lookup, Member, Mode,
    RateLimit, Rule, Selector,
};

layered! {
    /// The keys that `defaults`, a preset, an upstream and a route have in common.
    struct LayerKeys {
        /// `observe` passes calls as they are, and only reports what enforcing would have done.
        mode: Spanned<Mode>,
        /// Where calls go. On an upstream, it replaces every address of the preset.
        url: Spanned<BaseUrl>,
        /// Other upstreams that share the calls, in place of a `url`.
        pool: Spanned<SharedList<Spanned<Member>>>,
        /// Time limits of a call.
        timeout: ToggleBlock<TimeoutKeys>,
        /// How a failure that may pass is tried again.
        retry: ToggleBlock<RetryKeys>,
        /// Sends a slow call that has no effect once more, and uses whichever delivers first.
        hedge: OptInBlock<HedgeKeys>,
        /// Refuses calls at once while the upstream is failing.
        breaker: ToggleBlock<BreakerKeys>,
        /// Limits that seawall enforces. A route's replace its upstream's.
        rate_limit: Spanned<SharedList<Arc<RateLimit>>>,
        /// Bounds the calls in flight and in line.
        concurrency: ToggleBlock<ConcurrencyKeys>,
        /// How calls wait together when the provider asks for less traffic.
        throttle: ToggleBlock<ThrottleKeys>,
        /// What a call does at the provider. Unset, it follows from the method.
        effect: Spanned<OrAuto<Effect>>,
        /// Fields that make a call a write, whatever `effect` says, when they are set.
        write_if: Spanned<SharedList<Selector>>,
        /// Makes a call a write unless all that it lists, such as tools, is of a harmless kind.
        write_unless: Spanned<SharedList<Arc<HarmlessKinds>>>,
        /// The fields that hold a GraphQL document. The call is a write unless it has only queries.
        graphql_from: Spanned<SharedList<Selector>>,
        /// Who honours Idempotency-Key. Unset, the header is only passed on.
        idempotency: ToggleBlock<IdempotencyKeys>,
        /// Answers a repeat of a recent write with the first answer.
        dedupe: OptInBlock<DedupeKeys>,
        /// How long an identical write is refused after one, with no key, that got no answer.
        hold_repeats: Spanned<OrOff<Duration>>,
        /// Asks the provider whether a write that got no answer happened, where a `lookup` says how.
        settle: ToggleBlock<SettleKeys>,
        /// How to find a write among the provider's records. Mostly written in presets.
        lookup: Spanned<OrOff<Arc<Lookup>>>,
        /// Takes calls with `Prefer: respond-async` and delivers them in the background.
        queue: OptInBlock<QueueKeys>,
        /// Keeps calls that failed for good, to be read and replayed.
        dead_letter: Spanned<bool>,
        /// What to answer when the upstream fails, in order.
        fallback: Spanned<SharedList<Spanned<Fallback>>>,
        /// Where calls name, and answers give, things that only one upstream holds.
        affinity: ToggleBlock<AffinityKeys>,
        /// How the tokens that calls use are counted.
        usage: ToggleBlock<UsageKeys>,
        /// Answers a share of calls with an example, to rehearse a fault.
        inject: ToggleBlock<InjectKeys>,
        /// Set on every call on its way out.
        headers: OutboundHeaders,
        /// The parts of a request that say whose call it is. With `header.*`, any other header may.
        identity: Spanned<SharedList<Spanned<Selector>>>,
        /// Headers that say nothing of whose call it is. A final `*` makes a name a prefix.
        neutral_headers: AdditiveList<HeaderName>,
        ..connection: ConnectionKeys,
        /// `envelope` gives a provider's failures the form of seawall's own errors.
        errors: Spanned<ErrorStyle>,
        ..dialect: DialectKeys,
    }

    /// How the `url` is reached.
    struct ConnectionKeys {
        /// Speak HTTP/2 to the upstream.
        http2: Spanned<bool>,
        /// A private CA, and a client certificate.
        tls: ToggleBlock<TlsKeys>,
        /// An egress proxy, used through CONNECT.
        proxy: ToggleBlock<ProxyKeys>,
    }

    /// How the provider speaks. These are mostly written in presets.
    struct DialectKeys {
        /// Where an answer holds the code that `when.code` compares.
        code_from: Spanned<SharedList<ResponseSelector>>,
        /// Where an answer holds the text that `when.message` searches.
        message_from: Spanned<SharedList<ResponseSelector>>,
        /// The headers that hold the provider's request id.
        request_id_from: Spanned<SharedList<HeaderName>>,
        /// Where an answer says how long to wait, beside Retry-After.
        wait_from: Spanned<SharedList<ResponseSelector>>,
        /// The header in which the provider says whether to retry, and which its SDKs obey.
        retry_header: Spanned<OrOff<HeaderName>>,
        /// Whether failures hide in 2xx answers.
        errors_in_success: Spanned<bool>,
        /// How the provider's streams begin, fail and end.
        stream: ToggleBlock<StreamKeys>,
        /// What the provider's SDKs need in seawall's own errors.
        own_errors: ToggleBlock<OwnErrorsKeys>,
        /// What the provider's answers mean. The first match wins, the user's before the preset's.
        rules: AdditiveList<Arc<Rule>>,
    }

    struct TimeoutKeys {
        /// To open a connection.
        connect: Spanned<OrOff<Duration>>,
        /// For one attempt, up to the head of its answer.
        attempt: Spanned<OrOff<Duration>>,
        /// As `attempt`, for a write that has been sent. `auto` is 1h while its caller waits.
        write: Spanned<OrAuto<OrOff<Duration>>>,
        /// For one attempt at a stream, up to its first content. Keep-alives do not count.
        first_token: Spanned<OrOff<Duration>>,
        /// Between two pieces of a body.
        idle: Spanned<OrOff<Duration>>,
        /// For all waits and attempts, up to the final head.
        total: Spanned<OrOff<Duration>>,
        /// To the end of the answer's body.
        response: Spanned<OrOff<Duration>>,
    }

    struct RetryKeys {
        /// Sends in all, the first included.
        attempts: Spanned<BoundedCount<1, 1000>>,
        /// The wait before the first retry.
        base_delay: Spanned<Delay>,
        /// How much longer each further wait is.
        multiplier: Spanned<Multiplier>,
        /// The longest wait, unless the provider asks for more.
        max_delay: Spanned<Delay>,
        /// How far a wait varies at random, such as 25%.
        jitter: Spanned<OrOff<Fraction>>,
        /// Retries of transient failures, as a share of first sends. `auto` limits only
        /// the retries that fail.
        budget: Spanned<OrOff<OrAuto<Fraction>>>,
        /// Resend a write even when it may have happened.
        risk_duplicates: Spanned<bool>,
    }

    struct HedgeKeys {
        /// How long a send may go without an answer or content. `auto` learns what is usual.
        after: Spanned<OrAuto<Duration>>,
        /// Hedges, as a share of calls.
        budget: Spanned<Fraction>,
    }

    struct AffinityKeys {
        /// The parts of a request that name something which an upstream holds.
        named_in: Spanned<SharedList<Selector>>,
        /// The fields of an answer that give the id of something which the call made.
        made_in: Spanned<SharedList<ResponseSelector>>,
    }

    struct UsageKeys {
        /// Fields of the request that become further labels of seawall_tokens_total.
        by: Spanned<SharedList<Spanned<Selector>>>,
        /// Where a request names its model.
        model_from: Spanned<SharedList<Spanned<Selector>>>,
        /// The objects in which answers and events report tokens. With none, calls spend none.
        from: Spanned<SharedList<ResponseSelector>>,
        /// Where that object counts the prompt. In each of these lists, the first found is used.
        input: Spanned<SharedList<ResponseSelector>>,
        /// Where it counts what the model wrote.
        output: Spanned<SharedList<ResponseSelector>>,
        /// Where it counts the tokens read from a prompt cache.
        cache_read: Spanned<SharedList<ResponseSelector>>,
        /// Where it counts the tokens written to a prompt cache.
        cache_write: Spanned<SharedList<ResponseSelector>>,
        /// Where it counts reasoning.
        reasoning: Spanned<SharedList<ResponseSelector>>,
        /// Where it counts all tokens.
        total: Spanned<SharedList<ResponseSelector>>,
        /// Whether `input` includes `cache_read` and `cache_write`.
        cache_in_input: Spanned<bool>,
        /// Whether `output` includes `reasoning`.
        reasoning_in_output: Spanned<bool>,
        /// Whether to estimate what an answer does not report.
        estimate: Spanned<bool>,
        /// The keys of the strings in which events hold what the model wrote.
        text_keys: Spanned<SharedList<String>>,
    }

    struct BreakerKeys {
        /// Failed calls in a row that open it. `auto` opens it only for the credentials,
        /// endpoints or models that fail, once chance is no explanation.
        failures: Spanned<OrOff<OrAuto<BoundedCount>>>,
        /// The share of failed calls within `window` above which it opens for all.
        failure_rate: Spanned<OrOff<Fraction>>,
        /// Calls within `window` before `failure_rate` applies.
        min_calls: Spanned<BoundedCount>,
        window: Spanned<Duration>,
        /// How long it refuses calls before a probe. `auto` probes about twice a second.
        open_for: Spanned<OrAuto<Duration>>,
        /// Keeps a breaker for each value of these parts of the request.
        per: Spanned<SharedList<Selector>>,
    }

    struct ConcurrencyKeys {
        /// Calls in flight. `auto` is 10000, and what the service can take while it is overloaded.
        max: Spanned<OrAuto<BoundedCount>>,
        /// Calls in line for a place.
        max_waiting: Spanned<BoundedCount<0>>,
    }

    struct ThrottleKeys {
        /// Pace calls by the limits that the provider reports.
        learn: Spanned<bool>,
        /// The longest that a call waits in line.
        max_wait: Spanned<Delay>,
        /// Calls that share these parts of the request share a pause.
        per: Spanned<SharedList<Selector>>,
        /// The headers in which the provider reports its limits.
        limit_headers: Spanned<SharedList<LimitHeaders>>,
        /// Fields whose number of tokens the provider charges up front.
        reserved_tokens_from: Spanned<SharedList<Selector>>,
        /// Request headers in which an SDK states its timeout, in seconds.
        patience_from: Spanned<SharedList<HeaderName>>,
    }

    struct IdempotencyKeys {
        handled_by: Spanned<Handler>,
        /// How long a key is honoured.
        ttl: Spanned<Duration>,
        /// The header that carries the key.
        header: Spanned<HeaderName>,
        /// Where a request names its account, so that a key outlives a change of credential.
        account_from: Spanned<SharedList<Selector>>,
    }

    struct DedupeKeys {
        window: Spanned<Duration>,
        /// The parts of the request that make two calls the same.
        by: Spanned<SharedList<Selector>>,
    }

    struct SettleKeys {
        /// How long after the reply was lost seawall goes on looking.
        within: Spanned<Duration>,
        /// The longest that a caller is kept waiting for that.
        wait: Spanned<Delay>,
        /// Add a unique marker to each request, where the `lookup` has a place for one.
        marker: Spanned<bool>,
    }

    struct QueueKeys {
        /// When an undelivered call is given up.
        expires_after: Spanned<Duration>,
        /// Rounds of delivery, each with its own quick retries.
        rounds: Spanned<BoundedCount<1, 1_000_000>>,
        /// The wait after the first round.
        base_delay: Spanned<Delay>,
        /// The longest wait between rounds.
        max_delay: Spanned<Delay>,
    }

    struct InjectKeys {
        /// The name of one of the upstream's examples.
        example: Spanned<Identifier>,
        /// The share of attempts that get it.
        rate: Spanned<Fraction>,
    }

    struct TlsKeys {
        /// PEM certificates to trust beside the system's.
        ca_file: Spanned<OrOff<Pem<false>>>,
        /// A PEM client certificate, with its chain.
        cert_file: Spanned<OrOff<Pem<false>>>,
        /// The PEM key of the client certificate.
        key_file: Spanned<OrOff<Pem<true>>>,
    }

    struct ProxyKeys {
        /// http://[user:password@]host:port
        url: Spanned<ProxyUrl>,
        /// Names and networks that are reached directly.
        no_proxy: Spanned<SharedList<String>>,
    }

    struct StreamKeys {
        /// Parts of a request that ask for a stream by being set.
        asked_by: Spanned<SharedList<Selector>>,
        /// Whether a 2xx in JSON may open with blank lines as keep-alives, and then be an error.
        in_json: Spanned<bool>,
        /// The content type of streams whose events come in Smithy's binary frames.
        binary_type: Spanned<OrOff<String>>,
        /// Events that only keep the connection alive.
        keep_alive_events: Spanned<SharedList<String>>,
        /// Events that come before the content and hold none.
        preamble_events: Spanned<SharedList<String>>,
        /// Where events hold content. One that has some of these, all empty, is preamble.
        content_fields: Spanned<SharedList<ResponseSelector>>,
        /// Keys inside those fields whose values are no content.
        preamble_keys: Spanned<SharedList<String>>,
        /// Events that report a failure.
        error_events: Spanned<SharedList<String>>,
        /// Fields, beside `error`, that report a failure by being there before any content.
        error_fields: Spanned<SharedList<ResponseSelector>>,
        /// Events that end a stream. If these or `closing_fields` are given, one with neither was cut.
        closing_events: Spanned<SharedList<String>>,
        /// Fields that end a stream by being set, in every item that a `*` stands for.
        closing_fields: Spanned<SharedList<ResponseSelector>>,
        /// Values of a closing field that report a failure.
        error_endings: Spanned<SharedList<String>>,
        /// seawall's error event. {message}, {code}, {type}, {id}, {status} and {sequence} are filled in.
        own_error: Spanned<OrOff<Arc<serde_json::Map<String, Json>>>>,
    }

    struct OwnErrorsKeys {
        /// Where the SDK looks for a request id.
        id_header: Spanned<OrOff<HeaderName>>,
        /// The first of the numbers that stand for seawall's error codes.
        first_number: Spanned<BoundedCount<0>>,
        /// Top-level fields. {message}, {code}, {id} and {number} are filled in.
        fields: Spanned<OrOff<Arc<serde_json::Map<String, Json>>>>,
    }
}
