# Twilio: twilio.com/docs/api/errors
url: https://api.twilio.com
hosts: ["*.twilio.com"]
intercept_note: not from Java, or from Python's async client
identity: [header.authorization]
timeout: { attempt: 25s, total: 25s } # the Node SDK quits at 30 s; a write that has been sent is not cut
idempotency: { handled_by: seawall, account_from: [path.account] }
hold_repeats: 90s
code_from: [header.x-twilio-error-code, json.code, xml.TwilioResponse.RestException.Code]
message_from: [json.message, json.detail, xml.TwilioResponse.RestException.Message]
request_id_from: [header.twilio-request-id]
own_errors:
  first_number: 990001
  fields: { code: "{number}", message: "{message}", details: { correlationId: "{id}" } }

rules:
  # One recipient.
  - name: invalid_number # also given for a send to oneself, so the sender counts
    when: { code: 21211 }
    class: permanent
    remember: { for: 1h, by: [form.To, form.From, form.MessagingServiceSid, form.Channel] }
    user_message: This phone number is not valid.
  - name: not_a_mobile
    when: { code: 21614 }
    class: permanent
    remember: { for: 1h, by: [form.To, form.Channel] }
    user_message: This phone number cannot receive text messages.
  - name: opted_out # until they text START
    when: { code: 21610 }
    class: permanent
    remember: &per_pair { after: 3, for: auto, by: [form.To, form.From, form.MessagingServiceSid] }
    user_message: This phone number has opted out of our messages.
  - name: no_route
    when: { code: 21612 }
    class: permanent
    remember: *per_pair
  - name: recipient_not_enabled # geo permissions, or a trial account
    when: { code: [21408, 21608] }
    class: permanent
    remember: &per_recipient { after: 3, for: auto, by: [form.To, form.Channel] }
  - name: verification_blocked # landline, country, suspected fraud
    when: { code: [60205, 60605, 60410] }
    class: permanent
    remember: *per_recipient
  - name: too_many_tries # a 429 about one verification, which expires in 10 minutes
    when: { code: [60202, 60203] }
    class: business
    user_message: Too many attempts. Please try again in 10 minutes.
  - name: too_many_codes # a 429 about one authenticator, which no wait mends
    when: { code: [60308, 60310] }
    class: business
  - name: recipient_busy
    when: { code: 60212 }
    class: throttled
    pause: [form.To]

  # One sender, or one request.
  - name: sender_queue_full
    when: { code: 21611 }
    class: throttled
    pause: [form.From, form.MessagingServiceSid]
  - name: bad_sender
    when: { code: [21212, 21266, 21606, 21659, 21660] }
    class: permanent

  # The account.
  - name: account_inactive
    when: { code: [10001, 20005] }
    class: critical
    remember: &per_account { after: 3, for: auto, by: [] }
  - name: daily_limit # or the hourly one
    when: { code: [63038, 60728] }
    class: critical
    remember: *per_account
  - name: bad_credentials
    when: { code: 20003 }
    class: critical
    remember: *per_account
  - name: unauthorized
    when: { status: 401 }
    class: critical
  - name: too_many_requests
    when: { code: 20429 }
    class: throttled
  - name: unavailable # unlike 20500, after which a text may have gone out
    when: { code: 20503 }
    class: transient
    processed: false

routes:
  - name: messages
    match:
      - POST /2010-04-01/Accounts/{account}/Messages.json
      - POST /2010-04-01/Accounts/{account}/Messages
    lookup: # by content: a text can carry no marker. One that is still queued has no date to filter by
      list: "{path}?To={form.To}&PageSize=100"
      items: json.messages
      match:
        json.to: "{form.To}"
        json.from: "{form.From?}"
        json.body: ["{form.Body}", "Sent from your Twilio trial account - {form.Body}"]
        json.direction: [outbound-api, ""]
      id: json.sid
      created: json.date_created
      status: 201
  - name: calls
    match:
      - POST /2010-04-01/Accounts/{account}/Calls.json
      - POST /2010-04-01/Accounts/{account}/Calls
  - name: payments # the form must carry an IdempotencyKey, which Twilio honours
    match:
      - POST /2010-04-01/Accounts/{account}/Calls/{call}/Payments.json
      - POST /2010-04-01/Accounts/{account}/Calls/{call}/Payments
      - POST /2010-04-01/Accounts/{account}/Calls/{call}/Payments/{payment}
    effect: idempotent
  - name: account
    match:
      - /2010-04-01/Accounts/{account}.json
      - /2010-04-01/Accounts/{account}/{*rest}
  - name: verify
    match:
      - POST /v2/Services/{service}/Verifications
      - POST /v2/Services/{service}/VerificationCheck
    rules:
      - name: verify_rate_limit # here 20429 may be a limit on one number
        when: { code: 20429 }
        class: throttled
        pause: [form.To, form.VerificationSid]

