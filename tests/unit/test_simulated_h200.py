"""Through the real pynvml, the simulated H200 gives the answers measured on a real one."""

import ctypes
import json
from pathlib import Path

import pynvml
import pytest

from tests.support.hardware import simulated

MEASURED = json.loads((Path(__file__).parents[1] / "fixtures/h200-nvml.json").read_text())
ARGUMENTS = {
    "": [],
    "v2": [pynvml.nvmlMemory_v2],
    "GPU": [pynvml.NVML_TEMPERATURE_GPU],
    "uncorrected,volatile": [1, 0],
    "DBE": [1],
}


def plain(value):
    if isinstance(value, ctypes.Structure):
        return {name: plain(getattr(value, name)) for name, _ in value._fields_}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return getattr(value, "value", value)


def ask(question, gpu):
    name, _, argument = question.rstrip(")").partition("(")
    call = getattr(pynvml, name)
    if not name.startswith(("nvmlDevice", "nvmlEvent")) or name == "nvmlDeviceGetCount":
        return call()
    if name == "nvmlDeviceGetHandleByUUID":
        return call("GPU-unknown")
    if name == "nvmlDeviceRegisterEvents":
        return call(gpu, 0x8 | 0x2 | 0x1, pynvml.nvmlEventSetCreate())
    if name == "nvmlEventSetWait_v2":
        return call(pynvml.nvmlEventSetCreate(), 1)
    if name == "nvmlDeviceGetFieldValues":
        field = call(gpu, [getattr(pynvml, argument)])[0]
        return {k: getattr(field, k) for k in ("nvmlReturn", "valueType")} | {
            "uiVal": field.value.uiVal
        }
    if name == "nvmlDeviceGetGpuInstancePossiblePlacements":
        array, count = (pynvml.c_nvmlGpuInstancePlacement_t * 8)(), ctypes.c_uint()
        call(gpu, int(argument[3:]), array, ctypes.byref(count))
        return [[place.start, place.size] for place in array[: count.value]]
    arguments = ARGUMENTS[argument] if argument in ARGUMENTS else [int(argument.strip("id="))]
    return call(gpu, *arguments)


@pytest.mark.parametrize("question", [name for name in MEASURED if name.startswith("nvml")])
def test_answer_is_the_measured_one(question, tmp_path):
    _, machine = simulated(tmp_path, "1xh200")
    expected = {key: value for key, value in MEASURED[question].items() if key != "us"}
    if question == "nvmlDeviceGetUUID":  # the measurement hides the real one
        expected = {"value": machine.state().gpus[0].uuid}
    try:
        answer = {"value": plain(ask(question, pynvml.nvmlDeviceGetHandleByIndex(0)))}
    except pynvml.NVMLError as error:
        answer = {"error": type(error).__name__}
    assert answer == expected
