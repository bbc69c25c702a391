# kubectl create secret generic stageline --from-literal=token="$(openssl rand -hex 32)"
apiVersion: v1
kind: ConfigMap
metadata: {name: stageline}
data:
  pipeline.yaml: |
    name: embeddings
    model: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
    shapes: {input_ids: [1, 128]}
    devices: [cpu, cpu]
    shutdown: {drain_timeout: 30s}
    server:
      listen: 0.0.0.0:50051
      metrics: 0.0.0.0:9464
      token_file: /etc/stageline/token
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: stageline}
spec:
  replicas: 2
  selector:
    matchLabels: {app: stageline}
  template:
    metadata:
      labels: {app: stageline}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      terminationGracePeriodSeconds: 45  # longer than preStop and drain_timeout together
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: stageline
          image: stageline:cpu
          args: [serve, /etc/stageline/pipeline.yaml]
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9464}
          resources:
            limits: {cpu: "2", memory: 4Gi}
          # `liveness` serves before the model loads. The load has its own limit, load_timeout.
          startupProbe:
            grpc: {port: 50051, service: liveness}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            grpc: {port: 50051, service: liveness}
            timeoutSeconds: 5
          # The server is not ready while a stage restarts, but accepts requests. A restart that is
          # over before three probes have failed leaves the pod in the Service.
          readinessProbe:
            grpc: {port: 50051, service: stageline.v1.Pipeline}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          # The pause lets the Service forget the pod before it refuses new work.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/stageline, readOnly: true}
            - {name: home, mountPath: /home/stageline}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: settings
          projected:
            sources: [{configMap: {name: stageline}}, {secret: {name: stageline}}]
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: stageline}
spec:
  selector: {app: stageline}
  # A session lives in one pod, and a client that reconnects has to find it again.
  sessionAffinity: ClientIP
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
