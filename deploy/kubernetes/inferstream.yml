# Workers for a Kafka and a Triton that exist already. Set the image and the addresses; docs/operations.md explains.
apiVersion: v1
kind: ConfigMap
metadata:
  name: inferstream
data:
  inferstream.toml: |
    [kafka]
    bootstrap_servers = "kafka:9092"
    group = "inferstream"

    [triton]
    url = "triton:8001"
    shared_memory = false # Triton is in another pod

    [limits]
    memory = "512MiB"

    [web]
    host = "0.0.0.0"
    port = 6066

    [models.fraud]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: inferstream
spec: # `replicas` is left to the autoscaler
  selector:
    matchLabels: { app: inferstream }
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  template:
    metadata:
      labels: { app: inferstream }
    spec:
      terminationGracePeriodSeconds: 50 # `limits.drain` and the last commit
      automountServiceAccountToken: false
      containers:
        - name: worker
          image: registry.example.com/inferstream:0.2.0 # docker build --target worker
          args: [worker, --config, /etc/inferstream/inferstream.toml, --log-format, json]
          env:
            - { name: HF_HOME, value: /tmp/huggingface } # for files from the hub, since the home is read-only
          envFrom:
            - secretRef: { name: inferstream, optional: true } # such as INFERSTREAM_WEB__TOKEN
          ports:
            - { name: web, containerPort: 6066 }
          startupProbe:
            httpGet: { path: /healthz, port: web }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: web }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: web }
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 1Gi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/inferstream, readOnly: true }
            - { name: scratch, mountPath: /tmp }
      volumes:
        - { name: config, configMap: { name: inferstream } }
        - { name: scratch, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: inferstream
  labels: { app: inferstream }
spec:
  selector: { app: inferstream }
  ports:
    - { name: web, port: 6066, targetPort: web }
