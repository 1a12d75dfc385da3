# SendGrid: twilio.com/docs/sendgrid/api-reference
# Its errors carry no machine code.
url: https://api.sendgrid.com
hosts: [api.sendgrid.com, api.eu.sendgrid.com]
identity: [header.authorization, header.on-behalf-of]
throttle: { per: [credential, path] } # each endpoint has its own limit
idempotency: { handled_by: seawall }
message_from: [json.errors.*.message]
request_id_from: [header.x-message-id]
own_errors:
  fields: { errors: [{ message: "{message} (correlation id {id})", field: null, help: null }] }

rules:
  - name: no_credit
    when: { message: Maximum credits exceeded }
    class: critical
    remember: { after: 3, for: 10s, by: [path, body] } # a mail to fewer people may still fit
  - name: bad_key
    when: { status: 401 }
    class: critical
    remember: { after: 3, for: 10s, by: [] }
  - name: unverified_sender # one From address, not the account
    when: { status: 403, json.errors.*.field: from }
    class: permanent
    remember: { after: 3, for: 10s, by: [json.from.email, json.personalizations.*.from.email] }

routes:
  - name: send
    match: POST /v3/mail/send
