# Google Gemini: ai.google.dev/gemini-api/docs/troubleshooting
url: https://generativelanguage.googleapis.com
sdk_env: GOOGLE_GEMINI_BASE_URL
hosts: [generativelanguage.googleapis.com] # upload addresses are absolute
identity: [header.x-goog-api-key, query.key, header.authorization, query.access_token, header.x-goog-user-project]
slow_after: off
timeout: { attempt: 10m, idle: 10m, total: 10m }
retry: { base_delay: 1s }
breaker: { per: [path.model, json.model] }
throttle:
  per: [credential, path.model, json.model]
  patience_from: [header.x-server-timeout]
idempotency: { handled_by: seawall }
affinity: { named_in: path } # files, caches and batches belong to one project
usage: { model_from: [path.model, json.model] }
code_from: [json.error.status, json.error.code, json.error.details.*.reason]
wait_from: [json.error.details.*.retryDelay]
stream:
  asked_by: json.stream
  error_fields: json.promptFeedback.blockReason
  own_error: # the SDKs skip an event that has a name, and want a number for a code
    error:
      code: "{status}"
      message: "{message}"
      status: UNAVAILABLE
      details: [{ reason: "{code}", metadata: { correlationId: "{id}" } }]

rules:
  - name: daily_quota # out until midnight Pacific, though it offers a short delay
    when: { status: 429, json.error.details.*.violations.*.quotaId: { contains: [PerDay, Daily] } }
    class: critical
    remember: &per_model { after: 3, for: auto, by: [path, json.model, json.tools] }
  - name: no_quota # the plan does not include this model
    when: { status: 429, message: "limit: 0" }
    class: critical
    remember: *per_model
  - name: no_credit
    when: { status: 429, message: [credits are depleted, spending cap] }
    class: critical
    remember: *per_model
  - name: rate_limit
    when: { status: 429, code: [RESOURCE_EXHAUSTED, 429] }
    class: throttled
  - name: bad_key
    when: { status: 4xx, code: [API_KEY_INVALID, UNAUTHENTICATED] }
    class: critical
    remember: { after: 3, for: auto, by: [] }
  - name: no_such_resource # a file or cache that has expired, or is another project's
    when: { status: 403, message: [permission to access the file, cachedcontent, it may not exist.] }
    class: permanent
  - name: file_not_ready
    when: { status: 400, code: FAILED_PRECONDITION, message: [active state, being processed, still processing] }
    class: permanent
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
    write_unless: &harmless_tools
      - in: [json.cachedContent, json.cached_content] # a cache can hold tools of any kind
      - in: json.tools
        kinds: [
          # The app runs these.
          functionDeclarations, function_declarations, computerUse, computer_use,
          # These only read or compute.
          googleSearch, google_search, googleSearchRetrieval, google_search_retrieval, googleMaps, google_maps,
          urlContext, url_context, fileSearch, file_search, codeExecution, code_execution,
          retrieval, enterpriseWebSearch, enterprise_web_search,
        ]
    affinity: &stored
      named_in: [ # the Python SDK mixes the two spellings
        json.cachedContent, json.cached_content, json.contents.*.parts.*.fileData.fileUri,
        json.contents.*.parts.*.fileData.file_uri, json.contents.*.parts.*.file_data.file_uri,
        json.tools.*.fileSearch, json.tools.*.file_search, json.extra_body.google.cached_content,
      ]
    errors_in_success: true
    usage: &usage
      from: json.usageMetadata
      input: json.promptTokenCount
      output: json.candidatesTokenCount
      cache_read: json.cachedContentTokenCount
      reasoning: json.thoughtsTokenCount
      total: json.totalTokenCount # also holds what tools gave back
      reasoning_in_output: false
      text_keys: text
  - name: stream # without alt=sse this is a JSON array in pieces, which must not be held back
    match: POST /{version}/models/{model}:streamGenerateContent
    effect: none
    write_unless: *harmless_tools
    affinity: *stored
    stream:
      asked_by: path
      content_fields: json.candidates
      preamble_keys: [index, role, safetyRatings]
      closing_fields: json.candidates.*.finishReason
    usage: *usage
  - name: embeddings
    match:
      - POST /{version}/models/{model}:embedContent
      - POST /{version}/models/{model}:batchEmbedContents
    effect: none
    affinity:
      named_in: [
        json.content.parts.*.fileData.fileUri, json.content.parts.*.file_data.file_uri,
        json.requests.*.content.parts.*.fileData.fileUri, json.requests.*.content.parts.*.file_data.file_uri,
      ]
    usage: { from: json.usageMetadata, input: json.promptTokenCount }
  - name: count_tokens # has limits of its own
    match: POST /{version}/models/{model}:countTokens
    effect: none
    affinity: *stored
    throttle: { per: [credential, path] }
  - name: compute
    match:
      - POST /{version}/models/{model}:predict
      - POST /{version}/openai/chat/completions
      - POST /{version}/openai/embeddings
    effect: none
    affinity: *stored
    write_unless:
      - in: [json.extra_body.google.cached_content, json.extra_body.google.tools]
      - { in: json.tools, kind_from: json.type, kinds: [function] }
    stream:
      content_fields: json.choices
      preamble_keys: [index, role]
      closing_events: "[DONE]"
      closing_fields: json.choices.*.finish_reason
    usage:
      from: json.usage
      input: json.prompt_tokens
      output: json.completion_tokens
      cache_read: json.prompt_tokens_details.cached_tokens
      reasoning: json.completion_tokens_details.reasoning_tokens
      total: json.total_tokens
      text_keys: [content, arguments]

