"""The `Store` protocol, verified on both implementations."""

import asyncio
import time
from contextlib import closing
from itertools import chain, product

import pytest

from evalfleet_schemas.errors import InputError, StoreError, StoreUnavailableError
from evalfleet_schemas.heartbeat import RunStatus, WorkerStatus
from evalfleet_schemas.requests import (
    Chunk,
    CompletionEvent,
    ModelBinding,
    Request,
    Response,
    Target,
)
from evalfleet_store.factory import open_store
from evalfleet_store.local_store import LocalStore
from evalfleet_store.protocols import CLAIM_CACHED, CLAIM_TAKEN
from evalfleet_store.redis_store import RedisStore
from evalfleet_store.response_cache import ResponseCache
from tests.support.redis_server import RedisServer, find_free_port

pytestmark = pytest.mark.anyio
BINDING = ModelBinding(target=Target(provider="p", endpoint="e", model="m"))
QUEUE_NAME = BINDING.target.queue_name


def make_chunk(id):
    return Chunk(
        id=id, run_id="run", binding=BINDING, requests=[Request("k", [("user", "你好\n")])]
    )


@pytest.fixture
def response_cache(tmp_path):
    return ResponseCache(tmp_path)


@pytest.fixture(params=["local", "redis"])
async def store(request, response_cache):
    if request.param == "local":
        store = LocalStore(response_cache)
    else:
        store = await RedisStore.connect(
            request.getfixturevalue("redis_server").url, response_cache
        )
    yield store
    await store.close()


async def test_first_response_is_never_overwritten(store, response_cache):
    first, second = (Response(text=text).to_stored_json() for text in ("一 two\nlines", "later"))
    await store.save_results("run", {"a": first}, {})
    await store.save_results("run", {"a": second}, {})
    assert await store.find_cached_keys(["a", "b"]) == {"a"}
    assert response_cache.read_responses(["a"]) == [("a", first)]


async def test_completions_are_popped_once_and_failures_are_not_cached(store):
    await store.save_results("run", {"a": "{}"}, {"b": "too long"})
    assert await store.pop_completions("other") == []
    assert await store.pop_completions("run") == [
        CompletionEvent(succeeded_keys=["a"], errors_by_key={"b": "too long"})
    ]
    assert await store.pop_completions("run") == []
    assert await store.find_cached_keys(["b"]) == set()


async def test_claim_is_exclusive_while_its_worker_has_a_heartbeat(store):
    await store.publish_heartbeat(WorkerStatus(id="one"))
    await store.save_results("run", {"a": "{}"}, {})
    assert await store.claim_keys("one", ["a", "b", "c"]) == [CLAIM_CACHED, 0, 0]
    await store.release_keys("two", ["b"])
    await store.release_keys("one", ["c"])
    assert await store.claim_keys("two", ["b", "c"]) == [CLAIM_TAKEN, 0]
    assert await store.claim_keys("one", ["b"]) == [0]


async def test_crashes_are_counted_and_poison_keys_need_include_poison(store):
    assert [(await store.claim_keys(worker, ["a"]))[0] for worker in "vwxy"] == [0, 1, 2, 2]
    assert await store.claim_keys("y", ["a"], include_poison=True) == [2]
    assert await store.claim_keys("z", ["a"]) == [3]


async def test_heartbeats_are_published_listed_and_deleted(store):
    run = RunStatus(id="run", bindings=[BINDING])
    assert [await store.publish_heartbeat(run), await store.publish_heartbeat(run)] == [False, True]
    assert (await store.list_heartbeats(RunStatus), await store.list_heartbeats(WorkerStatus)) == (
        [run],
        [],
    )
    await store.delete_heartbeat(run)
    assert await store.list_heartbeats(RunStatus) == []


