apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: etcd
  labels: &labels {app.kubernetes.io/name: kvbaton, app.kubernetes.io/component: etcd}
spec:
  replicas: 3
  serviceName: etcd
  podManagementPolicy: Parallel # none is ready until two are up
  selector: {matchLabels: *labels}
  template:
    metadata: {labels: *labels}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: *labels}
      containers:
        - name: etcd
          image: kvbaton-cpu:local
          args:
            - etcd
            - --name=$(POD)
            - --data-dir=/data/etcd-tls
            - --listen-client-urls=https://0.0.0.0:2379
            - --listen-peer-urls=https://0.0.0.0:2380
            - --advertise-client-urls=https://$(POD).etcd:2379
            - --initial-advertise-peer-urls=https://$(POD).etcd:2380
            - --initial-cluster=etcd-0=https://etcd-0.etcd:2380,etcd-1=https://etcd-1.etcd:2380,etcd-2=https://etcd-2.etcd:2380
            - --cert-file=/tls/tls.crt
            - --key-file=/tls/tls.key
            - --trusted-ca-file=/tls/ca.crt
            - --client-cert-auth
            - --peer-cert-file=/tls/tls.crt
            - --peer-key-file=/tls/tls.key
            - --peer-trusted-ca-file=/tls/ca.crt
            - --peer-client-cert-auth
            - --peer-cert-allowed-cn=etcd-member # so a client's certificate makes no member
            - --listen-metrics-urls=http://0.0.0.0:2381 # for the probes, which have no certificate
            - --auto-compaction-retention=1h
          env: [{name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
            - {name: health, containerPort: 2381}
          readinessProbe: {httpGet: {path: /health, port: health}, timeoutSeconds: 5}
          livenessProbe: {tcpSocket: {port: health}} # /health fails without a quorum, which no restart mends
          resources: {requests: {cpu: 50m, memory: 128Mi}, limits: {memory: 1Gi}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: data, mountPath: /data}, {name: tls, mountPath: /tls, readOnly: true}]
      volumes: [{name: tls, secret: {secretName: etcd-member}}]
  # The keys are worth nothing, but a member that has lost its data cannot join again.
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 2Gi}}}
---
apiVersion: v1
kind: Service
metadata: {name: etcd}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: kvbaton, app.kubernetes.io/component: etcd}
  ports: [{name: client, port: 2379}, {name: peer, port: 2380}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: etcd}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app.kubernetes.io/name: kvbaton, app.kubernetes.io/component: etcd}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: etcd}
spec:
  podSelector: &members
    matchLabels: {app.kubernetes.io/name: kvbaton, app.kubernetes.io/component: etcd}
  ingress:
    - from: [podSelector: {matchLabels: {app.kubernetes.io/name: kvbaton}}]
      ports: [port: 2379]
    - from: [podSelector: *members]
      ports: [port: 2380]
