"""The simulated machine's /proc, /sys, /dev and driver files, which production code reads."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from common.hardware.nvidia.files import MULTIARCH_FOLDER
from common.hardware.simulator.state import Process, State, stable_uuid

_LIBRARIES = {
    "libcuda": ("libcuda.so.1", "libcuda.so"),
    "libnvidia-ml": ("libnvidia-ml.so.1",),
    "libnvidia-ptxjitcompiler": ("libnvidia-ptxjitcompiler.so.1",),
}
_SHARED_NODES = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools")
_CONTAINERD = "etc/containerd/config.toml"
_CONTAINERD_CONFIG = """version = 2
[plugins."io.containerd.grpc.v1.cri"]
enable_cdi = true
containerd.default_runtime_name = "nvidia"
containerd.runtimes.nvidia.options.BinaryName = "/usr/bin/nvidia-container-runtime"
"""
_PLACEHOLDER = "#!/bin/sh\necho 'This file stands in for part of a simulated driver.'\n"


def _capability(minor: int, gi: int, ci: int | None = None) -> int:
    return 3 + 135 * minor + 9 * gi + (0 if ci is None else 1 + ci)


class Tree:
    def __init__(self, root: Path) -> None:
        self.root = root

    def render(self, state: State) -> None:
        """Make the files agree with the state, never showing a reader half a file."""
        self._write("proc/sys/kernel/random/boot_id", stable_uuid(state.host_boot, state.boots))
        for gpu in state.gpus:
            self._write(f"sys/bus/pci/devices/{gpu.pci_address}/numa_node", str(gpu.numa_node))
            kind = "0x030000" if gpu.model.consumer else "0x030200"
            self._write(f"sys/bus/pci/devices/{gpu.pci_address}/class", kind)
        self._write("sys/class/dmi/id/product_name", "Simulated Server")
        if not (self.root / _CONTAINERD).exists():  # someone may edit it, to try `doctor`
            self._write(_CONTAINERD, _CONTAINERD_CONFIG)
        self._render_processes(state)
        self._render_npus(state)
        if state.gpus:
            self._render_gpus(state)
        else:  # of an earlier machine
            self._render_libraries(None)
            (self.root / "sys/module/nvidia").unlink(missing_ok=True)

    def _render_npus(self, state: State) -> None:
        wanted = set()
        for npu in state.npus if state.driver_version else ():
            node = npu.physical * 2 // len(state.npus)
            self._write(f"sys/bus/pci/devices/{npu.pci_address}/numa_node", str(node))
            wanted |= {f"davinci{npu.physical}", *(f"vdavinci{id}" for id in npu.virtuals)}
            wanted |= {"hisi_hdc", "devmm_svm"}
        for name in wanted:
            self._link(f"dev/{name}", os.devnull)
        for path in self.root.glob("dev/*davinci[0-9]*"):
            if path.name not in wanted:
                path.unlink()
        manager, driver = self.root / "dev/davinci_manager", self.root / "usr/local/Ascend"
        if not wanted:
            manager.unlink(missing_ok=True)
            if driver.exists():
                shutil.rmtree(driver)
            return
        libraries = ["libdcmi.so", *["liblingqu-dcmi.so"] * (state.npus[0].model.dies > 1)]
        for name in libraries:
            self._write(f"usr/local/Ascend/driver/lib64/driver/{name}", _PLACEHOLDER)
        self._write("usr/local/bin/npu-smi", _PLACEHOLDER)
        # A link for each load stays, so that no inode number comes twice.
        load = self.root / f"dev/.loads/{state.boots}.{state.driver_loads}"
        self._link(str(load.relative_to(self.root)), os.devnull)
        if not manager.is_symlink() or manager.lstat().st_ino != load.lstat().st_ino:
            draft = self._draft(manager)
            os.link(load, draft, follow_symlinks=False)
            draft.replace(manager)

    def _render_gpus(self, state: State) -> None:
        self._render_libraries(state.library_version)
        self._render_nodes(state)
        self._render_module(state)
        self._write("usr/bin/nvidia-smi", self._launcher("smi"))
        self._write("usr/bin/nvidia-cuda-mps-server", _PLACEHOLDER)
        self._write("usr/bin/nvidia-cuda-mps-control", self._launcher("mps_control"))

    def _launcher(self, module: str) -> str:
        words = [sys.executable, "-P", "-m", f"{__package__}.{module}", str(self.root.parents[1])]
        here = f"[ -x {shlex.quote(sys.executable)} ]"  # not so in a container that has it mounted
        return _PLACEHOLDER.replace("\n", f'\n{here} && exec {shlex.join(words)} "$@"\n', 1)

    def _render_processes(self, state: State) -> None:
        module = "nvidia_drm"
        processes = [process for gpu in state.gpus for process in gpu.processes]
        processes += [process for npu in state.npus for process in npu.processes]
        processes += [
            Process(pid, 0, program=name)
            for pid, name in enumerate(state.clients, 4000)
            if name != module
        ]
        for process in processes:
            pod = f"kubepods.slice/kubepods-pod{(process.pod_uid or '').replace('-', '_')}.slice"
            self._write(f"proc/{process.pid}/comm", process.program[:15])
            self._write(
                f"proc/{process.pid}/cgroup", f"0::/{pod if process.pod_uid else 'init.scope'}"
            )
        if module in state.clients:
            self._write(f"sys/module/{module}/refcnt", "1")
        alive = {*state.clients, *(str(process.pid) for process in processes)}
        for folder in [*self.root.glob("proc/[0-9]*"), *self.root.glob(f"sys/module/{module}")]:
            if folder.name not in alive:
                shutil.rmtree(folder)

    def _render_libraries(self, version: str | None) -> None:
        wanted = set()
        for library, aliases in _LIBRARIES.items() if version else ():
            file = f"{library}.so.{version}"
            self._write(f"{MULTIARCH_FOLDER}/{file}", _PLACEHOLDER)
            for alias in aliases:
                self._link(f"{MULTIARCH_FOLDER}/{alias}", file)
            wanted |= {file, *aliases}
        for path in (self.root / MULTIARCH_FOLDER).glob("*"):
            if path.name not in wanted:
                path.unlink()

    def _render_nodes(self, state: State) -> None:
        # Links to /dev/null need no root, and a container runtime accepts them as device nodes.
        names = [*_SHARED_NODES, *(f"nvidia{gpu.minor}" for gpu in state.gpus)]
        for gpu in state.gpus:
            for instance, compute in gpu.mig_devices():
                for ci in (None, compute.id):
                    names.append(f"nvidia-caps/nvidia-cap{_capability(gpu.minor, instance.id, ci)}")
        for name in names:
            if state.driver_version:
                self._link(f"dev/{name}", os.devnull)
            else:
                (self.root / "dev" / name).unlink(missing_ok=True)

    def _render_module(self, state: State) -> None:
        if state.driver_version is None:
            (self.root / "sys/module/nvidia").unlink(missing_ok=True)
            return
        lines = ["config 1", "monitor 2"]
        for minor in sorted(gpu.minor for gpu in state.gpus if gpu.model.profiles):
            for gi in range(15):
                lines.append(f"gpu{minor}/gi{gi}/access {_capability(minor, gi)}")
                lines += [
                    f"gpu{minor}/gi{gi}/ci{ci}/access {_capability(minor, gi, ci)}"
                    for ci in range(8)
                ]
        self._write("proc/driver/nvidia-caps/mig-minors", "\n".join(lines))
        # Earlier loads of this boot keep their folders, so that no inode number comes twice.
        load = f"loads/{state.boots}/{state.driver_loads}"
        self._write(f"sys/module/{load}/version", state.driver_version)
        self._link("sys/module/nvidia", load)
        for boot in (self.root / "sys/module/loads").iterdir():
            if boot.name != str(state.boots):
                shutil.rmtree(boot)

    def _write(self, name: str, text: str) -> None:
        path = self.root / name
        if not path.exists() or path.read_text() != text:
            draft = self._draft(path)
            draft.write_text(text)
            draft.chmod(0o755)
            draft.replace(path)

    def _link(self, name: str, target: str) -> None:
        path = self.root / name
        if not path.is_symlink() or path.readlink() != Path(target):
            draft = self._draft(path)
            draft.symlink_to(target)
            draft.replace(path)

    def _draft(self, path: Path) -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        (self.root / "draft").unlink(missing_ok=True)
        return self.root / "draft"
