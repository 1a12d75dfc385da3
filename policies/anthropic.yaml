# yaml-language-server: $schema=policy.schema.json
# Give the SDK the base URL http://127.0.0.1:7410/anthropic. It goes on sending its own key.
# `seawall preset anthropic` prints what `provider` brings; any of its keys can be written here.
upstreams:
  anthropic:
    provider: anthropic
    # To bound the calls in flight, and keep the rest in line:
    # concurrency: { max: 50, max_waiting: 1000 }
