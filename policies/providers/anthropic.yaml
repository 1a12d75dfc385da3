# Anthropic: platform.claude.com/docs/en/api/errors
url: https://api.anthropic.com
sdk_env: ANTHROPIC_BASE_URL
sdk_short_paths: [/v1/messages, /v1/files, /v1/skills] # Vercel's AI SDK expects /v1 in that variable
hosts: [api.anthropic.com] # a batch's results_url is absolute
identity: [header.x-api-key, header.authorization, header.anthropic-workspace-id]
slow_after: off
timeout: { attempt: 10m, idle: 10m, total: 10m }
retry: { base_delay: 1s }
breaker: { per: [json.model] }
throttle:
  per: [credential, json.model, json.speed] # fast mode has limits of its own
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
affinity: { named_in: path } # files and batches belong to one workspace
code_from: [json.error.type, json.error.details.error_code]
request_id_from: [header.request-id]
retry_header: x-should-retry
stream: { asked_by: json.stream, keep_alive_events: ping, error_events: error }
own_errors: { id_header: request-id, fields: { type: error } }

rules:
  - name: bad_key
    when: { status: 401 }
    class: critical
    remember: { after: 3, for: auto, by: [] }
  - name: billing
    when: { status: 402 }
    class: critical
    remember: &per_model { after: 3, for: auto, by: [path, json.model] }
  - name: spend_limit # a 429 of the same type as a throttle
    when: { code: [enforced_spend_limit_reached, billing_error] }
    class: critical
    remember: *per_model
  - name: no_credit # only the message tells it from a bad request
    when: { status: 400, message: [credit balance is too low, reached your specified] }
    class: critical
    remember: *per_model
  - name: long_context_not_in_plan # coded like any throttle
    when: { status: 429, message: [extra usage is required, required for long context, required for 1m context] }
    class: permanent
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
    write_unless:
      - in: [json.mcp_servers, json.container, json.thread] # no kind of these is harmless
      - in: [json.tools, json.messages.*.content.*.tool.definition]
        kind_from: json.type
        unnamed: true # a custom tool
        kinds: [
          # The app runs these.
          custom, "bash_{date}", "text_editor_{date}", "memory_{date}", "wait_{date}", "computer_{date}",
          "computer_toolset_{date}", "browser_toolset_{date}",
          # These only read or compute.
          "web_search_{date}", "web_fetch_{date}", "advisor_{date}", tool_search_tool_bm25,
          "tool_search_tool_bm25_{date}", tool_search_tool_regex, "tool_search_tool_regex_{date}",
        ]
    affinity: &stored
      named_in: [
        json.container, json.container.id, json.thread.previous_message_id, json.messages.*.content.*.file_id,
        json.messages.*.content.*.source.file_id, json.messages.*.content.*.content.*.source.file_id,
        json.messages.*.content.*.source.content.*.source.file_id,
      ]
    stream:
      preamble_events: message_start
      content_fields: json.content_block
      preamble_keys: type
      closing_events: message_stop
    usage: # a stream gives the input in message_start, and the output in message_delta
      model_from: json.model
      from: [json.usage, json.message.usage]
      input: json.input_tokens
      output: json.output_tokens
      cache_read: json.cache_read_input_tokens
      cache_write: json.cache_creation_input_tokens
      reasoning: json.output_tokens_details.thinking_tokens
      cache_in_input: false
      text_keys: [text, thinking, partial_json]
  - name: count_tokens # has limits of its own
    match: POST /v1/messages/count_tokens
    effect: none
    affinity: *stored
    throttle: { per: [credential, path] }

examples:
  - name: rate_limit
    request: &messages { method: POST, path: /v1/messages }
    response:
      status: 429
      headers: { retry-after: 2 }
      body: { type: error, error: { type: rate_limit_error, message: Slow down. } }
    expect: { class: throttled, rule: rate_limit, resend: true, wait: 2s }
  - name: spend_limit
    request: *messages
    response:
      status: 429
      body: { error: { type: rate_limit_error, details: { error_code: enforced_spend_limit_reached } } }
    expect: { class: critical, rule: spend_limit, resend: false }
  - name: no_credit
    request: *messages
    response:
      status: 400
      body: { type: error, error: { type: invalid_request_error, message: Your credit balance is too low. } }
    expect: { class: critical, rule: no_credit }
  - name: long_context_not_in_plan
    request: *messages
    response:
      status: 429
      body: { error: { type: rate_limit_error, message: Extra usage is required for long context requests. } }
    expect: { class: permanent, rule: long_context_not_in_plan }
  - name: billing
    request: *messages
    response: { status: 402, body: { type: error, error: { type: billing_error, message: Payment failed. } } }
    expect: { class: critical, rule: billing }
  - name: bad_key
    request: *messages
    response: { status: 401, body: { type: error, error: { type: authentication_error, message: Unknown key. } } }
    expect: { class: critical, rule: bad_key }
  - name: overloaded
    request: *messages
    response: { status: 529, body: { type: error, error: { type: overloaded_error, message: Overloaded. } } }
    expect: { class: transient, rule: overloaded, resend: true }
  - name: server_error
    request: { method: POST, path: /v1/messages/count_tokens }
    response: { status: 500, body: { type: error, error: { type: api_error, message: Something broke. } } }
    expect: { class: transient, resend: true }
  - name: server_error_on_create
    request: { method: POST, path: /v1/messages/batches }
    response: { status: 500, body: { type: error, error: { type: api_error, message: Something broke. } } }
    expect: { class: transient, resend: false }
  - name: overloaded_in_stream
    request: *messages
    response:
      status: 200
      headers: { content-type: text/event-stream }
      body: "event: error\ndata: {\"error\":{\"type\":\"overloaded_error\"}}\n\n"
    expect: { class: transient, rule: overloaded, resend: true }
  - name: bad_key_in_stream
    request: *messages
    response:
      status: 200
      headers: { content-type: text/event-stream }
      body: "event: error\ndata: {\"error\":{\"type\":\"authentication_error\"}}\n\n"
    expect: { class: critical, rule: bad_key_in_stream }
  - name: refused_in_stream
    request: *messages
    response:
      status: 200
      headers: { content-type: text/event-stream }
      body: "event: error\ndata: {\"error\":{\"type\":\"invalid_request_error\"}}\n\n"
    expect: { class: permanent, rule: refused_in_stream }
