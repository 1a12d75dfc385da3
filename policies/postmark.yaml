# yaml-language-server: $schema=policy.schema.json
# Served under http://127.0.0.1:7410/postmark; examples/ shows how each SDK is pointed there.
# `seawall preset postmark` prints what `provider` brings; any of its keys can be written here.
upstreams:
  postmark:
    provider: postmark
    # To accept mail sent with `Prefer: respond-async` during an outage, and keep what fails:
    # queue: { expires_after: 6h }
    # dead_letter: true
