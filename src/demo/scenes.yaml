# The incidents that `seawall demo` shows and the incident benchmark judges. See scene.rs.
- name: Blip
  story: 50 calls at once run into 0.6 s of 503s.
  preset: openai
  app:
    calls: 50
    per_second: 100000
    request: &chat
      path: /v1/chat/completions
      headers: { authorization: Bearer demo, content-type: application/json }
      body: '{"model":"large","messages":[{"role":"user","content":"Question {n}"}]}'
  provider:
    fault: { example: overloaded, until: 600ms }
  figures:
    - { count: failed, label: calls failed, at_most: 0 }

- name: Bad number
  story: An app loops 200 times on a phone number that does not exist.
  preset: twilio
  app:
    calls: 200
    request: &text
      path: /2010-04-01/Accounts/AC1/Messages.json
      headers: { authorization: Basic ZGVtbzpkZW1v, content-type: application/x-www-form-urlencoded }
      body: To=%2B15005550001&From=%2B15005550006&Body=Text+{n}
  provider:
    fault: { example: invalid_number }
  figures:
    - { count: sends, label: sends, at_most: 1 }

- name: Lost reply
  story: 100 texts carry idempotency keys. 10 replies are lost, and the app repeats those texts.
  preset: twilio
  app:
    calls: 100
    marked_in_ten: 1
    repeats: 1
    request:
      <<: *text
      headers:
        authorization: Basic ZGVtbzpkZW1v
        content-type: application/x-www-form-urlencoded
        idempotency-key: text-{n}
  provider:
    fault: { marked_only: true }
  figures:
    - { count: duplicates, label: texts sent twice, at_most: 0 }
    - { count: unmarked_failed, label: other texts failed, at_most: 0 }

- name: Lost reply, settled
  story: 100 texts have no keys, and 10 never get a reply. The app tries 3 times. Each is listed after 0.3 s.
  preset: twilio
  app: { calls: 100, marked_in_ten: 1, repeats: 2, request: *text }
  provider:
    fault: { marked_only: true, loses_repeats: true }
    listing:
      lag: 300ms
      record: '{"sid":"SM{id}","to":"+15005550001","from":"+15005550006","body":"Text {n}","date_created":"{date}"}'
      page: '{"messages":[{records}]}'
  figures:
    - { count: failed, label: texts left unconfirmed, at_most: 0 }
    - { count: duplicates, label: duplicates, at_most: 0 }

- name: No credit
  story: The account is empty, and the provider says so with a 429. 200 calls at 50 a second.
  preset: openai
  app: { calls: 200, per_second: 50, request: *chat }
  provider:
    fault: { example: no_credit }
  figures:
    - { count: sends, label: sends, at_most: 5 }

- name: Storm
  story: 400 calls come in one second. The provider admits 50 a second, with a burst of 20.
  preset: openai
  app: { calls: 400, per_second: 400, request: *chat }
  provider:
    throttle:
      limit: { rate: 50, shape: { burst: 20 } }
      refusal: { example: rate_limit, retry_after: true, limit_headers: true }
  figures:
    - { count: failed, label: calls failed, at_most: 0 }
    - { count: refused, label: 429s provoked, at_most: 40 }
    - { count: seconds, label: seconds (7.6 at best), at_most: 9.5 }

