# A three-member etcd that wants a certificate of every client and peer. certificates.sh makes its Secrets.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [etcd.yaml]
components: [../own-etcd] # for the clients' side
configMapGenerator:
  - name: cluster
    behavior: merge
    literals: ["KVBATON_ETCD=https://etcd-0.etcd:2379,https://etcd-1.etcd:2379,https://etcd-2.etcd:2379"]
