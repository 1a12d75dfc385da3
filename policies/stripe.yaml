# yaml-language-server: $schema=policy.schema.json
# Served under http://127.0.0.1:7410/stripe; examples/ shows how each SDK is pointed there.
# `seawall preset stripe` prints what `provider` brings; any of its keys can be written here.
upstreams:
  stripe:
    provider: stripe
    page: true # an open breaker means that nobody can pay
    # For an SDK that takes a host and a port but no path:
    # listen: 127.0.0.1:7412
