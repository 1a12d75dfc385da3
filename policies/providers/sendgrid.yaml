# SendGrid: twilio.com/docs/sendgrid/api-reference
# Its errors carry no machine code.
url: https://api.sendgrid.com
hosts: [api.sendgrid.com, api.eu.sendgrid.com]
identity: [header.authorization, header.on-behalf-of]
throttle: { per: [credential, path] } # each endpoint has its own limit
idempotency: { handled_by: seawall }
hold_repeats: 90s
message_from: [json.errors.*.message]
request_id_from: [header.x-message-id]
own_errors:
  fields: { errors: [{ message: "{message} (correlation id {id})", field: null, help: null }] }

rules:
  - name: no_credit
    when: { message: [maximum credits exceeded, exceeded your messaging limits] }
    class: critical
    remember: { after: 3, for: auto, by: [path, body] } # a mail to fewer people may still fit
  - name: bad_key
    when: { status: 401 }
    class: critical
    remember: { after: 3, for: auto, by: [] }
  - name: unverified_sender # one From address, not the account
    when: { status: 403, json.errors.*.field: from }
    class: permanent
    remember: { after: 3, for: auto, by: [json.from.email, json.personalizations.*.from.email] }

routes:
  - name: send
    match: POST /v3/mail/send
    rules:
      - name: may_not_send # the key lacks the scope, or the IP address is not listed
        when: { status: 403, message: [access forbidden, not whitelisted] }
        class: critical
  - name: search
    match:
      - POST /v3/logs
      - POST /v3/marketing/contacts/batch
      - POST /v3/marketing/contacts/search
      - POST /v3/marketing/contacts/search/{*by}
      - POST /v3/marketing/singlesends/search
      - POST /v3/contactdb/recipients/search
      - POST /v3/asm/groups/{group}/suppressions/search
    effect: none

examples:
  - name: no_credit
    request: &send { method: POST, path: /v3/mail/send }
    response: { status: 401, body: { errors: [{ message: Maximum credits exceeded, field: null }] } }
    expect: { class: critical, rule: no_credit }
  - name: bad_key
    request: *send
    response: { status: 401, body: { errors: [{ message: Unknown key., field: null }] } }
    expect: { class: critical, rule: bad_key }
  - name: unverified_sender
    request: *send
    response: { status: 403, body: { errors: [{ message: The sender is not verified., field: from }] } }
    expect: { class: permanent, rule: unverified_sender }
  - name: rate_limit
    request: *send
    response:
      status: 429
      headers: { date: "Tue, 01 Sep 2026 12:00:00 GMT", x-ratelimit-remaining: 0, x-ratelimit-reset: 1788264020 }
      body: { errors: [{ message: Slow down., field: null }] }
    expect: { class: throttled, resend: true, wait: 20s }
  - name: server_error
    request: *send
    response: { status: 500, body: { errors: [{ message: Something broke., field: null }] } }
    expect: { class: transient, resend: false }
  - name: may_not_send
    request: *send
    response: { status: 403, body: { errors: [{ message: access forbidden, field: null }] } }
    expect: { class: critical, rule: may_not_send }
  - name: server_error_on_search
    request: { method: POST, path: /v3/marketing/contacts/search }
    response: { status: 500 }
    expect: { class: transient, resend: true }
