# Two servers with a GPU each, for Kubernetes 1.30 or later. This is linted, but has not been run.
# docs/deploying.md says how to make the namespace, the two Secrets and the claim "models".

# A StatefulSet gives each server a volume of its own, so its cache outlives a restart.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: trt-async
  namespace: inference
  annotations:
    checkov.io/skip1: CKV_K8S_43=The digest is that of the image which you build.
spec:
  replicas: 2
  podManagementPolicy: Parallel
  serviceName: trt-async
  selector:
    matchLabels:
      app: trt-async
  template:
    metadata:
      labels:
        app: trt-async
    spec:
      automountServiceAccountToken: false
      # A Service's own variables could otherwise be taken for the server's options.
      enableServiceLinks: false
      # The pause before SIGTERM, the drain, and time to close the log.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # By default each start makes every file group-writable, and the cache is then not trusted.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: server
          image: registry.example.com/trt-async:0.3.0
          imagePullPolicy: Always
          args:
            - --model-repository=/models
            - --metrics-port=8002
            - --tls-cert=/secrets/tls/tls.crt
            - --tls-key=/secrets/tls/tls.key
            - --api-key-file=/secrets/api/key
            - --workers=4
            - --budget=1GiB
            - --pinned-limit=1GiB
            - --drain=25
            - --log=/state/run.jsonl
          env:
            - name: HOME # The driver keeps compiled kernels there.
              value: /tmp
          ports:
            - name: https
              containerPort: 8000
            - name: grpc
              containerPort: 8001
            - name: metrics
              containerPort: 8002
          # The server is live while its models load, so this covers only its imports and CUDA's start.
          startupProbe:
            httpGet: { path: /v2/health/live, port: https, scheme: HTTPS }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /v2/health/live, port: https, scheme: HTTPS }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /v2/health/ready, port: https, scheme: HTTPS }
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # New connections still arrive for a moment after a pod has been told to stop.
            preStop:
              sleep:
                seconds: 5
          # Pinned and shared pages count as the container's memory, and cannot be reclaimed.
          resources:
            requests: { cpu: "8", memory: 12Gi }
            limits: { cpu: "8", memory: 12Gi, nvidia.com/gpu: 1 }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true }
            - { name: tls, mountPath: /secrets/tls, readOnly: true }
            - { name: api-key, mountPath: /secrets/api, readOnly: true }
            - { name: state, mountPath: /state }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: models, readOnly: true }
        - name: tls
          secret: { secretName: trt-async-tls }
        - name: api-key
          secret: { secretName: trt-async-api-key }
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 12Gi # By default the cache takes up to 10 GiB, and the log 1 GiB.
---
apiVersion: v1
kind: Service
metadata:
  name: trt-async
  namespace: inference
spec:
  selector:
    app: trt-async
  ports:
    - { name: https, port: 8000, targetPort: https }
    - { name: grpc, port: 8001, targetPort: grpc }
    - { name: metrics, port: 8002, targetPort: metrics }
---
# Only pods of this namespace may send requests, but Prometheus may be in any.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: trt-async
  namespace: inference
spec:
  podSelector:
    matchLabels:
      app: trt-async
  policyTypes: [Ingress]
  ingress:
    - from: [{ podSelector: {} }]
      ports: [{ port: https }, { port: grpc }]
    - from: [{ namespaceSelector: {} }]
      ports: [{ port: metrics }]
