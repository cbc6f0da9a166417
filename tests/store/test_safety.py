"""A Redis that contains foreign jobs, or that requires authentication."""

import pickle

import pytest
import rq
from rq.serializers import JSONSerializer

from evalfleet_schemas.requests import Target
from tests.support.certificates import make_certificate
from tests.support.redis_server import RedisServer, find_free_port

PASSWORD = "correct-horse"


class FileCreatingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_worker_drops_jobs_that_are_not_chunks(project, mock_api, redis_server):
    marker_path = project.directory / "marker"
    name = Target(provider="myhost", endpoint=mock_api.url, model="some-model").queue_name
    rq.Queue(name, redis_server.client).enqueue("os.mkdir", FileCreatingPickle(marker_path))
    queue = rq.Queue(name, redis_server.client, serializer=JSONSerializer)
    queue.enqueue("os.mkdir", str(marker_path))
    invalid_job = queue.enqueue("evalfleet.chunk", "{}", on_failure=rq.Callback("os.mkdir"))
    webhooks = f'[{{"url": "{mock_api.url}", "job_status": "failed"}}]'
    redis_server.client.hset(
        invalid_job.key,
        mapping={"meta": pickle.dumps(FileCreatingPickle(marker_path)), "webhooks": webhooks},
    )
    redis_server.client.set("rq:job:string", "not a hash")
    redis_server.client.rpush(queue.key, "missing", "string", b"\xff")

    worker = project.start_worker(redis_server.url)
    project.run_experiment("--redis", redis_server.url)
    assert not marker_path.exists() and mock_api.request_count == 20
    assert "not an evalfleet chunk" in worker.stderr_text and worker.poll() is None
    assert not redis_server.client.llen(queue.intermediate_queue_key)


@pytest.mark.parametrize("auth_method", ["password", "acl", "tls"])
def test_authenticated_redis_works_and_its_password_is_never_written(
    project, tmp_path, auth_method
):
    options = ["--requirepass", PASSWORD]
    scheme, user, query = "redis", "", ""
    if auth_method == "acl":
        rules = f"on >{PASSWORD} ~evalfleet:* ~rq:* +@all -@dangerous +info"
        options, user = ["--user", "default", "off", "--user", "fleet", *rules.split()], "fleet"
    if auth_method == "tls":
        certificate, key = make_certificate(tmp_path)
        tls_port = find_free_port()
        options += ["--tls-port", str(tls_port), "--tls-auth-clients", "no"]
        options += ["--tls-cert-file", str(certificate), "--tls-key-file", str(key)]
        scheme, query = "rediss", f"?ssl_ca_certs={certificate}"
    server = RedisServer(tmp_path / "redis", *options)
    port = tls_port if auth_method == "tls" else server.port
    url = f"{scheme}://{user}:{PASSWORD}@127.0.0.1:{port}{query}"
    try:
        project.start_worker(url)
        project.run_experiment("--redis", url)
        project.run_experiment("--redis", url.replace(PASSWORD, f"{PASSWORD}-not"), status=2)
        project.run_experiment("--redis", url.replace(PASSWORD, f"1/{PASSWORD}"), status=2)
    finally:
        server.stop()
    for path in project.directory.rglob("*"):
        assert not path.is_file() or PASSWORD.encode() not in path.read_bytes(), path
