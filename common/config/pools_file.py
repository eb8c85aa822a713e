"""Our config format: a list of pools."""

import re
from pathlib import Path

from common.config.values import DNS_NAME
from common.config.yaml_file import Item, read_document
from common.errors import NewerFormat
from common.model.pools import Pool

VERSION = 1
_RESOURCE_PART = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")


def read_pools(path: Path) -> tuple[Pool, ...]:
    fields = read_document(path).fields(required=("version", "pools"))
    version = fields["version"].text()
    if version != str(VERSION):
        if re.fullmatch(r"[2-9]|[1-9][0-9]+", version):
            raise NewerFormat(str(path), version, VERSION)
        raise fields["version"].error(f"unknown version {version[:80]!r}; give {VERSION}")
    return tuple(_pool(item) for item in fields["pools"].items())


def _pool(item: Item) -> Pool:
    fields = item.fields(required=("resource",), optional=("devices",))
    picks = fields.get("devices")
    if picks is None:
        return Pool(_resource(fields["resource"]))
    names = tuple(pick.text() for pick in picks.one_or_many())
    return Pool(_resource(fields["resource"]), None if "all" in names else names)


def _resource(item: Item) -> str:
    domain, _, name = item.text().partition("/")
    reserved = domain.endswith("kubernetes.io") or domain.startswith("requests.")
    if reserved or len(domain) > 244 or not DNS_NAME.fullmatch(domain):
        raise item.error("a resource needs a domain of your own, as in nvidia.com/microgpu")
    if not _RESOURCE_PART.fullmatch(name):
        raise item.error("a resource is DOMAIN/NAME, and NAME has up to 63 letters, digits, - _ .")
    return item.text()
