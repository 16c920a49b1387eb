import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from pyclever.adapter.outputs import Output
from pyclever.arguments import flag, one_of, whole_number
from pyclever.defences.defended import Defended
from pyclever.defences.shield.base import Shield
from pyclever.errors import name_of
from pyclever.loaders.data.api import load_data
from pyclever.loaders.loaded import LoadedModel
from pyclever.runs.kinds.attack import Attacking
from pyclever.runs.kinds.audit import Auditing
from pyclever.runs.kinds.base import Task
from pyclever.runs.kinds.score import Scoring
from pyclever.runs.kinds.shield import Shielding
from pyclever.runs.plan import Plan
from pyclever.runs.result import Run
from pyclever.runs.runner import run_into

_TASKS: dict[str, type[Task]] = {task.NAME: task for task in (Scoring, Auditing, Attacking, Shielding)}


def run(
    command: str,
    model: Callable[[Tensor], Any],
    data: Any,
    out: str | os.PathLike[str],
    *,
    limit: int | None = None,
    sample: int | None = None,
    shard: tuple[int, int] = (0, 1),
    overwrite: bool = False,
    keep_adversarial: bool = False,
    progress: bool = False,
    **options: Any,
) -> Run:
    """Measure a data set into a folder, as the commands do. The same call goes on where an earlier one stopped.

    Under torchrun, or in a process group, every rank must make the call, and the ranks share the inputs.

    Args:
        command: "score", "audit", "attack" or "shield", which call clever(), audit() and evaluate().
        model: As for those. "shield" takes a MultiShield.
        data: A Dataset whose items are inputs or (input, label), a pair of arrays (x, y), or a path as for --data.
        out: The folder.
        limit: Take the first so many inputs.
        sample: Take so many at random, by the seed.
        shard: (i, n) takes every n-th input from the i-th, counting from 0. The shards share the folder.
        overwrite: Discard the run that the folder holds.
        keep_adversarial: Save the examples in the folder.
        progress: Show a progress bar with the time that is left.
        **options: The keyword arguments of the command's function.

    Returns:
        The Run. An input that cannot be read has a row with its error.

    Raises:
        ValueError: If the folder holds a run with other settings, weights or data. The message names the difference.
        FileExistsError: If another process is writing the same inputs there.
    """
    kind = _TASKS[one_of("command", command, _TASKS)]
    task = kind(model, options)
    bare = model._bare if isinstance(model, Defended) else model.classifier if isinstance(model, Shield) else model
    inputs = load_data(
        data, LoadedModel(bare, output=Output.parse(task.settings["output"], task.settings["output_kind"]))
    )
    if inputs.video_model is not None:
        if inputs.video_model is not bare and bare is not model:
            raise TypeError("for these videos, put a pyclever.VideoModel behind the defence, in place of the network")
        task = kind(inputs.video_model if bare is model else model, kind.for_inputs(options, inputs))
    sources = {"model": name_of(model), "data": inputs.description}
    run_into(
        Path(out),
        task,
        inputs,
        checked_plan(task, limit, sample, shard, overwrite, keep_adversarial, progress, sources=sources),
    )
    return Run.open(out)


def checked_plan(
    task: Task | type[Task], limit: Any, sample: Any, shard: Any, overwrite: Any, keep: Any, progress: Any, **rest: Any
) -> Plan:
    if limit is not None and sample is not None:
        raise ValueError("pass limit or sample, and not both")
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise TypeError(f"shard must be a pair (i, n), got {shard!r}")
    count = whole_number("the number of shards", shard[1], least=1)
    if flag("overwrite", overwrite) and count > 1:
        raise ValueError("one shard cannot overwrite a folder that the others share: remove it before they start")
    if flag("keep_adversarial", keep) and task.NAME == "score":
        raise ValueError("a score has no adversarial examples to keep: run an audit")
    return Plan(
        limit=None if limit is None else whole_number("--limit", limit, least=1),
        sample=None if sample is None else whole_number("--sample", sample, least=1),
        shard=(whole_number("the shard, which counts from 0,", shard[0], least=0, most=count - 1), count),
        overwrite=overwrite,
        keep_adversarial=keep,
        progress=flag("progress", progress),
        **rest,
    )
