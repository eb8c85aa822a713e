"""The reference pages say what the code does."""

import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from common.config.pools_file import POOL_KEYS
from common.config.settings import OPTIONS, flag_of
from common.health.defaults import DEFAULTS
from common.model.allocation import Allocation
from common.model.device import Device
from common.model.event import Event
from common.model.health import Health
from common.model.orders import Order
from common.model.status import NodeStatus
from services.cli.main import microgpu
from tests.support.configs import check

ROOT = Path(__file__).parents[2]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def test_every_setting_is_listed():
    for name, option in OPTIONS.items():
        row = (
            f"| `{flag_of(name)}` | `{option.variable}` | {option.shown_default} | {option.help} |"
        )
        assert row in page("settings")


def test_every_command_is_listed():
    assert [name for name in microgpu.commands if f"`{name}" not in page("commands")] == []


@pytest.mark.parametrize("record", [Device, Health, Allocation, NodeStatus, Event, Order])
def test_every_public_field_is_listed(record):
    assert [field for field in record.__struct_fields__ if f"`{field}`" not in page("keys")] == []


def test_the_default_rules_are_listed():
    rows = dict(re.findall(r"^\| `(\w+)` \|(.*)", page("health-rules"), re.MULTILINE))
    for code, rule in DEFAULTS.items():
        assert re.search(rf"\b{code.removeprefix('xid-')}\b", rows[rule.verdict]), code


def test_the_example_configs_work_and_every_key_is_listed(tmp_path):
    for example in re.findall(
        r"```yaml\n(version.*?)```", page("config") + page("health-rules"), re.DOTALL
    ):
        assert check(tmp_path, example, "8xa100-40gb")["resources"]
    assert [key for key in POOL_KEYS if f"`{key}`" not in page("config")] == []


def test_links_lead_somewhere():
    for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\(([^)#:]+)[)#]", path.read_text()):
            assert (path.parent / target).exists(), f"{path.name} links to {target}"


def test_the_example_plan_is_what_the_command_prints():
    command, printed = re.search(
        r"```console\n\$ microgpu (.*?)\n(.*?)```", page("mig"), re.DOTALL
    ).groups()
    assert CliRunner().invoke(microgpu, command.split()).output == printed


def test_every_alert_has_a_runbook_entry():
    alerts = re.findall(r"alert: (\w+)", (ROOT / "deploy/prometheus/alerts.yaml").read_text())
    assert alerts == re.findall(r"^\| `(\w+)`", page("alerts"), re.MULTILINE)
