# yaml-language-server: $schema=policy.schema.json
# Rewrite https://HOST.twilio.com/ to http://127.0.0.1:7410/HOST.twilio.com/, as examples/ does.
# `seawall preset twilio` prints what `provider` brings; any of its keys can be written here.
upstreams:
  twilio:
    provider: twilio
    # To pace each sender, and send the same text only once in a minute:
    # routes:
    #   - name: messages
    #     rate_limit: { requests: 1/s, burst: 10, per: [form.From] }
    #     dedupe: { window: 1m, by: [form.To, form.Body] }
