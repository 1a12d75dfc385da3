# OpenAI: developers.openai.com/api/docs/guides/error-codes
# Also for compatible servers: vLLM, SGLang, llama.cpp, Ollama, Groq, DeepSeek, Mistral and others.
url: https://api.openai.com
sdk_path: /v1
sdk_env: OPENAI_BASE_URL
sdk_env_unless: AZURE_OPENAI_ENDPOINT # Node's AzureOpenAI reads both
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
affinity: { named_in: path } # files, batches and the like belong to one project
usage: # chat's names, then those of Responses
  model_from: [json.model, form.model]
  input: [json.prompt_tokens, json.input_tokens]
  output: [json.completion_tokens, json.output_tokens]
  cache_read: [json.prompt_tokens_details.cached_tokens, json.input_tokens_details.cached_tokens]
  cache_write: [json.prompt_tokens_details.cache_write_tokens, json.input_tokens_details.cache_write_tokens]
  reasoning: [json.completion_tokens_details.reasoning_tokens, json.output_tokens_details.reasoning_tokens]
  total: json.total_tokens
code_from: [json.error.code, json.error.type, json.response.error.code, json.code]
message_from: [json.error.message, json.response.error.message, json.message]
wait_from: [header.x-rate-limit-reset-tokens, header.x-rate-limit-reset-requests] # Azure
retry_header: x-should-retry
stream: { asked_by: [json.stream, form.stream], error_events: [error, response.failed] }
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
        - blocked_api_access # Groq
        - exceeded_current_quota_error # Moonshot
    class: critical
    remember: &per_model { after: 3, for: auto, by: [path, json.model, form.model] }
  - name: payment_required # a cheaper call may still fit the balance
    when: { status: 402 }
    class: critical
    remember: &same_call { after: 3, for: auto, by: [path, body] }
  - name: no_credit_uncoded # never a 400, which may quote the prompt
    when:
      status: [403, 429]
      json.error: { contains: [insufficient balance, insufficient credits, have any credits, all available credits] }
    class: critical
    remember: *same_call
  - name: bad_key
    when: { status: 401 }
    class: critical
    remember: *per_model
  - name: region_not_served
    when: { code: unsupported_country_region_territory }
    class: critical
  - name: region_not_served_uncoded
    when: { status: 403, message: [country, region, territory] }
    class: critical
  - name: request_too_large # above the whole limit for a minute; coded like any throttle
    when: { status: 429, message: Request too large }
    class: permanent
  - name: payload_too_large # Groq codes it as a throttle
    when: { status: 413 }
    class: permanent
  - name: no_flex_capacity # shared capacity, which a slower pace does not help
    when: { status: 429, code: resource_unavailable }
    class: throttled
    pause: off
  - name: no_shared_capacity # Mistral
    when: { status: 429, message: capacity exceeded }
    class: throttled
    pause: off
  - name: flex_tier_full # Groq
    when: { status: 498 }
    class: throttled
    pause: off
  - name: rate_limit
    when: { code: [rate_limit_exceeded, rate_limit_error, slow_down, RateLimitReached, too_many_requests, 429] }
    class: throttled
  - name: not_admitted # llama.cpp, Ollama and SGLang
    when: { status: 503, message: [loading model, maximum pending requests, request queue is full] }
    class: transient
    processed: false
  - name: interrupted # DeepSeek, in a 200
    when: { json.choices.*.finish_reason: insufficient_system_resource }
    class: transient
  - name: unreadable_output # the model wrote a bad tool call, and may not next time
    when: { status: 500, message: [error parsing tool call, failed to parse tool call, failed to parse input] }
    class: transient
    breaker: false
  - name: bad_request_as_500 # llama.cpp
    when:
      status: 500
      code: server_error
      message:
        - json.exception
        - failed to parse messages
        - failed to parse tools
        - input is not supported
        - too large to process
        - elements must be a string
    class: permanent
  - name: conflict
    when: { status: 409 }
    class: transient
    breaker: false
  - name: refused_in_stream # an error event has no status to go by
    when:
      header.content-type: { contains: event-stream }
      code: { contains: [invalid_, context_length_exceeded, _not_found, _policy, image] }
    class: permanent