examples:
  - name: invalid_number
    request: &text { method: POST, path: /2010-04-01/Accounts/AC1/Messages.json }
    response: { status: 400, body: { code: 21211, message: Invalid To number. } }
    expect: { class: permanent, rule: invalid_number, resend: false }
  - name: not_a_mobile
    request: *text
    response: { status: 400, body: { code: 21614, message: Not a mobile number. } }
    expect: { class: permanent, rule: not_a_mobile }
  - name: opted_out
    request: *text
    response: { status: 400, body: { code: 21610, message: The recipient replied STOP. } }
    expect: { class: permanent, rule: opted_out }
  - name: no_route
    request: *text
    response: { status: 400, body: { code: 21612, message: No route to this number. } }
    expect: { class: permanent, rule: no_route }
  - name: recipient_not_enabled
    request: *text
    response: { status: 400, body: { code: 21408, message: This country is not enabled. } }
    expect: { class: permanent, rule: recipient_not_enabled }
  - name: verification_blocked
    request: &verify { method: POST, path: /v2/Services/VA1/Verifications }
    response: { status: 403, body: { code: 60205, message: A landline takes no texts. } }
    expect: { class: permanent, rule: verification_blocked }
  - name: too_many_tries
    request: *verify
    response: { status: 429, body: { code: 60203, message: Too many codes were sent. } }
    expect: { class: business, rule: too_many_tries, resend: false }
  - name: too_many_codes
    request: { method: POST, path: /v2/Services/VA1/Entities/a/Challenges/YC1 }
    response: { status: 429, body: { code: 60308, message: Too many wrong codes. } }
    expect: { class: business, rule: too_many_codes, resend: false }
  - name: recipient_busy
    request: *verify
    response: { status: 429, body: { code: 60212, message: Too many calls for this number. } }
    expect: { class: throttled, rule: recipient_busy, resend: true }
  - name: verify_rate_limit
    request: *verify
    response: { status: 429, body: { code: 20429, message: Too many requests. } }
    expect: { class: throttled, rule: verify_rate_limit, resend: true }
  - name: sender_queue_full
    request: *text
    response: { status: 429, body: { code: 21611, message: The queue is full. } }
    expect: { class: throttled, rule: sender_queue_full, resend: true }
  - name: bad_sender
    request: *text
    response: { status: 400, body: { code: 21606, message: This From cannot send texts. } }
    expect: { class: permanent, rule: bad_sender }
  - name: account_inactive
    request: *text
    response: { status: 403, body: { code: 20005, message: The account is inactive. } }
    expect: { class: critical, rule: account_inactive }
  - name: daily_limit
    request: *text
    response: { status: 429, body: { code: 63038, message: The daily limit is spent. } }
    expect: { class: critical, rule: daily_limit, resend: false }
  - name: bad_credentials
    request: { method: POST, path: /2010-04-01/Accounts/AC1/Calls }
    response: { status: 401, body: <TwilioResponse><RestException><Code>20003</Code></RestException></TwilioResponse> }
    expect: { class: critical, rule: bad_credentials }
  - name: unauthorized
    request: { method: GET, path: /2010-04-01/Accounts/AC1/Keys.json }
    response: { status: 401 }
    expect: { class: critical, rule: unauthorized }
  - name: too_many_requests
    request: *text
    response: { status: 429, body: { code: 20429, message: Too many requests. } }
    expect: { class: throttled, rule: too_many_requests, resend: true }
  - name: unavailable
    request: *text
    response: { status: 503, body: { code: 20503, message: Down for a moment. } }
    expect: { class: transient, rule: unavailable, resend: true }
  - name: server_error
    request: *text
    response: { status: 500, body: { code: 20500, message: Something broke. } }
    expect: { class: transient, resend: false }
  - name: server_error_on_payment
    request: { method: POST, path: /2010-04-01/Accounts/AC1/Calls/CA1/Payments.json }
    response: { status: 500, body: { code: 20500, message: Something broke. } }
    expect: { class: transient, resend: true }
