# The weakest layer of every policy.
listen: 127.0.0.1:7410
admin: { listen: 127.0.0.1:7411 }
limits: { memory: auto, connections: 20000, head: 64KiB, slow_caller: 30s, replay: 32MiB, buffer: 256MiB }
shutdown: { drain: 5s, grace: 25s }
log: { level: info }
store: { max_size: 1GiB }
workers: auto
mode: enforce

defaults:
  http2: false
  errors: passthrough
  timeout: { connect: 5s, attempt: 30s, write: auto, first_token: off, idle: 60s, total: 90s, response: 1h }
  retry:
    attempts: 3
    base_delay: 100ms
    multiplier: 2
    max_delay: 30s
    jitter: 25%
    budget: auto
    risk_duplicates: false
  breaker: { failures: auto, failure_rate: off, min_calls: 20, window: 60s, open_for: auto }
  concurrency: { max: auto, max_waiting: 20000 }
  throttle:
    learn: true
    max_wait: 30s
    per: [credential]
    limit_headers:
      - { limit: x-ratelimit-limit, remaining: x-ratelimit-remaining, reset: x-ratelimit-reset }
      - { limit: ratelimit-limit, remaining: ratelimit-remaining, reset: ratelimit-reset }
  identity:
    - header.authorization
    - header.x-api-key
    - header.api-key
    - header.cookie
    - header.x-auth-token
    - header.x-access-token
    - header.apikey
    - header.x-api-token
    - header.private-token
    - header.x-goog-api-key
    - header.ocp-apim-subscription-key
    - query.api_key
    - query.apikey
    - query.key
    - query.access_token
    - header.* # any other may be a credential too, unless it is listed below
  neutral_headers:
    [
      # The message, and the form in which its answer is wanted.
      host, te, content-*, accept, accept-*, cache-control, pragma, priority, prefer, range, if-*,
      idempotency-key, x-idempotency-key, date, x-date, x-amz-date, x-ms-date,
      # The client.
      user-agent, x-user-agent, x-requested-with, sec-fetch-*, sec-ch-*, dnt,
      x-stainless-*, x-goog-api-client, x-amz-user-agent, x-ms-useragent,
      # Traces.
      traceparent, tracestate, baggage, b3, x-b3-*, uber-trace-id, ot-tracer-*, x-ot-span-context,
      grpc-trace-bin, sentry-trace, x-datadog-*, newrelic, x-newrelic-id, x-newrelic-transaction,
      x-amzn-trace-id, x-cloud-trace-context, elastic-apm-traceparent, x-dynatrace, x-instana-*,
      x-honeycomb-trace, sw8, sw8-*, request-context, x-trace-id, trace-id, x-span-id,
      # The ids of a call.
      x-request-id, request-id, x-correlation-id, correlation-id, x-client-request-id,
      client-request-id, x-ms-client-request-id, x-ms-correlation-request-id,
      x-ms-return-client-request-id, x-client-trace-id, amz-sdk-invocation-id, x-request-start,
      # Retry counts and timeouts.
      x-retry-*, retry-*, x-retry, x-attempt, x-attempt-*, amz-sdk-request, amz-sdk-retry,
      grpc-previous-rpc-attempts, grpc-timeout, x-timeout, request-timeout, x-request-timeout,
      x-server-timeout,
      # What proxies and meshes add, less what names a peer or a host.
      via, x-forwarded-for, x-forwarded-proto, x-forwarded-port, x-real-ip, x-envoy-*, l5d-ctx-*,
      l5d-dst-*,
    ]
  hold_repeats: off
  settle: { within: 10m, wait: 10s, marker: off }
  code_from: [json.error.code, json.code]
  message_from: [json.error.message, json.message]
  request_id_from: [header.x-request-id]
  errors_in_success: false
  dead_letter: false
  own_errors: { first_number: 990001 }

  # These five are off until another layer names them.
  hedge: { after: auto, budget: 5% }
  idempotency: { handled_by: seawall, ttl: 24h, header: idempotency-key }
  dedupe: { window: 1m, by: [query, body] }
  queue: { expires_after: 1h, rounds: 20, base_delay: 5s, max_delay: 5m }
  inject: { rate: 100% }

# Served when no policy is given.
upstreams:
  openai: { provider: openai }
  anthropic: { provider: anthropic }
  twilio: { provider: twilio }
  stripe: { provider: stripe }
  postmark: { provider: postmark }