examples:
  - name: rate_limit
    request: &generate { method: POST, path: "/v1beta/models/gemini-pro:generateContent" }
    response:
      status: 429
      body: { error: { code: 429, status: RESOURCE_EXHAUSTED, details: [{ retryDelay: 1.5s }] } }
    expect: { class: throttled, rule: rate_limit, resend: true, wait: 1500ms }
  - name: daily_quota
    request: *generate
    response:
      status: 429
      body: { error: { code: 429, status: RESOURCE_EXHAUSTED, details: [{ violations: [{ quotaId: RequestsPerDay }] }] } }
    expect: { class: critical, rule: daily_quota, resend: false }
  - name: no_quota
    request: &stream { method: POST, path: "/v1beta/models/gemini-pro:streamGenerateContent?alt=sse" }
    response:
      status: 429
      body: [{ error: { code: 429, status: RESOURCE_EXHAUSTED, message: "Quota exceeded, limit: 0" } }]
    expect: { class: critical, rule: no_quota }
  - name: bad_key
    request: *generate
    response:
      status: 400
      body: { error: { code: 400, status: INVALID_ARGUMENT, details: [{ reason: API_KEY_INVALID }] } }
    expect: { class: critical, rule: bad_key }
  - name: no_credit
    request: *generate
    response:
      status: 429
      body: { error: { code: 429, status: RESOURCE_EXHAUSTED, message: Your prepayment credits are depleted. } }
    expect: { class: critical, rule: no_credit }
  - name: no_such_resource
    request: *generate
    response:
      status: 403
      body: { error: { code: 403, status: PERMISSION_DENIED, message: CachedContent not found. } }
    expect: { class: permanent, rule: no_such_resource }
  - name: file_not_ready
    request: *generate
    response:
      status: 400
      body: { error: { code: 400, status: FAILED_PRECONDITION, message: The file is not in an ACTIVE state. } }
    expect: { class: permanent, rule: file_not_ready }
  - name: region_or_billing
    request: *generate
    response: { status: 400, body: { error: { code: 400, status: FAILED_PRECONDITION, message: Not served here. } } }
    expect: { class: critical, rule: region_or_billing }
  - name: denied
    request: { method: POST, path: "/v1beta/models/gemini-pro:countTokens" }
    response: { status: 403, body: { error: { code: 403, status: PERMISSION_DENIED, message: Denied. } } }
    expect: { class: critical, rule: denied }
  - name: prompt_blocked
    request: *generate
    response: { status: 200, body: { promptFeedback: { blockReason: SAFETY } } }
    expect: { class: business, rule: prompt_blocked }
  - name: overloaded
    request: { method: POST, path: "/v1beta/models/gemini-pro:embedContent" }
    response: { status: 503, body: { error: { code: 503, status: UNAVAILABLE, message: The model is busy. } } }
    expect: { class: transient, resend: true }
  - name: server_error
    request: { method: POST, path: /v1beta/openai/chat/completions }
    response: { status: 500, body: { error: { code: 500, status: INTERNAL, message: Something broke. } } }
    expect: { class: transient, resend: true }
  - name: denied_in_stream
    request: *stream
    response:
      status: 200
      headers: { content-type: text/event-stream }
      body: "data: {\"error\":{\"status\":\"PERMISSION_DENIED\"}}\n\n"
    expect: { class: critical, rule: denied_in_stream }
  - name: refused_in_stream
    request: *stream
    response:
      status: 200
      headers: { content-type: text/event-stream }
      body: "data: {\"error\":{\"status\":\"INVALID_ARGUMENT\"}}\n\n"
    expect: { class: permanent, rule: refused_in_stream }
  - name: stream_cut
    request: *stream
    response:
      status: 200
      headers: { content-type: text/event-stream }
      body: "data: {\"candidates\":[{\"content\":{\"parts\":[{\"text\":\"Hi\"}]}}]}\n\n"
    expect: { class: transient, resend: false }
