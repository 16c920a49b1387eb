"""A run resumes with the versions of the methods that it began with."""

import json

import pytest
import torch
from torch import nn

import pyclever
from pyclever.methods import Method
from pyclever.runs.kinds.score import ScoreTask

METHOD = Method("example", latest=3)


@pytest.fixture
def resume(tmp_path, monkeypatch):
    """Makes a run of one input. The function edits its manifest, adds an input, and gives the versions in force."""
    seen, measure = [], ScoreTask.measure
    monkeypatch.setattr(ScoreTask, "METHODS", (METHOD,))
    monkeypatch.setattr(ScoreTask, "measure", lambda *given: (seen.append(METHOD.version()), measure(*given))[1])
    model, data, path = nn.Linear(3, 2), (torch.rand(2, 3), torch.zeros(2).long()), tmp_path / "run.json"
    options = {"batches": 20, "samples": 2, "radius": 100.0}
    pyclever.run("score", model, data, tmp_path, limit=1, **options)

    def again(**methods):
        manifest = json.loads(path.read_text())
        assert manifest.pop("methods") == {"example": 3}
        path.write_text(json.dumps({**manifest, **methods}))
        pyclever.run("score", model, data, tmp_path, **options)
        return seen

    return again


@pytest.mark.parametrize(("stored", "version"), [({}, 1), ({"methods": {}}, 1), ({"methods": {"example": 2}}, 2)])
def test_the_recorded_version_holds_for_the_run_alone(resume, stored, version):
    assert resume(**stored) == [3, version]
    assert METHOD.version() == 3


@pytest.mark.parametrize(("version", "message"), [(4, "version 4 of the method 'example'.*upgrade"), (0, "damaged")])
def test_an_unknown_version_is_refused(resume, version, message):
    with pytest.raises(ValueError, match=message):
        resume(methods={"example": version})
