"""The users of the cluster Redis, and what each may do. It needs Redis 7."""

import hashlib
from collections.abc import Mapping

_BASICS = "+ping +time +multi +exec +discard +select +hello"
_MIRROR = "+get +set +del +hset +xadd +xrevrange +zadd"
# A node takes and answers jobs, but has no command that adds one to a queue.
_INTAKE = "+blmove +lrem +type +hlen +hkeys +hstrlen +hmget +expire +sadd +srandmember"
_READS = "+get +hgetall +zrange +zscore +xrange +lrange +zremrangebyscore"

RULES = {
    "agent": f"~microgpu:* ~rq:* {_BASICS} {_MIRROR} {_INTAKE} {_READS}",
    "admin": f"~microgpu:* ~rq:* +@read +@write +@transaction -@dangerous +info {_BASICS}",
    "reader": f"%R~microgpu:* %R~rq:* +@read -@dangerous +info {_BASICS}",
}


def acl_file(passwords: Mapping[str, str]) -> str:
    """It holds hashes only, and leaves no user without a password."""
    lines = ["user default off resetchannels -@all"]
    for user, rules in RULES.items():
        digest = hashlib.sha256(passwords[user].encode()).hexdigest()
        lines.append(f"user {user} on #{digest} resetchannels -@all {rules}")
    return "\n".join(lines) + "\n"