routes:
  - name: chat
    match:
      - POST /v1/chat/completions
      - POST /v1/completions
      - POST /{prefix}/v1/chat/completions # Groq's is /openai
      - POST /{prefix}/v1/completions
      - POST /chat/completions # DeepSeek
      - POST /beta/chat/completions
      - POST /beta/completions
      - POST /v1/fim/completions # Mistral
    effect: none
    write_unless: { in: json.tools, kind_from: json.type, kinds: [function, custom] }
    affinity: { named_in: [json.messages.*.content.*.file.file_id, json.messages.*.audio.id, json.audio.voice.id] }
    stream:
      in_json: true
      content_fields: json.choices
      preamble_keys: [index, role, content_filter_results]
      closing_events: "[DONE]"
      closing_fields: json.choices.*.finish_reason # some compatible servers send no [DONE]
      error_endings: insufficient_system_resource
    usage:
      from: [json.usage, json.x_groq.usage]
      text_keys: [content, text, arguments, reasoning, reasoning_content]
  - name: responses # a repeat leaves an unused stored response, and with harmless tools no more
    match: [POST /v1/responses, "POST /{prefix}/v1/responses"]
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
    affinity:
      named_in: [
        json.previous_response_id, json.conversation, json.conversation.id, json.prompt.id,
        json.input.*.id, json.input.*.encrypted_content, json.input.*.content.*.file_id,
        json.input.*.output.*.file_id, json.input.*.output.file_id, json.tools.*.vector_store_ids.*,
        json.tools.*.container, json.tools.*.input_image_mask.file_id, json.tools.*.environment.container_id,
        json.tools.*.environment.file_ids.*, json.tools.*.environment.skills.*.skill_id,
      ]
      made_in: [json.id, json.response.id]
    stream:
      preamble_events: [response.created, response.queued, response.in_progress, keepalive]
      content_fields: [json.item, json.part]
      preamble_keys: [id, type, status, role, phase, encrypted_content]
      closing_events: [response.completed, response.incomplete]
      own_error: # the reference has these fields at the top, and the SDKs raise only on `error`
        type: error
        sequence_number: "{sequence}"
        code: "{code}"
        message: "{message}"
        param: null
        error: { type: "{type}", code: "{code}", message: "{message}", correlationId: "{id}" }
    usage: { from: [json.usage, json.response.usage], text_keys: delta }
  - name: embeddings
    match: [POST /v1/embeddings, "POST /{prefix}/v1/embeddings"]
    effect: none
    stream: { in_json: true }
    usage: { from: json.usage }
  - name: batch
    match: POST /v1/batches
    lookup:
      list: "{path}?limit=100"
      items: json.data
      match: { json.input_file_id: "{json.input_file_id}", json.endpoint: "{json.endpoint}" }
      id: json.id
      created: json.created_at
      marker: &in_metadata { in: json.metadata.seawall, limit: 16, found_in: json.metadata.seawall }
  - name: fine_tuning
    match: POST /v1/fine_tuning/jobs
    lookup: # only with `settle.marker`: jobs on one file and model are usual
      list: "{path}?metadata%5Bseawall%5D={marker}"
      items: json.data
      marker: *in_metadata
  - name: compute
    match:
      - POST /v1/moderations
      - POST /v1/audio/speech
      - POST /v1/audio/transcriptions
      - POST /v1/audio/translations
      - POST /v1/images/{action}
      - POST /v1/responses/input_tokens
      - POST /v1/responses/compact
      - POST /v1/vector_stores/{store}/search
      - POST /v1/rerank
      - POST /v1/ocr
      - POST /{prefix}/v1/audio/speech
      - POST /{prefix}/v1/audio/transcriptions
      - POST /{prefix}/v1/audio/translations
      - POST /{prefix}/v1/responses/compact
      - POST /{prefix}/v1/rerank
    effect: none
    affinity:
      named_in: [
        path.store, json.previous_response_id, json.conversation, json.conversation.id, json.input.*.id,
        json.input.*.encrypted_content, json.input.*.content.*.file_id, json.tools.*.vector_store_ids.*,
        json.images.*.file_id, json.mask.file_id, json.voice.id,
      ]
    usage: { from: json.usage, estimate: false } # only some of these are paid for in tokens

