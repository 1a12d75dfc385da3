# The image's default policy. In a container, loopback is out of other containers' reach.
listen: 0.0.0.0:7410
admin: { listen: 0.0.0.0:7411, token: "${SEAWALL_ADMIN_TOKEN:-}" }

upstreams:
  openai: { provider: openai }
  anthropic: { provider: anthropic }
  twilio: { provider: twilio }
  stripe: { provider: stripe }
  postmark: { provider: postmark }
