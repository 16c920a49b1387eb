"""The part of a report for a kind of run that has no charts of its own."""

from collections.abc import Sequence

from pyclever.reports.blocks import Section, Table, TableCell, number_cell
from pyclever.reports.records import Record


def statistics_section(record: Record, alarms: Sequence[str]) -> Section:
    rows = [[TableCell(name.replace("_", " ")), number_cell(value)] for name, value in record.run.statistics.items()]
    table = Table("Figures", ["statistic", "value"], rows, "As in the run's summary.")
    return Section(record.title, [table] if rows else [], (), alarms)