async def test_queue_is_fifo_and_reports_chunk_states(store):
    await store.queue.enqueue_chunks([make_chunk(id) for id in "abc"])
    assert await store.queue.dequeue_chunk(QUEUE_NAME, "w") == make_chunk("a")
    await store.queue.renew_leases("w", [QUEUE_NAME])
    assert await store.queue.get_chunk_states(QUEUE_NAME, ["a", "b"], {"w"}) == ({"b", "c"}, {"a"})
    assert (await store.queue.get_chunk_states(QUEUE_NAME, ["a"], {"someone else"})).leased == set()
    await store.queue.remove_chunks(QUEUE_NAME, ["a", "b"])
    assert await store.queue.get_chunk_states(QUEUE_NAME, ["a", "b"], {"w"}) == ({"c"}, set())
    assert [await store.queue.dequeue_chunk(QUEUE_NAME, "w") for _ in range(2)] == [
        make_chunk("c"),
        None,
    ]


async def test_state_updates_are_atomic_across_connections(store, response_cache, request):
    """Each thread has a connection of its own, and yields between its read and its write."""
    redis_url = (
        request.getfixturevalue("redis_server").url if isinstance(store, RedisStore) else None
    )

    def increment(state, now):
        time.sleep(0.001)
        return str(int(state or 0) + 1), int(state or 0)

    async def increment_repeatedly():
        with closing(ResponseCache(response_cache.path.parent)) as thread_cache:
            async with open_store(redis_url, thread_cache) as thread_store:
                return [await thread_store.update_state("b", increment) for _ in range(10)]

    threads = [asyncio.to_thread(asyncio.run, increment_repeatedly()) for _ in range(3)]
    assert sorted(chain(*await asyncio.gather(*threads))) == list(range(30))
    assert (await store.read_states())[0] == {"b": "30"}


def make_set_merger(*values):
    """Return a merge function for states that are space-separated sets."""
    merged = set(values)

    def merge(state, now):
        merged.update(state.split())
        return " ".join(sorted(merged)), sorted(merged)

    return merge


async def test_merge_updates_the_state_and_its_mirror(store, response_cache):
    mirror = LocalStore(response_cache)
    await store.update_state("ledger", make_set_merger("a"))
    await mirror.update_state("ledger", make_set_merger("b"))
    assert await store.merge_mirrored_state("ledger", make_set_merger("c")) == ["a", "b", "c"]
    for copy in (store, mirror):
        assert (await copy.read_states())[0] == {"ledger": "a b c"}


async def test_merge_updates_the_mirror_while_redis_is_down(redis_server, response_cache):
    async with open_store(redis_server.url, response_cache) as store:
        redis_server.stop()
        with pytest.raises(StoreUnavailableError):
            await store.merge_mirrored_state("ledger", make_set_merger("a"))
    assert (await LocalStore(response_cache).read_states())[0] == {"ledger": "a"}


async def test_marking_a_mirror_never_makes_the_same_store_stale(store):
    await store.mark_mirror_stale("ledger")
    assert not await store.is_state_stale("ledger")


async def test_stale_marker_is_cleared_only_through_redis(redis_server, response_cache):
    local_store = LocalStore(response_cache)
    async with open_store(redis_server.url, response_cache) as redis_store:
        await redis_store.mark_mirror_stale("spent on ab")
        assert response_cache.scan_metadata("") == {"in a fleet: spent on ab\n": ""}
        assert not await local_store.is_state_stale("spent on a")
        await local_store.mark_mirror_current("spent on ab")
        assert await local_store.is_state_stale("spent on ab")
        await redis_store.mark_mirror_current("spent on ab")
        assert not await local_store.is_state_stale("spent on ab")


async def test_remote_state_is_stored_only_in_redis(store, response_cache):
    assert await store.update_remote_state("batches", make_set_merger("a")) == ["a"]
    expected = ["a", "b"] if isinstance(store, RedisStore) else ["b"]
    assert await store.update_remote_state("batches", make_set_merger("b")) == expected
    assert (await LocalStore(response_cache).read_states())[0] == {}


async def test_queue_depth_is_known_only_for_a_shared_queue(store):
    await store.queue.enqueue_chunks([make_chunk(chunk_id) for chunk_id in "abc"])
    await store.queue.dequeue_chunk(QUEUE_NAME, "w")
    depths = [await store.queue.get_queue_depth(name) for name in (QUEUE_NAME, "unused")]
    assert depths == ([2, 0] if isinstance(store, RedisStore) else [None, None])


