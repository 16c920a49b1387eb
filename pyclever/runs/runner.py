"""The one runner: it checks the folder, measures what is missing a block at a time, and concludes."""

from contextlib import nullcontext
from pathlib import Path

from pyclever.loaders.data.inputs import Inputs
from pyclever.runs.files import naming_a_full_disk
from pyclever.runs.folder import Folder
from pyclever.runs.kinds.base import Task
from pyclever.runs.plan import Plan
from pyclever.runs.prefetch import Read, read
from pyclever.runs.ranks import Share, share_of
from pyclever.runs.regression import require_comparable
from pyclever.runs.result import Run
from pyclever.runs.summary import write_summary
from pyclever.runs.writer import Writer


def run_into(path: Path, task: Task, inputs: Inputs, plan: Plan, *, alone: bool = False) -> bool:
    """Returns whether this process leads, and so should report. `alone`, it takes its shard and waits for no rank."""
    folder, chosen = Folder(path), plan.chosen(len(inputs.ids), task.settings["seed"])
    stored = None if plan.overwrite else folder.manifest()
    first = _first_readable(inputs, stored["first_input"]["id"] if stored else None)
    assert first.x is not None
    task.bind(inputs, first.x.shape)
    sharing = nullcontext(Share(*plan.shard)) if alone else share_of(plan.shard)
    with naming_a_full_disk(path), sharing as share, folder.writing(share.index, share.count) as name:
        writer = Writer(folder, name, share, task, inputs, plan, first)
        if plan.baseline is not None:
            require_comparable(Run.open(plan.baseline), task, writer.description.entries)
        if plan.overwrite:
            writer.overwrite(first)
        todo = writer.begin(chosen)
        share.meet()  # No rank writes a row before all have checked their inputs.
        writer.work(todo)
        share.meet()
        if share.leads:
            writer.check_data(chosen)
            with folder.turn():
                write_summary(folder, task, inputs, chosen)
        share.meet()
        return share.leads


def _first_readable(inputs: Inputs, earlier: str | None) -> Read:
    """The input that tries the model. It stays the same one when files are added before it."""
    order = [*(i for i, name in enumerate(inputs.ids) if name == earlier), *range(len(inputs.ids))]
    found = next((one for i in order if (one := read(inputs, i)).x is not None), None)
    if found is None:
        raise ValueError(f"no input can be read. The first is {inputs.ids[0]}: {read(inputs, 0).error}")
    return found
