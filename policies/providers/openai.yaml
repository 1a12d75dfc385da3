# OpenAI: developers.openai.com/api/docs/guides/error-codes
url: https://api.openai.com
sdk_path: /v1
hosts: [api.openai.com, "*.api.openai.com"]
identity: [header.authorization, header.api-key, header.openai-organization, header.openai-project]
slow_after: off
timeout: { attempt: 10m, idle: 10m, total: 10m }
retry: { base_delay: 1s }
breaker: { per: [json.model, form.model] }
throttle:
  per: [credential, json.model, form.model]
  limit_headers:
    - counts: requests
      limit: x-ratelimit-limit-requests
      remaining: x-ratelimit-remaining-requests
      reset: x-ratelimit-reset-requests
    - counts: tokens
      limit: x-ratelimit-limit-tokens
      remaining: x-ratelimit-remaining-tokens
      reset: x-ratelimit-reset-tokens
    - counts: tokens
      limit: x-ratelimit-limit-project-tokens
      remaining: x-ratelimit-remaining-project-tokens
      reset: x-ratelimit-reset-project-tokens
  reserved_tokens_from: [json.max_tokens, json.max_completion_tokens, json.max_output_tokens]
  patience_from: [header.x-stainless-timeout, header.x-stainless-read-timeout]
idempotency: { handled_by: seawall }
code_from: [json.error.code, json.error.type, json.response.error.code, json.code]
message_from: [json.error.message, json.response.error.message, json.message]
retry_header: x-should-retry
stream: { error_events: [error, response.failed] }
own_errors: { id_header: x-request-id }

rules:
  - name: no_credit # mostly a 429, but no wait will mend it
    when:
      code:
        - insufficient_quota
        - credit_balance_exhausted
        - organization_spend_limit_exceeded
        - organization_usage_limit_exceeded
        - project_spend_limit_exceeded
        - billing_not_active
        - billing_hard_limit_reached
    class: critical
    remember: { after: 3, for: 10s, by: [path, json.model, form.model] }
  - name: bad_key
    when: { status: 401 }
    class: critical
    remember: { after: 3, for: 10s, by: [path, json.model, form.model] }
  - name: region_not_served
    when: { code: unsupported_country_region_territory }
    class: critical
  - name: region_not_served_uncoded
    when: { status: 403, message: [country, region, territory] }
    class: critical
  - name: request_too_large # above the whole limit for a minute; coded like any throttle
    when: { status: 429, message: Request too large }
    class: permanent
  - name: no_flex_capacity # the other service tiers carry on
    when: { status: 429, code: resource_unavailable }
    class: throttled
    pause: [json.model, json.service_tier]
  - name: rate_limit
    when: { code: [rate_limit_exceeded, rate_limit_error, slow_down] }
    class: throttled
  - name: conflict
    when: { status: 409 }
    class: transient
    breaker: false
  - name: refused_in_stream # an error event has no status to go by
    when:
      header.content-type: { contains: event-stream }
      code: { contains: [invalid_, context_length_exceeded, _not_found, _policy] }
    class: permanent

routes:
  - name: chat
    match: [POST /v1/chat/completions, POST /v1/completions]
    effect: none
    stream: { closing_events: ["[DONE]"] }
  - name: responses # a write: it is stored, and may extend a conversation or call remote tools
    match: POST /v1/responses
    stream: { closing_events: [response.completed, response.incomplete] }
    rules:
      - name: overloaded
        when: { code: server_is_overloaded }
        class: transient
        processed: false
  - name: embeddings
    match: POST /v1/embeddings
    effect: none
  - name: compute
    match:
      - POST /v1/moderations
      - POST /v1/audio/speech
      - POST /v1/audio/transcriptions
      - POST /v1/audio/translations
      - POST /v1/images/{action}
      - POST /v1/responses/input_tokens
      - POST /v1/vector_stores/{store}/search
    effect: none
