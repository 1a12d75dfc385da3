# Critical alerts page through PagerDuty; warnings go to Slack.
route:
  receiver: chat
  group_by: [alertname, namespace, job, upstream]
  group_wait: 30s
  group_interval: 5m
  repeat_interval: 12h
  routes:
    - matchers: [severity = critical]
      receiver: page
      group_wait: 10s

inhibit_rules:
  - source_matchers: [alertname = SeawallFailureRateHigh]
    target_matchers: [alertname = SeawallFailureRateElevated]
    equal: [namespace, job, upstream]

receivers:
  - name: page
    pagerduty_configs:
      - routing_key_file: /etc/alertmanager/secrets/pagerduty-routing-key
        severity: critical
        description: "{{ (index .Alerts 0).Annotations.summary }}{{ with .GroupLabels.job }} ({{ . }}){{ end }}"
        class: "{{ .GroupLabels.alertname }}"
        component: "{{ .GroupLabels.upstream }}"
        links:
          - href: "{{ .CommonAnnotations.runbook_url }}"
            text: Runbook

  - name: chat
    slack_configs:
      - api_url_file: /etc/alertmanager/secrets/slack-webhook
        send_resolved: true
        title: "[{{ .Status }}] {{ .GroupLabels.alertname }} ({{ .GroupLabels.job }})"
        title_link: "{{ .CommonAnnotations.runbook_url }}"
        text: |-
          {{ range .Alerts }}*{{ .Annotations.summary }}*: {{ .Annotations.description }}
          {{ end }}
