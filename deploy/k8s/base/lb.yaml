apiVersion: apps/v1
kind: Deployment
metadata:
  name: lb
  labels: &labels {app.kubernetes.io/name: kvbaton, app.kubernetes.io/component: lb}
spec:
  replicas: 2
  selector: {matchLabels: *labels}
  template:
    metadata: {labels: *labels}
    spec:
      enableServiceLinks: false # or the Service below sets KVBATON_PORT to a URL
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 75
      securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: *labels}
      containers:
        - name: kvbaton
          image: kvbaton-cpu:local
          args: [kvbaton, lb]
          envFrom: [configMapRef: {name: cluster}]
          env:
            - {name: KVBATON_REQUEST_MEMORY, value: "1024"}  # half of the limit below
            - name: KVBATON_CLUSTER_SECRET
              valueFrom: {secretKeyRef: {name: kvbaton, key: cluster-secret}}
            - name: KVBATON_API_KEY
              valueFrom: {secretKeyRef: {name: kvbaton, key: api-key}}
            - name: KVBATON_ADMIN_KEY
              valueFrom: {secretKeyRef: {name: kvbaton, key: admin-key}}
          ports: [{name: http, containerPort: 8000}]
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, failureThreshold: 60}
          readinessProbe: {httpGet: {path: /ready, port: http}, periodSeconds: 2, timeoutSeconds: 2}
          livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5}
          # It refuses new requests from SIGTERM on, so the Service must have let go of it by then.
          lifecycle: {preStop: {sleep: {seconds: 5}}}
          resources: {requests: {cpu: 250m, memory: 512Mi}, limits: {memory: 2Gi}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: tmp, mountPath: /tmp}]
      volumes: [{name: tmp, emptyDir: {}}]
---
apiVersion: v1
kind: Service
metadata: {name: kvbaton}
spec:
  selector: {app.kubernetes.io/name: kvbaton, app.kubernetes.io/component: lb}
  ports: [{name: http, port: 8000, targetPort: http}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: lb}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector: {matchLabels: {app.kubernetes.io/name: kvbaton, app.kubernetes.io/component: lb}}
