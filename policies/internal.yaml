# yaml-language-server: $schema=policy.schema.json
# A service of your own, with no preset. Served under http://127.0.0.1:7410/users.
upstreams:
  users:
    url: ${USERS_URL:-http://127.0.0.1:8080}
    timeout: { attempt: 5s, total: 15s }
    concurrency: { max: 100, max_waiting: 1000 }

    rules:
      - name: no_such_address
        when: { code: bad_address }
        class: permanent
        remember: { for: 1h, by: [json.address] }
      - name: read_only # refused before anything is written, so even a POST may go again
        when: { status: 503, code: read_only }
        class: transient
        processed: false

    routes:
      - name: search
        match: POST /v1/teams/{team}/search
        effect: none # a POST that only reads
        fallback: { stale: 10m }

    examples:
      - name: bad_address
        request: { method: POST, path: /v1/invites }
        response: { status: 422, body: { error: { code: bad_address } } }
        expect: { class: permanent, rule: no_such_address }
      - name: invite_during_maintenance
        request: { method: POST, path: /v1/invites }
        response: { status: 503, body: { error: { code: read_only } } }
        expect: { class: transient, rule: read_only, resend: true }
      - name: invite_may_have_gone_out
        request: { method: POST, path: /v1/invites }
        response: { status: 500 }
        expect: { class: transient, resend: false }
      - name: search_is_retried
        request: { method: POST, path: /v1/teams/7/search }
        response: { status: 500 }
        expect: { class: transient, resend: true }
