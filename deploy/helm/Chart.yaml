apiVersion: v2
name: bandit-worker
description: A multi-armed bandit service for ad pipelines. Kafka and Redis are not part of the chart.
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
