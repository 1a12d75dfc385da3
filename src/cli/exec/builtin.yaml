# What `seawall exec` serves when no policy is given.
log: { level: warn } # standard error is the app's too
upstreams:
  openai: { provider: openai }
  anthropic: { provider: anthropic }
  twilio: { provider: twilio, intercept: true }
  stripe: { provider: stripe }
  postmark: { provider: postmark }
