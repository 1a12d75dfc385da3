# Google Gemini: ai.google.dev/gemini-api/docs/troubleshooting
url: https://generativelanguage.googleapis.com
identity: [header.x-goog-api-key, query.key, header.authorization, query.access_token, header.x-goog-user-project]
slow_after: off
timeout: { attempt: 10m, idle: 10m, total: 10m }
retry: { base_delay: 1s }
breaker: { per: [path.model, json.model] }
throttle:
  per: [credential, path.model, json.model]
  patience_from: [header.x-server-timeout]
idempotency: { handled_by: seawall }
code_from: [json.error.status, json.error.code, json.error.details.*.reason]
wait_from: [json.error.details.*.retryDelay]
stream: { error_events: [error] }

rules:
  - name: daily_quota # out until midnight Pacific, though it offers a short delay
    when: { status: 429, json.error.details.*.violations.*.quotaId: { contains: PerDay } }
    class: critical
    remember: &per_model { after: 3, for: 10s, by: [path, json.model, json.tools] }
  - name: no_quota # the plan does not include this model
    when: { status: 429, message: "limit: 0" }
    class: critical
    remember: *per_model
  - name: rate_limit
    when: { status: 429, code: [RESOURCE_EXHAUSTED, 429] }
    class: throttled
  - name: bad_key
    when: { status: 4xx, code: [API_KEY_INVALID, UNAUTHENTICATED] }
    class: critical
    remember: { after: 3, for: 10s, by: [] }
  - name: region_or_billing
    when: { status: 400, code: FAILED_PRECONDITION }
    class: critical
  - name: denied
    when: { status: [401, 403] }
    class: critical
  - name: prompt_blocked # a 200 with no candidates
    when: { json.promptFeedback.blockReason: { present: true } }
    class: business
  - name: denied_in_stream # an error event has no status to go by
    when: { header.content-type: { contains: event-stream }, code: [PERMISSION_DENIED, 403] }
    class: critical
  - name: refused_in_stream
    when: { header.content-type: { contains: event-stream }, code: [INVALID_ARGUMENT, NOT_FOUND, 400, 404] }
    class: permanent

routes:
  - name: generate
    match: POST /{version}/models/{model}:generateContent
    effect: none
    errors_in_success: true
  - name: stream # without alt=sse this is a JSON array in pieces, which must not be held back
    match: POST /{version}/models/{model}:streamGenerateContent
    effect: none
  - name: embeddings
    match:
      - POST /{version}/models/{model}:embedContent
      - POST /{version}/models/{model}:batchEmbedContents
    effect: none
  - name: count_tokens # has limits of its own
    match: POST /{version}/models/{model}:countTokens
    effect: none
    throttle: { per: [credential, path] }
  - name: compute
    match:
      - POST /{version}/models/{model}:predict
      - POST /{version}/openai/chat/completions
      - POST /{version}/openai/embeddings
    effect: none
