#!/bin/sh
# Prints the Secrets etcd-member and etcd-client, for `kubectl create -f -`. They are good for ten years.
# The authority's key is thrown away, so nobody can make a further certificate.
set -eu
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
cd "$folder"

cat > openssl.cnf <<END
[req]
distinguished_name = subject
[subject]
[ca]
basicConstraints = critical, CA:true
keyUsage = critical, keyCertSign
subjectKeyIdentifier = hash
[etcd-member]
authorityKeyIdentifier = keyid
# A member is a client too: of its peers, and of itself for its JSON gateway.
extendedKeyUsage = serverAuth, clientAuth
subjectAltName = DNS:etcd-0.etcd, DNS:etcd-1.etcd, DNS:etcd-2.etcd
[etcd-client]
authorityKeyIdentifier = keyid
extendedKeyUsage = clientAuth
END

quietly() { "$@" 2> log || { cat log >&2; exit 1; }; }

quietly openssl req -config openssl.cnf -x509 -extensions ca -subj /CN=etcd-ca -days 3650 \
  -newkey rsa:2048 -nodes -keyout ca.key -out ca.crt
for name in etcd-member etcd-client; do
  quietly openssl req -config openssl.cnf -new -subj "/CN=$name" \
    -newkey rsa:2048 -nodes -keyout tls.key -out request
  quietly openssl x509 -req -in request -extfile openssl.cnf -extensions "$name" -days 3650 -sha256 \
    -CA ca.crt -CAkey ca.key -CAcreateserial -out tls.crt
  cat >> secrets.yaml <<END
---
apiVersion: v1
kind: Secret
metadata: {name: $name}
type: kubernetes.io/tls
data:
  ca.crt: $(openssl base64 -A -in ca.crt)
  tls.crt: $(openssl base64 -A -in tls.crt)
  tls.key: $(openssl base64 -A -in tls.key)
END
done
cat secrets.yaml
