# Written by `make generate`, from deploy/generate/alerts.py.
groups:
- name: bandit-worker
  rules:
  - record: job:bandit_replicas:count
    expr: count by (job) (bandit_snapshot_timestamp_seconds{job=~".+"})
  - record: job:bandit_selecting:sum
    expr: sum by (job) (bandit_selecting{job=~".+"})
  - record: job:bandit_skipped_offsets:sum
    expr: sum by (job) (bandit_skipped_offsets_total{job=~".+"} and on (job, instance) topk by (job) (1, bandit_snapshot_timestamp_seconds{job=~".+"}))
  - record: job_experiment:bandit_reward:sum
    expr: sum by (job, experiment) (bandit_reward_sum{job=~".+"} and on (job, instance) topk by (job) (1, bandit_snapshot_timestamp_seconds{job=~".+"}))
  - record: job_experiment:bandit_regret_lower:sum
    expr: sum by (job, experiment) (bandit_regret_lower{job=~".+"} and on (job, instance) topk by (job) (1, bandit_snapshot_timestamp_seconds{job=~".+"}))
  - record: job_experiment:bandit_impressions:rate5m
    expr: sum by (job, experiment) (max by (job, experiment, arm) (rate(bandit_impressions_total{job=~".+"}[5m]) unless resets(bandit_impressions_total{job=~".+"}[5m]) > 0))
  - record: job_experiment:bandit_selections:rate5m
    expr: sum by (job, experiment) (max by (job, experiment, arm) (rate(bandit_selections_total{job=~".+"}[5m]) unless resets(bandit_selections_total{job=~".+"}[5m]) > 0))
  - alert: BanditDown
    expr: (job:bandit_replicas:count{job=~".+"} or 0 * last_over_time(job:bandit_replicas:count{job=~".+"}[1d]) or 0 * absent_over_time(job:bandit_replicas:count{job=~".+"}[1d])) == 0
    for: 2m
    labels:
      severity: critical
    annotations:
      summary: No replica answers a scrape.
      runbook_url: docs/runbook.md#banditdown
  - alert: BanditSelectionDown
    expr: (job:bandit_selecting:sum{job=~".+"}) == 0 and (max_over_time(job:bandit_selecting:sum{job=~".+"}[1d])) > 0
    for: 2m
    labels:
      severity: critical
    annotations:
      summary: No replica with the select role answers a scrape.
      runbook_url: docs/runbook.md#banditselectiondown
  - alert: BanditReplicaDown
    expr: (max by (job, instance) (up{job=~".+"}) and on (job) last_over_time(job:bandit_replicas:count{job=~".+"}[1d])) == 0
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.instance }} does not answer scrapes.'
      runbook_url: docs/runbook.md#banditreplicadown
  - alert: BanditKafkaUnreachable
    expr: (sum by (job, instance) (bandit_kafka_up{job=~".+"})) == 0
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: '{{ $labels.instance }} cannot reach Kafka.'
      runbook_url: docs/runbook.md#banditkafkaunreachable
  - alert: BanditIngestStuck
    expr: (sum by (job) (bandit_consumer_lag_records{job=~".+"} and on (job, instance) topk by (job) (1, bandit_snapshot_timestamp_seconds{job=~".+"}))) > 0 and (max by (job) (rate(bandit_events_read_total{job=~".+"}[5m]) unless resets(bandit_events_read_total{job=~".+"}[5m]) > 0)) == 0
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: '{{ $value | humanize }} records wait in Kafka, and none is being read.'
      runbook_url: docs/runbook.md#banditingeststuck
  - alert: BanditIngestBehind
    expr: (min by (job) (max by (job, instance) (timestamp(bandit_watermark_timestamp_seconds{job=~".+"}) - (bandit_watermark_timestamp_seconds{job=~".+"} > 0)))) > 300 and (sum by (job) (bandit_consumer_lag_records{job=~".+"} and on (job, instance) topk by (job) (1, bandit_snapshot_timestamp_seconds{job=~".+"}))) > 0
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: The slowest partition is {{ $value | humanizeDuration }} behind.
      runbook_url: docs/runbook.md#banditingestbehind
  - alert: BanditSnapshotStale
    expr: (max by (job, instance) (timestamp(bandit_snapshot_timestamp_seconds{job=~".+"}) - (bandit_snapshot_timestamp_seconds{job=~".+"} > 0))) > 60
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: The snapshot of {{ $labels.instance }} is {{ $value | humanizeDuration }} old.
      runbook_url: docs/runbook.md#banditsnapshotstale
  - alert: BanditRewardsStopped
    expr: (changes(job_experiment:bandit_reward:sum{job=~".+"}[30m])) == 0 and (changes(job_experiment:bandit_reward:sum{job=~".+"}[1d]) * sum_over_time(job_experiment:bandit_impressions:rate5m{job=~".+"}[30m]) / sum_over_time(job_experiment:bandit_impressions:rate5m{job=~".+"}[1d])) > 10
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.experiment }} has had impressions but no reward for 30 minutes.'
      runbook_url: docs/runbook.md#banditrewardsstopped
  - alert: BanditSelectionsNotShown
    expr: (job_experiment:bandit_impressions:rate5m{job=~".+"} / job_experiment:bandit_selections:rate5m{job=~".+"}) < 0.01 and (job_experiment:bandit_selections:rate5m{job=~".+"}) > 1
    for: 30m
    labels:
      severity: warning
    annotations:
      summary: '{{ $value | humanizePercentage }} of the selections of {{ $labels.experiment }} become impressions.'
      runbook_url: docs/runbook.md#banditselectionsnotshown
  - alert: BanditManyRejects
    expr: (sum by (job) (max by (job, reason) (rate(bandit_events_rejected_total{job=~".+"}[5m]) unless resets(bandit_events_rejected_total{job=~".+"}[5m]) > 0)) / max by (job) (rate(bandit_events_read_total{job=~".+"}[5m]) unless resets(bandit_events_read_total{job=~".+"}[5m]) > 0)) > 0.01
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: '{{ $value | humanizePercentage }} of events go to the dead letters.'
      runbook_url: docs/runbook.md#banditmanyrejects
  - alert: BanditManyUnmatchedRewards
    expr: (max by (job) (rate(bandit_unmatched_rewards_total{job=~".+"}[1h]) unless resets(bandit_unmatched_rewards_total{job=~".+"}[1h]) > 0) / max by (job) (rate(bandit_rewards_read_total{job=~".+"}[1h]) unless resets(bandit_rewards_read_total{job=~".+"}[1h]) > 0)) > 0.2 and (3600 * max by (job) (rate(bandit_rewards_read_total{job=~".+"}[1h]) unless resets(bandit_rewards_read_total{job=~".+"}[1h]) > 0)) > 100
    for: 30m
    labels:
      severity: warning
    annotations:
      summary: '{{ $value | humanizePercentage }} of rewards find no impression.'
      runbook_url: docs/runbook.md#banditmanyunmatchedrewards
  - alert: BanditOffsetsSkipped
    expr: (job:bandit_skipped_offsets:sum{job=~".+"} - (last_over_time(job:bandit_skipped_offsets:sum{job=~".+"}[30d] offset 1h) or 0 * job:bandit_skipped_offsets:sum{job=~".+"})) > 0
    for: 0m
    labels:
      severity: critical
    annotations:
      summary: Kafka dropped {{ $value | humanize }} records before they were read.
      runbook_url: docs/runbook.md#banditoffsetsskipped
  - alert: BanditSettingsDiffer
    expr: (max by (job, setting) (bandit_settings_differ{job=~".+"})) > 0
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: Ingest replicas differ in {{ $labels.setting }}, so counts depend on which one reads an event.
      runbook_url: docs/runbook.md#banditsettingsdiffer
  - alert: BanditExperimentsAtRisk
    expr: (max by (job, reason) (bandit_experiments_at_risk{job=~".+"})) > 0
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: Changes to experiments are not safe in Kafka ({{ $labels.reason }}), and can be lost with Redis.
      runbook_url: docs/runbook.md#banditexperimentsatrisk
  - alert: BanditRedisNearlyFull
    expr: (sum by (job) (bandit_redis_memory_used_bytes{job=~".+"} and on (job, instance) topk by (job) (1, bandit_snapshot_timestamp_seconds{job=~".+"})) / (sum by (job) (bandit_redis_memory_max_bytes{job=~".+"} and on (job, instance) topk by (job) (1, bandit_snapshot_timestamp_seconds{job=~".+"})) > 0)) > 0.85
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: Redis uses {{ $value | humanizePercentage }} of its maxmemory.
      runbook_url: docs/runbook.md#banditredisnearlyfull
  - alert: BanditRegretGrowing
    expr: (delta(job_experiment:bandit_regret_lower:sum{job=~".+"}[6h]) / abs(delta(job_experiment:bandit_reward:sum{job=~".+"}[6h]))) > 0.2
    for: 6h
    labels:
      severity: info
    annotations:
      summary: Exploring costs {{ $labels.experiment }} {{ $value | humanizePercentage }} of what it earns.
      runbook_url: docs/runbook.md#banditregretgrowing
