"""A real S3 server on loopback, and clients that know only of it."""

import contextlib
import json
import os
import socket
import subprocess

import fsspec

from tests.processes import eventually

KEY, SECRET, ENDPOINT = "treadle", "only-for-this-test", "http://127.0.0.1:8333"
VARIABLES = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_ENDPOINT_URL": ENDPOINT,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "no_proxy": "*",
}


class Seaweed:
    def __init__(self, folder):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "It needs a network of its own: make test-s3."
        self._folder = folder
        user = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))
        self.client = fsspec.filesystem("s3", key=KEY, secret=SECRET, endpoint_url=ENDPOINT, use_listings_cache=False)

    def start(self):
        folder = self._folder
        flags = f"""
            -ip=127.0.0.1 -dir={folder} -master.telemetry=false -master.volumeSizeLimitMB=1024
            -master.electionTimeout=1s -volume.max=20 -volume.minFreeSpace=0 -filer.localSocket={folder}/filer
            -s3 -s3.config={folder}/users.json -s3.port.iceberg=0 -s3.localSocket={folder}/s3
        """
        with (folder / "log").open("a") as log:
            command = [os.environ["TREADLE_TEST_WEED"], "server", *flags.split()]
            self._process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        eventually(self._works, 180)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def _works(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()[-2000:]
        with contextlib.suppress(Exception):
            socket.create_connection(("127.0.0.1", 8333)).close()
            self.client.makedirs("bucket", exist_ok=True)
            self.client.pipe_file("bucket/probe", bytes(100_000))
            return self.client.cat_file("bucket/probe")
        return False
