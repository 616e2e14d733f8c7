"""What users stored with a released millpond still opens. Each folder of tests/stored holds one format's files."""

import copy
import io
import json
import pathlib
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import millpond
import millpond.torch_ops

FOLDERS = sorted((pathlib.Path(__file__).parents[1] / "stored").iterdir())
every_format = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


@every_format
def test_a_program_a_module_and_a_plan_give_their_recorded_results(path, folder):
    (pyramid, plan), inputs, expected = torch.load(folder / "objects.pt", weights_only=False)
    x, boxes, rows, _ = inputs
    exported = torch.export.load(folder / "program.pt2").module()(*inputs)
    pooled, added = pyramid({"0": x}, [boxes[:, 1:]], [(8, 8)]), millpond.index_add(rows[:3], 0, plan, rows)
    torch.testing.assert_close((*exported, pooled, added), expected)


@every_format
def test_released_schemas_are_unchanged(folder):
    for name, schema in json.loads((folder / "schemas.json").read_text()).items():
        assert str(getattr(torch.ops.millpond, name).default._schema) == schema


def test_one_import_lets_a_program_load():
    program = f"import torch, millpond.torch_ops; torch.export.load({str(FOLDERS[0] / 'program.pt2')!r})"
    subprocess.run([sys.executable, "-c", program], check=True)


def through_torch_save(plan, **options):
    file = io.BytesIO()
    torch.save(plan, file, **options)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIERS = {
    "pickle": lambda plan: pickle.loads(pickle.dumps(plan)),
    "deepcopy": copy.deepcopy,
    "torch_save": through_torch_save,
    "values_after_objects": lambda plan: through_torch_save(plan, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("copier", COPIERS)
def test_a_plan_is_sorted_again_when_it_is_loaded(device, copier, monkeypatch):
    plan = millpond.ScatterPlan(torch.tensor([2, 0, 2], device=device), 3)
    plan._sorted.zero_()  # As another build's sort might mean anything.
    monkeypatch.setattr(millpond.ScatterPlan, "__getstate__", lambda self: vars(self))  # Format 1 stored it.
    loaded, rows = COPIERS[copier](plan), torch.tensor([1.0, 10, 100], device=device)[:, None].expand(3, 40)
    with torch.inference_mode():
        assert millpond.index_add(torch.zeros_like(rows), 0, loaded, rows)[:, 0].tolist() == [10, 0, 101]
    assert loaded._sorted is not None and not loaded._sorted.is_inference()


def test_a_numpy_plan_pickles():
    plan = pickle.loads(pickle.dumps(millpond.ScatterPlan(np.array([1, 1]), 2)))
    assert millpond.index_add(np.zeros(2), 0, plan, np.ones(2)).tolist() == [0, 2]
