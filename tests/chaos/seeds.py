"""Give a seed a cluster of its own, and sum up what several seeds met."""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import textwrap
from collections import Counter
from pathlib import Path

from tests.support.cluster import Cluster

ROOT = Path(__file__).parents[2]
COUNTS = ("faults", "pods", "pods that ran", "orders sent", "orders seen to end", "counted apart")


def run_seed(seed, faults, within=5.0, keep_going=False, source=ROOT, keep_logs=True):
    folder = Path(tempfile.mkdtemp(prefix=f"mgpu-chaos{seed}-", dir="/tmp"))
    cluster = Cluster(folder)
    options = {"seed": seed, "faults": faults, "within": within, "keep_going": keep_going}
    words = sys.executable, "-m", "tests.chaos.run", folder, source, json.dumps(options)
    try:
        cluster.up()
        ended = subprocess.run(cluster.command(*words), cwd=ROOT, timeout=300 + 10 * faults)
    finally:
        cluster.down()
    assert ended.returncode == 0, f"seed {seed} could not be run; see {folder}"
    report = json.loads((folder / "report.json").read_text())
    if report["violations"] and keep_logs:
        print(f"seed {seed}: its logs are in {folder}", flush=True)
    else:
        shutil.rmtree(folder)
    return report


def summary(reports):
    lines = []
    for title in COUNTS:
        counts = sum((Counter(report[title]) for report in reports), Counter())
        total = "" if title == "pods" else f" ({counts.total()})"
        words = ", ".join(f"{name} {count}" for name, count in sorted(counts.items()))
        lines.append(textwrap.fill(f"{title}{total}: {words}", 100, subsequent_indent="  "))
    if seconds := [each for report in reports for each in report["ledger_seconds"]]:
        lines.append(
            f"ledger and mirror last seen wrong after calm, in {len(seconds)} checks: "
            f"median {statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s"
        )
    overlap = max(report["longest_overlap"] for report in reports)
    lines.append(f"longest overlap after a forced delete: {overlap:.1f} s")
    violations = [f"  {rule}: {text}" for report in reports for rule, text in report["violations"]]
    return "\n".join([*lines, f"violations: {len(violations)}", *violations])
