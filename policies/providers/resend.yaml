# Resend: resend.com/docs/api-reference/errors
url: https://api.resend.com
sdk_env: [RESEND_BASE_URL, RESEND_API_URL] # Node, Python
identity: [header.authorization]
idempotency: { handled_by: seawall }
hold_repeats: 90s
code_from: [json.name]
message_from: [json.message]
own_errors: { fields: { name: "{code}", message: "{message} (correlation id {id})" } }

rules:
  - name: quota_spent # a 429 that lasts until the next day or month
    when: { code: [daily_quota_exceeded, monthly_quota_exceeded] }
    class: critical
    remember: { after: 3, for: auto, by: [path, body] } # a mail to fewer people may still fit
  - name: rate_limit
    when: { code: rate_limit_exceeded }
    class: throttled
  - name: key_in_use
    when: { code: concurrent_idempotent_requests }
    class: transient
    in_flight: true
  - name: bad_key # a 400, 401 or 403, and often coded as a validation error
    when: { status: 4xx, message: API key is invalid }
    class: critical
    remember: &per_key { after: 3, for: auto, by: [] }
  - name: key_not_usable
    when: { code: [missing_api_key, invalid_api_key, restricted_api_key, suspended_api_key] }
    class: critical
    remember: *per_key
  - name: unauthorized
    when: { status: 401 }
    class: critical

routes:
  - name: send # here Resend honours a key for 24 hours
    match: [POST /emails, POST /emails/batch]
    idempotency: { handled_by: upstream }

examples:
  - name: rate_limit
    request: &send { method: POST, path: /emails }
    response:
      status: 429
      headers: { retry-after: 1 }
      body: { name: rate_limit_exceeded, message: Slow down. }
    expect: { class: throttled, rule: rate_limit, resend: true, wait: 1s }
  - name: quota_spent
    request: *send
    response: { status: 429, body: { name: daily_quota_exceeded, message: The quota is spent. } }
    expect: { class: critical, rule: quota_spent }
  - name: key_in_use
    request: *send
    response: { status: 409, body: { name: concurrent_idempotent_requests, message: The key is in use. } }
    expect: { class: transient, rule: key_in_use, resend: true }
  - name: key_reused
    request: *send
    response: { status: 409, body: { name: invalid_idempotent_request, message: The request differs. } }
    expect: { class: permanent }
  - name: bad_key
    request: { method: GET, path: /domains }
    response: { status: 400, body: { name: validation_error, message: API key is invalid } }
    expect: { class: critical, rule: bad_key }
  - name: key_not_usable
    request: *send
    response: { status: 401, body: { name: missing_api_key, message: There is no key. } }
    expect: { class: critical, rule: key_not_usable }
  - name: unauthorized
    request: *send
    response: { status: 401 }
    expect: { class: critical, rule: unauthorized }
  - name: unverified_domain
    request: *send
    response: { status: 403, body: { name: validation_error, message: The domain is not verified. } }
    expect: { class: permanent }
  - name: server_error
    request: *send
    response: { status: 500, body: { name: application_error, message: Something broke. } }
    expect: { class: transient, resend: true }
  - name: server_error_on_broadcast
    request: { method: POST, path: /broadcasts/1/send }
    response: { status: 500, body: { name: application_error, message: Something broke. } }
    expect: { class: transient, resend: false }
