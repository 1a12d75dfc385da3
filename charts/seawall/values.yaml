# shared:     a Deployment, with a Service and a NetworkPolicy.
# sidecar:    a policy, and templates that an app's chart includes in its own pods.
# monitoring: no proxy; only the rules, dashboard and digest, for a whole cluster.
mode: shared

image:
  repository: "" # required: where you pushed the image
  tag: "" # the chart's appVersion
  digest: "" # sha256:…, in place of the tag
  pullPolicy: IfNotPresent
  pullSecrets: [] # names; a sidecar uses those of the app's pod

# A seawall policy, without listen, admin, store, ca and shutdown, which the chart writes.
# Edits reach running pods without a restart.
policy:
  upstreams: {}

# Put beside the policy, by name: your own presets, CA certificates.
files: {}

# With `intercept`: hosts that the app calls directly, and not through the sidecar, as in NO_PROXY.
noProxy: []

# Where idempotency keys, queued calls and dead letters are kept.
store:
  # volume: SQLite on a PersistentVolumeClaim, for one shared replica.
  # redis:  Redis or Valkey, for any number of replicas or sidecars.
  # none:   nowhere. The policy may then use nothing that needs a store.
  type: volume
  maxSize: 1GiB
  keyFrom: {} # { name, key } in a Secret: 64 hex digits. Required with redis
  redis:
    urlFrom: {} # { name, key } in a Secret
    prefix: "" # the release's own. Releases with one prefix are one fleet, and need the same upstreams
    tls: {} # as the policy's store.tls, such as { ca_file: ./redis-ca.pem }
  volume:
    size: 3Gi
    storageClass: ""
    existingClaim: ""

admin:
  port: 7411
  tokenFrom: {} # { name, key } in a Secret. Without it, `seawall breaker`, `forget` and `dlq` are refused

port: 7410
bindAddress: 0.0.0.0 # "[::]" in an IPv6 cluster

shutdown:
  drainSeconds: 5
  graceSeconds: 25

# For the policy's ${VARIABLES}, SENTRY_DSN and OTEL_*, as in any container.
env: []
envFrom: []
# For files that are secret, such as a client certificate's key or what ${file:PATH} names.
extraVolumes: []
extraVolumeMounts: []

resources:
  requests: { cpu: 50m, memory: 64Mi }
  limits: { memory: 128Mi } # the policy's limits.memory follows this

securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: { drop: [ALL] }
  seccompProfile: { type: RuntimeDefault }

# Only for mode: shared.
shared:
  replicas: 1
  networkPolicy:
    enabled: true
    callers: # who may send calls: by default, the pods of this namespace
      - podSelector: {}
    monitors: # who may reach the admin port: by default, the pods of any namespace
      - namespaceSelector: {}
  podLabels: {}
  podAnnotations: {}
  podSecurityContext:
    fsGroup: 65532
    fsGroupChangePolicy: OnRootMismatch
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

monitoring:
  labels: {} # on the PodMonitor and PrometheusRule, for your Prometheus to select
  podMonitor:
    enabled: false
  datadog:
    enabled: false
  # The next three cover every seawall that a Prometheus scrapes: enable them in one release.
  rules:
    enabled: false
    runbookUrl: "" # where your copy of docs/alerts.md can be read
  dashboard:
    enabled: false
    labels: { grafana_dashboard: "1" }
  digest:
    enabled: false
    schedule: "0 9 * * 1"
    timeZone: Etc/UTC
    prometheusUrl: ""
    slackWebhookFrom: {} # { name, key } in a Secret. Unset, the digest goes to the job's log
