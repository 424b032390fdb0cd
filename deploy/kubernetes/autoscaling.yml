# Needs KEDA. It asks Kafka for the group's lag, so it sees partitions that no worker owns as well.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: inferstream
spec:
  scaleTargetRef: { name: inferstream }
  minReplicaCount: 1
  maxReplicaCount: 8 # what Triton can keep busy; KEDA also stops at the number of partitions
  triggers:
    - type: kafka
      metadata:
        bootstrapServers: kafka.default.svc:9092 # as seen from KEDA's namespace
        consumerGroup: inferstream
        topic: inference.requests
        lagThreshold: "5000" # for each pod: what one answers in about five seconds
        offsetResetPolicy: earliest
        excludePersistentLag: "true" # more workers do not help a partition that waits for a missing model
