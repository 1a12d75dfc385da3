# yaml-language-server: $schema=policy.schema.json
# Give the SDK the base URL http://127.0.0.1:7410/openai/v1. It goes on sending its own key.
# `seawall preset openai` prints what `provider` brings; any of its keys can be written here.
upstreams:
  openai:
    provider: openai
    # Calls are paced by the limits that OpenAI reports. To stay under a share of them:
    # rate_limit:
    #   - { requests: 500/min, per: [credential, json.model] }
    #   - { tokens: 200000/min, per: [credential, json.model] }
