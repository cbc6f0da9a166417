"""docker-compose.yml's services, started as processes with their real commands and environment."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import redis
import yaml

from evalfleet_backends.http.providers import PROVIDERS
from evalfleet_store.response_cache import ResponseCache
from tests.support.project import API_KEY, CommandProcess, make_headlines
from tests.support.redis_server import find_free_port, wait_until

ROOT = Path(__file__).parents[3]
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
STORE_PATH = SERVICES["scheduler"]["environment"]["EVALFLEET_HOME"]
PATH = os.pathsep.join(
    [str(Path(sys.executable).parent), str(ROOT / "scripts"), os.environ["PATH"]]
)


def expand_variables(text, variables):
    """Compose's ${…} forms have the shell's syntax, so the shell expands them."""
    pattern = r"\$\{[^}]*\}"
    script = "printf '%s\\0' " + " ".join(f'"{form}"' for form in re.findall(pattern, text))
    values = iter(subprocess.check_output(["/bin/sh", "-c", script], env=variables).split(b"\0"))
    return re.sub(pattern, lambda _: next(values).decode(), text).replace("$$", "$")


class ComposeStack:
    def __init__(self, project, dotenv, exported):
        self.project = project
        self.dotenv = dotenv
        self.port = find_free_port()
        self.variables = dotenv | exported
        self.volume = project.directory / "store-volume"
        self.volume.mkdir()
        project.write_file(".env", "".join(f"{name}={value}\n" for name, value in dotenv.items()))

    def get_environment(self, service):
        text = expand_variables(json.dumps(service["environment"]), self.variables)
        text = text.replace("@redis:6379", f"@127.0.0.1:{self.port}")
        service_environment = json.loads(text.replace(STORE_PATH, str(self.volume)))
        return {"PATH": PATH} | (self.dotenv if "env_file" in service else {}) | service_environment

    def start_service(self, name):
        service, project = SERVICES[name], self.project
        if name == "redis":
            command = [expand_variables(argument, self.dotenv) for argument in service["command"]]
            command += ["--port", str(self.port), "--bind", "127.0.0.1"]
        else:
            entrypoint = service.get("entrypoint", ["evalfleet"])
            command = entrypoint + shlex.split(expand_variables(service["command"], self.dotenv))
        directory = project.directory if name == "scheduler" else project.directory / name
        directory.mkdir(exist_ok=True)
        log_path = project.directory / "logs" / str(len(project.processes))
        project.processes.append(
            CommandProcess(command, log_path, cwd=directory, env=self.get_environment(service))
        )
        return project.processes[-1]

    def is_healthy(self, name):
        check = expand_variables(SERVICES[name]["healthcheck"]["test"], self.dotenv)
        check = check.replace("redis-cli", f"redis-cli -p {self.port}")
        return (
            subprocess.run(check, shell=True, env=self.get_environment(SERVICES[name])).returncode
            == 0
        )

    def start_all(self):
        assert not self.is_healthy("redis")
        processes = [self.start_service("redis")]
        wait_until(lambda: self.is_healthy("redis"))
        assert not self.is_healthy("worker")
        processes += [
            self.start_service("worker") for _ in range(SERVICES["worker"]["deploy"]["replicas"])
        ]
        wait_until(lambda: self.is_healthy("worker"))
        return [*processes, self.start_service("scheduler")]


@pytest.mark.parametrize("password", ["", "s3cret"])
def test_stack_resumes_after_an_interruption(project, mock_api, password):
    provider = {"MYHOST_BASE_URL": mock_api.url, "MYHOST_API_KEY": API_KEY}
    dotenv = {"MODEL": "myhost/m"}
    exported = provider
    if password:
        project.write_data(make_headlines(600))
        dotenv |= {"REDIS_PASSWORD": password, "EXPERIMENT": "e.yaml"} | provider
        exported = {}
    shutil.copytree(ROOT / "examples", project.directory / "examples")
    stack = ComposeStack(project, dotenv, exported)
    mock_api.latency = 0.3
    server, *other_processes = stack.start_all()
    wait_until(lambda: mock_api.billed_count > 10)
    for process in other_processes:
        process.terminate()
    assert [process.wait_for_result().exit_code for process in other_processes] == [0, 0, 3]
    server.terminate()
    server.wait()

    mock_api.latency = 0
    assert stack.start_all()[-1].wait_for_result().exit_code == 0
    assert mock_api.billed_count == (600 if password else 800)
    assert project.read_scores("runs/study" if password else "runs/headlines")["complete"].all()
    settings = redis.Redis(port=stack.port, password=password).config_get("*")
    assert (settings["appendonly"], settings["maxmemory-policy"]) == ("yes", "noeviction")


def test_no_port_is_published():
    assert not any("ports" in service for service in SERVICES.values())


@pytest.mark.parametrize("service", ["worker", "scheduler"])
def test_exported_variables_of_every_known_provider_reach_the_containers(service):
    suffixes = "API_KEY", "BASE_URL", "ENDPOINT_ID"
    names = [f"{provider.upper()}_{suffix}" for provider in PROVIDERS for suffix in suffixes]
    exported = {name: name.lower() for name in [*names, "ANTHROPIC_WORKSPACE_ID", "HF_TOKEN"]}
    environment = json.loads(
        expand_variables(json.dumps(SERVICES[service]["environment"]), exported)
    )
    assert {name: environment.get(name) for name in exported} == exported


def test_the_store_is_on_a_named_volume():
    assert f"store:{STORE_PATH}" in SERVICES["scheduler"]["volumes"]


def test_the_store_in_the_checkout_is_copied_once_with_its_write_ahead_log(tmp_path):
    volume = tmp_path / "volume"
    volume.mkdir()

    def start_scheduler():
        command = [*SERVICES["scheduler"]["entrypoint"][:-1], "true"]
        environment = {"PATH": PATH, "EVALFLEET_HOME": str(volume)}
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)
        return closing(ResponseCache(volume))

    # open, so its log is not merged
    with closing(ResponseCache(tmp_path / ".evalfleet")) as legacy:
        legacy.insert_responses([("old", "{}")])
        legacy.set_metadata("batch 1", "open")
        legacy.execute_query("INSERT INTO budgets VALUES ('spent on study', 'ledger')")
        with start_scheduler() as response_cache:
            response_cache.insert_responses([("new", "{}")])
    with start_scheduler() as response_cache:
        assert response_cache.find_cached_keys(["old", "new"]) == {"old", "new"}
        assert response_cache.scan_metadata("batch ") == {"batch 1": "open"}
        assert response_cache.execute_query("SELECT * FROM budgets") == [
            ("spent on study", "ledger")
        ]


def test_a_windows_clone_keeps_line_endings(tmp_path):
    files = {"scripts/as-owner": b"#!/bin/sh\n", "tests/released/format1/test.csv": b"a\r\nb\n"}
    shutil.copy(ROOT / ".gitattributes", tmp_path)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(content)
    for command in ("init", "add .", "checkout-index --all --prefix clone/"):
        git = ["git", "-c", "core.autocrlf=true", *command.split()]
        subprocess.run(git, cwd=tmp_path, env={"PATH": PATH}, check=True, capture_output=True)
    assert {name: (tmp_path / "clone" / name).read_bytes() for name in files} == files


def test_root_switches_to_the_owner_of_the_directory(tmp_path):
    """`id` and `setpriv` are replaced, so that any user can take root's branch."""
    for name, body in {"id": "echo 0", "setpriv": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    if os.getuid() == 0:
        os.chown(tmp_path, 4321, 4322)
    environment = {"PATH": f"{tmp_path}{os.pathsep}{PATH}"}
    output = subprocess.check_output(["as-owner", "true"], cwd=tmp_path, env=environment, text=True)
    owner = tmp_path.stat()
    expected = f"--reuid {owner.st_uid} --regid {owner.st_gid} --clear-groups --no-new-privs true"
    assert output.strip() == expected


@pytest.mark.skipif(os.getuid() != 0, reason="only root can switch to another user")
def test_results_and_the_store_belong_to_the_owner_of_the_directory(tmp_path):
    (tmp_path / "volume").mkdir()
    os.chown(tmp_path, 4321, 4322)
    command = [*SERVICES["scheduler"]["entrypoint"][:-1], "touch", "result", "volume/answers"]
    subprocess.run(
        command, cwd=tmp_path, env={"PATH": PATH, "EVALFLEET_HOME": "volume"}, check=True
    )
    owners = [(tmp_path / name).stat() for name in command[-2:]]
    assert {(owner.st_uid, owner.st_gid) for owner in owners} == {(4321, 4322)}
