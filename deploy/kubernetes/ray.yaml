# This file needs the KubeRay operator, and the Secret that stageline.yaml describes.
apiVersion: v1
kind: ConfigMap
metadata: {name: stageline-ray}
data:
  pipeline.yaml: |
    name: embeddings
    model: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
    shapes: {input_ids: [1, 128]}
    cluster: {ray: auto}
    stages: [{device: cuda}, {device: cuda}]
    shutdown: {drain_timeout: 30s}
    server:
      listen: 0.0.0.0:50051
      metrics: 0.0.0.0:9464
      token_file: /etc/stageline/token
---
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: stageline}
spec:
  rayVersion: 2.44.1
  headGroupSpec:
    rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
    template:
      spec:
        securityContext: {runAsNonRoot: true}
        containers:
          - name: ray
            image: stageline:ray
            resources:
              limits: {cpu: "1", memory: 4Gi}
  workerGroupSpecs:
    - groupName: gpus
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams: {}
      template:
        spec:
          securityContext: {runAsNonRoot: true}
          containers:
            - name: ray
              image: stageline:ray
              resources:
                limits: {cpu: "2", memory: 8Gi, nvidia.com/gpu: "1"}
    # Stageline joins from a node of the cluster, so its pod is one, with no room for actors.
    - groupName: front
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      rayStartParams: {}
      template:
        metadata:
          labels: {app: stageline-ray}
          annotations:
            ray.io/overwrite-container-cmd: "true"
            prometheus.io/scrape: "true"
            prometheus.io/port: "9464"
        spec:
          terminationGracePeriodSeconds: 40  # longer than drain_timeout
          securityContext: {runAsNonRoot: true, fsGroup: 10001}
          containers:
            - name: stageline
              image: stageline:ray
              # Only Stageline gets the SIGTERM, so the node stays up while it drains.
              command: [tini, --, sh, -c]
              args:
                - >-
                  ray start --address="$RAY_ADDRESS" --num-cpus=0 --disable-usage-stats &&
                  exec stageline serve /etc/stageline/pipeline.yaml
              ports:
                - {name: grpc, containerPort: 50051}
              resources:
                limits: {cpu: "2", memory: 4Gi}
              startupProbe:
                grpc: {port: 50051, service: liveness}
                periodSeconds: 2
                failureThreshold: 60
              livenessProbe:
                grpc: {port: 50051, service: liveness}
                timeoutSeconds: 5
              readinessProbe:
                grpc: {port: 50051, service: stageline.v1.Pipeline}
                timeoutSeconds: 5
              volumeMounts:
                - {name: settings, mountPath: /etc/stageline, readOnly: true}
          volumes:
            - name: settings
              projected:
                sources: [{configMap: {name: stageline-ray}}, {secret: {name: stageline}}]
---
apiVersion: v1
kind: Service
metadata: {name: stageline-ray}
spec:
  selector: {app: stageline-ray}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
---
# Ray's own ports take no token, and whoever reaches them can run code.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: stageline-ray}
spec:
  podSelector:
    matchLabels: {ray.io/cluster: stageline}
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: stageline}
    - ports: [{port: 50051}, {port: 9464}]
