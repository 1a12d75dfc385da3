# Azure OpenAI: learn.microsoft.com/azure/foundry/openai/how-to/quota
# Each resource has its own address, so give `url: https://NAME.openai.azure.com`.
identity: [header.api-key, header.authorization, header.ocp-apim-subscription-key]
slow_after: off
timeout: { attempt: 10m, idle: 10m, total: 10m }
retry: { base_delay: 1s }
breaker: { per: [path.deployment, json.model] } # the v1 API names the deployment in the body
throttle:
  per: [credential, path.deployment, json.model]
  limit_headers:
    - counts: requests
      limit: x-ratelimit-limit-requests
      remaining: x-ratelimit-remaining-requests
      reset: x-ratelimit-reset-requests
    - counts: tokens
      limit: x-ratelimit-limit-tokens
      remaining: x-ratelimit-remaining-tokens
      reset: x-ratelimit-reset-tokens
  reserved_tokens_from: [json.max_tokens, json.max_completion_tokens, json.max_output_tokens]
  patience_from: [header.x-stainless-timeout, header.x-stainless-read-timeout]
idempotency: { handled_by: seawall }
code_from: [json.error.code, json.error.type, json.response.error.code, json.code]
message_from: [json.error.message, json.response.error.message, json.message]
request_id_from: [header.apim-request-id, header.x-request-id]
retry_header: x-should-retry
stream: { error_events: [error, response.failed] }
own_errors: { id_header: x-request-id }

rules:
  - name: bad_key
    when: { status: 401 }
    class: critical
    remember: { after: 3, for: auto, by: [path, json.model] }
  - name: no_credit
    when: { code: insufficient_quota }
    class: critical
    remember: { after: 3, for: auto, by: [path, json.model] }
  - name: content_filter
    when: { code: [content_filter, content_policy_violation] }
    class: business
  - name: no_such_deployment
    when: { code: DeploymentNotFound }
    class: permanent
  - name: request_too_large # above the whole limit for a minute; coded like any throttle
    when: { status: 429, message: Request too large }
    class: permanent
  - name: rate_limit
    when: { code: [429, RateLimitReached, rate_limit_exceeded, too_many_requests] }
    class: throttled
  - name: conflict
    when: { status: 409 }
    class: transient
    breaker: false
  - name: refused_in_stream # an error event has no status to go by
    when:
      header.content-type: { contains: event-stream }
      code: { contains: [invalid_, context_length_exceeded, _not_found, image] }
    class: permanent

routes:
  - name: chat
    match:
      - POST /openai/deployments/{deployment}/chat/completions
      - POST /openai/deployments/{deployment}/completions
      - POST /openai/v1/chat/completions
      - POST /openai/v1/completions
    effect: none
    write_unless: { in: json.tools, kind_from: json.type, kinds: [function, custom] }
    stream: { closing_events: ["[DONE]"] }
  - name: responses # a repeat leaves an unused stored response, and with harmless tools no more
    match: [POST /openai/responses, POST /openai/v1/responses]
    effect: none
    write_if: [json.conversation, json.background, json.prompt, json.tools.*.server_label, json.tools.*.container]
    write_unless:
      - in: [json.tools, json.tools.*.tools, json.input.*.tools, json.input.*.tools.*.tools]
        kind_from: [json.type, json.environment.type]
        kinds: [
          # The app runs these.
          function, custom, namespace, apply_patch, local_shell, shell/local, computer, computer_use_preview,
          # These only read or compute.
          web_search, "web_search_{date}", web_search_preview, "web_search_preview_{date}", file_search,
          tool_search, image_generation, clock, video_read,
        ]
      - in: json.input # an item can set work going, as the approval of an MCP call does
        kind_from: json.type
        unnamed: true # a message
        kinds: [
          message, reasoning, item_reference, compaction, compaction_trigger, additional_tools,
          configuration_update, reasoning_deadline, current_time_reminder,
          function_call, function_call_output, custom_tool_call, custom_tool_call_output,
          apply_patch_call, apply_patch_call_output, local_shell_call, local_shell_call_output,
          shell_call, shell_call_output, computer_call, computer_call_output,
          tool_search_call, tool_search_output, clock_call, clock_call_output,
          video_read_call, video_read_call_output, video_metadata_call, video_metadata_call_output,
          web_search_call, file_search_call, image_generation_call, code_interpreter_call, mcp_call,
        ]
    stream: { closing_events: [response.completed, response.incomplete] }
  - name: embeddings
    match:
      - POST /openai/deployments/{deployment}/embeddings
      - POST /openai/v1/embeddings
    effect: none
  - name: compute
    match:
      - POST /openai/deployments/{deployment}/audio/{action}
      - POST /openai/deployments/{deployment}/images/{action}
      - POST /openai/v1/audio/{action}
      - POST /openai/v1/images/{action}
    effect: none

examples:
  - name: rate_limit
    request: &chat { method: POST, path: /openai/deployments/main/chat/completions }
    response: { status: 429, headers: { retry-after-ms: 6400 }, body: { error: { code: "429", message: Slow down. } } }
    expect: { class: throttled, rule: rate_limit, resend: true, wait: 6400ms }
  - name: quota_too_small
    request: *chat
    response: { status: 429, headers: { retry-after: 86400 }, body: { error: { code: "429", message: Slow down. } } }
    expect: { class: throttled, resend: false, wait: 24h }
  - name: request_too_large
    request: *chat
    response: { status: 429, body: { error: { code: "429", message: Request too large for gpt-4o. } } }
    expect: { class: permanent, rule: request_too_large }
  - name: no_credit
    request: *chat
    response: { status: 429, body: { error: { code: insufficient_quota, message: No quota is left. } } }
    expect: { class: critical, rule: no_credit }
  - name: bad_key
    request: *chat
    response: { status: 401, body: { error: { code: "401", message: Unknown key. } } }
    expect: { class: critical, rule: bad_key }
  - name: content_filter
    request: *chat
    response: { status: 400, body: { error: { code: content_filter, message: The prompt was filtered. } } }
    expect: { class: business, rule: content_filter }
  - name: no_such_deployment
    request: *chat
    response: { status: 404, body: { error: { code: DeploymentNotFound, message: No such deployment. } } }
    expect: { class: permanent, rule: no_such_deployment }
  - name: conflict
    request: { method: POST, path: /openai/deployments/main/audio/speech }
    response: { status: 409 }
    expect: { class: transient, rule: conflict, resend: true }
  - name: server_error
    request: { method: POST, path: /openai/v1/embeddings }
    response: { status: 500, body: { error: { code: InternalServerError, message: Something broke. } } }
    expect: { class: transient, resend: true }
  - name: refused_in_stream
    request: { method: POST, path: /openai/v1/responses }
    response:
      status: 200
      headers: { content-type: text/event-stream }
      body: "event: error\ndata: {\"code\":\"invalid_prompt\"}\n\n"
    expect: { class: permanent, rule: refused_in_stream }
