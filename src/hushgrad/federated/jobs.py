"""From a config to a federated job: all that is fixed before anything is written or spent."""

import secrets
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hushgrad.data.rows import Rows
from hushgrad.data.splits import Splits, load_splits
from hushgrad.errors import InputError, PrivacyWarning
from hushgrad.federated import dealing
from hushgrad.federated.allowance import Allowance, Allowances
from hushgrad.federated.client import Client
from hushgrad.federated.config import FederatedConfig, require_clients, require_sound
from hushgrad.federated.dealing import Deal
from hushgrad.federated.server import plan_rounds
from hushgrad.privacy.plan import Plan, default_delta
from hushgrad.runs import lineage, published
from hushgrad.runs.federation import ClientPlan, Federation
from hushgrad.runs.planning import Job, _start_from
from hushgrad.runs.record import Record, Reserved, anchored
from hushgrad.runs.regulariser import training_loss
from hushgrad.tasks import estimates
from hushgrad.tasks.base import Task
from hushgrad.tasks.registry import design_task, restore_task, stored_spec
from hushgrad.training.examples import Examples
from hushgrad.training.world import find_device

# The size of a client, for choosing defaults where no client's data is at hand.
_USUAL_UNITS = 1000
_IN_PLACE_OF = {
    estimates.TARGET_SCALE.name: "Declare the label's range, as in --ranges price=0:5000.",
    estimates.CLASS_WEIGHTS.name: "Declare the weights, as in --class-weights yes=10.",
    estimates.CALIBRATION.name: "Drop --recalibrate.",
}


@dataclass(frozen=True, kw_only=True)
class FederatedJob(Job):
    """`config` is the plain part of `rules`. With real sites, `splits` has no training rows."""

    rules: FederatedConfig
    federation: Federation
    deal: Deal | None

    @cached_property
    def allowances(self) -> Allowances | None:
        kinds = self.federation.allowances
        return Allowances(map(Allowance.from_dict, kinds)) if kinds else None

    @property
    def plan(self) -> ClientPlan | None:
        plan = self.record.privacy_plan()
        return plan if isinstance(plan, ClientPlan) else None

    def parts(self) -> dict[str, Rows]:
        return {name: rows for name, rows in self.splits.parts().items() if len(rows)}

    def notes(self, steps: int) -> list[str]:
        record, rules, clients = self.record, self.rules, self.federation.clients
        sizes = ", ".join(f"{count:,} {name}" for name, count in record.rows.items())
        notes = [f"Task: {self.task.title()}. Rows here: {sizes or 'none'}."]
        if self.deal is not None:
            notes += [*self.task.notes(self.splits.whole), self.deal.describe()]
        work = f"{steps:,} rounds of {rules.participation * clients:,.4g} clients on average"
        said = record.outline(steps)
        if rules.level == "none":
            return [*notes, f"Plan: no privacy; {work}."]
        claim = f"Plan: ε = {said['run_epsilon']:g} at δ = {said['delta']:g} for each {record.unit}"
        if rules.level == "client":
            notes.append(
                f"{claim}; {work}, noise {said['noise_multiplier']:.4g}. The server is trusted. "
                "To protect rows or people from it instead, give --unit row or --unit COLUMN."
            )
        else:
            most = (
                max((k.rounds for k in self.allowances.kinds), default=0) if self.allowances else 0
            )
            notes.append(
                f"{claim}, from the server too; {work}. Each client adds its own noise, and stops "
                f"after at most {most or rules.client_rounds or rules.expected_rounds:,} rounds."
            )
        if record.earlier_runs:
            notes.append(f"With what {rules.init_from} spent, ε = {said['epsilon']:g} in all.")
        return notes


