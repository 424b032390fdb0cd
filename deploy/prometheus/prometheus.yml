# Scrapes one worker on this machine: prometheus --config.file deploy/prometheus/prometheus.yml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: inferstream # The rules expect one job for each consumer group, named inferstream or inferstream-ANYTHING.
    static_configs:
      - targets: ["127.0.0.1:6066"]
