# GitHub: docs.github.com/rest/using-the-rest-api/troubleshooting-the-rest-api
url: https://api.github.com
hosts: [api.github.com, uploads.github.com] # paging links are absolute
identity: [header.authorization]
idempotency: { handled_by: seawall }
hold_repeats: 90s
code_from: [json.errors.*.type, json.errors.*.code]
message_from: [json.message, json.errors.*.message]
request_id_from: [header.x-github-request-id]
own_errors: { id_header: x-github-request-id, fields: { message: "{message}" } }

# A throttle may be a 403. With no hint, GitHub asks for a minute, and bans those who press on.
rules:
  - name: secondary_rate_limit
    when: { status: [403, 429], message: [secondary rate, abuse detection] }
    class: throttled
    wait: 60s
    pause: [credential]
  - name: rate_limit
    when: &core { status: [403, 429], header.x-ratelimit-remaining: 0, header.x-ratelimit-resource: core }
    class: throttled
    wait: 60s
    pause: [credential]
  - name: separate_rate_limit # search, GraphQL and a few more
    when: { status: [403, 429], header.x-ratelimit-remaining: 0 }
    class: throttled
    wait: 60s
    pause: [path]
  - name: asked_to_wait
    when: { status: 403, header.retry-after: { present: true } }
    class: throttled
    wait: 60s
    pause: [credential]
  - name: too_many_requests
    when: { status: 429 }
    class: throttled
    wait: 60s
    pause: [credential]
  - name: bad_token
    when: { status: 401 }
    class: critical
    remember: { after: 3, for: auto, by: [] }

# Search and GraphQL go on while the core limit is spent.
routes:
  - name: search
    match: GET /search/{*kind}
    rules:
      - &apart { name: rate_limit, when: *core, class: throttled, wait: 60s, pause: [path] }
  - name: graphql
    match: POST /graphql
    effect: none
    graphql_from: json.query
    rules:
      - *apart
      - name: graphql_rate_limit
        when: { status: 200, json.errors.*.type: [RATE_LIMITED, RATE_LIMIT] }
        class: throttled
        wait: 60s
        pause: [path]
  - name: issue
    match: POST /repos/{owner}/{repo}/issues
    lookup:
      <<: &created
        id: json.id
        created: json.created_at
        status: 201
        marker: { in: json.body, append: true, value: "\n\n<!-- seawall {marker} -->", limit: 65536, found_in: json.body }
      list: "{path}?state=all&sort=created&direction=desc&since={since}&per_page=100"
      match: { json.title: "{json.title}", json.body: "{json.body?}", json.pull_request: "" } # those are listed too
  - name: comment
    match: POST /repos/{owner}/{repo}/issues/{issue}/comments
    lookup:
      <<: *created
      list: "{path}?since={since}&per_page=100"
      match: { json.body: "{json.body}" }
  - name: pull_request # one is open for each pair of branches, so it needs no marker
    match: POST /repos/{owner}/{repo}/pulls
    lookup:
      <<: *created
      marker:
      list: "{path}?state=all&sort=created&direction=desc&base={json.base}&per_page=30"
      match: { json.head.ref|json.head.label: "{json.head}", json.base.ref: "{json.base}", json.title: "{json.title?}" }
      fetch: "{path}/{record.number}"
  - name: app_token # a second one does no harm
    match: POST /app/installations/{installation}/access_tokens
    hold_repeats: off
  - name: markdown
    match: [POST /markdown, POST /markdown/raw]
    effect: none

examples:
  - name: rate_limit
    request: { method: GET, path: /user }
    response:
      status: 403
      headers: { retry-after: 45, x-ratelimit-remaining: 0, x-ratelimit-resource: core }
      body: { message: The limit is spent. }
    expect: { class: throttled, rule: rate_limit, resend: false, wait: 45s }
  - name: search_rate_limit
    request: { method: GET, path: /search/code }
    response:
      status: 403
      headers: { date: "Tue, 01 Sep 2026 12:00:00 GMT", x-ratelimit-remaining: 0, x-ratelimit-reset: 1788264045 }
      body: { message: The limit is spent. }
    expect: { class: throttled, rule: separate_rate_limit, resend: false, wait: 45s }
  - name: secondary_rate_limit
    request: &issue { method: POST, path: /repos/acme/app/issues }
    response: { status: 403, body: { message: A secondary rate limit was hit. } }
    expect: { class: throttled, rule: secondary_rate_limit, resend: false }
  - name: asked_to_wait
    request: *issue
    response: { status: 403, headers: { retry-after: 30 }, body: { message: Slow down. } }
    expect: { class: throttled, rule: asked_to_wait, resend: true, wait: 30s }
  - name: too_many_requests
    request: *issue
    response: { status: 429, body: { message: Slow down. } }
    expect: { class: throttled, rule: too_many_requests, resend: false }
  - name: graphql_rate_limit
    request: { method: POST, path: /graphql }
    response: { status: 200, body: { errors: [{ type: RATE_LIMITED }] } }
    expect: { class: throttled, rule: graphql_rate_limit, resend: false }
  - name: forbidden
    request: *issue
    response: { status: 403, headers: { x-ratelimit-remaining: 4100 }, body: { message: No access. } }
    expect: { class: permanent }
  - name: bad_token
    request: *issue
    response: { status: 401, body: { message: Unknown token. } }
    expect: { class: critical, rule: bad_token }
  - name: server_error
    request: { method: POST, path: /markdown }
    response: { status: 502, body: { message: The server gave up. } }
    expect: { class: transient, resend: true }
  - name: app_token
    request: { method: POST, path: /app/installations/1/access_tokens }
    response: { status: 201, body: { token: t } }
    expect: { class: success }
  - name: server_error_on_comment
    request: { method: POST, path: /repos/acme/app/issues/1/comments }
    response: &gave_up { status: 502, body: { message: The server gave up. } }
    expect: { class: transient, resend: false }
  - name: server_error_on_pull_request
    request: { method: POST, path: /repos/acme/app/pulls }
    response: *gave_up
    expect: { class: transient, resend: false }
