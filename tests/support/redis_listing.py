"""A Redis's keys as JSON, which any later Redis can take, unlike a dump."""


def _as_text(value):
    if isinstance(value, dict):
        return {_as_text(field): _as_text(item) for field, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_text(item) for item in value]
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def _as_bytes(value):
    if isinstance(value, dict):
        return {_as_bytes(field): _as_bytes(item) for field, item in value.items()}
    if isinstance(value, list):
        return [_as_bytes(item) for item in value]
    return value.encode(errors="surrogateescape") if isinstance(value, str) else value


def list_keys(client):
    """Without their times to live. The client must not decode."""
    readers = {
        "string": client.get,
        "hash": client.hgetall,
        "stream": client.xrange,
        "set": lambda key: sorted(client.smembers(key)),
        "zset": lambda key: dict(client.zrange(key, 0, -1, withscores=True)),
        "list": lambda key: client.lrange(key, 0, -1),
    }
    kinds = {key: client.type(key).decode() for key in sorted(client.scan_iter())}
    return _as_text({key: {"type": k, "value": readers[k](key)} for key, k in kinds.items()})


def load_keys(client, listing):
    pipe = client.pipeline()
    writers = {
        "string": pipe.set,
        "hash": lambda key, fields: pipe.hset(key, mapping=fields),
        "stream": lambda key, entries: [pipe.xadd(key, fields, id) for id, fields in entries],
        "set": lambda key, members: pipe.sadd(key, *members),
        "zset": pipe.zadd,
        "list": lambda key, items: pipe.rpush(key, *items),
    }
    for key, entry in listing.items():
        writers[entry["type"]](key, _as_bytes(entry["value"]))
    pipe.execute()
