import subprocess
import sys

SCRIPT = """
import tracemalloc
from pathlib import Path
from services.agent.agent import _share_memory_with_children

_share_memory_with_children()
tracemalloc.start()
for number in range(100_000):
    Path("/pods", f"uid-{number}").name
print(tracemalloc.get_traced_memory()[1])
"""


def test_passing_paths_do_not_make_a_service_copy_the_table_of_interned_strings():
    peak_bytes = int(subprocess.check_output([sys.executable, "-c", SCRIPT], timeout=60))
    assert peak_bytes < 100_000
