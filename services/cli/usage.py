"""`microgpu usage`, as a table, JSON or CSV."""

import time
from collections.abc import Iterator

import click

from common.config.settings import Settings
from common.errors import UserError
from common.store.usage import nodes_with_usage
from common.views.csv_text import as_csv
from common.views.usage import FIGURES, GROUPINGS, Question, Row, columns_of, fetch_report
from services.cli.fleet_access import chosen_nodes, open_fleet
from services.cli.output import as_json, duration, table


def show_usage(settings: Settings, question: Question, output: str) -> None:
    with open_fleet(settings) as fleet:
        if unknown := sorted(set(question.nodes) - set(nodes_with_usage(fleet.server))):
            try:
                chosen_nodes(fleet, unknown)
            except UserError as error:
                raise UserError(f"there is no history of that node: {error}") from error
        report = fetch_report(fleet.server, question, time.time())
    if output == "csv":
        click.echo(as_csv(columns_of(question.by), report["rows"]), nl=False)
    else:
        click.echo(as_json(report) if output == "json" else "\n".join(_lines(report)))


def _lines(report: Row) -> Iterator[str]:
    fields = GROUPINGS[report["by"]]
    yield f"GPU-hours from {report['since']:%Y-%m-%d %H:%M} to {report['until']:%Y-%m-%d %H:%M} UTC"
    rows = [
        [*(row[field] for field in fields), *(_hours(row[f"{name}_hours"]) for name in FIGURES)]
        for row in report["rows"]
    ]
    yield table([name.upper() for name in (*fields, *FIGURES)], rows) if rows else "No usage."
    if idle := report["idle_holders"]:
        yield "\nHolding a GPU and not using it:"
        yield table(
            ("NAMESPACE", "POD", "NODE", "GPUS", "IDLE FOR"),
            (
                [r["namespace"], r["pod"], r["node"], r["gpus"], duration(r["idle_seconds"])]
                for r in idle
            ),
        )


def _hours(hours: float | None) -> str:
    return "unknown" if hours is None else f"{hours:.2f}"
