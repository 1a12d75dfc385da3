# Stripe: docs.stripe.com/error-low-level
url: https://api.stripe.com
hosts: [api.stripe.com, files.stripe.com, connect.stripe.com, meter-events.stripe.com]
intercept_note: not from Node, Ruby or Java; in Python and PHP, calls FAIL until the SDK is given the CA
identity: [header.authorization, header.stripe-account, header.stripe-context]
timeout: { total: 75s } # the SDKs quit at 80 s
retry: { attempts: 5, base_delay: 200ms }
idempotency: { handled_by: upstream }
code_from: [json.error.code, json.error.type]
message_from: [json.error.message, json.error_description]
request_id_from: [header.request-id]
retry_header: stripe-should-retry
own_errors: { id_header: request-id }

rules:
  - name: replayed_failure # stored under the key: the same key repeats it, a new one may charge twice
    when: { status: [424, 5xx], header.idempotent-replayed: true }
    class: transient
    retry: false
    breaker: false
  - name: lock_timeout # a 429 about one busy object
    when: { code: lock_timeout }
    class: transient
    processed: false
    breaker: false
  - name: key_in_use
    when: { status: 409, code: idempotency_key_in_use }
    class: transient
    in_flight: true
  - name: key_in_use_uncoded
    when: { status: 409, code: idempotency_error, message: in-progress request }
    class: transient
    in_flight: true
  - name: conflict
    when: { status: 409 }
    class: transient
    breaker: false
  - name: dependency_failed
    when: { status: 424 }
    class: transient
    breaker: false
  - name: object_rate_limit
    when: { status: 429, header.stripe-rate-limited-reason: resource-specific }
    class: throttled
    pause: [path]
  - name: rate_limit # also comes as a 400
    when: { code: rate_limit }
    class: throttled
  - name: bad_key
    when: { status: 401 }
    class: critical
    remember: { after: 3, for: auto, by: [path, form.client_secret, form.client_id] }
  - name: account_not_usable
    when: { code: [api_key_expired, platform_api_key_expired, testmode_charges_only] }
    class: critical
  - name: payment_failed
    when: { status: 402 }
    class: business
  - name: business_rule
    when:
      status: 400
      code:
        - card_error
        - balance_insufficient
        - insufficient_funds
        - charge_already_captured
        - charge_already_refunded
        - charge_disputed
        - charge_expired_for_capture
    class: business

# The Node SDK sends the calls for every host to one address.
routes:
  - name: payments
    match:
      - /v1/payment_intents/{*rest}
      - /v1/charges/{*rest}
  - name: files
    match:
      - POST /v1/files
      - GET /v1/quotes/{quote}/pdf
    url: https://files.stripe.com
  - name: oauth # takes no idempotency key, and using a code twice revokes the connection
    match: [POST /oauth/token, POST /oauth/deauthorize]
    url: https://connect.stripe.com
    idempotency: off
  - name: meter_events
    match: POST /v2/billing/meter_event_stream
    url: https://meter-events.stripe.com

examples:
  - name: payment_failed
    request: &pay { method: POST, path: /v1/payment_intents }
    response:
      status: 402
      body: { error: { type: card_error, code: card_declined, message: Your card was declined. } }
    expect: { class: business, rule: payment_failed, resend: false }
  - name: business_rule
    request: { method: POST, path: /v1/refunds }
    response:
      status: 400
      body: { error: { type: invalid_request_error, code: charge_already_refunded, message: Already refunded. } }
    expect: { class: business, rule: business_rule }
  - name: rate_limit
    request: *pay
    response: { status: 429, body: { error: { type: invalid_request_error, code: rate_limit, message: Slow down. } } }
    expect: { class: throttled, rule: rate_limit, resend: true }
  - name: object_rate_limit
    request: *pay
    response:
      status: 429
      headers: { stripe-rate-limited-reason: resource-specific }
      body: { error: { type: invalid_request_error, code: rate_limit, message: Slow down. } }
    expect: { class: throttled, rule: object_rate_limit, resend: true }
  - name: lock_timeout
    request: *pay
    response:
      status: 429
      body: { error: { type: invalid_request_error, code: lock_timeout, message: The object is busy. } }
    expect: { class: transient, rule: lock_timeout, resend: true }
  - name: key_in_use
    request: *pay
    response:
      status: 409
      body: { error: { type: invalid_request_error, code: idempotency_key_in_use, message: The key is in use. } }
    expect: { class: transient, rule: key_in_use, resend: true }
  - name: key_in_use_uncoded
    request: *pay
    response: { status: 409, body: { error: { type: idempotency_error, message: Another in-progress request has this key. } } }
    expect: { class: transient, rule: key_in_use_uncoded, resend: true }
  - name: conflict
    request: *pay
    response: { status: 409, body: { error: { type: invalid_request_error, message: The object has changed. } } }
    expect: { class: transient, rule: conflict, resend: true }
  - name: dependency_failed
    request: { method: POST, path: /v2/billing/meter_event_stream }
    response: { status: 424, body: { error: { type: api_error, message: A dependency failed. } } }
    expect: { class: transient, rule: dependency_failed, resend: true }
  - name: bad_key
    request: *pay
    response: { status: 401, body: { error: { type: invalid_request_error, message: Unknown key. } } }
    expect: { class: critical, rule: bad_key }
  - name: account_not_usable
    request: *pay
    response:
      status: 400
      body: { error: { type: invalid_request_error, code: testmode_charges_only, message: Not yet live. } }
    expect: { class: critical, rule: account_not_usable }
  - name: server_error
    request: { method: POST, path: /v1/files }
    response: { status: 500, body: { error: { type: api_error, message: Something broke. } } }
    expect: { class: transient, resend: true }
  - name: server_error_on_oauth
    request: { method: POST, path: /oauth/token }
    response: { status: 500, body: { error: server_error } }
    expect: { class: transient, resend: false }
  - name: replayed_failure
    request: *pay
    response:
      status: 500
      headers: { idempotent-replayed: true }
      body: { error: { type: api_error, message: Something broke. } }
    expect: { class: transient, rule: replayed_failure, resend: false }
