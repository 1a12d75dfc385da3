# Anthropic: platform.claude.com/docs/en/api/errors
url: https://api.anthropic.com
hosts: [api.anthropic.com] # a batch's results_url is absolute
identity: [header.x-api-key, header.authorization]
slow_after: off
timeout: { attempt: 10m, idle: 10m, total: 10m }
retry: { base_delay: 1s }
breaker: { per: [json.model] }
throttle:
  per: [credential, json.model]
  limit_headers:
    - counts: requests
      limit: anthropic-ratelimit-requests-limit
      remaining: anthropic-ratelimit-requests-remaining
      reset: anthropic-ratelimit-requests-reset
    - counts: tokens
      limit: anthropic-ratelimit-input-tokens-limit
      remaining: anthropic-ratelimit-input-tokens-remaining
      reset: anthropic-ratelimit-input-tokens-reset
    - counts: output_tokens
      limit: anthropic-ratelimit-output-tokens-limit
      remaining: anthropic-ratelimit-output-tokens-remaining
      reset: anthropic-ratelimit-output-tokens-reset
    - counts: tokens
      limit: anthropic-ratelimit-tokens-limit
      remaining: anthropic-ratelimit-tokens-remaining
      reset: anthropic-ratelimit-tokens-reset
  patience_from: [header.x-stainless-timeout, header.x-stainless-read-timeout]
idempotency: { handled_by: seawall }
code_from: [json.error.type, json.error.details.error_code]
request_id_from: [header.request-id]
retry_header: x-should-retry
stream: { error_events: [error] }
own_errors: { id_header: request-id }

rules:
  - name: bad_key
    when: { status: 401 }
    class: critical
    remember: { after: 3, for: 10s, by: [] }
  - name: billing
    when: { status: 402 }
    class: critical
    remember: &per_model { after: 3, for: 10s, by: [path, json.model] }
  - name: spend_limit # a 429 of the same type as a throttle
    when: { code: [enforced_spend_limit_reached, billing_error] }
    class: critical
    remember: *per_model
  - name: no_credit # only the message tells it from a bad request
    when: { status: 400, message: [credit balance is too low, reached your specified] }
    class: critical
    remember: *per_model
  - name: rate_limit
    when: { code: rate_limit_error }
    class: throttled
  - name: overloaded
    when: { code: overloaded_error }
    class: transient
  - name: bad_key_in_stream # an error event has no status to go by
    when: { code: authentication_error }
    class: critical
  - name: refused_in_stream
    when:
      header.content-type: { contains: event-stream }
      code: [invalid_request_error, permission_error, not_found_error, request_too_large]
    class: permanent

routes:
  - name: messages
    match: POST /v1/messages
    effect: none
    stream: { closing_events: [message_stop] }
  - name: count_tokens # has limits of its own
    match: POST /v1/messages/count_tokens
    effect: none
    throttle: { per: [credential, path] }
