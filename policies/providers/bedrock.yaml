# Amazon Bedrock: docs.aws.amazon.com/bedrock/latest/userguide/troubleshooting-api-error-codes.html
# For a bearer key. A SigV4 signature covers the host, so it does not survive a changed base URL.
extends: openai # for its compatible endpoints
url: https://bedrock-runtime.${AWS_REGION:-us-east-1}.amazonaws.com
sdk_path: /
identity: [header.authorization, header.x-api-key]
breaker: { per: [path.model, json.model] }
throttle: { per: [credential, path.model, json.model] }
usage: { model_from: [path.model, json.model] }
stream: { binary_type: application/vnd.amazon.eventstream }
# A code may have a prefix or a suffix, so rules look inside it.
code_from: [header.x-amzn-errortype, json.__type, json.code, json.error.code, json.error.type, json.response.error.code]
message_from: [json.message, json.Message, json.error.message, json.response.error.message]
request_id_from: [header.x-amzn-requestid]
own_errors: { id_header: x-amzn-requestid, fields: { code: "{code}", message: "{message}" } }

rules:
  - name: daily_limit
    when: { status: 429, code: { contains: ThrottlingException }, message: per day }
    class: critical
    remember: { after: 3, for: auto, by: [path, body] } # a shorter call may still fit
  - name: model_not_ready # a 429 while an imported model is loaded
    when: { code: { contains: ModelNotReadyException } }
    class: transient
    processed: false
  - name: throttled # the second is a 400
    when: { code: { contains: [ThrottlingException, ServiceQuotaExceededException] } }
    class: throttled
  - name: model_failed
    when: { status: 424 }
    class: transient
  - name: form_not_filled
    when: { code: { contains: FTUFormNotFilled } }
    class: critical
  - name: form_not_filled_uncoded
    when: { status: 404, message: use case details }
    class: critical
  - name: subscribing # takes up to 15 minutes
    when: { code: { contains: MPAgreementBeingCreated } }
    class: transient
    processed: false
    retry: false
  - name: key_refused
    when: { status: 403, message: [api key, bearer token, security token] }
    class: critical
    remember: { after: 3, for: auto, by: [] }
  - name: access_denied # NotAuthorized is a 400
    when: { status: [400, 403], code: { contains: [AccessDenied, Marketplace, NotAuthorized, OptInRequired] } }
    class: critical
  - name: bad_request # in a stream it has no status to go by
    when: { code: { contains: ValidationException } }
    class: permanent

routes:
  - name: converse
    match:
      - POST /model/{model}/converse
      - POST /model/{model}/invoke
    effect: none
    write_unless: &harmless_tools
      - in: [json.mcp_servers, json.container, json.thread, json.additionalModelRequestFields.mcp_servers]
      - { in: json.toolConfig.tools, kinds: [toolSpec, cachePoint] }
      - in: [json.tools, json.additionalModelRequestFields.tools]
        kind_from: json.type
        unnamed: true
        kinds: [function, custom, "bash_{date}", "text_editor_{date}", "memory_{date}", "computer_{date}"]
    usage: &usage # `invoke` answers in each model's own terms
      from: json.usage
      input: [json.inputTokens, json.input_tokens, json.prompt_tokens]
      output: [json.outputTokens, json.output_tokens, json.completion_tokens]
      cache_read: [json.cacheReadInputTokens, json.cache_read_input_tokens]
      cache_write: [json.cacheWriteInputTokens, json.cache_creation_input_tokens]
      cache_in_input: false
      text_keys: [text, input]
  - name: converse_stream
    match: POST /model/{model}/converse-stream
    effect: none
    write_unless: *harmless_tools
    stream:
      asked_by: path
      preamble_events: messageStart
      closing_events: metadata
      closing_fields: json.stopReason
      own_error: &cut { type: modelStreamErrorException, message: "{message}", originalStatusCode: "{status}" }
    usage: *usage
  - name: invoke_stream # its events are each model's own, in base64, so none is known as the last
    match: POST /model/{model}/invoke-with-response-stream
    effect: none
    write_unless: *harmless_tools
    stream: { asked_by: path, own_error: *cut }
    usage: { from: json.usage } # only the prompt can be estimated
  - name: compute
    match:
      - POST /model/{model}/count-tokens
      - POST /guardrail/{guardrail}/version/{version}/apply
      - POST /guardrail-checks/invoke

examples:
  - name: throttled
    request: &converse { method: POST, path: /model/amazon.nova-lite-v1%3A0/converse }
    response:
      status: 429
      headers: { x-amzn-errortype: "ThrottlingException:http://internal.example/" }
      body: { message: Too many tokens. Please wait. }
    expect: { class: throttled, rule: throttled, resend: true }
  - name: service_quota
    request: *converse
    response: { status: 400, headers: { x-amzn-errortype: ServiceQuotaExceededException } }
    expect: { class: throttled, rule: throttled, resend: true }
  - name: daily_limit
    request: *converse
    response:
      status: 429
      headers: { x-amzn-errortype: ThrottlingException }
      body: { message: Too many tokens per day. }
    expect: { class: critical, rule: daily_limit }
  - name: model_not_ready
    request: *converse
    response: { status: 429, headers: { x-amzn-errortype: ModelNotReadyException } }
    expect: { class: transient, rule: model_not_ready, resend: true }
  - name: model_failed
    request: *converse
    response: { status: 424, headers: { x-amzn-errortype: ModelErrorException } }
    expect: { class: transient, rule: model_failed, resend: true }
  - name: model_timeout
    request: *converse
    response: { status: 408, headers: { x-amzn-errortype: ModelTimeoutException } }
    expect: { class: transient, resend: true }
  - name: form_not_filled
    request: *converse
    response: { status: 404, headers: { x-amzn-errortype: FTUFormNotFilled } }
    expect: { class: critical, rule: form_not_filled }
  - name: form_not_filled_uncoded
    request: *converse
    response: { status: 404, body: { message: Model use case details have not been submitted. } }
    expect: { class: critical, rule: form_not_filled_uncoded }
  - name: subscribing
    request: *converse
    response: { status: 403, headers: { x-amzn-errortype: MPAgreementBeingCreated } }
    expect: { class: transient, rule: subscribing, resend: false }
  - name: access_denied
    request: *converse
    response:
      status: 403
      headers: { x-amzn-errortype: AccessDeniedException }
      body: { message: The model is denied. }
    expect: { class: critical, rule: access_denied }
  - name: not_authorized
    request: *converse
    response: { status: 400, headers: { x-amzn-errortype: NotAuthorized } }
    expect: { class: critical, rule: access_denied }
  - name: key_refused
    request: *converse
    response: { status: 403, body: { Message: The API key is not valid. } }
    expect: { class: critical, rule: key_refused }
  - name: bad_request
    request: *converse
    response:
      status: 400
      headers: { x-amzn-errortype: ValidationException }
      body: { message: The input is too long. }
    expect: { class: permanent, rule: bad_request }
  - name: empty_stream
    request: { method: POST, path: /model/m/converse-stream }
    response: { status: 200, headers: { content-type: application/vnd.amazon.eventstream } }
    expect: { class: transient, resend: true }
  - name: server_error_on_invoke
    request: { method: POST, path: /model/m/invoke-with-response-stream }
    response: { status: 500 }
    expect: { class: transient, resend: true }
  - name: server_error_with_system_tool
    request:
      method: POST
      path: /model/m/converse
      body: { toolConfig: { tools: [{ systemTool: { name: any } }] } }
    response: { status: 500, headers: { x-amzn-errortype: InternalServerException } }
    expect: { class: transient, resend: false }