examples:
  - name: rate_limit
    request: &chat { method: POST, path: /v1/chat/completions }
    response:
      status: 429
      headers: { retry-after: 2 }
      body: { error: { code: rate_limit_exceeded, message: Slow down. } }
    expect: { class: throttled, rule: rate_limit, resend: true, wait: 2s }
  - name: bare_rate_limit
    request: *chat
    response: { status: 429 }
    expect: { class: throttled, resend: true }
  - name: no_flex_capacity
    request: *chat
    response: { status: 429, body: { error: { code: resource_unavailable, message: No capacity. } } }
    expect: { class: throttled, rule: no_flex_capacity, resend: true }
  - name: request_too_large
    request: *chat
    response: { status: 429, body: { error: { code: rate_limit_exceeded, message: Request too large for gpt-4o. } } }
    expect: { class: permanent, rule: request_too_large }
  - name: no_credit
    request: *chat
    response: { status: 429, body: { error: { code: insufficient_quota, message: No quota is left. } } }
    expect: { class: critical, rule: no_credit, resend: false }
  - name: bad_key
    request: *chat
    response: { status: 401, body: { error: { code: invalid_api_key, message: Unknown key. } } }
    expect: { class: critical, rule: bad_key }
  - name: region_not_served
    request: *chat
    response: { status: 403, body: { error: { code: unsupported_country_region_territory, message: Not served. } } }
    expect: { class: critical, rule: region_not_served }
  - name: region_not_served_uncoded
    request: *chat
    response: { status: 403, body: { error: { code: null, message: This region is not served. } } }
    expect: { class: critical, rule: region_not_served_uncoded }
  - name: overloaded
    request: *chat
    response: { status: 503, body: { error: { code: server_is_overloaded, message: The model is busy. } } }
    expect: { class: transient, resend: true }
  - name: conflict
    request: { method: POST, path: /v1/moderations }
    response: { status: 409 }
    expect: { class: transient, rule: conflict, resend: true }
  - name: server_error
    request: { method: POST, path: /v1/embeddings }
    response: { status: 500, body: { error: { code: null, message: Something broke. } } }
    expect: { class: transient, resend: true }
  - name: server_error_on_create
    request: { method: POST, path: /v1/batches }
    response: { status: 500, body: { error: { code: null, message: Something broke. } } }
    expect: { class: transient, resend: false }
  - name: server_error_in_conversation
    request: { method: POST, path: /v1/responses, body: { conversation: conv_1 } }
    response: { status: 500, body: { error: { code: null, message: Something broke. } } }
    expect: { class: transient, resend: false }
  - name: refused_in_stream
    request: { method: POST, path: /v1/responses }
    response:
      status: 200
      headers: { content-type: text/event-stream }
      body: "event: error\ndata: {\"code\":\"invalid_prompt\"}\n\n"
    expect: { class: permanent, rule: refused_in_stream }
  - name: stream_cut
    request: *chat
    response:
      status: 200
      headers: &events { content-type: text/event-stream }
      body: "data: {\"choices\":[{\"delta\":{\"content\":\"Hi\"}}]}\n\n"
    expect: { class: transient, resend: false }
  - name: stream_without_done
    request: *chat
    response: { status: 200, headers: *events, body: "data: {\"choices\":[{\"finish_reason\":\"stop\"}]}\n\n" }
    expect: { class: success }
  - name: overloaded_after_preamble
    request: *chat
    response:
      status: 200
      headers: *events
      body: "data: {\"choices\":[]}\n\ndata: {\"error\":{\"code\":\"server_is_overloaded\"}}\n\n"
    expect: { class: transient, resend: true }
  - name: status_in_stream
    request: *chat
    response: { status: 200, headers: *events, body: "data: {\"error\":{\"type\":\"BadRequestError\",\"code\":400}}\n\n" }
    expect: { class: permanent }
  - name: error_after_blank_lines
    request: *chat
    response: { status: 200, headers: { content-type: application/json }, body: "\n \n{\"error\":{\"code\":502}}" }
    expect: { class: transient, resend: true }
  - name: compact
    request: { method: POST, path: /v1/responses/compact }
    response: { status: 500 }
    expect: { class: transient, resend: true }

  # Compatible servers.
  - name: vllm_bad_request
    request: *chat
    response:
      status: 400
      body: { error: { type: BadRequestError, code: 400, message: The prompt is too long. } }
    expect: { class: permanent }
  - name: vllm_engine_dead
    request: *chat
    response:
      status: 500
      body: { error: { type: InternalServerError, code: 500, message: The engine has failed. } }
    expect: { class: transient, resend: true }
  - name: sglang_bad_request
    request: *chat
    response:
      status: 400
      body: { object: error, type: BadRequestError, code: 400, message: The input is too long. }
    expect: { class: permanent }
  - name: sglang_queue_full
    request: *chat
    response: { status: 503, body: { object: error, code: 503, message: The request queue is full. } }
    expect: { class: transient, rule: not_admitted, resend: true }
  - name: llama_cpp_long_prompt
    request: *chat
    response:
      status: 400
      body: { error: { code: 400, type: exceed_context_size_error, message: The prompt is too long. } }
    expect: { class: permanent }
  - name: llama_cpp_bad_request
    request: *chat
    response:
      status: 500
      body: { error: { code: 500, type: server_error, message: image input is not supported } }
    expect: { class: permanent, rule: bad_request_as_500 }
  - name: llama_cpp_loading
    request: *chat
    response: { status: 503, body: { error: { code: 503, type: unavailable_error, message: Loading model } } }
    expect: { class: transient, rule: not_admitted, resend: true }
  - name: ollama_no_such_model
    request: *chat
    response: { status: 404, body: { error: { code: null, type: not_found_error, message: No such model. } } }
    expect: { class: permanent }
  - name: ollama_busy
    request: *chat
    response:
      status: 503
      body: { error: { code: null, type: api_error, message: maximum pending requests exceeded } }
    expect: { class: transient, rule: not_admitted, resend: true }
  - name: ollama_bad_tool_call
    request: *chat
    response: { status: 500, body: { error: { code: null, type: api_error, message: error parsing tool call } } }
    expect: { class: transient, rule: unreadable_output, resend: true }
  - name: groq_request_too_large
    request: &groq { method: POST, path: /openai/v1/chat/completions }
    response:
      status: 413
      body: { error: { code: rate_limit_exceeded, type: tokens, message: Request too large. } }
    expect: { class: permanent, rule: payload_too_large }
  - name: groq_spend_limit
    request: *groq
    response: { status: 400, body: { error: { code: blocked_api_access, message: The spend limit is reached. } } }
    expect: { class: critical, rule: no_credit }
  - name: groq_no_flex_capacity
    request: *groq
    response: { status: 498, body: { error: { code: capacity_exceeded, message: Try again later. } } }
    expect: { class: throttled, rule: flex_tier_full, resend: true }
  - name: deepseek_no_balance
    request: &deepseek { method: POST, path: /chat/completions }
    response:
      status: 402
      body: { error: { code: invalid_request_error, type: unknown_error, message: Insufficient Balance } }
    expect: { class: critical, rule: payment_required }
  - name: deepseek_overloaded
    request: *deepseek
    response: { status: 503, body: { error: { message: The server is busy. } } }
    expect: { class: transient, resend: true }
  - name: deepseek_interrupted
    request: *deepseek
    response:
      status: 200
      headers: { content-type: application/json }
      body: { choices: [{ message: { content: Half an }, finish_reason: insufficient_system_resource }] }
    expect: { class: transient, rule: interrupted, resend: true }
  - name: deepseek_interrupted_stream
    request: *deepseek
    response:
      status: 200
      headers: *events
      body: "data: {\"choices\":[{\"finish_reason\":\"insufficient_system_resource\"}]}\n\ndata: [DONE]\n\n"
    expect: { class: transient, rule: interrupted, resend: true }
  - name: deepseek_reason_quoted
    request: *deepseek
    response:
      status: 200
      headers: { content-type: application/json }
      body: { choices: [{ message: { content: insufficient_system_resource }, finish_reason: stop }] }
    expect: { class: success }
  - name: mistral_no_capacity
    request: *chat
    response:
      status: 429
      body: { object: error, type: invalid_request_error, code: null, message: Service tier capacity exceeded. }
    expect: { class: throttled, rule: no_shared_capacity, resend: true }
  - name: mistral_bad_request
    request: *chat
    response: { status: 422, body: { object: error, message: { detail: [{ type: missing }] } } }
    expect: { class: permanent }
  - name: xai_no_credit
    request: *chat
    response: { status: 403, body: { error: "Your team doesn't have any credits yet." } }
    expect: { class: critical, rule: no_credit_uncoded }
  - name: server_error_on_fine_tuning
    request: { method: POST, path: /v1/fine_tuning/jobs }
    response: { status: 500, body: { error: { type: server_error, message: Something broke. } } }
    expect: { class: transient, resend: false }
