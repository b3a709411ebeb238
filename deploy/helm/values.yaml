image:
  repository: bandit-worker # none is published: build deploy/Dockerfile and push it
  tag: "" # the chart's appVersion if empty
  pullPolicy: IfNotPresent
  pullSecrets: [] # [{name: registry}]

# Flags of `bandit-worker serve`, without their dashes.
settings:
  kafka: kafka:9092
  redis: redis://redis:6379

# Secret flags, each from a key of a Secret that you made. They reach the worker as files.
secrets:
  token: {name: bandit-worker-tokens, key: token}
  admin-token: {name: bandit-worker-tokens, key: admin-token}
  # redis-password: {name: redis, key: password}

# Flags that name a file, likewise.
files: {}
  # kafka-ssl-ca: {name: kafka-cluster-ca-cert, key: ca.crt}

# Applied by each pod when it starts. A change here rolls the pods.
experiments: {}
  # home: {arms: [blue, green], policy: auto, holdout: 0.05}

# Where your events keep each field: the contents of a --mapping file.
mapping: {}

ingest:
  replicas: 2 # ingest processes beyond the number of partitions stand idle
  processes: 1 # each can use one core
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {memory: 1Gi}
  maxUnavailable: 1 # for the disruption budget
  autoscaling: {enabled: false, minReplicas: 2, maxReplicas: 4, targetCPU: 150} # percent of the request
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

select:
  replicas: 2
  processes: 1
  resources:
    requests: {cpu: "1", memory: 256Mi}
    limits: {memory: 1Gi}
  maxUnavailable: 1
  autoscaling: {enabled: false, minReplicas: 2, maxReplicas: 10, targetCPU: 60}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

serviceAccountName: "" # the worker needs no rights in Kubernetes

service:
  type: ClusterIP
  port: 8080
  annotations: {}

# These two need the Prometheus Operator; `labels` are what its selectors look for.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

prometheusRule:
  enabled: false
  runbookUrl: docs/runbook.md # where your people can open that page
  labels: {}

# A ConfigMap for Grafana's sidecar. One release's dashboards show every installation.
dashboards:
  enabled: false
  labels: {grafana_dashboard: "1"}
