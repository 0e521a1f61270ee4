import json
import shutil
import ssl
import subprocess

import httpx
import pytest

from tests.support.processes import eventually, free_port


class EtcdServer:
    """A real etcd on loopback."""

    def __init__(self, folder, certificate=None, from_file=False):
        """With a certificate and its key, it speaks TLS, and wants that same certificate of its clients."""
        self._from_file = from_file
        if shutil.which("etcd") is None:
            pytest.skip("etcd is not installed (Debian: etcd-server)")
        self.folder, self.process, self._flags = folder, None, []
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{free_port()}"
        self._peer, self._tls = f"http://127.0.0.1:{free_port()}", False
        if certificate:
            self._flags = ["--cert-file", certificate[0], "--key-file", certificate[1]]
            self._flags += ["--trusted-ca-file", certificate[0], "--client-cert-auth"]
            self._tls = ssl.create_default_context(cafile=certificate[0])
            self._tls.load_cert_chain(*certificate)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        command = [
            "etcd",
            "--data-dir",
            self.folder,
            "--initial-cluster",
            f"default={self._peer}",
            *self._flags,
        ]
        command += ["--listen-client-urls", self.url, "--advertise-client-urls", self.url]
        command += ["--listen-peer-urls", self._peer, "--initial-advertise-peer-urls", self._peer]
        if self._from_file:
            config = self.folder.with_suffix(".yaml")
            names = (name.removeprefix("--") for name in command[1::2])
            config.write_text(json.dumps(dict(zip(names, map(str, command[2::2]), strict=True))))
            command = ["etcd", "--config-file", config]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        eventually(lambda: httpx.get(f"{self.url}/health", verify=self._tls, trust_env=False).is_success)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def wipe(self):
        shutil.rmtree(self.folder)

    def call(self, path, **body):
        reply = httpx.post(f"{self.url}/v3/{path}", json=body, verify=self._tls, trust_env=False)
        return reply.raise_for_status().json()

    def count(self):
        """How many keys it has."""
        return int(self.call("kv/range", key="AA==", range_end="AA==").get("count", 0))
