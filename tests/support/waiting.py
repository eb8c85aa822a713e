import time

import redis


def wait_for(what, probe, seconds=30):
    """The first true result of `probe`. A Redis that is away counts as "not yet"."""
    deadline, last = time.monotonic() + seconds, None
    while True:
        try:
            if last := probe():
                return last
        except (redis.RedisError, ConnectionError) as error:
            last = error
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}; last saw {last!r}"
        time.sleep(0.02)


def wait_until_equal(probe, expected, seconds=30):
    seen = []

    def equal():
        seen[:] = [probe()]
        return seen[0] == expected

    try:
        wait_for(repr(expected), equal, seconds)
    except AssertionError:
        assert seen == [expected], f"still different after {seconds} s"
        raise
