# OpenRouter: openrouter.ai/docs/api/reference/errors-and-debugging
extends: openai
url: https://openrouter.ai
sdk_path: /api/v1
hosts: [openrouter.ai]
identity: [header.authorization]
throttle:
  limit_headers: { limit: x-ratelimit-limit, remaining: x-ratelimit-remaining, reset: x-ratelimit-reset }
stream: { in_json: true }

rules:
  - name: in_flight_budget # a 402 that passes when the calls under way have been paid for
    when: { status: 402, json.error.metadata.limit_source: openrouter_in_flight_budget }
    class: throttled
  - name: budget_spent
    when: { status: 403, json.error.metadata.limit_source: { present: true } }
    class: critical
  - name: daily_limit
    when: { status: [403, 429], message: [key limit exceeded, budget limit exceeded, free-models-per-day] }
    class: critical
  - name: blocked # by moderation or a guardrail
    when: { status: 403, code: 403 }
    class: business
  - name: no_provider # none meets this call's routing rules, which is no outage
    when: { status: 503, message: [routing requirements, no available, no allowed providers, no provider] }
    class: transient
    processed: false
    breaker: false

routes:
  - name: chat
    write_unless:
      - in: json.preset # a stored preset can hold tools of any kind
      - in: json.tools
        kind_from: json.type
        kinds: [function, custom, "openrouter:web_search", "openrouter:web_fetch", "openrouter:datetime"]

examples:
  - name: in_flight_budget
    request: &chat { method: POST, path: /api/v1/chat/completions }
    response:
      status: 402
      headers: { retry-after: 3 }
      body: { error: { code: 402, metadata: { limit_source: openrouter_in_flight_budget } } }
    expect: { class: throttled, rule: in_flight_budget, resend: true, wait: 3s }
  - name: no_balance
    request: *chat
    response: { status: 402, body: { error: { code: 402, message: Add more credits. } } }
    expect: { class: critical, rule: payment_required }
  - name: budget_spent
    request: *chat
    response: { status: 403, body: { error: { code: 403, metadata: { limit_source: openrouter_key_limit } } } }
    expect: { class: critical, rule: budget_spent }
  - name: daily_limit
    request: *chat
    response: { status: 429, body: { error: { code: 429, message: "Rate limit exceeded: free-models-per-day" } } }
    expect: { class: critical, rule: daily_limit }
  - name: blocked
    request: *chat
    response:
      status: 403
      body: { error: { code: 403, message: Your input was flagged., metadata: { reasons: [violence] } } }
    expect: { class: business, rule: blocked }
  - name: no_provider
    request: *chat
    response: { status: 503, body: { error: { code: 503, message: Nothing meets your routing requirements. } } }
    expect: { class: transient, rule: no_provider, resend: true }
  - name: model_down
    request: *chat
    response: { status: 502, body: { error: { code: 502, message: The model is down. } } }
    expect: { class: transient, resend: true }
