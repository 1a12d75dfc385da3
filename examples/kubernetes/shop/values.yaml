image: "" # your app's image
replicas: 3

seawall:
  mode: sidecar
  image:
    repository: "" # where you pushed seawall's image
  store:
    type: redis
    keyFrom: { name: shop-secrets, key: store-key }
    redis:
      urlFrom: { name: shop-secrets, key: redis-url }
  admin:
    tokenFrom: { name: shop-secrets, key: admin-token }
  policy:
    upstreams:
      openai: { provider: openai }
      stripe: { provider: stripe, page: true }
      twilio:
        provider: twilio
        intercept: true
        rate_limit: { requests: 100/s }
        queue: {}
