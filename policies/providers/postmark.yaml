# Postmark: postmarkapp.com/developer/api/overview
# Its codes look like HTTP statuses but are not: most arrive with a 422.
url: https://api.postmarkapp.com
identity: [header.x-postmark-server-token, header.x-postmark-account-token]
idempotency: { handled_by: seawall }
code_from: [header.x-pm-apierrorcode, json.ErrorCode, json.*.ErrorCode]
message_from: [json.Message]
own_errors:
  first_number: 990001
  fields: { ErrorCode: "{number}", Message: "{message} (correlation id {id})" }

rules:
  - name: inactive_recipient # suppressed on one stream, until someone lifts it
    when: { code: 406 }
    class: permanent
    remember: { after: 3, for: 10s, by: [json.To, json.Cc, json.Bcc, json.MessageStream] }
    user_message: We cannot send email to this address.
  - name: bad_token
    when: { code: 10 }
    class: critical
    remember: { after: 3, for: 10s, by: [] }
  - name: unauthorized
    when: { status: 401 }
    class: critical
  - name: sending_not_allowed
    when: { code: [405, 413] }
    class: critical
    remember: { after: 3, for: 10s, by: [path, json.MessageStream] }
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
  - name: batch # a 200 with a code for each mail; if any was sent, it is a success
    match: [POST /email/batch, POST /email/batchWithTemplates]
    rules:
      - name: batch_not_allowed
        when: { status: 200, json.*.ErrorCode: { not: 0 }, code: [10, 405, 412, 413] }
        class: critical
      - name: batch_refused
        when: { status: 200, json.*.ErrorCode: { not: 0 } }
        class: permanent
