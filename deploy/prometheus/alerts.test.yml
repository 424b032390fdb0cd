# Each alert fires on its fault, and a healthy worker raises none.
rule_files: [alerts.yml]

tests:
  - name: healthy, with a few bad requests and a short outage
    interval: 1m
    input_series:
      - { series: 'up{job="inferstream",instance="a"}', values: 1x30 }
      - { series: 'up{job="inferstream",instance="gone"}', values: 0x30 }
      - { series: 'inferstream_kafka_up{job="inferstream",instance="a"}', values: 1x28 0 0 }
      - { series: 'inferstream_lag_seconds{job="inferstream",topic="in",partition="0"}', values: 0x27 70 130 190 }
      - { series: 'inferstream_lost_records_total{job="inferstream"}', values: 0x30 }
      - { series: 'inferstream_requests_total{job="inferstream",model="m",outcome="ok"}', values: 0+1000x30 }
      - { series: 'inferstream_requests_total{job="inferstream",model="m",outcome="error"}', values: 0+10x30 }
      - { series: 'inferstream_requests_total{job="inferstream",outcome="error"}', values: 0+10x30 }
      - { series: 'inferstream_errors_total{job="inferstream",model="m",code="invalid_input"}', values: 0+10x30 }
      - { series: 'inferstream_retries_total{job="inferstream",model="m"}', values: 0x27 8 8 8 }
      - { series: 'inferstream_restarts_total{job="inferstream",instance="a"}', values: 0x27 1 1 1 }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 30m, exp_samples: [] }

  - name: a server that is out of reach is one alert, not one for each model
    interval: 1m
    input_series:
      - { series: 'up{job="inferstream",instance="a"}', values: 1x30 }
      - { series: 'inferstream_triton_up{job="inferstream",instance="a",url="t:8001"}', values: 0x30 }
      - { series: 'inferstream_model_up{job="inferstream",instance="a",model="m"}', values: 0x30 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="InferstreamTritonUnreachable"}', value: 1 }]

  - name: every other fault
    interval: 1m
    input_series:
      - { series: 'up{job="inferstream",instance="a"}', values: 0x30 }
      - { series: 'inferstream_kafka_up{job="inferstream",instance="a"}', values: 0x30 }
      - { series: 'inferstream_triton_up{job="inferstream",instance="a",url="t:8001"}', values: 1x30 }
      - { series: 'inferstream_model_up{job="inferstream",instance="a",model="m"}', values: 0x30 }
      - { series: 'inferstream_lag_seconds{job="inferstream",topic="in",partition="0"}', values: 0+60x30 }
      - { series: 'inferstream_lost_records_total{job="inferstream"}', values: 7x30 }
      - { series: 'inferstream_requests_total{job="inferstream",model="m",outcome="ok"}', values: 0+100x30 }
      - { series: 'inferstream_requests_total{job="inferstream",model="m",outcome="error"}', values: 0+20x30 }
      - { series: 'inferstream_requests_total{job="inferstream",outcome="error"}', values: 0+20x30 }
      - { series: 'inferstream_errors_total{job="inferstream",model="m",code="inference_failed"}', values: 0+20x30 }
      - { series: 'inferstream_retries_total{job="inferstream",model="m"}', values: 0+8x30 }
      - { series: 'inferstream_rewinds_total{job="inferstream",instance="a"}', values: 0+1x30 }
      - { series: 'inferstream_restarts_total{job="inferstream",instance="a"}', values: 0+1x30 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="InferstreamDown"}', value: 1 }
          - { labels: '{alertname="InferstreamKafkaUnreachable"}', value: 1 }
          - { labels: '{alertname="InferstreamModelDown"}', value: 1 }
          - { labels: '{alertname="InferstreamFallingBehind"}', value: 1 }
          - { labels: '{alertname="InferstreamRequestsLost"}', value: 1 }
          - { labels: '{alertname="InferstreamManyErrors"}', value: 1 }
          - { labels: '{alertname="InferstreamUnreadableRequests"}', value: 1 }
          - { labels: '{alertname="InferstreamModelFailing"}', value: 1 }
          - { labels: '{alertname="InferstreamRetrying"}', value: 1 }
          - { labels: '{alertname="InferstreamNotCommitting"}', value: 1 }
          - { labels: '{alertname="InferstreamCrashing"}', value: 1 }
