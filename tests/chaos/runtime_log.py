"""The starts of containers that a stopping kubelet has cut short, from containerd's log."""

import re
from datetime import datetime

_SANDBOX = re.compile(r'RunPodSandbox for .*?Name:([^,]+),.* returns sandbox id \\"(\w+)')
_CREATE = re.compile(r'within sandbox \\"(\w+).*?Name:([^,]+),.* returns container id \\"(\w+)')
_CANCEL = re.compile(r'time="(\S+)" .*StartContainer for \\"(\w+)\\" failed.*context canceled')


def cancelled_starts(path):
    """By pod and container, when the last one was given up. Its process may have begun."""
    text = path.read_text(errors="replace")
    pods = {sandbox: pod for pod, sandbox in _SANDBOX.findall(text)}
    names = {id: (pods.get(sandbox), name) for sandbox, name, id in _CREATE.findall(text)}
    return {names[id]: datetime.fromisoformat(at).timestamp() for at, id in _CANCEL.findall(text)}
