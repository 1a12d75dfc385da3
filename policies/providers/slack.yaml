# Slack Web API: docs.slack.dev/apis/web-api
# Most failures are a 200 with "ok": false.
url: https://slack.com
sdk_path: /api/
hosts: [slack.com, files.slack.com]
identity: [header.authorization, form.token, header.cookie]
timeout: { attempt: 25s, total: 25s } # the Python SDK quits at 30 s; a write that has been sent is not cut
effect: write # any method can be called by GET, so only its name says that it reads
idempotency: { handled_by: seawall }
hold_repeats: 90s
code_from: [json.error]
request_id_from: [header.x-slack-req-id]
own_errors: { id_header: x-slack-req-id, fields: { ok: false } }

rules:
  - name: rate_limit
    when: &limited { status: [200, 429], json.ok: false, code: [ratelimited, rate_limited] }
    class: throttled
    pause: [path] # each method has its own limit, and Slack may disable an app that presses on
  - name: bad_token
    when:
      status: [200, 4xx]
      json.ok: false
      code: [invalid_auth, not_authed, account_inactive, token_revoked, token_expired]
    class: critical
    remember: { after: 3, for: auto, by: [path, json.token] }
  - name: server_error # may have partly succeeded
    when: { status: [200, 5xx], json.ok: false, code: [internal_error, fatal_error, service_unavailable] }
    class: transient
  - name: migrating # to an Enterprise organisation, during which calls fail on and off
    when: { status: 200, json.ok: false, code: [team_added_to_org, org_login_required] }
    class: transient
    breaker: false
  - name: refused
    when: { status: 200, json.ok: false }
    class: permanent

routes:
  - name: post
    match: [/api/chat.postMessage, /api/chat.postEphemeral, /api/chat.meMessage]
    lookup: # only with `settle.marker`, since Slack rewrites text. It needs a history scope and a channel's id
      only_for: /api/chat.postMessage
      marker:
        in: [json.metadata, form.metadata]
        value: { event_type: seawall_marker, event_payload: { id: "{marker}" } }
        found_in: json.metadata.event_payload.id
      list:
        - /api/conversations.replies?channel={json.channel|form.channel}&ts={json.thread_ts|form.thread_ts}&oldest={since_unix}&include_all_metadata=true
        - /api/conversations.history?channel={json.channel|form.channel}&oldest={since_unix}&include_all_metadata=true
      items: json.messages
      answer: { ok: true, channel: "{json.channel|form.channel}", ts: "{record.ts}", message: "{record}" }
    rules:
      - name: rate_limit # about one a second in each channel
        when: *limited
        class: throttled
        pause: [path, json.channel, form.channel]
      - name: channel_closed # until the app is invited, or the channel is restored
        when: { status: 200, json.ok: false, code: [channel_not_found, not_in_channel, is_archived] }
        class: permanent
        remember: { after: 3, for: auto, by: [path, json.channel, form.channel] }
  - name: repeatable # a second one does no harm
    match:
      - /api/apps.connections.open
      - /api/chat.delete
      - /api/chat.update
      - /api/conversations.join
      - /api/conversations.mark
      - /api/conversations.open
      - /api/files.getUploadURLExternal
      - /api/reactions.add
      - /api/reactions.remove
      - /api/views.publish
      - /api/views.update
    hold_repeats: off
  - name: read # the SDKs send these by POST too
    match:
      - /api/{family}.list
      - /api/{family}.info
      - /api/{family}.get
      - /api/{family}.history
      - /api/{family}.replies
      - /api/{family}.members
      - /api/{family}.test
      - /api/search.{kind}
      - /api/chat.getPermalink
      - /api/users.conversations
      - /api/users.getPresence
      - /api/users.identity
      - /api/users.lookupByEmail
    effect: none

examples:
  - name: rate_limit
    request: &post { method: POST, path: /api/chat.postMessage }
    response: { status: 429, headers: { retry-after: 2 }, body: { ok: false, error: ratelimited } }
    expect: { class: throttled, rule: rate_limit, resend: true, wait: 2s }
  - name: bad_token
    request: *post
    response: { status: 200, body: { ok: false, error: invalid_auth } }
    expect: { class: critical, rule: bad_token }
  - name: channel_closed
    request: *post
    response: { status: 200, body: { ok: false, error: not_in_channel } }
    expect: { class: permanent, rule: channel_closed }
  - name: refused
    request: *post
    response: { status: 200, body: { ok: false, error: msg_too_long } }
    expect: { class: permanent, rule: refused }
  - name: server_error
    request: { method: GET, path: /api/conversations.create }
    response: { status: 200, body: { ok: false, error: internal_error } }
    expect: { class: transient, rule: server_error, resend: false }
  - name: server_error_on_read
    request: { method: POST, path: /api/conversations.history }
    response: { status: 200, body: { ok: false, error: internal_error } }
    expect: { class: transient, resend: true }
  - name: migrating
    request: { method: POST, path: /api/users.profile.get }
    response: { status: 200, body: { ok: false, error: team_added_to_org } }
    expect: { class: transient, rule: migrating, resend: true }
  - name: warning
    request: *post
    response: { status: 200, body: { ok: true, warning: missing_charset } }
    expect: { class: success }
  - name: repeatable
    request: { method: POST, path: /api/chat.update }
    response: { status: 200, body: { ok: true } }
    expect: { class: success }
