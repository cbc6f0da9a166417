"""`RequestIndex` gives the same lookups before and after it is frozen."""

from hashlib import md5

from evalfleet_scheduler.requests.request_index import RequestIndex


def test_freezing_preserves_positions():
    keys = [md5(bytes([number])).hexdigest() for number in range(100)]
    index = RequestIndex()
    index.positions.update({key: position for position, key in enumerate(keys)})
    expected = [*range(100), None, None]
    queries = [*keys, "0" * 32, "f" * 32]
    assert [index.get_position(key) for key in queries] == expected
    index.freeze()
    assert [index.get_position(key) for key in queries] == expected
