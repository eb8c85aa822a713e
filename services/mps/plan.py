"""Which devices should have a daemon. Pure."""

from collections.abc import Container, Mapping
from typing import NamedTuple

from common.model.allocation import LedgerState
from common.model.device import Device, Epoch, family
from common.model.dra_claims import PreparedClaims
from common.model.dra_devices import Published, pooled_under_mps
from common.model.holds import Holds
from common.model.mps import MpsShare, daemon_name, devices_of
from common.model.pools import Applied
from common.model.record import Record


class Spec(NamedTuple):
    """What a daemon is started for. If that changes, it is started anew."""

    epoch: Epoch
    ceilings: tuple[MpsShare, ...]  # one for each of its devices, or none
    claim: str | None = None  # the UID of the claim for which alone it runs


class ClaimDaemon(Record, frozen=True):
    """A daemon for devices that one claim has whole."""

    claim: str
    ceilings: tuple[MpsShare, ...]


class Plan(Record, frozen=True):
    """The daemons that should run. It is kept in a file, so that it holds while Redis is away."""

    epoch: Epoch
    ceilings: dict[str, MpsShare | None] = {}  # of pools', by device; None where shares differ
    claims: dict[str, ClaimDaemon] = {}  # by the daemon's name; each stands in for its pool's

    def specs(self) -> dict[str, Spec]:
        claimed = {id for name in self.claims for id in devices_of(name)}
        pools = {
            id: Spec(self.epoch, (ceiling,) if ceiling else ())
            for id, ceiling in self.ceilings.items()
            if id not in claimed
        }
        return pools | {n: Spec(self.epoch, d.ceilings, d.claim) for n, d in self.claims.items()}


def next_plan(
    old: Plan | None,
    epoch: Epoch,
    devices: Mapping[str, Device],
    applied: Applied,
    holds: Holds,
    ledger: LedgerState,
    claims: PreparedClaims | None,
    published: Published | None,
) -> Plan:
    # A server stays on its GPU after its last client, and would block a MIG change or a reset.
    confirmed = (hold for hold in holds.holds if hold.id in ledger.confirmed_holds)
    withdrawn = {id for hold in confirmed for id in family(hold.device, devices)}
    withdrawn -= set(ledger.busy)
    pooled = pooled_under_mps(applied, published)
    ceilings = {
        id: MpsShare.of(entry.sharing, 1) if entry.sharing.one_per_container else None
        for id, entry in applied.assignments.items()
        if id in pooled and entry.epoch == epoch and id not in withdrawn
    }
    for id, ceiling in old.ceilings.items() if old and old.epoch == epoch else ():
        if may_have_clients(id, epoch, devices, ledger):
            ceilings[id] = ceiling  # whatever the config says now, it may have clients
    kept = old.claims if old and old.epoch == epoch else {}
    if claims and claims.boot == epoch.boot:
        return Plan(epoch, ceilings, _claim_daemons(claims, devices, kept))
    # While `dra` is away.
    used = (name for name in kept if _may_be_used(devices_of(name)[0], epoch, ledger))
    return Plan(epoch, ceilings, {name: kept[name] for name in used})


def may_have_clients(
    daemon: str, epoch: Epoch, devices: Container[str], ledger: LedgerState
) -> bool:
    return any(
        _may_be_used(id, epoch, ledger) if id in devices else id in ledger.busy
        for id in devices_of(daemon)
    )


def _may_be_used(device: str, epoch: Epoch, ledger: LedgerState) -> bool:
    return device in ledger.busy or not ledger.speaks_for(epoch, {device})


def _claim_daemons(
    claims: PreparedClaims, devices: Mapping[str, Device], running: Container[str]
) -> dict[str, ClaimDaemon]:
    daemons = {}
    for claim, claimed in claims.devices():
        if claimed.sharing.mps_group is None:
            continue
        mates = claim.mps_mates(claimed)
        ids = [mate.device or "" for mate in mates]
        # An instance may have yet to be cut. A GPU that the prober cannot see may have clients.
        if all(id in devices for id in ids) or daemon_name(ids) in running:
            ceilings = tuple(mate.sharing.mps for mate in mates if mate.sharing.mps)
            daemons[daemon_name(ids)] = ClaimDaemon(claim.uid, ceilings)
    return daemons