async def test_cache_admins_cover_every_copy_of_a_response(store):
    cache_admins = store.list_cache_admins()
    assert len({cache_admin.address for cache_admin in cache_admins}) == len(cache_admins)
    assert cache_admins[0].insert_responses([("a", "{}"), ("b", "{}")]) == 2
    assert cache_admins[0].insert_responses([("a", '{"text":"later"}')]) == 0
    assert await store.claim_keys("w", ["a"]) == [CLAIM_CACHED]
    assert await store.find_cached_keys(["a", "b"]) == {"a", "b"}
    for cache_admin in cache_admins:
        cache_admin.delete_responses(["a"])
        assert list(chain(*cache_admin.scan_responses())) == [("b", "{}")]
    assert await store.find_cached_keys(["a", "b"]) == {"b"}


async def save_and_pop_completions(store):
    await store.save_results("run", {"a": "{}"}, {})
    await store.pop_completions("run")


OPERATIONS = {
    "update_state": lambda store: store.update_state("b", lambda state, now: (str(now), None)),
    "find_cached_keys": lambda store: store.find_cached_keys(["a"]),
    "save_and_pop_completions": save_and_pop_completions,
    "claim_keys": lambda store: store.claim_keys("w", ["a"]),
    "release_keys": lambda store: store.release_keys("w", ["a"]),
    "publish_heartbeat": lambda store: store.publish_heartbeat(WorkerStatus(id="w")),
    "list_heartbeats": lambda store: store.list_heartbeats(WorkerStatus),
    "dequeue_chunk": lambda store: store.queue.dequeue_chunk(QUEUE_NAME, "w"),
    "get_chunk_states": lambda store: store.queue.get_chunk_states(QUEUE_NAME, ["a"], {"w"}),
}


async def test_no_operation_swallows_a_cancellation(store):
    async def repeat(operation):
        while True:
            await operation(store)
            await asyncio.sleep(0)

    for (name, operation), delay_steps in product(OPERATIONS.items(), range(25)):
        task = asyncio.create_task(repeat(operation))
        for _ in range(delay_steps):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task], timeout=5)
        assert task.cancelled(), (name, delay_steps)


async def test_deleted_responses_can_be_claimed_again(store):
    await store.save_results("run", {"a": "{}", "b": "{}"}, {})
    assert await store.find_cached_keys(["a", "b"]) == {"a", "b"}
    await store.delete_responses(["a"])
    assert await store.find_cached_keys(["a", "b"]) == {"b"}
    assert await store.claim_keys("w", ["a", "b"]) == [0, CLAIM_CACHED]


async def test_completions_survive_a_failure_while_their_responses_are_read(
    redis_server, response_cache
):
    store = await RedisStore.connect(redis_server.url, response_cache)
    await store.save_results("run", {"a": "{}"}, {"b": "too long"})
    redis_server.client.execute_command("ACL", "SETUSER", "default", "-hmget")
    with pytest.raises(StoreUnavailableError):
        await store.pop_completions("run")
    redis_server.client.execute_command("ACL", "SETUSER", "default", "+hmget")
    assert await store.pop_completions("run") == [
        CompletionEvent(succeeded_keys=["a"], errors_by_key={"b": "too long"})
    ]
    await store.close()


@pytest.mark.parametrize("has_slots", [False, True])
async def test_redis_cluster_is_rejected(tmp_path, has_slots):
    options = "--cluster-enabled", "yes", "--cluster-port", str(find_free_port())
    server = RedisServer(tmp_path / "cluster", *options)
    try:
        if has_slots:
            server.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        with pytest.raises(InputError, match="Redis Cluster"):
            await RedisStore.connect(server.url)
    finally:
        server.stop()


async def test_corrupt_database_error_names_the_file(tmp_path):
    (tmp_path / "answers.sqlite").write_bytes(b"not a database" * 100)
    with pytest.raises(StoreError, match=r"answers\.sqlite.*corrupt"):
        ResponseCache(tmp_path)
