# Limits of other shapes and sizes than the Storm's. Each load is a backlog of 12 to 20 seconds.
- name: Slow bucket
  story: 4 a second with a burst of 6, and answers that take 1.5 s.
  preset: openai
  app:
    calls: 66
    per_second: 40
    request: &chat
      path: /v1/chat/completions
      headers: { authorization: Bearer demo, content-type: application/json }
      body: '{"model":"large","messages":[{"role":"user","content":"{prompt}"}]}'
  provider:
    latency: 1500ms
    throttle:
      limit: { rate: 4, shape: { burst: 6 } }
      refusal: &with_headers { example: rate_limit, retry_after: true, limit_headers: true }
  figures: &figures
    - { count: percent_served, label: "% of calls served", at_least: 99 }
    - { count: percent_of_rate, label: "% of the rate", at_least: 80 }
    - { count: refused, label: 429s provoked }

- name: Fast bucket
  story: 120 a second with a burst of 240, and answers that take 0.3 s.
  preset: openai
  app: { calls: 1700, per_second: 400, request: *chat }
  provider:
    latency: 300ms
    throttle:
      limit: { rate: 120, shape: { burst: 240 } }
      refusal: *with_headers
  figures: *figures

- name: Fixed window
  story: 90 calls in each 3 s.
  preset: openai
  app: { calls: 450, per_second: 150, request: *chat }
  provider:
    latency: 100ms
    throttle:
      limit: { rate: 30, shape: { fixed_window: 3 } }
      refusal: *with_headers
  figures: *figures

- name: Sliding window
  story: 50 calls in any 2 s.
  preset: openai
  app: { calls: 375, per_second: 150, request: *chat }
  provider:
    latency: 100ms
    throttle:
      limit: { rate: 25, shape: { sliding_window: 2 } }
      refusal: *with_headers
  figures: *figures

- name: Fixed window, no headers
  story: 35 calls in each second, and only Retry-After.
  preset: openai
  app: { calls: 600, per_second: 150, request: *chat }
  provider:
    latency: 100ms
    throttle:
      limit: { rate: 35, shape: { fixed_window: 1 } }
      refusal: { example: rate_limit, retry_after: true }
  figures: *figures

- name: Tokens
  story: 10,000 tokens a second, counted a third higher than seawall estimates.
  preset: openai
  app: { calls: 450, per_second: 150, request: *chat }
  provider:
    latency: 400ms
    throttle:
      limit: { rate: 10000, shape: { burst: 20000 } }
      bytes_per_token: 3
      refusal: *with_headers
  figures: *figures

- name: Raised limit
  story: 20 a second, tripled after 5 s.
  preset: openai
  app: { calls: 720, per_second: 150, request: *chat }
  provider:
    latency: 200ms
    throttle:
      limit: { rate: 20, shape: { burst: 20 }, change: { at: 5, factor: 3 } }
      refusal: *with_headers
  figures: *figures

- name: Lowered limit
  story: 60 a second, cut to a third after 5 s.
  preset: openai
  app: { calls: 530, per_second: 150, request: *chat }
  provider:
    latency: 200ms
    throttle:
      limit: { rate: 60, shape: { burst: 30 }, change: { at: 5, factor: 0.333 } }
      refusal: *with_headers
  figures: *figures

- name: Concurrency
  story: 12 texts at once, each taking 0.4 s, and no headers at all.
  preset: twilio
  app:
    calls: 450
    per_second: 150
    request:
      path: /2010-04-01/Accounts/AC1/Messages.json
      headers: { authorization: Basic ZGVtbzpkZW1v, content-type: application/x-www-form-urlencoded }
      body: To=%2B15005550001&From=%2B15005550006&Body=Text+{n}
  provider:
    latency: 400ms
    throttle:
      limit: { rate: 12, shape: concurrent }
      refusal: { example: too_many_requests }
  figures: *figures

- name: nginx, burst
  story: limit_req at 40 a second with a burst of 10.
  preset: openai
  app: { calls: 600, per_second: 150, request: *chat }
  provider:
    throttle:
      limit: { rate: 40, shape: { burst: 11 } }
      gateway: "limit_req zone=calls burst=10 nodelay;"
  figures: *figures

- name: nginx, burst, Retry-After
  story: limit_req at 30 a second with a burst of 15, and a wait of 1 s.
  preset: openai
  app: { calls: 550, per_second: 150, request: *chat }
  provider:
    throttle:
      limit: { rate: 30, shape: { burst: 16 } }
      gateway: "limit_req zone=calls burst=15 nodelay; add_header Retry-After 1 always;"
  figures: *figures

- name: nginx, queue
  story: limit_req at 25 a second, delaying up to 20 calls.
  preset: openai
  app: { calls: 375, per_second: 150, request: *chat }
  provider:
    throttle:
      limit: { rate: 25, shape: { burst: 1 } }
      gateway: "limit_req zone=calls burst=20;"
  figures: *figures

- name: nginx, no burst
  story: limit_req at 20 a second, refusing any call that comes early.
  preset: openai
  app: { calls: 300, per_second: 150, request: *chat }
  provider:
    throttle:
      limit: { rate: 20, shape: { burst: 1 } }
      gateway: "limit_req zone=calls;"
  figures: *figures

- name: Two deployments
  story: A pool of two that admit 30 and 60 a second, each with a burst of 20. 800 calls in 2 s.
  preset: openai
  app: { calls: 800, per_second: 400, request: *chat }
  provider:
    throttle: { limit: { rate: 30, shape: { burst: 20 } }, refusal: *with_headers }
  pooled_with:
    - throttle: { limit: { rate: 60, shape: { burst: 20 } }, refusal: *with_headers }
  figures:
    - { count: failed, label: calls failed, at_most: 0 }
    - { count: refused, label: 429s provoked, at_most: 40 }
    - { count: seconds, label: seconds (8.4 at best), at_most: 10 }
