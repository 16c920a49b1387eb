"""One process's part in a run: it checks that the folder is this run's, and appends its rows."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

import torch

from pyclever.adapter.outputs import Output
from pyclever.engines.precision import REDUCED
from pyclever.engines.run_tuning import tuning_as_one
from pyclever.errors import naming_inputs
from pyclever.layouts import as_frames
from pyclever.loaders.data.inputs import Inputs
from pyclever.methods import pinned
from pyclever.progress import reporting, shortcuts_of
from pyclever.runs.description import Description
from pyclever.runs.examples import save_block, save_clip
from pyclever.runs.files import Row, rows_from, write_csv, write_json
from pyclever.runs.fingerprint import OtherRunError, model_fingerprint, require_same, versions
from pyclever.runs.folder import ERROR, MANIFEST, RESULTS, RETRIED, Folder
from pyclever.runs.kinds.base import Task, required
from pyclever.runs.plan import Plan
from pyclever.runs.prefetch import Read, stream
from pyclever.runs.ranks import Share, rank_and_ranks
from pyclever.runs.rereading import change_of, first_changed, require_same_data
from pyclever.runs.schema import FORMAT
from pyclever.runs.summary import header_of, write_results
from pyclever.threat.bounds import Bounds

_MOST_INPUTS, _BLOCK_ELEMENTS = 512, 2**22  # In one call.
_GPU_BLOCK = (4096, 2**25)
_SPOT_CHECKS = 4  # Of the other writers' inputs, besides all of this one's.
_SHORTCUTS = ("measure a random part of the inputs with sample", "divide them among machines with shard")
_TUNING = (
    "backend",
    "backend_reason",
    "engine",
    "engine_reason",
    "chunk",
    "device",
    "precision",
    "stream_version",
    "penalty",
    "attack",
    "eot",
)


class Writer:
    def __init__(
        self, folder: Folder, name: str, share: Share, task: Task, inputs: Inputs, plan: Plan, first: Read
    ) -> None:
        assert first.x is not None
        self.folder, self.name, self.share, self.task, self.inputs, self.plan = folder, name, share, task, inputs, plan
        weights = task.model.parameters() if isinstance(task.model, torch.nn.Module) else iter(())
        on_gpu = (plan.device or next(weights, first.x).device).type == "cuda"
        most_inputs, elements = _GPU_BLOCK if on_gpu else (_MOST_INPUTS, _BLOCK_ELEMENTS)
        self.shape, self.most = first.x.shape, max(1, min(most_inputs, elements // first.x.numel()))
        if task.NEEDS_LABELS:
            required([first.label])
        self._box = Bounds.parse(task.settings["bounds"], self.shape)
        self._first, self._description = first, Description(task.objects(), first_rank=rank_and_ranks()[0] == 0)
        single, began = first.x.to(plan.device), time.perf_counter()
        with naming_inputs([inputs.ids[first.index]]):
            asked = Output.parse(task.settings["output"], task.settings["output_kind"])  # Of the first subject alone.
            models = {
                name: model_fingerprint(model, single, task.settings, Output() if place else asked)
                for place, (name, model) in enumerate(task.subjects().items())
            }
        self._first_block = min(task.first_block(time.perf_counter() - began), self.most)
        self._description.mark_state(measuring=False)
        preprocessing = plan.sources.get("preprocessing", "none")
        self.manifest: dict[str, Any] = {
            "format": FORMAT,
            "command": task.NAME,
            "settings": {
                **task.settings,
                "input_shape": list(self.shape),
                "preprocessing": preprocessing
                if inputs.video_model is None
                else f"{preprocessing}; {inputs.video_model.extra_repr()}",
                "sampled_from": None if plan.sample is None else len(inputs.ids),
                "keep_adversarial": plan.keep_adversarial,
            },
            "methods": {method.name: method.version() for method in task.METHODS},
            "models": models,
            "first_input": {"id": inputs.ids[first.index], "fingerprint": first.fingerprint},
            "sources": dict(plan.sources),
        }
        self._noted: Any = None
        self._earlier: set[str] = set()  # The inputs that had a result before this call.

    def overwrite(self, first: Read) -> None:
        if self.share.leads and self.folder.taken() and first.x is not None:  # A wrong flag must not cost the old run.
            with naming_inputs([self.inputs.ids[first.index]]):
                self.task.measure(first.x[None].to(self.plan.device), [first.label], lambda _: None, False)
        self.share.meet()
        if self.share.leads:
            with self.folder.turn():
                self.folder.clear()
        self.share.meet()

    def begin(self, chosen: Sequence[int]) -> list[int]:
        """Refuse another run's folder, and return this writer's inputs that have no result yet."""
        folder = self.folder
        with folder.turn():
            stored, done = (
                folder.manifest(),
                {name: row for name, row in folder.records().items() if row["status"] != ERROR},
            )
            if stored is None and (taken := folder.taken()):
                raise FileExistsError(
                    f"{taken[0]} exists, and is no part of a run: there is no {MANIFEST} beside it. Choose another "
                    "--out, or pass --overwrite."
                )
            # A start that failed before its first row, on a wrong flag, binds nobody.
            if stored is not None and (done or len(folder.active()) > 1):
                require_same(folder.path, stored, self.manifest, self.task.defaults, self._description)
                self.manifest["methods"] = stored.get("methods", {})
                self.task.prepare(folder.path, self.inputs, chosen, stored["state"])
            else:
                state = self.task.prepare(folder.path, self.inputs, chosen, None)
                stored = {**self.manifest, "state": state, "description": self._description.entries}
                write_json(folder.path / MANIFEST, stored)
        ids, mine = self.inputs.ids, chosen[self.share.index :: self.share.count]
        if gone := done.keys() - set(ids):
            raise OtherRunError(folder.path, f"its input {min(gone)} is not in these data")
        measured = [i for i, name in enumerate(ids) if name in done]
        unasked = sorted(set(measured) - set(chosen))[self.share.index :: self.share.count]
        checked = {*measured[:_SPOT_CHECKS], *unasked, *(i for i in mine if ids[i] in done)}
        if changed := first_changed(self.inputs, done, checked, self.shape, self.most):
            raise OtherRunError(folder.path, change_of(self.inputs, changed))
        self._earlier = set(done)
        self._record_description()
        return [i for i in mine if ids[i] not in done or done[ids[i]]["status"] in RETRIED]

    def check_data(self, chosen: Sequence[int]) -> None:
        """Before a run counts as complete, all its rows must be of the data as they are now."""
        inputs, records, sharded = self.inputs, self.folder.records(), self.plan.shard[1] > 1
        rows = {name: row for name, row in records.items() if row["status"] != ERROR}
        if not all(inputs.ids[i] in records for i in chosen) or (rows.keys() <= self._earlier and not sharded):
            return
        require_same_data(self.folder.path, inputs, rows, self._first, self.most, sharded=sharded)

    def _record_description(self) -> None:
        """It adds what the folder lacks, which is everything if that is older than descriptions."""
        with self.folder.turn():
            stored = self.folder.manifest()
            assert stored is not None
            if (merged := self._description.merged(stored.get("description", {}))) != stored.get("description"):
                write_json(self.folder.path / MANIFEST, {**stored, "description": merged})

    def _record_state(self) -> None:
        self._description.mark_state(measuring=True)
        self._record_description()

    def work(self, todo: Sequence[int]) -> None:
        if todo:
            try:
                self._measure_all(todo)
            finally:
                self._record_state()

    def _measure_all(self, todo: Sequence[int]) -> None:
        with self.folder.turn():
            self.folder.reopen()
            precision = self._precision_so_far()
        size, started = self._first_block, False
        shown = self.share.leads and self.plan.progress
        with (
            pinned(self.manifest["methods"]),
            tuning_as_one(len(todo), precision),
            reporting(shown, len(todo), [*shortcuts_of(self.task.settings), *_SHORTCUTS]) as advance,
            closing(stream(self.inputs, todo, self.shape, self.most)) as reads,
        ):
            while block := list(islice(reads, size)):
                began = time.perf_counter()
                notes, rows = self._measured(block, advance)
                if not started:
                    self._record_state()  # Before any row, since a kill may follow.
                with self.folder.turn():
                    if not started:
                        write_results(self.folder, self.task, self.inputs, retried=False)
                        started = True
                    self.folder.append(self.name, [*notes, *rows])
                    write_csv(self.folder.path / RESULTS, header_of(self.task), rows, append=True)
                # Blocks grow to hide the cost of a call's checks, and stay short enough to lose little to a kill.
                fitting = int(len(block) * self.task.BLOCK_SECONDS / (time.perf_counter() - began))
                size = max(1, min(self.most, 4 * size, fitting))

    def _precision_so_far(self) -> str | None:
        """That of the folder's rows: a reduced one if any of them has it. None if there are no rows."""
        used = {line["tuning"].get("precision") if "tuning" in line else None for line in self.folder.lines()}
        return next((one for one in REDUCED if one in used), "float32" if used else None)

    def _measured(self, block: Sequence[Read], advance: Callable[[float], object]) -> tuple[list[Row], list[Row]]:
        """A note of the tuning choices if they are new, and the block's records."""
        ids = self.inputs.ids
        rows: dict[int, Row] = {
            one.index: {"id": ids[one.index], "label": one.label, "fingerprint": one.fingerprint} for one in block
        }
        good = []
        for one in block:
            if fault := self._fault(one):
                rows[one.index].update(dict.fromkeys(self.task.NUMBERS, math.nan), status=ERROR, error=fault)
            else:
                good.append(one)
        advance(len(block) - len(good))
        if not good:
            return [], list(rows.values())
        x = torch.stack([one.x for one in good if one.x is not None]).to(self.plan.device)
        with naming_inputs([ids[one.index] for one in good]):
            measured = self.task.measure(x, [one.label for one in good], advance, self.plan.keep_adversarial)
        for one, cells in zip(good, rows_from(measured.columns), strict=True):
            rows[one.index].update(cells, correct=None if one.label is None else cells["predicted"] == one.label)
        if measured.examples is not None:
            self._keep(measured.examples, [rows[one.index] for one in good])
        tuning = {name: measured.settings[name] for name in _TUNING if name in measured.settings}
        notes = [] if tuning == self._noted else [{"tuning": tuning, "versions": versions()}]
        self._noted = tuning
        return notes, list(rows.values())

    def _fault(self, one: Read) -> str | None:
        """One bad input must not end a long run. A fault that all share has shown at the first."""
        if one.x is None:
            return one.error
        classes = next(iter(self.manifest["models"].values()))["classes"]
        if one.label is None and self.task.NEEDS_LABELS:
            return "it has no label"
        if one.label is not None and one.label >= classes:
            return f"its label is {one.label}, but the model's classes are 0 to {classes - 1}"
        if self._box.outside(one.x[None]).any():
            return f"its values, from {one.x.min():g} to {one.x.max():g}, are outside the bounds"
        return None

    def _keep(self, examples: torch.Tensor, rows: Sequence[Row]) -> None:
        settings, name = self.task.settings, save_block(self.folder.path, examples, [row["id"] for row in rows])
        layout = self.inputs.layout(self.shape, settings.get("layout"))
        for row, example in zip(rows, examples, strict=True):
            row["examples"] = name
            if layout and settings.get("eight_bit") and row["status"] == "broken":
                lower, upper = self._box.sides
                row["clip"] = save_clip(
                    self.folder.path, as_frames(((example - lower) / (upper - lower))[None], layout)[0]
                )
