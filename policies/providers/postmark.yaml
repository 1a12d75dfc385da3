# Postmark: postmarkapp.com/developer/api/overview
# Its codes look like HTTP statuses but are not: most arrive with a 422.
url: https://api.postmarkapp.com
intercept_note: not from Java, or from Node before 22.21
identity: [header.x-postmark-server-token, header.x-postmark-account-token]
idempotency: { handled_by: seawall }
hold_repeats: 90s
code_from: [header.x-pm-apierrorcode, json.ErrorCode, json.*.ErrorCode]
message_from: [json.Message]
own_errors:
  first_number: 990001
  fields: { ErrorCode: "{number}", Message: "{message} (correlation id {id})" }

rules:
  - name: inactive_recipient # suppressed on one stream, until someone lifts it
    when: { code: 406 }
    class: permanent
    remember: { after: 3, for: auto, by: [json.To, json.Cc, json.Bcc, json.MessageStream] }
    user_message: We cannot send email to this address.
  - name: bad_token
    when: { code: 10 }
    class: critical
    remember: { after: 3, for: auto, by: [] }
  - name: unauthorized
    when: { status: 401 }
    class: critical
  - name: sending_not_allowed # also an invalid server, and an IP address that is not listed
    when: { code: [405, 413, 422, 1480] }
    class: critical
    remember: { after: 3, for: auto, by: [path, json.MessageStream] }
  - name: approval_pending # not remembered: mail to the account's own domain still goes
    when: { code: 412 }
    class: critical
  - name: maintenance
    when: { code: 100 }
    class: transient
    processed: false

routes:
  - name: send
    match: [POST /email, POST /email/withTemplate]
    lookup: # only with `settle.marker`: the list shows no mail's body
      marker: { in: json.Metadata.seawall, limit: 10, found_in: json.Metadata.seawall }
      list: /messages/outbound?count=10&offset=0&metadata_seawall={marker}&messagestream={json.MessageStream?}
      items: json.Messages
      answer: { To: "{json.To}", SubmittedAt: "{record.ReceivedAt}", MessageID: "{record.MessageID}", ErrorCode: 0, Message: OK }
  - name: batch # a 200 with a code for each mail; if any was sent, it is a success
    match: [POST /email/batch, POST /email/batchWithTemplates]
    rules:
      - name: batch_not_allowed
        when: { status: 200, json.*.ErrorCode: { not: 0 }, code: [10, 405, 412, 413, 422, 1480] }
        class: critical
      - name: batch_refused
        when: { status: 200, json.*.ErrorCode: { not: 0 } }
        class: permanent
  - name: validate
    match: POST /templates/validate
    effect: none

examples:
  - name: inactive_recipient
    request: &send { method: POST, path: /email }
    response: { status: 422, body: { ErrorCode: 406, Message: The address is inactive. } }
    expect: { class: permanent, rule: inactive_recipient }
  - name: bad_token
    request: *send
    response: { status: 401, body: { ErrorCode: 10, Message: Unknown token. } }
    expect: { class: critical, rule: bad_token }
  - name: unauthorized
    request: *send
    response: { status: 401 }
    expect: { class: critical, rule: unauthorized }
  - name: sending_not_allowed
    request: *send
    response: { status: 422, body: { ErrorCode: 405, Message: Sending is blocked. } }
    expect: { class: critical, rule: sending_not_allowed }
  - name: approval_pending
    request: *send
    response: { status: 422, body: { ErrorCode: 412, Message: Approval is pending. } }
    expect: { class: critical, rule: approval_pending }
  - name: rate_limit
    request: *send
    response: { status: 429, body: { ErrorCode: 429, Message: Slow down. } }
    expect: { class: throttled, resend: true }
  - name: maintenance
    request: *send
    response: { status: 503, body: { ErrorCode: 100, Message: Down for maintenance. } }
    expect: { class: transient, rule: maintenance, resend: true }
  - name: server_error
    request: *send
    response: { status: 500, body: { ErrorCode: 101, Message: Something broke. } }
    expect: { class: transient, resend: false }
  - name: batch_partly_sent
    request: &batch { method: POST, path: /email/batch }
    response: { status: 200, body: [{ ErrorCode: 406 }, { ErrorCode: 0 }] }
    expect: { class: success }
  - name: batch_refused
    request: *batch
    response: { status: 200, body: [{ ErrorCode: 406 }, { ErrorCode: 300 }] }
    expect: { class: permanent, rule: batch_refused }
  - name: batch_not_allowed
    request: *batch
    response: { status: 200, body: [{ ErrorCode: 405 }, { ErrorCode: 405 }] }
    expect: { class: critical, rule: batch_not_allowed }
  - name: validate
    request: { method: POST, path: /templates/validate }
    response: { status: 500, body: { ErrorCode: 101, Message: Something broke. } }
    expect: { class: transient, resend: true }
