"""The labels and metrics by which each vendor's own tools describe a node."""

import re
from collections.abc import Iterator
from dataclasses import replace

from common.hardware.ascend import device_info as device_info
from common.hardware.ascend import labels as ascend
from common.hardware.facts import NodeFacts, Sample
from common.hardware.nvidia import exporter, labels

_LABELS = {"nvidia": labels.node_labels, "huawei": ascend.node_labels}
_ANNOTATIONS = {"huawei": ascend.node_annotations}
_SAMPLES = {"nvidia": exporter.samples}


def node_labels(facts: NodeFacts) -> dict[str, str]:
    found = (_LABELS[vendor](own) for vendor, own in _by_vendor(facts) if vendor in _LABELS)
    return {key: _label_value(value) for some in found for key, value in some.items()}


def node_annotations(facts: NodeFacts) -> dict[str, str]:
    found = (_ANNOTATIONS[name](own) for name, own in _by_vendor(facts) if name in _ANNOTATIONS)
    return {key: value for some in found for key, value in some.items()}


def exporter_samples(facts: NodeFacts) -> Iterator[Sample]:
    for vendor, own in _by_vendor(facts):
        yield from _SAMPLES[vendor](own) if vendor in _SAMPLES else ()


def _by_vendor(facts: NodeFacts) -> Iterator[tuple[str, NodeFacts]]:
    for vendor in sorted({device.vendor for device in facts.devices}):
        yield vendor, replace(facts, devices=[d for d in facts.devices if d.vendor == vendor])


def _label_value(text: str) -> str:
    """One bad value would have the API server refuse them all."""
    words = re.sub(r"[^-A-Za-z0-9_. ]", "", text.replace("+", ".")).split()
    return "-".join(words)[:63].strip("-_.")
