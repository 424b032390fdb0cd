# docs/operations.md says what each alert means and what to do. `promtool test rules alerts.test.yml` checks them.
groups:
  - name: inferstream
    rules:
      - alert: InferstreamDown
        expr: max by (job) (up{job=~"inferstream.*"}) == 0 or absent(up{job=~"inferstream.*"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No worker answers Prometheus.

      - alert: InferstreamKafkaUnreachable
        expr: inferstream_kafka_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot reach Kafka."

      - alert: InferstreamTritonUnreachable
        expr: min by (job, url) (inferstream_triton_up) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Triton at {{ $labels.url }} is out of reach.

      - alert: InferstreamModelDown
        expr: min by (job, model) (inferstream_model_up == 0 and on (job, instance) inferstream_triton_up == 1)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Triton is in reach, but cannot run {{ $labels.model }}.

      - alert: InferstreamFallingBehind
        expr: max by (job, topic) (inferstream_lag_seconds) > 60
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: A request on {{ $labels.topic }} has waited {{ $value | humanizeDuration }}.

      - alert: InferstreamRequestsLost
        # A worker mostly finds the loss as it starts, before Prometheus has seen the counter at 0.
        expr: |
          sum by (job) (increase(inferstream_lost_records_total[1h])) > 0
            or sum by (job) (inferstream_lost_records_total unless inferstream_lost_records_total offset 1h > 0) > 0
        labels: { severity: critical }
        annotations:
          summary: Retention deleted requests before they were read.

      - alert: InferstreamManyErrors
        expr: |
          sum by (job, model) (rate(inferstream_requests_total{outcome="error"}[5m]))
            / sum by (job, model) (rate(inferstream_requests_total{model!=""}[5m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail."

      - alert: InferstreamUnreadableRequests
        expr: |
          sum by (job) (rate(inferstream_requests_total{model=""}[5m]))
            / sum by (job) (rate(inferstream_requests_total[5m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are malformed or name no known model."

      - alert: InferstreamModelFailing
        expr: |
          sum by (job, model, code) (
            increase(inferstream_errors_total{code=~"inference_failed|invalid_output|model_unavailable"}[10m])
          ) > 0
        labels: { severity: warning }
        annotations:
          summary: Requests for {{ $labels.model }} became dead letters with {{ $labels.code }}.

      - alert: InferstreamRetrying
        expr: sum by (job, model) (rate(inferstream_retries_total[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Calls to {{ $labels.model }} keep being tried again.

      - alert: InferstreamNotCommitting
        expr: |
          rate(inferstream_rewinds_total[5m]) > 0 or rate(inferstream_failed_commits_total[5m]) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Kafka keeps refusing the replies or commits of {{ $labels.instance }}.

      - alert: InferstreamCrashing
        expr: increase(inferstream_restarts_total[15m]) > 2
        labels: { severity: warning }
        annotations:
          summary: The processes of {{ $labels.instance }} keep crashing.
