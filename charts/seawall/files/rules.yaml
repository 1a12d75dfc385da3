# Prometheus rules for seawall: a plain rule file, which the chart also wraps in a PrometheusRule.
# They need Prometheus 2.42 or later, a scrape at least every 30 seconds, and a job whose name
# ends in "seawall". Replicas are judged together, by job.
groups:
  - name: seawall-calls
    interval: 30s
    rules:
      - record: class:seawall_requests:increase2m
        expr: sum by (namespace, job, upstream, class) (increase(seawall_requests_total[2m]))

      - record: class:seawall_requests:increase5m
        expr: sum by (namespace, job, upstream, class) (increase(seawall_requests_total[5m]))

      - record: class:seawall_requests:increase15m
        expr: sum by (namespace, job, upstream, class) (increase(seawall_requests_total[15m]))

      - record: upstream:seawall_failures:ratio2m
        expr: |
          sum without (class) (class:seawall_requests:increase2m{class=~"transient|throttled|critical"})
            / (sum without (class) (class:seawall_requests:increase2m) > 0)

      - record: upstream:seawall_failures:ratio5m
        expr: |
          sum without (class) (class:seawall_requests:increase5m{class=~"transient|throttled|critical"})
            / (sum without (class) (class:seawall_requests:increase5m) > 0)

      - record: upstream:seawall_slow_after_seconds:max
        expr: max by (namespace, job, upstream) (seawall_slow_after_seconds)

      - record: upstream:seawall_latency_seconds:p99_2m
        expr: histogram_quantile(0.99, sum by (namespace, job, upstream, le) (rate(seawall_request_duration_seconds_bucket[2m])))

      - record: upstream:seawall_latency_seconds:p99_5m
        expr: histogram_quantile(0.99, sum by (namespace, job, upstream, le) (rate(seawall_request_duration_seconds_bucket[5m])))

      - record: upstream:seawall_failures:increase15m
        expr: sum without (class) (class:seawall_requests:increase15m{class=~"transient|throttled|critical"})

      # A blip stays in a five-minute window for long enough to satisfy "for: 5m", while a two-minute
      # window misses sparse calls and trouble that comes in bursts. So the next three alerts ask
      # for a bad two minutes, or two bad fives in a row.
      - alert: SeawallFailureRateHigh
        expr: |
          (
            upstream:seawall_failures:ratio2m > 0.02
            or upstream:seawall_failures:ratio5m > 0.02 and upstream:seawall_failures:ratio5m offset 5m > 0.02
          ) and upstream:seawall_failures:increase15m >= 5
        for: 5m
        keep_firing_for: 5m
        labels: { severity: critical }
        annotations:
          summary: Over 2% of calls to {{ $labels.upstream }} are failing
          description: "{{ $value | humanizePercentage }} failed, after retries."
          runbook_url: docs/alerts.md#seawallfailureratehigh

      - alert: SeawallFailureRateElevated
        expr: |
          (
            upstream:seawall_failures:ratio2m > 0.005
            or upstream:seawall_failures:ratio5m > 0.005 and upstream:seawall_failures:ratio5m offset 5m > 0.005
          ) and upstream:seawall_failures:increase15m >= 5
        for: 5m
        keep_firing_for: 5m
        labels: { severity: warning }
        annotations:
          summary: Over 0.5% of calls to {{ $labels.upstream }} are failing
          description: "{{ $value | humanizePercentage }} failed, after retries."
          runbook_url: docs/alerts.md#seawallfailurerateelevated

      - alert: SeawallUpstreamSlow
        expr: |
          (
            upstream:seawall_latency_seconds:p99_2m > upstream:seawall_slow_after_seconds:max
            or upstream:seawall_latency_seconds:p99_5m > upstream:seawall_slow_after_seconds:max
              and upstream:seawall_latency_seconds:p99_5m offset 5m > upstream:seawall_slow_after_seconds:max
          ) and sum without (class) (class:seawall_requests:increase15m) >= 5
        for: 5m
        keep_firing_for: 5m
        labels: { severity: critical }
        annotations:
          summary: Calls to {{ $labels.upstream }} are slow
          description: p99 is {{ $value | humanizeDuration }}, above the upstream's slow_after.
          runbook_url: docs/alerts.md#seawallupstreamslow

      - alert: SeawallThrottled
        expr: |
          sum by (namespace, job, upstream) (
            increase(seawall_attempts_total{class="throttled"}[5m])
            or increase(seawall_shielded_total{reason="rate_limited"}[5m])
          ) / (sum without (class) (class:seawall_requests:increase5m) > 0) > 0.01
        for: 15m
        keep_firing_for: 5m
        labels: { severity: warning }
        annotations:
          summary: Calls to {{ $labels.upstream }} keep being throttled
          description: Throttles amount to {{ $value | humanizePercentage }} of calls.
          runbook_url: docs/alerts.md#seawallthrottled

      - alert: SeawallPermanentErrorsJumped
        expr: |
          sum without (class) (class:seawall_requests:increase5m{class="permanent"} >= 10)
            / sum without (class) (class:seawall_requests:increase5m)
          > 0.02 + 2 *
          sum without (class) (sum_over_time(class:seawall_requests:increase5m{class="permanent"}[1d] offset 30m))
            / sum without (class) (sum_over_time(class:seawall_requests:increase5m[1d] offset 30m))
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.upstream }} rejects many more calls than usual"
          description: "{{ $value | humanizePercentage }} of calls end in a permanent error, over twice the past day's share."
          runbook_url: docs/alerts.md#seawallpermanenterrorsjumped

  # Here a single count matters, and increase() is blind to a series' first sample. So each alert
  # takes the whole value of a series whose process has just started, or which was missing from an
  # earlier scrape. A series that is new only to Prometheus meets neither condition.
  - name: seawall-events
    interval: 30s
    rules:
      - alert: SeawallCriticalError
        expr: sum by (namespace, job, upstream, rule) (seawall_critical_errors) > 0
        for: 30s
        keep_firing_for: 10m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.upstream }} needs a person: {{ $labels.rule }}"
          description: The provider gave an error that no retry can mend, such as a bad key or no credit.
          runbook_url: docs/alerts.md#seawallcriticalerror

      - alert: SeawallBulkheadExhausted
        expr: |
          sum by (namespace, job, upstream) (
            (seawall_shielded_total{reason="overloaded"} and on (job, instance) time() - process_start_time_seconds < 300)
            or (seawall_shielded_total{reason="overloaded"} unless seawall_shielded_total{reason="overloaded"} offset 5m)
              and on (job, instance) seawall_policy_reload_ok offset 5m
            or increase(seawall_shielded_total{reason="overloaded"}[5m])
          ) > 0
        labels: { severity: critical }
        annotations:
          summary: No slot is free for calls to {{ $labels.upstream }}
          description: seawall is refusing calls as overloaded.
          runbook_url: docs/alerts.md#seawallbulkheadexhausted

      # A few queued calls die of what they ask, such as a text to a number that does not exist.
      - alert: SeawallQueuedCallsDying
        expr: |
          (
            sum by (namespace, job, upstream) (increase(seawall_queue_dead_total[15m])) >= 5
          ) > 0.02 * sum without (class) (class:seawall_requests:increase15m)
        labels: { severity: warning }
        annotations:
          summary: Queued calls to {{ $labels.upstream }} are dying
          description: About {{ $value | printf "%.0f" }} became dead letters in 15 minutes. Their callers were told 202.
          runbook_url: docs/alerts.md#seawallqueuedcallsdying

      - alert: SeawallBreakerOpened
        expr: |
          sum by (namespace, job, upstream) (
            (seawall_breaker_opened_total and on (job, instance) time() - process_start_time_seconds < 300)
            or (seawall_breaker_opened_total unless seawall_breaker_opened_total offset 5m)
              and on (job, instance) seawall_policy_reload_ok offset 5m
            or increase(seawall_breaker_opened_total[5m])
          ) > 0
        labels: { severity: warning }
        annotations:
          summary: A breaker for {{ $labels.upstream }} opened
          description: Calls fail at once, or fall back, until a probe succeeds.
          runbook_url: docs/alerts.md#seawallbreakeropened

      - alert: SeawallUnroutedCalls
        expr: |
          sum by (namespace, job, code) (
            (seawall_unrouted_total{code=~"unknown_upstream|forbidden|bad_request"}
              and on (job, instance) time() - process_start_time_seconds < 300)
            or increase(seawall_unrouted_total{code=~"unknown_upstream|forbidden|bad_request"}[5m])
          ) > 0
        labels: { severity: warning }
        annotations:
          summary: "Calls reach seawall but no upstream: {{ $labels.code }}"
          description: They are refused, and no failure rate counts them. A base URL is probably wrong.
          runbook_url: docs/alerts.md#seawallunroutedcalls

  - name: seawall-state
    interval: 30s
    rules:
      # Half open counts as open, since a failing breaker goes to and fro. Each replica is timed
      # alone: in a large fleet, brief openings could overlap without end.
      - alert: SeawallBreakerStuckOpen
        expr: |
          count by (namespace, job, upstream) (
            seawall_breaker_state{state="closed"} == 0
            and seawall_breaker_state{state="closed"} offset 2m == 0
            and max_over_time(seawall_breaker_state{state="closed"}[2m]) == 0
            and on (job, instance, upstream) seawall_upstream_info{page="true"}
          )
        labels: { severity: critical }
        annotations:
          summary: The breaker for {{ $labels.upstream }} has been open for over 2 minutes
          description: "Replicas affected: {{ $value }}."
          runbook_url: docs/alerts.md#seawallbreakerstuckopen

      - alert: SeawallDown
        expr: up{job=~".*seawall"} == 0 or absent(up{job=~".*seawall"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: seawall is down
          description: "{{ with or $labels.pod $labels.instance }}{{ . }} does not answer scrapes.{{ else }}Prometheus finds no seawall to scrape.{{ end }}"
          runbook_url: docs/alerts.md#seawalldown

      - alert: SeawallStoreDown
        expr: count by (namespace, job) (seawall_store_up == 0)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: seawall cannot use its store
          description: "Keyed writes and enqueues are refused. Replicas affected: {{ $value }}."
          runbook_url: docs/alerts.md#seawallstoredown

      - alert: SeawallStoreLostData
        expr: time() - max by (namespace, job) (seawall_store_data_loss_timestamp_seconds) < 15 * 60
        labels: { severity: critical }
        annotations:
          summary: Redis has lost data that seawall stored
          description: The replicas restore what they remember. Check whether that was all.
          runbook_url: docs/alerts.md#seawallstorelostdata

      # Replicas that share Redis all report the same letters, so they are not added up.
      - alert: SeawallDeadLetters
        expr: max by (namespace, job) (sum without (upstream) (seawall_dead_letters)) > 100
        labels: { severity: warning }
        annotations:
          summary: Over 100 dead letters are waiting for a person
          description: The store holds {{ $value }}.
          runbook_url: docs/alerts.md#seawalldeadletters

      # The wait lets a repeat or a look at the provider take one off the list.
      - alert: SeawallUnknownOutcomes
        expr: max by (namespace, job, upstream) (seawall_unknown_outcomes) > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: Writes to {{ $labels.upstream }} may or may not have happened
          description: At least {{ $value }} must be checked with the provider.
          runbook_url: docs/alerts.md#seawallunknownoutcomes

      - alert: SeawallReloadFailed
        expr: count by (namespace, job) (seawall_policy_reload_ok == 0)
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: seawall refused a policy edit
          description: "The old policy still serves, but a restart would fail. Replicas affected: {{ $value }}."
          runbook_url: docs/alerts.md#seawallreloadfailed

  # Kinds are recorded by job, so that the memory of them outlives any replica.
  - name: seawall-error-kinds
    interval: 1m
    rules:
      - record: job:seawall_replicas:count
        expr: count by (namespace, job) (seawall_policy_reload_ok)

      - record: rule:seawall_errors:seen
        expr: group by (namespace, job, upstream, class, rule) (seawall_attempts_total{class!="success"} > 0)

      - alert: SeawallNewErrorKind
        expr: |
          (rule:seawall_errors:seen unless last_over_time(rule:seawall_errors:seen[14d] offset 15m))
          and on (namespace, job) job:seawall_replicas:count offset 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.upstream }} gave a new kind of error: {{ $labels.rule }}"
          description: It is classed as {{ $labels.class }}, and was not seen in the past 14 days.
          runbook_url: docs/alerts.md#seawallnewerrorkind
