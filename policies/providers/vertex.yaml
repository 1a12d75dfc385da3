# Vertex AI: cloud.google.com/vertex-ai/generative-ai/docs/model-reference/api-errors
# This is the global endpoint. For a region, give `url: https://REGION-aiplatform.googleapis.com`.
extends: gemini
url: https://aiplatform.googleapis.com
hosts: [aiplatform.googleapis.com]
# A token lasts an hour, so limits and keys go by the project. Anyone can name a project, so a kept
# answer still goes only to the token that got it.
throttle:
  per: [path.project, path.location, header.x-goog-api-key, query.key, path.model, json.model]
  patience_from: [header.x-server-timeout, header.x-stainless-timeout, header.x-stainless-read-timeout]
idempotency: { account_from: [path.project] }
breaker: { per: [path.location, path.model, json.model] }
retry_header: x-should-retry # for Anthropic's and OpenAI's SDKs

rules:
  - name: no_shared_capacity # not the project's quota, so a slower pace does not help
    when: { status: 429, message: Resource exhausted }
    class: throttled
    pause: off
  - name: token_expired # the client renews it, and nobody need be woken
    when: { status: 401, code: ACCESS_TOKEN_EXPIRED }
    class: permanent
  - name: input_denied # one object in Cloud Storage
    when: { status: 403, message: storage.objects }
    class: permanent
  - name: claude_rate_limit # an error event has no status to go by
    when: { header.content-type: { contains: event-stream }, json.error.type: rate_limit_error }
    class: throttled
  - name: claude_refused
    when:
      header.content-type: { contains: event-stream }
      json.error.type: [invalid_request_error, permission_error, not_found_error, request_too_large]
    class: permanent

routes:
  - name: generate
    match:
      - POST /{version}/projects/{project}/locations/{location}/publishers/{publisher}/models/{model}:generateContent
      - POST /{version}/projects/{project}/locations/{location}/endpoints/{model}:generateContent
      - POST /{version}/publishers/{publisher}/models/{model}:generateContent
  - name: stream
    match:
      - POST /{version}/projects/{project}/locations/{location}/publishers/{publisher}/models/{model}:streamGenerateContent
      - POST /{version}/projects/{project}/locations/{location}/endpoints/{model}:streamGenerateContent
      - POST /{version}/publishers/{publisher}/models/{model}:streamGenerateContent
  - name: embeddings
    match:
      - POST /{version}/projects/{project}/locations/{location}/publishers/{publisher}/models/{model}:embedContent
      - POST /{version}/publishers/{publisher}/models/{model}:embedContent
  - name: count_tokens
    match:
      - POST /{version}/projects/{project}/locations/{location}/publishers/{publisher}/models/{model}:countTokens
      - POST /{version}/projects/{project}/locations/{location}/publishers/{publisher}/models/{model}:computeTokens
      - POST /{version}/publishers/{publisher}/models/{model}:countTokens
    throttle: { per: [path, header.x-goog-api-key, query.key] }
  - name: compute
    match: POST /{version}/projects/{project}/locations/{location}/endpoints/{endpoint}/chat/completions
  - name: predict
    match:
      - POST /{version}/projects/{project}/locations/{location}/publishers/{publisher}/models/{model}:predict
      - POST /{version}/projects/{project}/locations/{location}/publishers/{publisher}/models/{model}:fetchPredictOperation
      - POST /{version}/publishers/{publisher}/models/{model}:predict
    effect: none
    write_unless: { in: json.parameters.storageUri }
  - name: claude
    match:
      - POST /{version}/projects/{project}/locations/{location}/publishers/anthropic/models/{model}:rawPredict
      - POST /{version}/projects/{project}/locations/{location}/publishers/anthropic/models/{model}:streamRawPredict
    effect: none
    write_unless:
      - in: [json.mcp_servers, json.container, json.thread]
      - in: json.tools
        kind_from: json.type
        unnamed: true
        kinds: [custom, "bash_{date}", "text_editor_{date}", "memory_{date}", "computer_{date}", "web_search_{date}"]
    stream:
      keep_alive_events: ping
      preamble_events: message_start
      content_fields: json.content_block
      preamble_keys: type
      error_events: error
      closing_events: message_stop
      own_error: off # Anthropic's SDKs read the usual one
    usage:
      from: [json.usage, json.message.usage]
      input: json.input_tokens
      output: json.output_tokens
      cache_read: json.cache_read_input_tokens
      cache_write: json.cache_creation_input_tokens
      reasoning: json.output_tokens_details.thinking_tokens
      cache_in_input: false
      text_keys: [text, thinking, partial_json]
  - name: project
    match: /{version}/projects/{project}/locations/{location}/{*rest}

examples:
  - name: no_shared_capacity
    request: &generate { method: POST, path: "/v1/projects/p/locations/global/publishers/google/models/gemini-pro:generateContent" }
    response:
      status: 429
      body: { error: { code: 429, status: RESOURCE_EXHAUSTED, message: Resource exhausted. Try again later. } }
    expect: { class: throttled, rule: no_shared_capacity, resend: true }
  - name: quota
    request: *generate
    response:
      status: 429
      body: { error: { code: 429, status: RESOURCE_EXHAUSTED, message: The quota is exceeded. } }
    expect: { class: throttled, rule: rate_limit, resend: true }
  - name: token_expired
    request: *generate
    response:
      status: 401
      body: { error: { code: 401, status: UNAUTHENTICATED, details: [{ reason: ACCESS_TOKEN_EXPIRED }] } }
    expect: { class: permanent, rule: token_expired }
  - name: input_denied
    request: *generate
    response:
      status: 403
      body: { error: { code: 403, status: PERMISSION_DENIED, message: It lacks storage.objects.get access. } }
    expect: { class: permanent, rule: input_denied }
  - name: no_role
    request: *generate
    response:
      status: 403
      body: { error: { code: 403, status: PERMISSION_DENIED, message: Denied on the model (or it may not exist). } }
    expect: { class: critical, rule: denied }
  - name: claude_overloaded
    request: &claude { method: POST, path: "/v1/projects/p/locations/global/publishers/anthropic/models/claude:rawPredict" }
    response: { status: 529, body: { type: error, error: { type: overloaded_error, message: Overloaded. } } }
    expect: { class: transient, resend: true }
  - name: claude_rate_limit
    request: *claude
    response:
      status: 200
      headers: &events { content-type: text/event-stream }
      body: "event: message_start\ndata: {}\n\nevent: error\ndata: {\"error\":{\"type\":\"rate_limit_error\"}}\n\n"
    expect: { class: throttled, rule: claude_rate_limit, resend: true }
  - name: claude_refused
    request: *claude
    response: { status: 200, headers: *events, body: "data: {\"error\":{\"type\":\"invalid_request_error\"}}\n\n" }
    expect: { class: permanent, rule: claude_refused }
  - name: server_error_on_create
    request: { method: POST, path: /v1/projects/p/locations/global/batchPredictionJobs }
    response: { status: 500, body: { error: { code: 500, status: INTERNAL, message: Something broke. } } }
    expect: { class: transient, resend: false }
  - name: server_error_on_predict
    request: { method: POST, path: "/v1/projects/p/locations/global/publishers/google/models/imagen:predict" }
    response: { status: 500 }
    expect: { class: transient, resend: true }
