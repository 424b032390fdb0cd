# Needs the Prometheus Operator. The job is named after the pods' `app` label, as the alert rules expect.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: inferstream
spec:
  jobLabel: app
  selector:
    matchLabels: { app: inferstream }
  podMetricsEndpoints:
    - { port: web, interval: 15s }
