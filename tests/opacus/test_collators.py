"""No row depends on its neighbours, and an empty draw is a step like any other."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

from hushgrad import IsolationWarning, PrivacyWarning
from tests.opacus.helpers import (
    clipped_sum,
    cross_entropy,
    flat,
    gradient,
    mlp,
    private,
    step,
    steps,
    table,
)

PAD = 9


class Reader(nn.Module):
    def __init__(self, masked=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.masked = nn.Embedding(10, 3).double(), masked

    def forward(self, ids):
        return (self.embedding(ids) * ((ids != PAD) | (not self.masked))[..., None]).sum(1)


def words(count=24):
    generator = torch.Generator().manual_seed(0)
    lengths = [11, *torch.randint(1, 8, (count - 1,), generator=generator).tolist()]
    return [(torch.randint(9, (n,), generator=generator), n % 3) for n in lengths]


def pad(rows, side="right"):
    ids, labels = zip(*rows, strict=True)
    return pad_sequence(ids, True, PAD, side), torch.tensor(labels)


def fixed(row, side="right"):
    gap = 11 - len(row[0])
    ends = (0, gap) if side == "right" else (gap, 0)
    return F.pad(row[0], ends, value=PAD)[None], torch.tensor([row[1]])


@pytest.mark.parametrize("side", ["right", "left"])
def test_every_draw_has_the_width_of_the_longest_row(side):
    with pytest.warns(PrivacyWarning, match=r"one width.*\(11\).*public"):
        run = private(Reader(), words(), 4, lambda rows: pad(rows, side))
    known = [fixed(row, side)[0][0].tolist() for row in words()]
    for batch in run.loader:
        assert all(row in known for row in batch[0].tolist())
        rows = [(x[None], y[None]) for x, y in zip(*batch, strict=True)]
        expected = clipped_sum(run.own, rows, cross_entropy)
        step(run, batch)
        torch.testing.assert_close(gradient(run.model) * 4, expected + torch.zeros(30))


def test_a_collator_that_sorts_is_given_one_row_at_a_time():
    with pytest.warns(PrivacyWarning, match="one width"):
        run = private(Reader(), words(), None, lambda r: pad(sorted(r, key=lambda e: -len(e[0]))))
    with pytest.warns(IsolationWarning, match="collated alone"):
        ids, _ = next(iter(run.loader))
    assert torch.equal(ids, torch.cat([fixed(row)[0] for row in words()]))


def test_a_collator_cannot_mix_rows():
    def centre(rows):
        x = torch.stack([x for x, _ in rows])
        return x + x.mean(0)

    run = private(collate_fn=centre)
    with pytest.warns(IsolationWarning, match="collated alone"):
        torch.testing.assert_close(next(iter(run.loader)), 2 * table().tensors[0])


def test_a_collator_may_drop_rows():
    run = private(Reader(), [None, *words(1), None], None, lambda r: pad([e for e in r if e]))
    with pytest.warns(IsolationWarning, match="collated alone"):
        step(run, next(iter(run.loader)))
    expected = clipped_sum(Reader(), [pad(words(1))], cross_entropy)
    torch.testing.assert_close(gradient(run.model) * 3, expected)


@pytest.mark.parametrize("masked", [False, True])
def test_padding_in_the_loop_ends_the_guarantee_if_it_is_read(masked, recwarn):
    run = private(Reader(masked), words(60), 15, list, noise_multiplier=1)
    for rows in [*run.loader, *run.loader]:
        step(run, pad(rows))
    assert math.isfinite(run.engine.get_epsilon(1e-5)) == masked
    assert any("reads their padding" in str(each.message) for each in recwarn) != masked


def named(rows):
    return {
        "x": torch.stack([row["x"] for row in rows]),
        "y": torch.tensor([row["y"] for row in rows]),
        "name": [row["name"] for row in rows],
        "array": np.array([row["y"] for row in rows]),
    }


class Flattening(nn.Sequential):
    def forward(self, x):
        return super().forward(x.view(len(x), -1))  # which fails on no rows


@pytest.mark.parametrize("made_up", [False, True])
@pytest.mark.parametrize("collate_fn", [None, named])
def test_an_empty_draw_is_a_charged_step_of_noise(collate_fn, made_up):
    data = [{"x": x, "y": int(y), "name": "Ada"} for x, y in table(8)]
    run = private(Flattening(mlp()), data, 1, collate_fn, rand_on_empty=made_up)
    empty = 0
    for batch in [*run.loader, *run.loader]:
        is_empty = "Ada" not in batch["name"]
        run.optimizer.noise_multiplier = noise = empty % 2 if is_empty else 0
        before = flat(run.model.parameters())
        step(run, (batch["x"], batch["y"]))
        if is_empty:
            assert batch["x"].shape == (made_up, 5)
            assert torch.equal(flat(run.model.parameters()), before) != noise
            with torch.no_grad():
                assert run.model(batch["x"]).shape == (made_up, 3)
            empty += 1
    assert empty > 1
    assert steps(run) == 16


def test_an_empty_draw_with_lengths_in_a_list():
    class Packing(Reader):
        def forward(self, ids, lengths):
            packed = pack_padded_sequence(self.embedding(ids), lengths, batch_first=True)
            return pad_packed_sequence(packed, batch_first=True)[0].sum(1)

    run = private(Packing(), words(1) * 6, 1, lambda rows: (*pad(rows), [11] * len(rows)))
    step(
        run,
        next(batch for batch in [*run.loader, *run.loader] if not batch[2]),
        lambda model, batch: F.cross_entropy(model(batch[0], batch[2]), batch[1]),
    )
    assert not gradient(run.model).any()


def test_workers_fetch_the_same_draws():
    alone = private(data=table(30), batch_size=10)
    shared = private(loader=DataLoader(table(30), 10, num_workers=1))
    for run in (alone, shared):
        for batch in run.loader:
            step(run, batch)
    torch.testing.assert_close(shared.own.state_dict(), alone.own.state_dict())
