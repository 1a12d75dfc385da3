# Azure OpenAI: learn.microsoft.com/azure/foundry/openai/how-to/quota
# Each resource has its own address, so give `url: https://NAME.openai.azure.com`.
extends: openai
sdk_path: /
sdk_env: AZURE_OPENAI_ENDPOINT
identity: [header.api-key, header.authorization, header.ocp-apim-subscription-key]
breaker: { per: [path.deployment, json.model] } # the v1 API names the deployment in the body
throttle: { per: [credential, path.deployment, json.model] }
usage: { model_from: [path.deployment, json.model, form.model] }
request_id_from: [header.apim-request-id, header.x-request-id]

rules:
  - name: content_filter
    when: { code: [content_filter, content_policy_violation] }
    class: business
  - name: access_denied # a firewall, a suspended resource, or keys that are switched off
    when: { status: 403, code: [403, Forbidden, AuthenticationTypeDisabled] }
    class: critical
  - name: no_such_deployment
    when: { code: DeploymentNotFound }
    class: permanent

routes:
  - name: chat
    match:
      - POST /openai/deployments/{deployment}/chat/completions
      - POST /openai/deployments/{deployment}/completions
  - name: responses
    match: POST /openai/responses
  - name: embeddings
    match: POST /openai/deployments/{deployment}/embeddings
  - name: compute
    match:
      - POST /openai/deployments/{deployment}/audio/{action}
      - POST /openai/deployments/{deployment}/images/{action}
      - POST /openai/responses/compact
      - POST /openai/v1/images/{action}

examples:
  - name: rate_limit
    request: &chat { method: POST, path: /openai/deployments/main/chat/completions }
    response: { status: 429, headers: { retry-after-ms: 6400 }, body: { error: { code: "429", message: Slow down. } } }
    expect: { class: throttled, rule: rate_limit, resend: true, wait: 6400ms }
  - name: quota_too_small
    request: *chat
    response: { status: 429, headers: { retry-after: 86400 }, body: { error: { code: "429", message: Slow down. } } }
    expect: { class: throttled, resend: false, wait: 24h }
  - name: wait_for_tokens
    request: *chat
    response:
      status: 429
      headers: { x-rate-limit-reset-tokens: 6 }
      body: { error: { code: "429", message: Slow down. } }
    expect: { class: throttled, resend: true, wait: 6s }
  - name: access_denied
    request: *chat
    response: { status: 403, body: { error: { code: "403", message: A firewall rule denies access. } } }
    expect: { class: critical, rule: access_denied }
  - name: content_filter
    request: *chat
    response: { status: 400, body: { error: { code: content_filter, message: The prompt was filtered. } } }
    expect: { class: business, rule: content_filter }
  - name: no_such_deployment
    request: *chat
    response: { status: 404, body: { error: { code: DeploymentNotFound, message: No such deployment. } } }
    expect: { class: permanent, rule: no_such_deployment }
  - name: conflict
    request: { method: POST, path: /openai/deployments/main/audio/speech }
    response: { status: 409 }
    expect: { class: transient, rule: conflict, resend: true }
  - name: server_error
    request: { method: POST, path: /openai/v1/embeddings }
    response: { status: 500, body: { error: { code: InternalServerError, message: Something broke. } } }
    expect: { class: transient, resend: true }
  - name: server_error_in_conversation
    request: { method: POST, path: /openai/v1/responses, body: { conversation: conv_1 } }
    response: { status: 500, body: { error: { code: InternalServerError, message: Something broke. } } }
    expect: { class: transient, resend: false }
