apiVersion: v2
name: seawall
description: An outbound resilience sidecar that knows what each provider's errors mean
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0" # native sidecars
keywords: [proxy, sidecar, retry, circuit-breaker, rate-limit]