def settle(
    config: FederatedConfig, task: Task, units: int | None = None, *, pooled: bool = False
) -> FederatedConfig:
    """The config with every default filled in, for clients of about `units` units each.

    `pooled` says that all their data is at hand, as in a simulation.
    """
    chosen, units = config.chosen(), units or _USUAL_UNITS
    general: dict[str, Any] = {"recalibrate": False, "eval_every": max(1, config.rounds // 100)}
    if config.level == "unit":
        passes = config.local_epochs * (config.client_rounds or config.expected_rounds)
        suited = task.defaults(units, {"epochs": passes, **chosen})
        taken = ("batch_size", "max_norm", "optimizer", "lr", "momentum")
        general["delta"] = default_delta(units)
    else:
        # Within a round, such a client trains as it would without privacy.
        suited = task.defaults(
            units, {"batch_size": config.batch_size, **chosen, "no_privacy": True}
        )
        taken = ("batch_size", "optimizer", "lr", "momentum")
        suited["batch_size"] = config.batch_size
    general |= {"batch_size": config.batch_size, "max_norm": config.max_norm}
    settled = FederatedConfig(
        **{**general, **{k: suited[k] for k in taken if k in suited}, **chosen}
    )
    if not (pooled and config.no_privacy) and (needs := task.needs(settled.plain())):
        raise InputError(
            f"{needs[0].purpose} would have to be learnt from all the clients' data together, "
            f"outside their updates. {_IN_PLACE_OF[needs[0].name]}"
        )
    return anchored(settled)


def _ready(task: Task, config: FederatedConfig) -> Task:
    if config.adversarial_radius is not None:
        task = task.for_attack()
        training_loss(task, config)
    task.estimates = task.declared(config)
    return task


def examples_of(task: Task, rows: Rows, config: FederatedConfig) -> Examples:
    """These rows as a client trains on them. Its own id is no unit inside it."""
    rows = task.arrange(rows)
    dataset = task.dataset(rows)
    units = None if config.unit_is_client else rows.unit_index
    return Examples(dataset, task.collate, units, task.lengths(dataset))


def site_client(
    config: FederatedConfig,
    task: Task,
    rows: Rows,
    *,
    number: int = 0,
    allowance: Allowance | None = None,
) -> Client:
    """The client of a site with these rows. `config` must be settled."""
    require_sound(config)
    task = _ready(task, config)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        model = task.build().to(find_device(config.device)).train()
    examples = examples_of(task, rows, config)
    examples = examples.weighted(task.row_weights(examples.dataset))
    loss = training_loss(task, config)
    return Client(model, loss, examples, config, number=number, allowance=allowance)


def new_job(config: FederatedConfig) -> FederatedJob:
    """A simulation."""
    require_sound(config)
    require_clients(config)
    find_device(config.device)
    config, task, start = _starting_point(config)
    splits = _load(config)
    task = task or design_task(dealing.readable(splits.whole, config), config.plain())
    task.check(splits.parts(), "test" in splits.index)
    deal = dealing.deal(splits, task, config)
    if config.level == "unit" and config.delta is None:
        config = config.model_copy(update={"delta": default_delta(splits.train.unit_count)})
    config = settle(config, task, round(float(deal.sizes.mean())), pooled=True)
    kinds = Allowances.make(config, deal.sizes.tolist()).kinds if config.level == "unit" else []
    return _job(config, _ready(task, config), splits, start, deal, deal.holdings.count, kinds)


def deployed_job(
    config: FederatedConfig, task: Task, clients: int, held_out: Mapping[str, Rows]
) -> FederatedJob:
    require_sound(config)
    find_device(config.device)
    if config.level == "unit" and config.epsilon is None and config.max_epsilon is None:
        raise InputError(
            "With --noise-multiplier, a site's ε depends on its size, which stays with it. "
            "Give --epsilon instead, or add --max-epsilon."
        )
    if config.validation is not None and "validation" not in held_out:
        raise InputError("--validation needs data of the coordinator's own. Name its file.")
    config, earlier, start = _starting_point(config)
    config = settle(config.model_copy(update={"clients": clients}), earlier or task)
    return _job(config, _ready(earlier or task, config), _apart(held_out), start, None, clients, [])


def resumed_job(
    config: FederatedConfig, record: Record, held_out: Mapping[str, Rows] | None = None
) -> FederatedJob:
    """`held_out` is given for a run at real sites."""
    assert record.federation is not None
    rules = record.continued_by(config)
    task = restore_task(record.task, record.spec, trust_code=config.trust_code or config.model)
    task = task if rules.adversarial_radius is None else task.for_attack()
    splits = _load(rules) if held_out is None else _apart(held_out)
    record.require_data(_fingerprints(splits))
    deal = dealing.deal(splits, task, rules) if held_out is None else None
    return FederatedJob(
        rules.plain(), record, task, splits, rules=rules, federation=record.federation, deal=deal
    )


def _load(config: FederatedConfig) -> Splits:
    if config.data is None:
        raise InputError("Name the data to train on: hushgrad federate DATA --out RUN ...")
    with warnings.catch_warnings():
        # That ids repeat, in the clients' column above all, matters only if rows are protected.
        if config.level != "unit":
            warnings.filterwarnings("ignore", ".* looks like an id", PrivacyWarning)
        return load_splits(config.plain(), config.seed)


def _apart(held_out: Mapping[str, Rows]) -> Splits:
    nothing = Rows({}, "the sites")
    return Splits(nothing, {}, nothing, held_out.get("validation"), held_out.get("test"))


def _fingerprints(splits: Splits) -> dict[str, str]:
    found = splits.fingerprints()
    return (
        found
        if len(splits.train)
        else {k: v for k, v in found.items() if k in splits.parts() and k != "train"}
    )


def _starting_point(
    config: FederatedConfig,
) -> tuple[FederatedConfig, Task | None, dict[str, Tensor] | None]:
    if config.init_from is None:
        return config, None, None
    # What it inherits depends on who the clients are, and is worked out once that is known.
    unchecked = config.plain().model_copy(update={"no_privacy": True})
    named, task, start, _ = _start_from(unchecked, config.init_from)
    columns = named.model_dump(include={"input", "label"}, exclude_unset=True)
    return FederatedConfig(**{**columns, **config.chosen()}), task, start


def _job(
    config: FederatedConfig,
    task: Task,
    splits: Splits,
    start: dict[str, Tensor] | None,
    deal: Deal | None,
    clients: int,
    kinds: list[Allowance],
) -> FederatedJob:
    name = dealing.name(config, deployed=deal is None)
    earlier = []
    if config.init_from is not None:
        statement = published.read_statement(published.find(config.init_from))
        who = config.plain().model_copy(update={"unit": "client"} if name else {})
        earlier = lineage.inherit(statement, who, name)
        if deal is None and config.level == "unit" and earlier:
            raise InputError(
                f"What {config.init_from} spent cannot be added to ledgers that stay at the "
                "sites. If its data is public, say so with --init-public."
            )
    plan = _dearest(kinds, earlier) if kinds else plan_rounds(config, clients)
    if plan is not None:
        config = config.model_copy(update={"delta": plan.delta})
    federation = Federation(
        level=config.level,
        clients=clients,
        expected_rounds=config.expected_rounds,
        deployed=deal is None,
        deal=name,
        settings=config.federated(),
        allowances=[kind.to_dict() for kind in kinds],
    )
    parts = {name: rows for name, rows in splits.parts().items() if len(rows)}
    record = Record(
        id=secrets.token_hex(8),
        config=config.plain(),
        task=task.name,
        spec=stored_spec(task),
        plan=None if plan is None else plan.to_dict(),
        # Only a simulation without privacy gets this far with any, so none has noise.
        releases={
            need.name: Reserved(
                purpose=need.purpose,
                after_training=need.after_training,
                noise_multiplier=0,
                sample_rate=1,
                count=need.count,
            )
            for need in task.needs(config.plain())
        },
        earlier_runs=earlier,
        fingerprints=_fingerprints(splits),
        rows={name: len(rows) for name, rows in parts.items()},
        units={name: rows.unit_count for name, rows in parts.items()},
        federation=federation,
    )
    return FederatedJob(
        record.config, record, task, splits, start, rules=config, federation=federation, deal=deal
    )


def _dearest(kinds: list[Allowance], earlier: list[lineage.Ancestor]) -> Plan:
    before = lineage.totals(earlier)

    def cost(plan: Plan) -> float:
        return max((each + plan.ledger()).epsilon(plan.delta, plan.accountant) for each in before)

    return max((kind.plan for kind in kinds), key=cost)
