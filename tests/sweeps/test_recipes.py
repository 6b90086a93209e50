"""The manual's recipes, against the real TensorBoard and Optuna."""

import re
from pathlib import Path

import numpy as np
import pytest

from tests.frameworks import framework

PAGE = Path(__file__).parents[2] / "docs" / "sweeps.md"


@pytest.mark.slow
def test_both_receive_every_record(tmp_path, monkeypatch):
    framework("optuna")
    events = framework("tensorboard.backend.event_processing.event_file_loader")
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE):
        exec(block, names)

    for trial, losses in enumerate(names["tuned"].train_loss[0, 0], 3):
        (path,) = (tmp_path / "logs" / f"trial-{trial}").iterdir()
        stored = [e for e in events.EventFileLoader(str(path)).Load() if e.summary.value]
        assert [event.step for event in stored] == losses.step.values.tolist()
        np.testing.assert_array_equal(
            [e.summary.value[0].tensor.float_val[0] for e in stored], losses
        )

    trials = names["study"].trials
    assert [trial.state.name for trial in trials] == ["COMPLETE"] * 6
    for trial in trials[3:]:
        run = names["tuned"].sel(optimizer="adam", seed=0, trial=trial.number)
        assert trial.params["learning_rate"] == run.learning_rate
        assert trial.intermediate_values == run.train_loss.to_series().to_dict()
        assert trial.value == run.train_loss[-1]
