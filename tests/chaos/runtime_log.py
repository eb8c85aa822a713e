"""The starts of containers that a stopping kubelet has cut short, from containerd's log."""

import re
from datetime import datetime

_SANDBOX = re.compile(r'RunPodSandbox for .*?Name:([^,]+),.* returns sandbox id \\"(\w+)')
_CREATE = re.compile(r'within sandbox \\"(\w+).*?Name:([^,]+),.* returns container id \\"(\w+)')
_START = re.compile(r'time="(\S+)" .*StartContainer for \\"(\w+)\\""$', re.MULTILINE)
_CANCEL = re.compile(r'time="(\S+)" .*StartContainer for \\"(\w+)\\" failed.*context canceled')


def cancelled_starts(path):
    """By pod and container, when the last one began and was given up. Its process may have run."""
    text = path.read_text(errors="replace")
    pods = {sandbox: pod for pod, sandbox in _SANDBOX.findall(text)}
    names = {id: (pods.get(sandbox), name) for sandbox, name, id in _CREATE.findall(text)}
    began = _times(_START, text)
    return {names[id]: (began[id], at) for id, at in _times(_CANCEL, text).items()}


def _times(pattern, text):
    return {id: datetime.fromisoformat(at).timestamp() for at, id in pattern.findall(text)}
