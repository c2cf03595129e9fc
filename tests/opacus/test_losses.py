"""A loss that lets one row change another's gradient is repaired or refused."""

import copy
import io
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import Subset, TensorDataset

from hushgrad import IsolationWarning, PrivacyError, PrivacyWarning
from tests.opacus.helpers import (
    assert_exact,
    cross_entropy,
    gradient,
    mlp,
    private,
    step,
    steps,
    table,
)

WEIGHTS = torch.tensor([1.0, 1.0, 100.0], dtype=torch.float64)


def tokens(count=6, length=6):
    x, y = table(count * length).tensors
    y = y.view(count, length).masked_fill(torch.arange(length) > torch.arange(count)[:, None], -100)
    return TensorDataset(x.view(count, length, 5), y)


def by_row(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def by_token(model, batch):
    return F.cross_entropy(model(batch[0]).transpose(1, 2), batch[1], reduction="none")


def own_tokens(model, batch):
    return (by_token(model, batch).sum(1) / (batch[1] != -100).sum(1)).mean()


TOKEN_MEANS = {
    "as they are": lambda m, b: F.cross_entropy(m(b[0]).transpose(1, 2), b[1]),
    "flat": lambda m, b: nn.CrossEntropyLoss()(m(b[0]).view(-1, 3), b[1].view(-1)),
    "time first": lambda m, b: F.nll_loss(
        m(b[0]).log_softmax(2).transpose(0, 1).flatten(0, 1), b[1].T.flatten()
    ),
    "by hand": own_tokens,
    "row by row": lambda m, b: sum(map(F.cross_entropy, m(b[0]), b[1])) / len(b[0]),
    "reversed": lambda m, b: F.cross_entropy(m(b[0]).flip(0).view(-1, 3), b[1].flip(0).view(-1)),
}


@pytest.mark.parametrize("name", TOKEN_MEANS)
def test_a_mean_over_tokens_becomes_each_rows_own(name):
    assert_exact(mlp(), tokens(), TOKEN_MEANS[name], own_tokens, max_norm=0.7)


def test_class_weights_keep_their_effect():
    def alone(model, batch):
        return (by_row(model, batch) * WEIGHTS[batch[1]] / WEIGHTS.mean()).mean()

    assert_exact(mlp(), table(), lambda m, b: nn.CrossEntropyLoss(WEIGHTS)(m(b[0]), b[1]), alone)


@pytest.mark.parametrize("options", [{"weight": WEIGHTS}, {"ignore_index": 0}])
def test_one_more_row_moves_the_sum_by_one_clip_norm_at_most(options):
    data = table(40)
    data.tensors[1][:] = 0
    data.tensors[1][[0, -1]] = torch.tensor([1, 2])
    sums = []
    for count in (39, 40):
        run = private(data=Subset(data, range(count)), max_grad_norm=5)
        step(run, next(iter(run.loader)), lambda m, b: F.cross_entropy(m(b[0]), b[1], **options))
        sums.append(gradient(run.model) * count)
    assert 0 < (sums[0] - sums[1]).norm() <= 5


SOUND = {
    "a sum over the rows, by hand": lambda m, b: by_row(m, b).sum() / len(b[0]),
    "weights by hand": lambda m, b: (by_row(m, b) * WEIGHTS[b[1]]).mean(),
    "batchmean": lambda m, b: F.kl_div(
        m(b[0]).log_softmax(1), b[0][:, :3].softmax(1), reduction="batchmean"
    ),
    "two axes": lambda m, b: m(b[0]).square().mean(0).sum(),
    "two passes": lambda m, b: cross_entropy(m, b) + 0.3 * F.mse_loss(m(b[0]), m(-b[0])),
    "each row scaled by itself": lambda m, b: cross_entropy(
        m, (torch.stack([row / row.abs().max() for row in b[0]]), b[1])
    ),
    "sorted rows": lambda m, b: cross_entropy(m, [each[b[1].argsort(stable=True)] for each in b]),
    "through NumPy": lambda m, b: cross_entropy(m, (torch.from_numpy(b[0].numpy()), b[1])),
}


@pytest.mark.parametrize("count", [3, 5, 12])  # the classes and the features, too
@pytest.mark.parametrize("name", SOUND)
def test_sound_losses_run(name, count):
    assert_exact(mlp(), table(count), SOUND[name], max_norm=1.5)


@pytest.mark.parametrize("inside", [False, True])
def test_a_mean_in_16_bits_does_not_let_the_row_count_rescale_the_rows(inside):
    class Model(nn.Linear):
        def forward(self, x, y):
            return F.l1_loss(super().forward(x), y) if inside else super().forward(x)

    def loss(model, batch):
        return model(*batch) if inside else F.l1_loss(model(*batch), batch[1])

    x = torch.ones(255, 1, dtype=torch.bfloat16)
    run = private(Model(1, 1, False).bfloat16(), TensorDataset(x, -9 * x), max_grad_norm=2)
    batch = next(iter(run.loader))
    total = loss(run.model, batch)
    assert total.dtype == torch.float32
    total.backward()
    run.optimizer.step()
    assert gradient(run.model) == 1


def test_a_declared_sum():
    assert_exact(mlp(), table(), lambda m, b: by_row(m, b).sum(), loss_reduction="sum")


def test_several_backward_calls_are_clipped_as_one():
    def twice(model, batch):
        loss = cross_entropy(model, batch)
        loss.backward(retain_graph=True)
        cross_entropy(model, batch).backward()
        return loss

    assert_exact(mlp(), table(), twice, lambda m, b: 3 * cross_entropy(m, b), max_norm=4)


def mixup(model, batch):
    return cross_entropy(model, (batch[0] * 0.7 + batch[0][torch.randperm(12)] * 0.3, batch[1]))


def cutmix(model, batch):
    batch[0][:, 1:3] = batch[0][torch.arange(12).roll(1).numpy(), 1:3]
    return cross_entropy(model, batch)


COUPLED = {
    "root of a mean": (lambda m, b: by_row(m, b).mean().sqrt(), "ties the rows"),
    "contrastive": (
        lambda m, b: F.cross_entropy(m(b[0]) @ m(-b[0]).T, torch.arange(12)),
        "ties the rows",
    ),
    "count by hand": (
        lambda m, b: (by_row(m, b) * (b[1] > 0)).sum() / (b[1] > 0).sum(),
        "statistic",
    ),
    "count through Python": (
        lambda m, b: (by_row(m, b) * (b[1] > 0)).sum() / (b[1] > 0).sum().item(),
        "statistic",
    ),
    "weights from the batch": (
        lambda m, b: F.cross_entropy(m(b[0]), b[1], 1 / b[1].bincount().double()),
        "statistic",
    ),
    "its own size": (lambda m, b: (loss := cross_entropy(m, b)) / loss.detach(), "statistic"),
    "hardest rows": (lambda m, b: by_row(m, b).topk(3).values.mean(), "statistic"),
    "selected": (lambda m, b: F.cross_entropy(m(b[0])[b[1] > 0], b[1][b[1] > 0]), "mask selects"),
    "broadcast": (lambda m, b: F.l1_loss(m(b[0])[:, :1], b[0][:, 0]), "every row's target"),
    "undeclared sum": (lambda m, b: F.cross_entropy(m(b[0]), b[1], reduction="sum"), "not a mean"),
    "standardised": (lambda m, b: cross_entropy(m, (b[0] - b[0].mean(0), b[1])), "statistic"),
    "another BatchNorm": (
        lambda m, b: cross_entropy(m, (nn.BatchNorm1d(5).double()(b[0]), b[1])),
        "BatchNorm",
    ),
    "indexed": (lambda m, b: by_row(m, b)[torch.where(b[1] > 0)[0]].mean(), "index or a mask"),
    "sorted and cut": (lambda m, b: by_row(m, b).sort()[0][:8].mean(), "index or a mask"),
    "ranking": (lambda m, b: ((s := m(b[0])[:, 0])[:, None] - s).relu().mean(), "every other row"),
    "cutmix": (cutmix, "mixup"),
    "mixup": (mixup, "mixup"),
    "doubled": (lambda m, b: cross_entropy(m, [torch.cat([e, e]) for e in b]), "more or fewer"),
    "cut short": (lambda m, b: cross_entropy(m, [e[:8] for e in b]), "more or fewer"),
    "two orders": (
        lambda m, b: cross_entropy(m, b) + cross_entropy(m, [e.flip(0) for e in b]),
        "two",
    ),
}


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("name", COUPLED)
def test_coupling_is_refused_before_any_step(name):
    run, (loss_fn, message) = private(noise_multiplier=1), COUPLED[name]
    with pytest.raises(PrivacyError, match=message):
        step(run, next(iter(run.loader)), loss_fn)
    assert steps(run) == 0
    torch.testing.assert_close(run.own.state_dict(), mlp().state_dict())


def joined_tokens(model, batch):
    lengths = (batch[1] != -100).sum(1).tolist()
    sides = (model(batch[0]), batch[1])
    return F.cross_entropy(*(torch.cat([s[i, :n] for i, n in enumerate(lengths)]) for s in sides))


def packed_tokens(model, batch):
    lengths = (batch[1] != -100).sum(1)
    sides = (model(batch[0]), batch[1])
    return F.cross_entropy(*(pack_padded_sequence(s, lengths, True, False).data for s in sides))


@pytest.mark.parametrize("loss_fn", [joined_tokens, packed_tokens])
def test_a_mean_over_the_real_tokens_of_all_rows_is_refused(loss_fn):
    run = private(data=tokens(), noise_multiplier=1)
    with pytest.raises(PrivacyError, match="a mean over entries"):
        step(run, next(iter(run.loader)), loss_fn)


@pytest.mark.parametrize(
    "draw",
    [
        lambda model, x: model(x),
        lambda model, x: F.dropout1d(x[:, :, None]),
        lambda model, x: torch.empty_like(x).uniform_(),
    ],
)
def test_a_known_seed_does_not_fix_what_is_drawn_for_a_batch(draw):
    run = private(nn.Sequential(nn.Dropout(), mlp()))
    x, found = next(iter(run.loader))[0], []
    for _ in range(2):
        torch.manual_seed(0)
        with torch.no_grad():
            found.append(draw(run.model, x).tolist())
    assert found[0] != found[1]


WANDERING = {
    "not a mean": lambda m, b: by_row(m, b).sum() / 7,
    "a divisor that changes": lambda m, b: by_row(m, b).sum() / sum(b[1].tolist()),
    "a mean over a width": lambda m, b: m(b[0])[:, : 1 + len(b[0]) % 3].mean(),
}


def test_a_weight_on_a_schedule_is_no_divisor():
    run = private(data=table(200), batch_size=10)
    for number, batch in enumerate(run.loader):
        step(run, batch, lambda m, b, k=number: (1 + k % 8) * by_row(m, b).sum() / len(b[0]))
    assert steps(run) == 20


@pytest.mark.parametrize("message", WANDERING)
def test_a_scale_that_follows_the_draw_ends_the_guarantee(message):
    run = private(data=table(200), batch_size=20, noise_multiplier=1)

    def train():
        for batch in [*run.loader, *run.loader]:
            step(run, batch, WANDERING[message])

    with pytest.raises(PrivacyError, match=message), pytest.warns(PrivacyWarning):
        train()
    assert run.engine.get_epsilon(1e-5) == math.inf


@pytest.mark.parametrize("edit", [False, True])
def test_a_gradient_that_bypasses_the_model_is_left_out_and_named(edit):
    def loss(model, batch):
        weight = next(model.parameters())
        if edit:
            weight.grad = batch[0].sum(0).expand_as(weight).clone()
        return cross_entropy(model, batch) + (0 if edit else weight.square().sum())

    with pytest.warns(IsolationWarning, match="0.weight has a gradient"):
        assert_exact(mlp(), table(), loss, cross_entropy)


def test_batches_and_losses_behave_as_tensors():
    run = private()
    x, y = next(iter(run.loader))
    loss, expected = cross_entropy(run.model, (x, y)), cross_entropy(mlp(), table().tensors)
    assert f"{loss:.4f} {y}" == f"{expected:.4f} {table().tensors[1]}"
    assert torch.equal(copy.deepcopy(x), x)
    torch.save(x, file := io.BytesIO())
    assert type(torch.load(io.BytesIO(file.getvalue()), weights_only=True)) is torch.Tensor
