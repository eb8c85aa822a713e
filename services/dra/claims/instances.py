"""Match a claim's placements with the instances that the controller has cut for it. Pure.

A claim asks for them by being on record. The controller destroys them once it no longer is.
"""

from msgspec.structs import replace

from common.model.dra_claims import ClaimedDevice, PreparedClaim
from common.model.dra_cuts import CutAnswers, placement_of, request_id, requests_of
from common.serving.inputs import Inputs

UNANSWERED = "the controller has not answered; see `microgpu status`"


def with_instances(
    claim: PreparedClaim, answers: CutAnswers | None, inputs: Inputs
) -> PreparedClaim:
    """The claim with each placement's instance as it is now, or None where there is none.

    A reboot or a reload of the driver ends an instance, and its successor may have another ID.
    """
    requests, given = requests_of(claim), answers.instances if answers else {}

    def current(device: ClaimedDevice) -> ClaimedDevice:
        if (request := request_id(claim, device)) not in requests:
            return device
        if device.gpu not in inputs.devices:  # the prober cannot see it, but its pod may run on
            return device
        # The ID on record outlasts a wipe of Redis. The driver may give it to another instance.
        known = inputs.devices.get(given.get(request) or device.device or "")
        is_there = known is not None and placement_of(known) == requests[request]
        return replace(device, device=known.id if known and is_there else None)

    return replace(claim, devices=tuple(map(current, claim.devices)))


def why_uncut(claim: PreparedClaim, answers: CutAnswers | None) -> str | None:
    """What a claim from `with_instances` still waits for, in words for its pod's owner."""
    waiting = answers.waiting if answers else {}
    reasons = (
        f"{device.name} is not cut yet: {waiting.get(request_id(claim, device), UNANSWERED)}"
        for device in claim.devices
        if device.device is None
    )
    return "; ".join(reasons) or None
