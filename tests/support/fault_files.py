"""Small fault files in Huawei's formats, with made-up codes beside the link's."""

import json

RESET, MILD, LINK = "A0000001", "A0000002", "81078603"
SWITCH = "[0x00f103b0,155907,na,na]"


def fault_files(link_seconds=20, times=2):
    duration = {
        "FaultTimeout": link_seconds,
        "RecoverTimeout": 1,
        "FaultHandling": "PreSeparateNPU",
    }
    frequency = {"TimeWindow": 86400, "Times": times, "FaultHandling": "ManuallySeparateNPU"}
    files = {
        "faultCode.json": {
            "NotHandleFaultCodes": [LINK],
            "SubHealthFaultCodes": [MILD],
            "RestartNPUCodes": [RESET],
        },
        "faultCustomization.json": {
            "FaultFrequency": [{"EventId": [RESET.lower()], **frequency}],
            "FaultDuration": [{"EventId": [LINK], **duration}],
        },
        "SwitchFaultCode.json": {"SeparateFaultCodes": [SWITCH]},
    }
    return {name: json.dumps(content, indent=1) for name, content in files.items()}


def write_files(folder, files):
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder
