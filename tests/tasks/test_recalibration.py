from types import SimpleNamespace

import numpy as np
import torch

from hushgrad.tasks.estimates import CALIBRATION
from tests.tasks.checks import make
from tests.tasks.test_pretrained_text import ROWS, save_base


def test_a_pretrained_model_that_reads_padding_scores_each_row_alone(tmp_path):
    task, model, _ = make(ROWS, model=f"hf:{save_base('distilbert', tmp_path)}")
    model.eval().register_forward_pre_hook(
        lambda _, args, given: (args, {**given, "attention_mask": None}), with_kwargs=True
    )
    with torch.no_grad():
        model.classifier.weight.mul_(30)
    counted = []

    def histograms(bins, count):
        counted.append(bins)
        return np.ones((1, count))

    release = SimpleNamespace(histograms=histograms, noise=0)
    for rows in (ROWS, ROWS.take(np.array([0, 2, 4]))):
        with torch.no_grad():
            task.estimate(CALIBRATION, task.dataset(rows), len(rows), model, release)
    assert counted[0][::2].tolist() == counted[1].tolist()