- name: Dead model
  story: One model is down, and has 3 calls in 10. 1,000 calls at 100 a second.
  preset: openai
  app:
    calls: 1000
    per_second: 100
    request: *chat
    marked_in_ten: 3
    marked_body: '{"model":"small","messages":[{"role":"user","content":"Question {n}"}]}'
  provider:
    fault: { example: overloaded, marked_only: true }
  figures:
    - { count: unmarked_failed, label: other models' calls failed, at_most: 0 }
    - { count: faulted, label: sends to the dead one, at_most: 40 }

- name: Flaky
  story: One send in five gets a 503. 1,000 calls at 100 a second.
  preset: openai
  app: { calls: 1000, per_second: 100, request: *chat }
  provider:
    fault: { example: overloaded, share: 0.2 }
  figures: &flaky
    - { count: failed, label: calls failed, at_most: 15 }
    - { count: breaker_openings, label: times the breaker opened, at_most: 0 }

- name: Slow and flaky
  story: One send in five gets a 503 at once, and a success takes 2 s. 1,000 calls at 100 a second.
  preset: openai
  app: { calls: 1000, per_second: 100, request: *chat }
  provider:
    latency: 2s
    fault: { example: overloaded, share: 0.2 }
  figures: *flaky

- name: Outage
  story: The provider is down from second 2 to 7 of 15, under 100 calls a second.
  preset: openai
  app: { calls: 1500, per_second: 100, request: *chat }
  provider:
    fault: { example: overloaded, from: 2s, until: 7s }
  figures:
    - { count: faulted, label: sends while it is down, at_most: 45 }
    - { count: failed_after_fault, label: calls failed after it is back, at_most: 49 }

- name: Shared capacity
  story: One send in five gets a bare 429, whatever the rate. 1,000 calls at 100 a second.
  preset: openai
  app: { calls: 1000, per_second: 100, request: *chat }
  provider:
    latency: 250ms
    fault: { example: bare_rate_limit, share: 0.2 }
  figures:
    - { count: failed, label: calls failed, at_most: 18 }
    - { count: median_seconds, label: seconds for the median call, at_most: 0.4 }

- name: Dead endpoint
  story: One endpoint gets 500s, and has 6 reads in 10. 1,000 at 100 a second, and only `url` is set.
  preset: openai
  url_only: true
  app:
    calls: 1000
    per_second: 100
    request: { path: "/users/{n}", headers: { authorization: Bearer demo } }
    marked_in_ten: 6
    marked_path: "/reports/{n}"
  provider:
    fault: { example: server_error, marked_only: true }
  figures:
    - { count: unmarked_failed, label: other endpoint's calls failed, at_most: 0 }
    - { count: faulted, label: sends to the dead one, at_most: 150 }

- name: Brownout
  story: A service answers 100 reads a second and queues the rest. For 5 s, 160 come. Callers wait 1 s.
  preset: openai
  url_only: true
  app:
    calls: 2160
    per_second: 80
    spike: { per_second: 160, from: 5, until: 10 }
    patience: 1s
    request: { path: "/items/{n}", headers: { authorization: Bearer demo } }
  provider: { latency: 100ms, workers: 10 }
  figures:
    - { count: failed, label: "calls failed, of 2,160", at_most: 320 }
    - { count: failed_after_spike, label: calls failed after the spike, at_most: 15 }

- name: Stalled stream
  story: 3% of streams send keep-alives and no content. 1,000 calls at 50 a second, with `hedge` on.
  preset: openai
  hedge: true
  app: &warmed
    calls: 1100
    warm_up: 100
    per_second: 50
    patience: 10s
    request:
      <<: *chat
      body: '{"model":"large","stream":true,"messages":[{"role":"user","content":"Question {n}"}]}'
  provider:
    latency: 200ms
    spread: 100ms
    streams: true
    fault: { share: 0.03, takes: 1h }
  figures:
    - { count: failed, label: calls failed, at_most: 3 }
    - { count: p99_seconds, label: seconds at p99, at_most: 1.2 }
    - { count: sends, label: sends, at_most: 1070 }

- name: Slow tail
  story: 3% of answers take 8 s, and the rest 0.25 s. 1,000 calls at 50 a second, with `hedge` on.
  preset: openai
  hedge: true
  app: { <<: *warmed, request: *chat }
  provider:
    latency: 200ms
    spread: 100ms
    fault: { share: 0.03, takes: 8s }
  figures:
    - { count: p99_seconds, label: seconds at p99, at_most: 1.1 }
    - { count: sends, label: sends, at_most: 1070 }
